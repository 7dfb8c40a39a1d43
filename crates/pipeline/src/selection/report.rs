//! What a response says about its paragraphs.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::options::Mode;

/// What steering did, and what it found.
#[derive(Clone, Deserialize, Serialize, ToSchema)]
pub struct Report {
    pub mode: Mode,
    pub applied: bool,
    /// Why not: `mode_off`, `no_paragraphs`, `no_question`, `single_paragraph`, `no_steered_layers` or `stages_off`;
    /// in `focus` also `two_paragraphs`, `beta_one`, `broad_request`, `no_clear_evidence` or `spread_evidence`.
    pub reason: Option<String>,
    pub alpha: f64,
    pub beta: f64,
    pub top_k: usize,
    /// The name of the model that gave the scores.
    #[serde(default)]
    pub scorer: String,
    /// In request order.
    pub paragraphs: Vec<ParagraphReport>,
    /// Only with `explain`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub layers: Option<Vec<LayerReport>>,
    /// Only with `attention`, and not when `focus` has left paragraphs out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub attention: Option<AttentionReport>,
}

/// Attention after any steering and the softmax. Each inner list has one value a paragraph.
#[derive(Clone, Deserialize, Serialize, ToSchema)]
pub struct AttentionReport {
    /// For each layer: the K largest weights from a row of the question, summed over the heads.
    pub question: Vec<Vec<f32>>,
    /// The same from the prompt's final token.
    pub target: Vec<Vec<f32>>,
    /// For each paragraph: the mean share that its last 64 rows give, in the last half of the layers.
    pub paragraphs: Vec<Vec<f32>>,
}

#[derive(Clone, Deserialize, Serialize, ToSchema)]
pub struct ParagraphReport {
    /// The document's index in the request.
    pub document: usize,
    pub id: Option<String>,
    /// Half-open offsets into the document's text, in Unicode code points.
    pub start: usize,
    pub end: usize,
    /// From 0 to 1: how likely the answer needs it or, if the model has no profile, its share of the question's attention.
    pub score: f64,
    /// The mean over the steered layers.
    pub gate: f64,
    /// Whether `focus` found it irrelevant.
    pub set_aside: bool,
}

/// One steered layer. Each list has one value a paragraph.
#[derive(Clone, Deserialize, Serialize, ToSchema)]
pub struct LayerReport {
    pub layer: usize,
    /// In `focus`, the scores.
    pub flows: Vec<f64>,
    pub gates: Vec<f64>,
    pub key: Vec<bool>,
}
