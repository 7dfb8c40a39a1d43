//! What to read from a prompt's attention, how to steer it, and what comes back.

mod probes;

use std::ops::Range;

use dsas_method::focus::AttentionFeatures;
use dsas_method::{Spans, SteeringParams};

pub(crate) use self::probes::{ProbeState, ProbedLayer};

/// For a prompt with paragraphs.
pub struct Steering {
    pub spans: Spans,
    pub mode: SteeringMode,
    pub features: FeatureSet,
    /// K for an [`AttentionStudy`], if one is requested.
    pub study_top_k: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SteeringMode {
    /// Prefill ends once the features are complete, and nothing is generated.
    FeaturesOnly,
    Plain,
    /// Each steered layer computes gates from its own flows.
    Paper(SteeringParams),
    /// Prefill pauses once the features are complete. The caller may then give gates of at least β, if that is above 0.
    Deferred(SteeringParams),
}

pub enum FeatureSet {
    /// One line: each paragraph's attention from the question, summed over the heads of the last half of the layers.
    QuestionAttention,
    /// One [`AttentionFeatures`] for each K, with a line for each head of the first `layer_count` layers.
    PerHead { layer_count: usize, top_ks: Vec<usize> },
}

/// What runs in a layer after every key is stored, and before any row attends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Probe {
    Features,
    /// Also a study's flows, which depend on the gates.
    Gates,
    /// For a study: the attention from this paragraph to the others.
    Paragraph(usize),
}

/// The layers that citations, studies and profile-free scores read.
pub(crate) fn get_late_layers(layer_count: usize) -> Range<usize> {
    layer_count / 2..layer_count
}

impl Steering {
    pub fn get_feature_layers(&self, layer_count: usize) -> Range<usize> {
        match self.features {
            FeatureSet::QuestionAttention => get_late_layers(layer_count),
            FeatureSet::PerHead { layer_count, .. } => 0..layer_count,
        }
    }

    /// The probes of a layer, in order.
    pub fn list_probes(&self, layer: usize, layer_count: usize) -> impl Iterator<Item = Probe> {
        let reads_features = self.get_feature_layers(layer_count).contains(&layer);
        let is_studied = self.study_top_k.is_some() && get_late_layers(layer_count).contains(&layer);
        let paragraphs = (0..if is_studied { self.spans.paragraphs.len() } else { 0 }).map(Probe::Paragraph);
        reads_features.then_some(Probe::Features).into_iter().chain([Probe::Gates]).chain(paragraphs)
    }

    /// The first layer in which the paragraphs' rows may depend on the question or be skipped, or else `layer_count`.
    pub fn get_boundary(&self, layer_count: usize) -> usize {
        match (self.mode, &self.features) {
            (SteeringMode::Paper(params), _) if self.steers_paragraphs() => params.steered_layers(layer_count).start,
            (SteeringMode::FeaturesOnly | SteeringMode::Deferred(_), FeatureSet::PerHead { layer_count, .. }) => {
                layer_count - 1
            }
            _ => layer_count,
        }
    }

    /// Whether a paragraph's rows may differ from those of a plain prefill.
    pub fn steers_paragraphs(&self) -> bool {
        match self.mode {
            SteeringMode::Paper(params) => params.ras && params.beta < 1.0 && self.spans.paragraphs.len() > 1,
            SteeringMode::Deferred(params) => params.ras && params.beta > 0.0,
            SteeringMode::FeaturesOnly | SteeringMode::Plain => false,
        }
    }
}

/// What a prefill read from its attention.
#[derive(Clone, Debug, Default)]
pub struct Evidence {
    /// As [`FeatureSet`] describes. Empty if they were already returned at a pause.
    pub features: Vec<AttentionFeatures>,
    pub layers: Vec<LayerGates>,
    pub study: Option<AttentionStudy>,
}

#[derive(Clone, Debug)]
pub struct LayerGates {
    pub layer: usize,
    /// Zeros where the caller gave the gates.
    pub flows: Vec<f64>,
    pub gates: Vec<f64>,
}

/// Attention after any steering and the softmax.
#[derive(Clone, Debug)]
pub struct AttentionStudy {
    /// By layer and paragraph: the K largest weights from a question's row, summed over the heads.
    pub question: Vec<Vec<f32>>,
    /// The same from the target's row.
    pub target: Vec<Vec<f32>>,
    /// From each paragraph's last rows to each paragraph: a head's mean share in the last half of the layers.
    pub paragraphs: Vec<Vec<f32>>,
}
