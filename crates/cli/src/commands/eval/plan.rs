//! What to ask: the modes side by side, and the variations that each study needs.

use anyhow::{Result, ensure};
use clap::ValueEnum;
use dsas_pipeline::Mode;
use serde_json::{Value, json};

use crate::datasets::questions::Question;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Study {
    /// The modes side by side; always run
    #[value(skip)]
    Modes,
    /// The evidence that /v1/rerank finds
    Rerank,
    /// Attention by layer, and between paragraphs
    Flows,
    /// Mode paper without each of its parts
    Ablations,
    /// Sweeps of alpha, beta and K
    Knobs,
    /// F1 by the number of paragraphs
    Count,
    /// F1 with the evidence first, in the middle and last of 20 paragraphs
    Position,
}

/// How a question's documents are laid out.
#[derive(Clone, Copy, PartialEq)]
pub enum Layout {
    AsGiven,
    /// This many in all, with the supporting ones spread among them.
    Count(usize),
    /// Twenty, with the supporting ones together, this far from first (0) to last (1).
    Position(f64),
}

/// One way to ask every question: one point of one line of one chart.
pub struct Variant {
    pub study: Study,
    /// What its chart varies; empty if it has none.
    pub factor: &'static str,
    pub mode: Mode,
    pub point: String,
    pub options: Value,
    pub layout: Layout,
}

pub fn variants(modes: &[Mode], studies: &[Study]) -> Vec<Variant> {
    let mut all = Vec::new();
    let mut add = |study, factor, mode, point: &str, options: Value, layout| {
        if study == Study::Modes || studies.contains(&study) {
            all.push(Variant { study, factor, mode, point: point.into(), options, layout });
        }
    };
    modes.iter().for_each(|&mode| add(Study::Modes, "", mode, "", json!({}), Layout::AsGiven));
    add(Study::Rerank, "", Mode::Off, "", json!({}), Layout::AsGiven);
    for mode in [Mode::Off, Mode::Paper] {
        add(Study::Flows, "", mode, "", json!({"attention": true}), Layout::AsGiven);
    }
    let ablations = [
        ("whole", json!({})),
        ("no CGW", json!({"cgw": false})),
        ("no RAS", json!({"ras": false})),
        ("no position weight", json!({"alpha": 0})),
    ];
    for (point, options) in ablations {
        add(Study::Ablations, "ablation", Mode::Paper, point, options, Layout::AsGiven);
    }
    for &mode in modes.iter().filter(|&&mode| mode != Mode::Off) {
        let sweeps = [
            ("α", "alpha", json!([0, 1, 4, 16])),
            ("β", "beta", json!([0, 0.4, 0.7, 0.9])),
            ("K", "top_k", json!([1, 5, 10, 40])),
        ];
        for (factor, param, values) in sweeps {
            for value in values.as_array().into_iter().flatten() {
                add(Study::Knobs, factor, mode, &value.to_string(), json!({param: value}), Layout::AsGiven);
            }
        }
    }
    for count in [5, 10, 20, 30] {
        modes.iter().for_each(|&mode| {
            add(Study::Count, "paragraph count", mode, &count.to_string(), json!({}), Layout::Count(count))
        });
    }
    for (point, place) in [("first", 0.0), ("middle", 0.5), ("last", 1.0)] {
        modes.iter().for_each(|&mode| {
            add(Study::Position, "place of evidence", mode, point, json!({}), Layout::Position(place))
        });
    }
    all
}

impl Layout {
    /// Distractors that the question lacks come from the `others`.
    pub fn arrange<'a>(self, question: &'a Question, others: impl Iterator<Item = &'a Question>) -> Result<Question> {
        let count = match self {
            Self::AsGiven => return Ok(question.clone()),
            Self::Count(count) => count,
            Self::Position(_) => 20,
        };
        let labelled =
            |question: &'a Question| question.documents.iter().zip(question.supporting.iter().flatten().copied());
        let evidence: Vec<_> = labelled(question).filter(|&(_, needed)| needed).collect();
        let is_new = |text: &str| evidence.iter().all(|(document, _)| document.text != text);
        let distractors = labelled(question)
            .chain(others.flat_map(labelled))
            .filter(|(document, needed)| !needed && is_new(&document.text));
        let mut all: Vec<_> = distractors.take(count.saturating_sub(evidence.len())).collect();
        ensure!(all.len() + evidence.len() >= count, "the file has too few other documents to make up {count}");
        let room = all.len() as f64;
        for (index, &entry) in evidence.iter().enumerate() {
            let place =
                if let Self::Position(place) = self { place } else { (index as f64 + 0.5) / evidence.len() as f64 };
            all.insert((place * room) as usize + index, entry);
        }
        let (documents, supporting) = all.into_iter().map(|(document, needed)| (document.clone(), needed)).unzip();
        Ok(Question { documents, supporting: Some(supporting), ..question.clone() })
    }
}
