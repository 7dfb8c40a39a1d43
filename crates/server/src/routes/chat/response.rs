//! A chat response's wire types.

use dsas_pipeline::{ChosenToken, FinishReason};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::protocol::citations::Cited;

#[derive(Serialize, ToSchema)]
pub struct ChatChoice {
    pub index: usize,
    pub message: Answer,
    pub logprobs: Option<ChatLogprobs>,
    pub finish_reason: Option<FinishReason>,
}

#[derive(Serialize, ToSchema)]
pub struct Answer {
    pub role: &'static str,
    /// Null when there are only tool calls.
    pub content: Option<String>,
    pub refusal: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reasoning_content: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tool_calls: Vec<ToolCall>,
    #[serde(flatten)]
    pub cited: Cited,
}

#[derive(Serialize, ToSchema)]
pub struct ChunkChoice {
    pub index: usize,
    pub delta: AnswerDelta,
    pub logprobs: Option<ChatLogprobs>,
    pub finish_reason: Option<FinishReason>,
}

#[derive(Default, Serialize, ToSchema)]
pub struct AnswerDelta {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub role: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub content: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reasoning_content: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tool_calls: Vec<ToolCall>,
    #[serde(flatten)]
    pub cited: Cited,
}

#[derive(Serialize, ToSchema)]
pub struct ToolCall {
    /// Only in a stream, where each call comes whole.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub index: Option<usize>,
    pub id: String,
    pub r#type: &'static str,
    pub function: FunctionCall,
}

#[derive(Deserialize, Serialize, ToSchema)]
pub struct FunctionCall {
    pub name: String,
    /// JSON text.
    pub arguments: String,
}

#[derive(Serialize, ToSchema)]
pub struct ChatLogprobs {
    pub content: Vec<ChosenToken>,
    pub refusal: Option<Vec<ChosenToken>>,
}

/// What the model would see.
#[derive(Serialize, ToSchema)]
pub struct Rendered {
    pub prompt: String,
    pub token_ids: Vec<u32>,
    pub spans: RenderedSpans,
}

/// Half-open token positions.
#[derive(Serialize, ToSchema)]
pub struct RenderedSpans {
    pub paragraphs: Vec<[usize; 2]>,
    /// Null without paragraphs, or without a question after them.
    pub question: Option<[usize; 2]>,
}
