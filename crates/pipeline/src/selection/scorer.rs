//! From a prefill's attention features to one score for each paragraph.

use std::sync::Arc;

use dsas_engine::{CacheScope, PrefillResult, QueuePermit, Request};
use dsas_method::focus::{Assessment, AttentionFeatures, LexicalFeatures, Profile};
use dsas_model_runner::{FeatureSet, Steering, SteeringMode};
use dsas_prompt::{Document, Prompt, ScoringInput};

use crate::error::PipelineError;
use crate::model::LoadedModel;

pub enum ParagraphScorer {
    /// Each paragraph's share of the question's attention.
    AttentionShare,
    Profile {
        profile: Arc<Profile>,
        lexical_features: LexicalFeatures,
        top_k: usize,
    },
    /// A scorer model runs before the prefill, which reads no features.
    Separate(Arc<ScoringInput>),
}

impl ParagraphScorer {
    /// By the attention of `model` itself.
    pub fn from_model(model: &LoadedModel, prompt: &Prompt, documents: &[Document], top_k: usize) -> Self {
        match model.profile.clone() {
            Some(profile) if !prompt.paragraphs.is_empty() => {
                Self::Profile { profile, lexical_features: prompt.lexical_features(documents), top_k }
            }
            _ => Self::AttentionShare,
        }
    }

    pub fn get_feature_set(&self) -> FeatureSet {
        let Self::Profile { profile, top_k, .. } = self else { return FeatureSet::QuestionAttention };
        FeatureSet::PerHead { layer_count: profile.layers, top_ks: Profile::list_top_ks(*top_k) }
    }

    /// `None` without a profile.
    pub fn assess(&self, features: &[AttentionFeatures]) -> Option<Assessment> {
        let Self::Profile { profile, lexical_features, .. } = self else { return None };
        Some(profile.weights.assess(features.first()?, features.last()?, lexical_features))
    }

    pub fn compute_scores(&self, features: &[AttentionFeatures]) -> Vec<f64> {
        if let Some(assessment) = self.assess(features) {
            return assessment.scores;
        }
        let shares = || features.iter().flat_map(|features| &features.shares).map(|&share| f64::from(share));
        // The total is 0 when a sliding window hides every paragraph.
        let total = shares().sum::<f64>().max(f64::MIN_POSITIVE);
        shares().map(|share| share / total).collect()
    }
}

impl LoadedModel {
    /// Prefills `prompt` only until `features` are complete, and generates nothing.
    pub async fn read_features(
        &self,
        prompt: &Prompt,
        features: FeatureSet,
        permit: QueuePermit,
        scope: CacheScope,
    ) -> Result<PrefillResult, PipelineError> {
        let spans = prompt.spans().ok_or_else(|| PipelineError::invalid("documents", "hold no text"))?;
        let steering = Steering { spans, mode: SteeringMode::FeaturesOnly, features, study_top_k: None };
        let mut events = self.engine.submit(permit, Request::new(prompt.tokens.clone(), Some(steering), scope))?;
        events.wait_for_prefill().await.map_err(|failure| PipelineError::from_failure(failure, "query"))
    }
}
