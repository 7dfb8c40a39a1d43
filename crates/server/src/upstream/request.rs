//! A request's body as the upstream gets it.

use dsas_engine::CacheScope;
use dsas_pipeline::SelectionOptions;
use dsas_prompt::{Chat, Message, Role};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::context::RequestContext;
use crate::protocol::body::{JsonBody, UnsupportedField};
use crate::protocol::citations::DocumentLinks;
use crate::protocol::documents::Document;
use crate::protocol::dsas::{DsasOptions, MISPLACED_OPTIONS, convert_documents_and_options};
use crate::protocol::error::ApiError;
use crate::protocol::options::{Delivery, StreamOptions, check_model_name, check_range};

pub struct ForwardedRequest {
    pub body: Map<String, Value>,
    pub delivery: Delivery,
    pub scope: CacheScope,
    /// Whether other callers must not share its cached prefixes.
    pub is_private: bool,
}

/// What a chat with documents is scored from.
pub struct DocumentRequest {
    pub chat: Chat,
    pub options: SelectionOptions,
    pub links: DocumentLinks,
}

/// The fields that this server reads, and then writes again.
#[derive(Deserialize)]
struct RoutingFields {
    model: Option<String>,
    n: Option<usize>,
    stream: Option<bool>,
    stream_options: Option<StreamOptions>,
    cache_salt: Option<String>,
}

#[derive(Deserialize)]
struct ChatFields {
    messages: Vec<Map<String, Value>>,
    documents: Option<Vec<Document>>,
    dsas: Option<DsasOptions>,
}

pub fn parse_forwarded(
    mut body: JsonBody,
    context: &RequestContext,
    unsupported: &[UnsupportedField],
) -> Result<ForwardedRequest, ApiError> {
    body.refuse_unsupported(unsupported)?;
    let fields: RoutingFields = body.take_fields()?;
    check_model_name(fields.model.as_deref(), context.model.get_name())?;
    let settings = &context.app.settings;
    let delivery = Delivery::new(fields.stream, fields.stream_options);
    let mut body = body.into_fields();
    if let Some(choice_count) = check_range("n", fields.n, 1..=settings.limits.choices)? {
        body.insert("n".into(), choice_count.into());
    }
    if let Delivery::Stream { .. } = delivery {
        body.insert("stream".into(), true.into());
        // The metrics need the usage, even if the client does not.
        body.insert("stream_options".into(), json!({"include_usage": true}));
    }
    Ok(ForwardedRequest {
        body,
        delivery,
        scope: context.caller.get_cache_scope(fields.cache_salt.as_deref()),
        is_private: fields.cache_salt.is_some() || settings.api_keys.len() > 1,
    })
}

pub fn parse_chat(
    mut body: JsonBody,
    context: &RequestContext,
) -> Result<(ForwardedRequest, Option<DocumentRequest>), ApiError> {
    let ChatFields { messages, documents, dsas } = body.take_fields()?;
    let mut request = parse_forwarded(body, context, &MISPLACED_OPTIONS)?;
    let (chat, options, links) = convert_documents_and_options(documents, dsas, &context.app.settings, &context.model)?;
    options.validate_external()?;
    let chat = Chat { messages: messages.iter().map(read_message).collect(), ..chat };
    request.body.insert("messages".into(), messages.into_iter().map(Value::Object).collect());
    Ok((request, chat.has_documents().then_some(DocumentRequest { chat, options, links })))
}

/// Its role and its text. The upstream validates the rest.
fn read_message(message: &Map<String, Value>) -> Message {
    let role = match message.get("role").and_then(Value::as_str) {
        Some("system" | "developer") => Role::System,
        Some("user") => Role::User,
        Some("assistant") => Role::Assistant,
        _ => Role::Tool,
    };
    let content = match message.get("content") {
        Some(Value::String(text)) => text.clone(),
        Some(Value::Array(parts)) => {
            parts.iter().filter_map(|part| part["text"].as_str()).collect::<Vec<_>>().join("\n")
        }
        _ => String::new(),
    };
    Message::new(role, content)
}

impl ForwardedRequest {
    /// Replaces a message's text. Its other parts, such as images, follow the text.
    pub fn replace_content(&mut self, message_index: usize, text: String) {
        let content = &mut self.body["messages"][message_index]["content"];
        *content = match content.take() {
            Value::Array(mut parts) => {
                parts.retain(|part| !part["text"].is_string());
                parts.insert(0, json!({"type": "text", "text": text}));
                parts.into()
            }
            _ => text.into(),
        };
    }
}
