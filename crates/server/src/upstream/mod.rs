//! Paragraphs are selected here, and another OpenAI-compatible server generates the answer.
//!
//! Bodies pass through as JSON, so fields that this server does not know reach the other side unchanged.

mod client;
mod events;
mod relay;
mod request;

use std::sync::Arc;

use axum::response::Response;
use dsas_engine::Queue;
use dsas_pipeline::{Scorer, ScorerSession};

pub use self::client::{UpstreamClient, create_client_builder};
pub use self::events::EventReader;
use self::relay::{Citer, Relay};
use self::request::{parse_chat, parse_forwarded};
use crate::context::{Admission, RequestContext};
use crate::protocol::body::{Payload, UnsupportedField};
use crate::protocol::error::ApiError;

pub struct UpstreamModel {
    /// The name that clients use.
    pub name: String,
    pub client: UpstreamClient,
    pub scorer: Arc<Scorer>,
    /// It bounds the requests that wait for the scorer.
    pub queue: Queue,
    /// The most tokens in a chat with documents, by the scorer's count.
    pub max_tokens: usize,
}

pub async fn forward_chat(
    context: RequestContext,
    model: &UpstreamModel,
    payload: Payload,
    Admission { mut queue_permit, memory_permit: _memory_permit }: Admission,
) -> Result<Response, ApiError> {
    let (mut request, documents) = context.parse(payload, parse_chat).await?;
    let mut relay = Relay::new(&context, documents.as_ref().map(|documents| documents.options.mode));
    if let Some(documents) = documents {
        let links = documents.chat.citations.then_some(documents.links);
        let mut session = ScorerSession::new(&model.scorer, &mut queue_permit, request.scope);
        let mut selection = session.select(documents.chat, documents.options, model.max_tokens).await?;
        context.log.metrics.count_scorer_tokens(session.usage);
        if let Some((index, content)) = selection.message.take() {
            request.replace_content(index, content);
        }
        relay.report = Some(selection.report.clone());
        relay.citer = links.map(|links| Citer {
            scorer: model.scorer.clone(),
            permit: queue_permit.share(),
            scope: request.scope,
            selection: Arc::new(selection),
            links,
        });
        queue_permit.record_prefill();
    } else {
        drop(queue_permit);
    }
    relay.respond(context, &model.client, "chat/completions", request).await
}

pub async fn forward_completion(
    context: RequestContext,
    model: &UpstreamModel,
    payload: Payload,
    Admission { queue_permit, memory_permit: _memory_permit }: Admission,
    unsupported: &'static [UnsupportedField],
) -> Result<Response, ApiError> {
    let request = context.parse(payload, |body, context| parse_forwarded(body, context, unsupported)).await?;
    drop(queue_permit);
    Relay::new(&context, None).respond(context, &model.client, "completions", request).await
}
