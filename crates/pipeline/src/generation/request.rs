//! What an adapter asks for.

use dsas_engine::{CacheScope, SamplingParams};
use dsas_prompt::{Chat, Constraint};

use crate::selection::SelectionOptions;

pub struct GenerationRequest {
    pub input: GenerationInput,
    pub options: GenerationOptions,
    pub constraint: Constraint,
}

pub enum GenerationInput {
    Chat(Box<Chat>, SelectionOptions),
    /// With no template and no steering.
    Raw(Vec<RawPrompt>),
}

#[derive(Clone)]
pub enum RawPrompt {
    /// Control tokens in it are parsed.
    Text(String),
    Tokens(Vec<u32>),
}

pub struct GenerationOptions {
    pub sampling: SamplingParams,
    pub seed: u64,
    /// For each prompt.
    pub choice_count: usize,
    pub max_tokens: Option<usize>,
    pub stops: Vec<String>,
    pub ignore_eos: bool,
    pub scope: CacheScope,
}
