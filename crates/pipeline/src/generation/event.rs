//! What an adapter receives.

use std::time::Instant;

use dsas_prompt::Delta;
use serde::Serialize;
use utoipa::ToSchema;

use crate::attribution::Citation;
use crate::selection::{Report, ScorerUsage};

pub enum GenerationEvent {
    /// Once for each prompt, before its tokens.
    Prefilled(PromptEvent),
    Token(TokenEvent),
}

pub struct PromptEvent {
    pub prefill_start: Instant,
    pub token_count: usize,
    pub cached_token_count: usize,
    pub scorer_usage: ScorerUsage,
    /// For a chat with documents.
    pub report: Option<Report>,
}

/// What one token added to a choice.
pub struct TokenEvent {
    /// Counted over all of the request's prompts.
    pub choice: usize,
    pub deltas: Vec<Delta>,
    pub logprobs: Vec<ChosenToken>,
    pub finish_reason: Option<FinishReason>,
    /// With the finish reason, if they were requested.
    pub citations: Option<Vec<Citation>>,
}

#[derive(Clone, Copy, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum FinishReason {
    Stop,
    Length,
    ToolCalls,
}

#[derive(Serialize, ToSchema)]
pub struct ChosenToken {
    #[serde(flatten)]
    pub chosen: TokenLogprob,
    pub top_logprobs: Vec<TokenLogprob>,
}

#[derive(Serialize, ToSchema)]
pub struct TokenLogprob {
    pub token: String,
    /// The model's own, before temperature, penalties or a grammar.
    pub logprob: f32,
    #[schema(value_type = Vec<u32>)]
    pub bytes: Vec<u8>,
}
