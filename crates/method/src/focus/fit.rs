//! Fits a profile's weights to labelled requests.

use itertools::izip;

use super::logistic::{Choice, Logistic};
use super::sets::{LARGEST_SET, Sets};
use super::{Assessment, AttentionFeatures, LexicalFeatures, Weights};

const FOLDS: usize = 5;
const HEADS_PENALTY: f32 = 100.0;
const SETS_PENALTY: f32 = 1.0;
const BREADTH_PENALTY: f32 = 10.0;

pub struct Example {
    /// Examples with the same documents have the same group, and are held out together.
    pub group: usize,
    pub attention_features: AttentionFeatures,
    pub lexical_features: LexicalFeatures,
    pub supporting: Vec<bool>,
    /// Whether the request must keep every paragraph.
    pub broad: bool,
}

pub struct Fitted {
    pub weights: Weights,
    /// For each example, what weights that were fitted without its group make of it.
    pub held_out: Vec<Assessment>,
}

/// `None` unless every fold leaves a request that needs some of its paragraphs, and no more than a set holds.
pub fn fit(examples: &[Example]) -> Option<Fitted> {
    let tells_apart = |example: &Example| example.supporting.contains(&true) && example.supporting.contains(&false);

    let prominences: Vec<_> = examples.iter().map(|example| example.attention_features.prominences()).collect();
    let heads = Folds::fit(examples, HEADS_PENALTY, |index, example| {
        let labelled = prominences[index].iter().zip(&example.supporting).filter(|_| tells_apart(example));
        labelled.map(|(row, &needed)| Choice::yes_or_no(row, needed)).collect()
    })?;
    // Held-out logits are as unsure as those of a new request, so the lexical features get the weight that they deserve.
    let logits: Vec<_> =
        examples.iter().zip(&prominences).map(|(example, rows)| heads.without(example).logits(rows)).collect();
    let offered: Vec<_> =
        examples.iter().zip(&logits).map(|(example, logits)| Sets::new(logits, &example.lexical_features)).collect();
    let sets = Folds::fit(examples, SETS_PENALTY, |index, example| {
        let choice = Choice { rows: &offered[index].rows, right: offered[index].position(&example.supporting) };
        // Labels on whole documents do not say which few of many paragraphs are the evidence.
        let is_small = example.supporting.iter().filter(|&&needed| needed).count() <= LARGEST_SET;
        (tells_apart(example) && is_small && !example.broad).then_some(choice).into_iter().collect()
    })?;
    let spreads: Vec<_> = examples.iter().map(|example| example.attention_features.spreads()).collect();
    let breadth = Folds::fit(examples, BREADTH_PENALTY, |index, example| {
        vec![Choice::yes_or_no(&spreads[index], example.broad)]
    })?;

    let weights = izip!(heads.0, sets.0, breadth.0).map(|(heads, sets, breadth)| Weights { heads, sets, breadth });
    let mut weights: Vec<_> = weights.collect();
    let assess = |Example { group, attention_features, lexical_features, .. }: &Example| {
        weights[group % FOLDS].assess(attention_features, attention_features, lexical_features)
    };
    let held_out = examples.iter().map(assess).collect();
    Some(Fitted { weights: weights.pop()?, held_out })
}

/// A regression without each fold, and last one on all the examples.
struct Folds(Vec<Logistic>);

impl Folds {
    fn fit<'a>(
        examples: &'a [Example],
        penalty: f32,
        teach: impl Fn(usize, &'a Example) -> Vec<Choice<'a>>,
    ) -> Option<Self> {
        let without = |fold: usize| {
            let teachers = examples.iter().enumerate().filter(|(_, example)| example.group % FOLDS != fold);
            let choices: Vec<_> = teachers.flat_map(|(index, example)| teach(index, example)).collect();
            (!choices.is_empty()).then(|| Logistic::fit(&choices, penalty))
        };
        (0..=FOLDS).map(without).collect::<Option<_>>().map(Self)
    }

    fn without(&self, example: &Example) -> &Logistic {
        &self.0[example.group % FOLDS]
    }
}
