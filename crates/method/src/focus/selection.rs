use super::LexicalFeatures;
use crate::gates::position_weights;
use crate::{Spans, ranking};

/// A question that names one paragraph often needs a second, which it does not name.
pub(super) const ALWAYS_KEPT: usize = 2;
/// Words can mislead, so one paragraph in this many is kept on the heads' advice alone.
const KEPT_BY_HEADS: usize = 10;
/// Missing a needed paragraph costs far more than keeping a needless one.
const KEEP_ABOVE: f64 = 0.1;
/// The paragraph that the best one points to is kept, whatever its score.
const TIED_ABOVE: f32 = 0.4;
const BROAD_ABOVE: f64 = 0.15;
pub(super) const SURE_ABOVE: f64 = 0.5;

/// What a profile makes of a request.
#[derive(Clone, Debug)]
pub struct Assessment {
    /// For each paragraph, the probability that the answer needs it.
    pub scores: Vec<f64>,
    /// The probability that the request needs many paragraphs, or that none answers it.
    breadth: f64,
    /// The same as the scores, by attention alone.
    by_heads: Vec<f64>,
    /// The paragraphs that words alone vouch for.
    by_words: Vec<usize>,
}

/// Why every paragraph is kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FallbackReason {
    BroadRequest,
    NoClearEvidence,
    SpreadEvidence,
}

#[derive(Clone, Debug)]
pub struct Selection {
    pub kept: Vec<bool>,
    pub fallback_reason: Option<FallbackReason>,
}

impl Assessment {
    pub(super) fn new(scores: Vec<f64>, by_heads: Vec<f64>, breadth: f64, lexical_features: &LexicalFeatures) -> Self {
        let ties = lexical_features.ties(ranking(&scores)[0]);
        let mut by_words: Vec<usize> = (0..ties.len()).filter(|&index| ties[index] > TIED_ABOVE).collect();
        // Large sets are rare or not on offer, so a question that names many paragraphs leaves some with low scores.
        let named: Vec<usize> = (0..ties.len()).filter(|&index| lexical_features.is_asked_for(index)).collect();
        if named.len() > ALWAYS_KEPT {
            by_words.extend(named);
        }
        Self { scores, breadth, by_heads, by_words }
    }

    /// `alpha` is the strength of the position weight, which multiplies a paragraph's odds of being kept.
    pub fn select(&self, spans: &Spans, alpha: f64) -> Selection {
        let (scores, order) = (&self.scores, ranking(&self.scores));
        let odds = |probability: f64| probability / (1.0 - probability);
        let weighted = scores.iter().zip(position_weights(scores, spans, alpha));
        let mut kept: Vec<bool> = weighted.map(|(&score, weight)| odds(score) * weight > odds(KEEP_ABOVE)).collect();
        let advised = ranking(&self.by_heads).into_iter().take(kept.len().div_ceil(KEPT_BY_HEADS));
        order
            .iter()
            .copied()
            .take(ALWAYS_KEPT)
            .chain(advised)
            .chain(self.by_words.iter().copied())
            .for_each(|index| kept[index] = true);

        let count = kept.iter().filter(|&&kept| kept).count();
        let fallback_reasons = [
            (FallbackReason::BroadRequest, self.breadth > BROAD_ABOVE),
            (
                FallbackReason::NoClearEvidence,
                scores[order[0]] < SURE_ABOVE || (self.breadth + scores.iter().sum::<f64>()).is_nan(),
            ),
            (FallbackReason::SpreadEvidence, 3 * count > 2 * kept.len()),
        ];
        let fallback_reason =
            fallback_reasons.into_iter().find(|&(_, holds)| holds).map(|(fallback_reason, _)| fallback_reason);
        Selection { kept: kept.into_iter().map(|kept| kept || fallback_reason.is_some()).collect(), fallback_reason }
    }
}

impl Selection {
    pub fn sets_aside(&self) -> bool {
        self.kept.contains(&false)
    }

    /// 1 for a paragraph that is kept, and `beta` for the others.
    pub fn gates(&self, beta: f64) -> Vec<f64> {
        self.kept.iter().map(|&kept| if kept { 1.0 } else { beta }).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::focus::Text;
    use crate::focus::logistic::sigmoid;

    fn select(logits: [f32; 6], breadth: f32, alpha: f64) -> (Vec<usize>, Option<FallbackReason>) {
        let by_heads = [0.1, 0.1, 0.1, 0.1, 0.1, 0.3];
        let chance = |logit| f64::from(sigmoid(logit));
        let spans = Spans { paragraphs: (0..6).map(|index| index..index + 1).collect(), question: 6..7, length: 7 };
        let lexical_features =
            LexicalFeatures::new("", &["a", "b", "c", "d", "X 1", "X 1"].map(|body| Text { title: None, body }));
        let Selection { kept, fallback_reason } =
            Assessment::new(logits.map(chance).into(), by_heads.into(), chance(breadth), &lexical_features)
                .select(&spans, alpha);
        ((0..6).filter(|&index| kept[index]).collect(), fallback_reason)
    }

    #[test]
    fn the_best_two_and_the_heads_favourite_are_kept_and_alpha_lifts_the_next() {
        let logits = [4.0, -2.5, -9.0, -3.0, -9.0, -9.0];
        assert_eq!(select(logits, -9.0, 0.0), (vec![0, 1, 5], None));
        assert_eq!(select(logits, -9.0, 16.0), (vec![0, 1, 3, 5], None));
    }

    #[test]
    fn what_the_best_paragraph_points_to_is_kept() {
        assert_eq!(select([-3.0, -9.0, -9.0, -9.0, -9.0, 4.0], -9.0, 0.0), (vec![0, 4, 5], None));
    }

    #[test]
    fn a_question_that_names_many_keeps_them_all() {
        let bodies = ["A", "B", "C", "D", "E", "we sell F", "G", "we sell H", "I"];
        let spans = Spans { paragraphs: (0..9).map(|index| index..index + 1).collect(), question: 9..10, length: 10 };
        let lexical_features =
            LexicalFeatures::new("Compare A, B, D, F and H.", &bodies.map(|body| Text { title: None, body }));
        let scores = [vec![0.9; 2], vec![0.0; 7]].concat();
        let kept = Assessment::new(scores.clone(), scores, 0.0, &lexical_features).select(&spans, 1.0).kept;
        assert_eq!((0..9).filter(|&index| kept[index]).collect::<Vec<_>>(), [0, 1, 3, 5, 7]);
    }

    #[test]
    fn any_doubt_keeps_everything() {
        let all = |fallback_reason| ((0..6).collect(), Some(fallback_reason));
        assert_eq!(select([4.0, -9.0, -9.0, -9.0, -9.0, -9.0], -1.0, 1.0), all(FallbackReason::BroadRequest));
        assert_eq!(select([-1.0, -9.0, -9.0, -9.0, -9.0, -9.0], -9.0, 1.0), all(FallbackReason::NoClearEvidence));
        assert_eq!(select([4.0, 0.0, 0.0, 0.0, -9.0, -9.0], -9.0, 1.0), all(FallbackReason::SpreadEvidence));
    }
}
