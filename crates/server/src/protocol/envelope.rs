//! The fields around a response's choices.

use std::time::SystemTime;

use dsas_pipeline::Report;
use serde::Serialize;
use utoipa::ToSchema;

/// A whole response, or one chunk of a stream.
#[derive(Serialize, ToSchema)]
pub struct Envelope<Choice> {
    pub id: String,
    pub object: &'static str,
    pub created: u64,
    pub model: String,
    pub choices: Vec<Choice>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub usage: Option<Usage>,
    /// Present when a chat had documents. In a stream, only the first chunk has it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dsas: Option<Report>,
}

#[derive(Clone, Copy, Default, Serialize, ToSchema)]
pub struct Usage {
    pub prompt_tokens: usize,
    pub completion_tokens: usize,
    pub total_tokens: usize,
    pub prompt_tokens_details: PromptDetails,
}

#[derive(Clone, Copy, Default, Serialize, ToSchema)]
pub struct PromptDetails {
    /// Tokens reused in any layer.
    pub cached_tokens: usize,
}

impl<Choice> Envelope<Choice> {
    /// With a new id, and no choices.
    pub fn new(id_prefix: &str, object: &'static str, model: &str) -> Self {
        let id = generate_id(id_prefix);
        Self { id, object, created: get_unix_time(), model: model.into(), choices: Vec::new(), usage: None, dsas: None }
    }

    /// Another chunk of the same stream.
    pub fn create_chunk(&self, choices: Vec<Choice>) -> Self {
        Self { id: self.id.clone(), model: self.model.clone(), choices, usage: None, dsas: None, ..*self }
    }
}

pub fn generate_id(prefix: &str) -> String {
    format!("{prefix}{:024x}", rand::random::<u128>() >> 32)
}

pub fn get_unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}
