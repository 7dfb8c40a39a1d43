use serde::{Deserialize, Serialize};

use super::logistic::{Logistic, compute_probabilities, sigmoid};
use super::sets::Sets;
use super::{Assessment, AttentionFeatures, LexicalFeatures};

/// What one model's attention says about evidence. This is the content of a profile's file.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Profile {
    pub version: u32,
    pub model: Identity,
    /// The data that it was fitted on, with its credit.
    pub fitted_on: String,
    /// The F1 of `focus` over `off`, as `dsas eval` measured it. `focus` is the default only where this is above 0.
    pub gain: Option<f64>,
    /// How many layers, from the first, are read.
    pub layers: usize,
    /// Whether it is a scorer's: fitted on paragraphs that were encoded independently, and not on one prompt.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub scorer: bool,
    pub weights: Weights,
}

/// Tells one model from another, whatever its name, file format or quantisation.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Identity {
    /// Only for messages.
    pub name: String,
    pub layers: usize,
    pub heads: usize,
    /// A digest of the norms' weights, which quantisation leaves alone and further training does not.
    pub fingerprint: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Weights {
    /// From a paragraph's prominences to its logit.
    pub(super) heads: Logistic,
    /// From those logits and the lexical features to a set's chance of being the evidence.
    pub(super) sets: Logistic,
    /// From the lines' spreads to the request's breadth.
    pub(super) breadth: Logistic,
}

impl Profile {
    pub const VERSION: u32 = 1;
    /// The K that profiles are fitted with.
    pub const TOP_K: usize = 10;

    /// The K of each read-out that [`Weights::assess`] needs.
    pub fn list_top_ks(top_k: usize) -> Vec<usize> {
        if top_k == Self::TOP_K { vec![top_k] } else { vec![top_k, Self::TOP_K] }
    }

    /// A profile that reads `layers` and knows nothing yet.
    pub fn blank(model: Identity, layers: usize) -> Self {
        let [heads, sets, breadth] = Weights::widths(layers, model.heads).map(Logistic::zero);
        let weights = Weights { heads, sets, breadth };
        Self { version: Self::VERSION, model, fitted_on: String::new(), gain: None, layers, scorer: false, weights }
    }

    /// Fails with what is wrong, unless this is a whole profile of `model`.
    pub fn check(&self, model: &Identity) -> Result<(), String> {
        let Weights { heads, sets, breadth } = &self.weights;
        let shape = |model: &Identity| (model.layers, model.heads, model.fingerprint.clone());
        let is_finite = |part: &Logistic| part.weights.iter().chain([&part.bias]).all(|weight| weight.abs() < 1e9);
        if shape(&self.model) != shape(model) {
            Err(format!("it was fitted for {:.200?}, whose weights are not those of {}", self.model.name, model.name))
        } else if !(1..=model.layers).contains(&self.layers)
            || [heads, sets, breadth].map(|part| part.weights.len()) != Weights::widths(self.layers, model.heads)
            || ![heads, sets, breadth].into_iter().all(is_finite)
        {
            Err(format!("its weights do not fit a read-out of {} layers", self.layers))
        } else {
            Ok(())
        }
    }
}

impl Weights {
    fn widths(layers: usize, heads: usize) -> [usize; 3] {
        let lines = 2 * layers * heads;
        [lines, Sets::FEATURES, 2 * lines]
    }

    /// `usual` is the read-out at [`Profile::TOP_K`], so that a request's K cannot weaken the guard on its breadth.
    pub fn assess(
        &self,
        attention_features: &AttentionFeatures,
        usual: &AttentionFeatures,
        lexical_features: &LexicalFeatures,
    ) -> Assessment {
        let logits = self.heads.logits(&attention_features.prominences());
        let (sets, breadth) =
            (Sets::new(&logits, lexical_features), f64::from(sigmoid(self.breadth.logit(&usual.spreads()))));
        let by_heads: Vec<f64> = logits.iter().map(|&logit| sigmoid(logit).into()).collect();
        let probabilities = compute_probabilities(&self.sets.logits(&sets.rows));
        let by_sets = sets.by_paragraph(&probabilities, logits.len());
        // As far as the request is broad, or no set fits it, the heads decide.
        let loose = 1.0 - (1.0 - breadth) * probabilities.iter().sum::<f64>();
        // Paragraphs that repeat each other split their sets' chance, so heads that are sure put a floor under it.
        let score =
            |(sets, heads): (&f64, &f64)| ((1.0 - breadth) * sets + loose * heads).max(heads.powi(3)).clamp(0.0, 1.0);
        let scores = by_sets.iter().zip(&by_heads).map(score);
        Assessment::new(scores.collect(), by_heads, breadth, lexical_features)
    }
}
