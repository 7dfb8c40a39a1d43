//! A chat request's wire types.

use serde::Deserialize;
use serde_json::{Map, Value};
use utoipa::ToSchema;

use crate::protocol::constraints::{ConstraintFields, ResponseFormat};
use crate::protocol::documents::Document;
use crate::protocol::dsas::DsasOptions;
use crate::protocol::options::CommonFields;

/// A chat request. Unknown fields are ignored, and null means absent.
// Never built: each part is taken from the body in turn.
#[derive(ToSchema)]
#[allow(dead_code)]
pub struct ChatRequest {
    #[serde(flatten)]
    chat: ChatFields,
    #[serde(flatten)]
    common: CommonFields,
    #[serde(flatten)]
    constraints: ConstraintFields,
}

#[derive(Deserialize, ToSchema)]
pub struct ChatFields {
    #[schema(min_items = 1)]
    pub messages: Vec<Message>,
    /// What to answer from. They go at the start of the first user turn.
    pub documents: Option<Vec<Document>>,
    pub dsas: Option<DsasOptions>,
    pub logprobs: Option<bool>,
    #[schema(maximum = 20)]
    pub top_logprobs: Option<usize>,
    pub response_format: Option<ResponseFormat>,
    /// OpenAI's function tools.
    #[schema(value_type = Option<Vec<Object>>)]
    pub tools: Option<Vec<Value>>,
    pub tool_choice: Option<ToolChoice>,
    pub parallel_tool_calls: Option<bool>,
    /// `none` turns a thinking model's reasoning off, and any other effort turns it on.
    pub reasoning_effort: Option<ReasoningEffort>,
    /// Variables for the chat template, such as `enable_thinking`.
    #[schema(value_type = Option<Object>)]
    pub chat_template_kwargs: Option<Map<String, Value>>,
}

#[derive(Deserialize, ToSchema)]
pub struct Message {
    pub role: Role,
    pub content: Option<Content>,
    pub reasoning_content: Option<String>,
    pub tool_calls: Option<Vec<PastCall>>,
    pub tool_call_id: Option<String>,
    #[schema(ignore, value_type = Option<Object>)]
    pub function_call: Option<serde::de::IgnoredAny>,
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    System,
    Developer,
    User,
    Assistant,
    Tool,
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a string or a list of text parts; images, audio and files are not supported")]
pub enum Content {
    Text(String),
    /// Joined with line breaks.
    Parts(Vec<TextPart>),
}

#[derive(Deserialize, ToSchema)]
pub struct TextPart {
    #[serde(alias = "refusal")]
    pub text: String,
}

#[derive(Deserialize, ToSchema)]
pub struct PastCall {
    pub id: Option<String>,
    pub function: super::response::FunctionCall,
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected none, auto, required, or an object with `function.name` or `allowed_tools`")]
pub enum ToolChoice {
    Mode(ToolMode),
    Named(NamedTool),
    Allowed { allowed_tools: AllowedTools },
}

#[derive(Clone, Copy, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum ToolMode {
    None,
    Auto,
    Required,
}

#[derive(Deserialize, ToSchema)]
pub struct NamedTool {
    pub function: FunctionName,
}

#[derive(Deserialize, ToSchema)]
pub struct FunctionName {
    pub name: String,
}

#[derive(Deserialize, ToSchema)]
pub struct AllowedTools {
    pub mode: ToolMode,
    pub tools: Vec<NamedTool>,
}

#[derive(PartialEq, Eq, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum ReasoningEffort {
    None,
    Minimal,
    Low,
    Medium,
    High,
    Xhigh,
    Max,
}
