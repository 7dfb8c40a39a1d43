//! `/v1/chat/completions`, streamed and whole, and its `render`.

mod convert;
mod request;
mod response;
mod tools;

use std::pin::pin;

use axum::Json;
use axum::response::{IntoResponse, Response};
use dsas_method::Span;
use dsas_pipeline::{GenerationEvent, TokenEvent};
use dsas_prompt::Delta;
use futures_util::{TryStreamExt, stream};

use self::convert::prepare_chat;
use self::request::ChatRequest;
pub use self::response::ChunkChoice;
use self::response::{Answer, AnswerDelta, ChatChoice, ChatLogprobs, FunctionCall, Rendered, RenderedSpans, ToolCall};
use crate::context::RequestContext;
use crate::protocol::body::Payload;
use crate::protocol::citations::DocumentLinks;
use crate::protocol::envelope::{Envelope, generate_id};
use crate::protocol::error::{ApiError, ErrorResponse};
use crate::protocol::options::Delivery;
use crate::served::ServedModel;
use crate::sse::{StreamEvent, stream_chunks};
use crate::upstream;

/// Answers a chat, steered by its documents.
#[utoipa::path(post, path = "/v1/chat/completions", tag = "chat", operation_id = "chat", request_body = ChatRequest, responses(
    (status = 200, description = "The answer. With `stream`, each event holds an `Envelope_ChunkChoice`, and `[DONE]` ends them.", content(
        (Envelope<ChatChoice> = "application/json"), (StreamEvent = "text/event-stream"),
    )),
    (status = "default", description = "An error.", body = ErrorResponse),
))]
pub async fn complete(context: RequestContext, mut payload: Payload) -> Result<Response, ApiError> {
    let admission = context.admit(&mut payload)?;
    if let ServedModel::Upstream(model) = context.model.clone() {
        return upstream::forward_chat(context, &model, payload, admission).await;
    }
    let (request, delivery, links) = context.parse(payload, prepare_chat).await?;
    let choice_count = request.options.choice_count;
    let has_logprobs = request.options.sampling.logprobs.is_some();
    let events = context.generate(request, admission).await?;

    if let Delivery::Stream { include_usage } = delivery {
        let envelope = Envelope::new("chatcmpl-", "chat.completion.chunk", context.model.get_name());
        let usage_chunk = include_usage.then(|| envelope.create_chunk(Vec::new()));
        let mut writer = ChunkWriter { envelope, links, call_counts: vec![0; choice_count] };
        let chunks = events.map_ok(move |event| stream::iter(writer.create_chunks(event).into_iter().map(Ok)));
        return Ok(stream_chunks(context, chunks.try_flatten(), usage_chunk));
    }

    let mut envelope = Envelope::new("chatcmpl-", "chat.completion", context.model.get_name());
    let mut answers: Vec<_> = (0..choice_count).map(|_| (AnswerDelta::default(), Vec::new(), None)).collect();
    let mut events = pin!(events);
    while let Some(event) = events.try_next().await? {
        match event {
            GenerationEvent::Prefilled(event) => envelope.dsas = event.report,
            GenerationEvent::Token(event) => {
                let (answer, logprobs, finish_reason) = &mut answers[event.choice];
                answer.extend(event.deltas);
                answer.cited = links.annotate(event.citations);
                logprobs.extend(event.logprobs);
                *finish_reason = event.finish_reason;
            }
        }
    }
    for (index, (answer, logprobs, finish_reason)) in answers.into_iter().enumerate() {
        let AnswerDelta { content, reasoning_content, tool_calls, cited, .. } = answer;
        let content = content.or_else(|| tool_calls.is_empty().then(String::new));
        let logprobs = has_logprobs.then_some(ChatLogprobs { content: logprobs, refusal: None });
        let message = Answer { role: "assistant", content, refusal: None, reasoning_content, tool_calls, cited };
        envelope.choices.push(ChatChoice { index, message, logprobs, finish_reason });
    }
    Ok(Json(Envelope { usage: Some(context.log.get_usage()), ..envelope }).into_response())
}

/// Shows the prompt, tokens and spans of a chat request, without running the model.
#[utoipa::path(post, path = "/v1/chat/completions/render", tag = "chat", request_body = ChatRequest, responses(
    (status = 200, description = "What the model would see.", body = Rendered),
    (status = "default", description = "An error.", body = ErrorResponse),
))]
pub async fn render(context: RequestContext, payload: Payload) -> Result<Json<Rendered>, ApiError> {
    let (request, ..) = context.parse(payload, prepare_chat).await?;
    context.model.get_local()?.compile_grammar(&request).await?;
    let prompt = request.rendered.expect("a chat is rendered");
    let to_pair = |span: Span| [span.start, span.end];
    let paragraphs = prompt.paragraphs.into_iter().map(|paragraph| to_pair(paragraph.tokens)).collect();
    let spans = RenderedSpans { paragraphs, question: prompt.question.map(to_pair) };
    Ok(Json(Rendered { prompt: prompt.text, token_ids: prompt.tokens, spans }))
}

impl AnswerDelta {
    fn extend(&mut self, deltas: Vec<Delta>) {
        for delta in deltas {
            match delta {
                Delta::Content(text) => *self.content.get_or_insert_default() += &text,
                Delta::Reasoning(text) => *self.reasoning_content.get_or_insert_default() += &text,
                Delta::Call(call) => {
                    let function = FunctionCall { name: call.name, arguments: call.arguments };
                    self.tool_calls.push(ToolCall {
                        index: None,
                        id: generate_id("call_"),
                        r#type: "function",
                        function,
                    });
                }
            }
        }
    }
}

struct ChunkWriter {
    envelope: Envelope<ChunkChoice>,
    links: DocumentLinks,
    /// For each choice, the tool calls sent so far.
    call_counts: Vec<usize>,
}

impl ChunkWriter {
    fn create_chunks(&mut self, event: GenerationEvent) -> Vec<Envelope<ChunkChoice>> {
        let create_chunk = |index, delta, logprobs, finish_reason| {
            self.envelope.create_chunk(vec![ChunkChoice { index, delta, logprobs, finish_reason }])
        };
        let mut chunks = Vec::new();
        match event {
            GenerationEvent::Prefilled(event) => {
                for index in 0..self.call_counts.len() {
                    let delta =
                        AnswerDelta { role: Some("assistant"), content: Some(String::new()), ..AnswerDelta::default() };
                    chunks.push(create_chunk(index, delta, None, None));
                }
                chunks[0].dsas = event.report;
            }
            GenerationEvent::Token(TokenEvent { choice, deltas, logprobs, finish_reason, citations }) => {
                if !deltas.is_empty() || !logprobs.is_empty() {
                    let mut delta = AnswerDelta::default();
                    delta.extend(deltas);
                    for call in &mut delta.tool_calls {
                        call.index = Some(self.call_counts[choice]);
                        self.call_counts[choice] += 1;
                    }
                    let logprobs = (!logprobs.is_empty()).then_some(ChatLogprobs { content: logprobs, refusal: None });
                    chunks.push(create_chunk(choice, delta, logprobs, None));
                }
                if citations.is_some() {
                    let delta = AnswerDelta { cited: self.links.annotate(citations), ..AnswerDelta::default() };
                    chunks.push(create_chunk(choice, delta, None, None));
                }
                if finish_reason.is_some() {
                    chunks.push(create_chunk(choice, AnswerDelta::default(), None, finish_reason));
                }
            }
        }
        chunks
    }
}
