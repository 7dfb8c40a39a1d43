use crate::{Spans, SteeringParams, key_paragraphs};

/// One layer's score multipliers, in memory linear in the prompt.
///
/// A steered row sees the columns through one of three *views*, and its factor for a column is the larger of
/// the view's value and the row's own floor. A key gate always exceeds an irrelevant one, so this gives the
/// smaller of the two gates between paragraphs of different kinds.
///
/// The table has [`Factors::LINES`] lines of one value a token: the row's floor, the line that is its view (0 for
/// a plain row), and the three views. The CUDA kernels build and read the same layout.
#[derive(Clone, Copy)]
pub struct Factors<'a> {
    table: &'a [f32],
    width: usize,
    pub gated: Gated,
}

/// What a factor multiplies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gated {
    /// The score, as published. A low gate moves a negative score up.
    Score,
    /// The weight, so a low gate always means less attention. The table holds logarithms, to add to the score.
    Weight,
}

const FLOOR: usize = 0;
const VIEW: usize = 1;
const FROM_QUESTION: usize = 2;
const FROM_KEY: usize = 3;
const FROM_IRRELEVANT: usize = 4;

impl<'a> Factors<'a> {
    pub const LINES: usize = 5;

    /// Builds a table whose lines hold `width` values, at least the prompt's length.
    pub fn table(gates: &[f64], spans: &Spans, params: &SteeringParams, gated: Gated, width: usize) -> Vec<f32> {
        let stored = |factor: f64| (if gated == Gated::Weight { factor.ln() } else { factor }) as f32;
        let mut table = vec![stored(1.0); Self::LINES * width];
        table[FLOOR * width..][..width].fill(stored(0.0));
        table[VIEW * width..][..width].fill(0.0);
        let mut set = |line: usize, span: &crate::Span, value: f32| table[line * width..][span.clone()].fill(value);
        for ((span, &gate), key) in spans.paragraphs.iter().zip(gates).zip(key_paragraphs(gates)) {
            let gate = stored(gate);
            set(FROM_QUESTION, span, gate);
            if key {
                set(FROM_IRRELEVANT, span, stored(0.0));
            } else {
                set(FROM_KEY, span, gate);
                set(FLOOR, span, gate);
            }
            if params.ras {
                set(VIEW, span, if key { FROM_KEY } else { FROM_IRRELEVANT } as f32);
            }
        }
        if params.cgw {
            set(VIEW, &spans.question, FROM_QUESTION as f32);
            set(VIEW, &(spans.target()..spans.length), FROM_QUESTION as f32);
        }
        table
    }

    pub fn new(table: &'a [f32], gated: Gated) -> Self {
        Self { table, width: table.len() / Self::LINES, gated }
    }

    /// The floor and the view of the row at `position`, or `None` if it is plain.
    pub fn row(&self, position: usize) -> Option<(f32, &'a [f32])> {
        let line = |index: usize| &self.table[index * self.width..][..self.width];
        let view = *line(VIEW).get(position)? as usize;
        (view != 0).then(|| (line(FLOOR)[position], line(view)))
    }

    /// Steers the scores of the row at `position`, which start at column 0.
    pub fn steer_row(&self, scores: &mut [f32], position: usize) {
        let Some((floor, view)) = self.row(position) else { return };
        let pairs = scores.iter_mut().zip(view.iter().map(|factor| factor.max(floor)));
        match self.gated {
            Gated::Score => pairs.for_each(|(score, factor)| *score *= factor),
            Gated::Weight => pairs.for_each(|(score, logarithm)| *score += logarithm),
        }
    }
}
