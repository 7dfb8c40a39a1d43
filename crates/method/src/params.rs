use std::ops::Range;

use serde::Deserialize;

/// The settings of steering. The defaults are the authors', for mode `paper`.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(default)]
pub struct SteeringParams {
    /// α: the strength of the position weight.
    pub alpha: f64,
    /// β: the lowest gate.
    pub beta: f64,
    /// K: how many tokens score a paragraph.
    pub top_k: usize,
    /// The share of the layers, counted from the last, that are steered.
    pub layer_fraction: f64,
    /// Contextual gate weighting: gate the question's and the target's rows.
    pub cgw: bool,
    /// Reciprocal attention suppression: gate between key and irrelevant paragraphs.
    pub ras: bool,
}

impl Default for SteeringParams {
    fn default() -> Self {
        Self { alpha: 1.0, beta: 0.7, top_k: 10, layer_fraction: 0.5, cgw: true, ras: true }
    }
}

/// A parameter outside its range.
#[derive(Debug, PartialEq, Eq)]
pub struct ParamError {
    pub name: &'static str,
    pub expected: &'static str,
}

impl SteeringParams {
    pub fn validate(&self) -> Result<(), ParamError> {
        let rules = [
            ("alpha", "from 0 to 16", (0.0..=16.0).contains(&self.alpha)),
            ("beta", "from 0 to 1", (0.0..=1.0).contains(&self.beta)),
            ("top_k", "at least 1", self.top_k >= 1),
            ("layer_fraction", "from 0 to 1", (0.0..=1.0).contains(&self.layer_fraction)),
        ];
        match rules.into_iter().find(|&(_, _, holds)| !holds) {
            Some((name, expected, _)) => Err(ParamError { name, expected }),
            None => Ok(()),
        }
    }

    /// The steered layers of a model that has `layers`.
    pub fn steered_layers(&self, layers: usize) -> Range<usize> {
        // The nudge keeps 10 × (1 − 0.9) from rounding down to 0.
        (layers as f64 * (1.0 - self.layer_fraction) + 1e-9) as usize..layers
    }
}
