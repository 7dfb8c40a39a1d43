use super::selection::{ALWAYS_KEPT, SURE_ABOVE};
use crate::Span;

/// The passage that a paragraph is part of, in tokens.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PassageSpan {
    pub whole: Span,
    /// Without its header and the gap after it, which stay as long as any of its paragraphs does.
    pub body: Span,
}

/// The stretches of a prompt that are read again, in their new order.
pub struct Splice(Vec<Span>);

impl Splice {
    /// Leaves out what is not `kept`. Doubtful passages go first, away from the question. The likely ones follow, best
    /// first, since a passage can be read in the light of another only if that one came before.
    pub fn new(
        paragraphs: &[Span],
        passage_spans: &[PassageSpan],
        kept: &[bool],
        scores: &[f64],
        length: usize,
    ) -> Self {
        let all: Vec<usize> = (0..paragraphs.len()).collect();
        let passages = all.chunk_by(|&a, &b| passage_spans[a] == passage_spans[b]);
        let stays = |passage: &&[usize]| passage.iter().any(|&index| kept[index]);
        let mut staying: Vec<_> = passages.clone().filter(stays).collect();
        // Without a header and a gap of its own, a passage would leave its label or its last token behind.
        if passage_spans.iter().all(|PassageSpan { whole, body }| whole.start < body.start && body.end < whole.end) {
            let best = |passage: &[usize]| passage.iter().map(|&index| scores[index]).fold(0.0, f64::max);
            staying.sort_by(|a, b| best(b).total_cmp(&best(a)));
            let likely = staying
                .iter()
                .enumerate()
                .filter(|&(rank, passage)| rank < ALWAYS_KEPT || best(passage) > SURE_ABOVE)
                .count();
            staying.rotate_left(likely);
        }

        let (mut splice, mut staying, mut done) = (Self(Vec::new()), staying.into_iter(), 0);
        for place in passages {
            splice.push(done..passage_spans[place[0]].whole.start);
            done = passage_spans[place[0]].whole.end;
            let Some(passage) = stays(&place).then(|| staying.next()).flatten() else { continue };
            let PassageSpan { whole, body } = &passage_spans[passage[0]];
            let (mut start, inside) = (whole.start, |position: usize| position.clamp(body.start, body.end));
            for cut in passage.iter().filter(|&&index| !kept[index]).map(|&index| &paragraphs[index]) {
                splice.push(start..inside(cut.start));
                start = inside(cut.end);
            }
            splice.push(start..whole.end);
        }
        splice.push(done..length);
        splice
    }

    fn push(&mut self, stretch: Span) {
        match self.0.last_mut() {
            _ if stretch.is_empty() => {}
            Some(last) if last.end == stretch.start => last.end = stretch.end,
            _ => self.0.push(stretch),
        }
    }

    /// `items` are tokens or bytes, whichever the spans count.
    pub fn apply<T: Copy>(&self, items: &[T]) -> Vec<T> {
        self.0.iter().flat_map(|stretch| &items[stretch.clone()]).copied().collect()
    }

    /// Where spans lie afterwards. Each goes with its middle token, and is empty if that was left out.
    pub fn spans(&self, spans: &[Span]) -> Vec<Span> {
        let starts = self.0.iter().scan(0, |next, stretch| Some(std::mem::replace(next, *next + stretch.len())));
        let mut moves: Vec<(&Span, usize)> = self.0.iter().zip(starts).collect();
        moves.sort_by_key(|(stretch, _)| stretch.start);
        let moved = |span: &Span| {
            let middle = span.start.midpoint(span.end);
            let found = moves.get(moves.partition_point(|(stretch, _)| stretch.end <= middle));
            let (stretch, start) = found.filter(|(stretch, _)| stretch.contains(&middle))?;
            let place = |position: usize| start + position.clamp(stretch.start, stretch.end) - stretch.start;
            Some(place(span.start)..place(span.end))
        };
        spans.iter().map(|span| moved(span).unwrap_or_default()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_passage_keeps_its_header_and_gap_while_any_of_it_stays() {
        let (first, second) = (PassageSpan { whole: 1..4, body: 2..3 }, PassageSpan { whole: 4..12, body: 5..11 });
        let (paragraphs, passage_spans) = ([1..4, 4..7, 7..9, 9..12], [first, second.clone(), second.clone(), second]);
        let splice = Splice::new(&paragraphs, &passage_spans, &[false, false, true, false], &[0.0; 4], 14);
        assert_eq!(splice.apply(&(0..14).collect::<Vec<_>>()), [0, 4, 7, 8, 11, 12, 13]);
        assert_eq!(splice.spans(&[2..3, 5..7, 7..9, 12..14]), [0..0, 0..0, 2..4, 5..7]);
    }

    #[test]
    fn the_likely_passages_go_last_unless_a_part_of_one_would_stay_behind() {
        let paragraphs = [1..4, 4..7, 7..10, 10..13];
        let splice = |header: usize, gap: usize| {
            let passage_spans =
                paragraphs.clone().map(|whole| PassageSpan { body: whole.start + header..whole.end - gap, whole });
            let splice =
                Splice::new(&paragraphs, &passage_spans, &[true, false, true, true], &[0.3, 0.0, 0.9, 0.2], 14);
            (splice.apply(&(0..14).collect::<Vec<_>>()), splice.spans(&paragraphs))
        };
        assert_eq!(splice(1, 1), (vec![0, 10, 11, 12, 7, 8, 9, 1, 2, 3, 13], vec![7..10, 0..0, 4..7, 1..4]));
        assert_eq!([splice(0, 1).0, splice(1, 0).0], [[0, 1, 2, 3, 7, 8, 9, 10, 11, 12, 13]; 2]);
    }
}
