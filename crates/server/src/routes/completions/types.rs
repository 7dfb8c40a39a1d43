//! The wire types of completions.

use dsas_pipeline::FinishReason;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use crate::protocol::constraints::ConstraintFields;
use crate::protocol::options::CommonFields;

/// A completion request. Unknown fields are ignored, and null means absent.
#[derive(ToSchema)]
#[allow(dead_code)]
pub struct CompletionRequest {
    #[serde(flatten)]
    completion: CompletionFields,
    #[serde(flatten)]
    common: CommonFields,
    #[serde(flatten)]
    constraints: ConstraintFields,
}

#[derive(Deserialize, ToSchema)]
pub struct CompletionFields {
    pub prompt: RawPrompts,
    /// How many alternatives to report for each token.
    #[schema(maximum = 20)]
    pub logprobs: Option<usize>,
    /// Starts the text with the prompt. Not with `logprobs`.
    pub echo: Option<bool>,
}

/// Control tokens in a text are parsed. Token ids are used as they are.
#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a string, a list of token ids, or a list of either")]
pub enum RawPrompts {
    Text(String),
    Tokens(Vec<u32>),
    Texts(Vec<String>),
    TokenLists(Vec<Vec<u32>>),
}

#[derive(Serialize, ToSchema)]
pub struct TextChoice {
    pub index: usize,
    pub text: String,
    pub logprobs: Option<TextLogprobs>,
    pub finish_reason: Option<FinishReason>,
}

#[derive(Default, Serialize, ToSchema)]
pub struct TextLogprobs {
    pub tokens: Vec<String>,
    pub token_logprobs: Vec<f32>,
    #[schema(value_type = Vec<Object>)]
    pub top_logprobs: Vec<Map<String, Value>>,
    pub text_offset: Vec<usize>,
}

impl TextChoice {
    pub fn append(&mut self, part: Self) {
        self.text += &part.text;
        self.finish_reason = part.finish_reason;
        if let Some((all, more)) = self.logprobs.as_mut().zip(part.logprobs) {
            all.tokens.extend(more.tokens);
            all.token_logprobs.extend(more.token_logprobs);
            all.top_logprobs.extend(more.top_logprobs);
            all.text_offset.extend(more.text_offset);
        }
    }
}
