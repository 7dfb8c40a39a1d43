//! What a scorer is asked, and the prefills that answer it.

use std::sync::Arc;
use std::time::Duration;

use dsas_method::focus::AttentionFeatures;
use dsas_method::{Span, Spans};
use dsas_model_runner::{FeatureSet, PAGE_TOKENS, PrefillPlan, Steering, SteeringMode};

use crate::request::CacheScope;

/// Tokens that attend only to each other.
#[derive(Clone)]
pub struct Chunk {
    /// Not empty.
    pub tokens: Arc<[u32]>,
    /// The rotary position of the first token.
    pub first_position: usize,
    /// The first tokens, which the query does not attend to.
    pub masked_count: usize,
    /// The tokens that each of its columns in the features covers.
    pub spans: Vec<Span>,
}

pub struct ScoringRequest {
    pub chunks: Vec<Chunk>,
    /// It attends to every chunk.
    pub query: Vec<u32>,
    /// The rotary position of its first token.
    pub query_position: usize,
    /// The query's tokens whose attention is read, beside that of its last.
    pub question: Span,
    pub top_ks: Vec<usize>,
    pub scope: CacheScope,
}

pub struct ScoringResult {
    /// One for each K, with a column for each span of each chunk.
    pub features: Vec<AttentionFeatures>,
    /// For each chunk.
    pub was_cached: Vec<bool>,
    pub compute_time: Duration,
}

impl Chunk {
    pub fn count_blocks(&self) -> usize {
        self.tokens.len().div_ceil(PAGE_TOKENS)
    }

    pub(super) fn create_plan(&self, layer_count: usize) -> PrefillPlan {
        PrefillPlan {
            tokens: self.tokens.to_vec(),
            boundary: layer_count,
            rope_offset: self.first_position.cast_signed(),
            ..PrefillPlan::default()
        }
    }
}

impl ScoringRequest {
    /// The query's prefill, over the chunks' blocks in turn. The unused end of each chunk's last block is masked.
    pub(super) fn create_plan(&self, layer_count: usize) -> PrefillPlan {
        let mut tokens = Vec::new();
        let mut paragraphs = Vec::new();
        let mut masked = Vec::new();
        for chunk in &self.chunks {
            let start = tokens.len();
            tokens.extend_from_slice(&chunk.tokens);
            tokens.resize(start + chunk.count_blocks() * PAGE_TOKENS, 0);
            paragraphs.extend(chunk.spans.iter().map(|span| start + span.start..start + span.end));
            masked.extend([start..start + chunk.masked_count, start + chunk.tokens.len()..tokens.len()]);
        }
        let query_start = tokens.len();
        tokens.extend(&self.query);
        let question = query_start + self.question.start..query_start + self.question.end;
        let steering = Steering {
            spans: Spans { paragraphs, question, length: tokens.len() },
            mode: SteeringMode::FeaturesOnly,
            features: FeatureSet::PerHead { layer_count, top_ks: self.top_ks.clone() },
            study_top_k: None,
        };
        PrefillPlan {
            tokens,
            steering: Some(Arc::new(steering)),
            cached_token_count: query_start,
            boundary: layer_count,
            rope_offset: self.query_position.cast_signed() - query_start.cast_signed(),
            masked,
            ..PrefillPlan::default()
        }
    }
}
