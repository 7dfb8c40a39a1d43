//! From a chat's JSON to the pipeline's request.

use dsas_pipeline::{GenerationInput, GenerationRequest, PreparedRequest};
use dsas_prompt::{Chat, Constraint, Message, Role, ToolCall};
use serde_json::{Map, Value};

use super::request::{self as wire, ChatFields, Content, ReasoningEffort};
use super::tools::convert_tools;
use crate::context::RequestContext;
use crate::protocol::body::{JsonBody, UnsupportedField};
use crate::protocol::citations::DocumentLinks;
use crate::protocol::constraints::parse_content_format;
use crate::protocol::dsas::{MISPLACED_OPTIONS, convert_documents_and_options};
use crate::protocol::error::ApiError;
use crate::protocol::json::check_json;
use crate::protocol::options::{Delivery, MAX_TOP_LOGPROBS, check_range};

const UNSUPPORTED: [UnsupportedField; 7] = [
    ("functions", "[]", "use `tools`"),
    ("function_call", "\"none\"", "use `tool_choice`"),
    ("modalities", "[\"text\"]", "answers are text only"),
    ("audio", "", "answers are text only"),
    ("verbosity", "\"medium\"", "ask for it in a message"),
    ("web_search_options", "", "send what you found as `documents`"),
    ("moderation", "", ""),
];

/// Template variables that the server sets.
const RESERVED_VARIABLES: [&str; 4] = ["messages", "tools", "documents", "add_generation_prompt"];

pub fn prepare_chat(
    mut body: JsonBody,
    context: &RequestContext,
) -> Result<(PreparedRequest, Delivery, DocumentLinks), ApiError> {
    let (mut options, delivery) = context.take_options(&mut body)?;
    body.refuse_unsupported(&MISPLACED_OPTIONS)?;
    body.refuse_unsupported(&UNSUPPORTED)?;
    let fields: ChatFields = body.take_fields()?;
    let top_logprobs = check_range("top_logprobs", fields.top_logprobs, 0..=MAX_TOP_LOGPROBS)?.unwrap_or(0);
    options.sampling.logprobs = fields.logprobs.unwrap_or(false).then_some(top_logprobs);
    if top_logprobs > 0 && options.sampling.logprobs.is_none() {
        return Err(ApiError::invalid("top_logprobs", "needs `logprobs` to be true"));
    }
    let (chat, selection, links) =
        convert_documents_and_options(fields.documents, fields.dsas, &context.app.settings, &context.model)?;
    let (tools, tool_choice) = convert_tools(fields.tools.unwrap_or_default(), fields.tool_choice)?;
    let chat = Chat {
        messages: convert_messages(fields.messages, context.app.settings.limits.json_values)?,
        tools,
        variables: convert_variables(fields.chat_template_kwargs.unwrap_or_default(), fields.reasoning_effort)?,
        ..chat
    };
    let constraint = Constraint {
        content: parse_content_format(body.take_fields()?, fields.response_format)?,
        tools: chat.tools.clone(),
        tool_choice,
        parallel_calls: fields.parallel_tool_calls.unwrap_or(true),
    };
    let input = GenerationInput::Chat(Box::new(chat), selection);
    Ok((context.model.get_local()?.prepare(GenerationRequest { input, options, constraint })?, delivery, links))
}

fn convert_messages(messages: Vec<wire::Message>, max_value_count: usize) -> Result<Vec<Message>, ApiError> {
    if messages.is_empty() {
        return Err(ApiError::invalid("messages", "must not be empty"));
    }
    if let Some(index) = messages.iter().position(|message| message.function_call.is_some()) {
        return Err(ApiError::invalid(
            format!("messages[{index}].function_call"),
            "is not supported; use `tool_calls`",
        ));
    }
    for (index, message) in messages.iter().enumerate() {
        // The template gets them parsed.
        for call in message.tool_calls.iter().flatten() {
            check_json(call.function.arguments.as_bytes(), max_value_count).map_err(|cause| {
                ApiError::invalid(
                    format!("messages[{index}].tool_calls"),
                    format!("has `arguments` that cannot be read: {cause}"),
                )
            })?;
        }
    }
    let last_user = messages.iter().rposition(|message| matches!(message.role, wire::Role::User));
    let convert = |(index, message): (usize, wire::Message)| {
        let role = match message.role {
            wire::Role::System | wire::Role::Developer => Role::System,
            wire::Role::User => Role::User,
            wire::Role::Assistant => Role::Assistant,
            wire::Role::Tool => Role::Tool,
        };
        let content = match message.content {
            Some(Content::Text(text)) => text,
            Some(Content::Parts(parts)) => parts.into_iter().map(|part| part.text).collect::<Vec<_>>().join("\n"),
            None => String::new(),
        };
        let calls = message.tool_calls.into_iter().flatten().map(|wire::PastCall { id, function }| ToolCall {
            id: id.unwrap_or_default(),
            name: function.name,
            arguments: function.arguments,
        });
        // Thinking models are trained without the reasoning of earlier turns.
        let reasoning = message.reasoning_content.filter(|_| Some(index) > last_user);
        Message { role, content, reasoning, tool_calls: calls.collect(), tool_call_id: message.tool_call_id }
    };
    Ok(messages.into_iter().enumerate().map(convert).collect())
}

fn convert_variables(
    mut variables: Map<String, Value>,
    effort: Option<ReasoningEffort>,
) -> Result<Map<String, Value>, ApiError> {
    variables.retain(|_, value| !value.is_null());
    if let Some(name) = RESERVED_VARIABLES.iter().find(|&&name| variables.contains_key(name)) {
        return Err(ApiError::invalid(format!("chat_template_kwargs.{name}"), "is set by the server"));
    }
    if let Some(effort) = effort {
        variables.entry("enable_thinking").or_insert((effort != ReasoningEffort::None).into());
    }
    Ok(variables)
}
