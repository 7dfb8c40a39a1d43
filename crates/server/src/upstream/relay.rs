//! The upstream's response on its way to the client, with the report and the citations added.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use dsas_engine::{CacheScope, QueuePermit};
use dsas_pipeline::{ExternalSelection, Mode, Report, Scorer, ScorerSession};
use futures_util::{TryStreamExt, stream};
use serde_json::{Value, json};

use super::client::{UpstreamClient, create_bad_gateway};
use super::events::EventReader;
use super::request::ForwardedRequest;
use crate::context::RequestContext;
use crate::protocol::citations::DocumentLinks;
use crate::protocol::error::ApiError;
use crate::protocol::options::Delivery;
use crate::sse::stream_until_done;
use crate::telemetry::observer::GenerationObserver;
use crate::telemetry::request_log::RequestLog;

/// Cites finished answers.
pub struct Citer {
    pub scorer: Arc<Scorer>,
    pub permit: QueuePermit,
    pub scope: CacheScope,
    pub selection: Arc<ExternalSelection>,
    pub links: DocumentLinks,
}

pub struct Relay {
    /// Until it is sent.
    pub report: Option<Report>,
    pub citer: Option<Citer>,
    model_name: String,
    log: Arc<RequestLog>,
    /// It sees the response as one choice.
    observer: GenerationObserver,
    /// Until the first token.
    started: Option<Instant>,
    /// Each chunk may repeat the counts so far, so only the last are recorded.
    usage: Value,
    /// By choice: its content so far, if that is to be cited. `None` once it has finished.
    contents: BTreeMap<u64, Option<String>>,
}

impl Relay {
    pub fn new(context: &RequestContext, mode: Option<Mode>) -> Self {
        Self {
            report: None,
            citer: None,
            model_name: context.model.get_name().into(),
            log: context.log.clone(),
            observer: GenerationObserver::new(context.log.clone(), mode, 1),
            started: Some(Instant::now()),
            usage: Value::Null,
            contents: BTreeMap::new(),
        }
    }

    /// A stream's headers wait for the upstream's, so that a failure has its own status. Dropping the future or the
    /// response closes the connection, which cancels the upstream's work.
    pub async fn respond(
        mut self,
        context: RequestContext,
        client: &UpstreamClient,
        path: &str,
        mut request: ForwardedRequest,
    ) -> Result<Response, ApiError> {
        if request.is_private {
            request.body.insert("cache_salt".into(), client.create_cache_salt(&request.scope).into());
        }
        let choice_count = request.body.get("n").and_then(Value::as_u64).unwrap_or(1);
        let response = client.send(path, request.body).await?;
        let Delivery::Stream { include_usage } = request.delivery else {
            let bytes = response.bytes().await.map_err(|error| client.convert_failure(error))?;
            let mut body = self.parse_body(client, &bytes)?;
            self.add_report(&mut body);
            for message in list_choices(&mut body).filter_map(|choice| choice.get_mut("message")) {
                let content = message["content"].as_str().unwrap_or_default().to_owned();
                self.add_citations(message, &content).await?;
            }
            self.finish();
            return Ok(Json(body).into_response());
        };
        let state = (self, client.clone(), EventReader::new(response));
        let chunks = stream::try_unfold(state, move |(mut relay, client, mut events)| async move {
            let Some(data) = events.read_data().await.map_err(|error| client.convert_failure(error))? else {
                if relay.started.is_some() || relay.contents.values().any(Option::is_some) {
                    return Err(create_bad_gateway("ended its stream before the answer was complete"));
                }
                relay.finish();
                return Ok(None);
            };
            let chunk = relay.parse_body(&client, &data)?;
            let chunks = relay.convert_chunk(chunk, choice_count, include_usage).await?;
            Ok(Some((stream::iter(chunks.into_iter().map(Ok)), (relay, client, events))))
        });
        Ok(stream_until_done(context, chunks.try_flatten()))
    }

    /// A whole response or a chunk, under the served name.
    fn parse_body(&mut self, client: &UpstreamClient, bytes: &[u8]) -> Result<Value, ApiError> {
        let mut body: Value = serde_json::from_slice(bytes).unwrap_or_default();
        if !body["error"].is_null() || body["object"] == "error" {
            return Err(client.convert_error(StatusCode::BAD_GATEWAY, &body));
        } else if !body["choices"]
            .as_array()
            .map_or(body["usage"].is_object(), |choices| choices.iter().all(Value::is_object))
        {
            return Err(create_bad_gateway("sent something other than an OpenAI response; check --upstream"));
        }
        body["model"] = self.model_name.clone().into();
        if body["usage"].is_object() {
            self.usage = body["usage"].clone();
        }
        Ok(body)
    }

    /// Only the first body gets it.
    fn add_report(&mut self, body: &mut Value) {
        let Some(started) = self.started.take() else { return };
        self.observer.observe_first_token(started, self.report.as_ref());
        if let Some(report) = self.report.take() {
            body["dsas"] = json!(report);
        }
    }

    async fn convert_chunk(
        &mut self,
        mut chunk: Value,
        choice_count: u64,
        include_usage: bool,
    ) -> Result<Vec<Value>, ApiError> {
        if !include_usage {
            chunk.as_object_mut().map(|fields| fields.shift_remove("usage"));
            if list_choices(&mut chunk).next().is_none() {
                return Ok(Vec::new());
            }
        }
        let envelope =
            json!({"id": chunk["id"], "object": chunk["object"], "created": chunk["created"], "model": chunk["model"]});
        let create_chunk = |choices: Vec<Value>| {
            let mut added = envelope.clone();
            added["choices"] = choices.into();
            added
        };
        // OpenAI's Python client needs the choices to appear in order, which llama-server does not ensure.
        let opens_choices = self.started.is_some() && choice_count > 1 && chunk["choices"][0]["delta"].is_object();
        let opening = opens_choices.then(|| {
            create_chunk((0..choice_count).map(|index| create_choice(index, json!({}), Value::Null)).collect())
        });
        let mut chunks = Vec::new();
        for choice in list_choices(&mut chunk) {
            let index = choice["index"].as_u64().unwrap_or(0);
            // Some servers repeat a finished choice in the chunk that holds the usage.
            let Some(content) = self.contents.entry(index).or_insert(Some(String::new())) else { continue };
            content.extend(choice["delta"]["content"].as_str().filter(|_| self.citer.is_some()));
            if choice["finish_reason"].is_null() {
                if index == 0 {
                    self.observer.observe_token_time(0);
                }
                continue;
            }
            let content = self.contents.insert(index, None).flatten().unwrap_or_default();
            if self.citer.is_some() {
                // The citations come after the last content, and before the finish reason.
                let mut cited = json!({});
                self.add_citations(&mut cited, &content).await?;
                chunks.push(create_chunk(vec![create_choice(index, cited, Value::Null)]));
                chunks.push(create_chunk(vec![create_choice(index, json!({}), choice["finish_reason"].take())]));
            }
        }
        let mut chunks: Vec<_> = opening.into_iter().chain([chunk]).chain(chunks).collect();
        self.add_report(&mut chunks[0]);
        Ok(chunks)
    }

    async fn add_citations(&mut self, message: &mut Value, content: &str) -> Result<(), ApiError> {
        let (Some(citer), Some(message)) = (&mut self.citer, message.as_object_mut()) else { return Ok(()) };
        let mut session = ScorerSession::new(&citer.scorer, &mut citer.permit, citer.scope);
        let citations = session.cite(&citer.selection, content).await?;
        self.log.metrics.count_scorer_tokens(session.usage);
        if let Value::Object(fields) = json!(citer.links.annotate(Some(citations))) {
            message.extend(fields);
        }
        Ok(())
    }

    fn finish(&self) {
        let get_count = |path: &str| self.usage.pointer(path).and_then(Value::as_u64).unwrap_or(0) as usize;
        self.observer
            .count_prompt_tokens(get_count("/prompt_tokens"), get_count("/prompt_tokens_details/cached_tokens"));
        self.observer.count_completion_tokens(get_count("/completion_tokens"));
        self.observer.finish_choice();
    }
}

fn create_choice(index: u64, delta: Value, finish_reason: Value) -> Value {
    json!({"index": index, "delta": delta, "logprobs": null, "finish_reason": finish_reason})
}

fn list_choices(body: &mut Value) -> impl Iterator<Item = &mut Value> {
    body.get_mut("choices").and_then(Value::as_array_mut).into_iter().flatten()
}
