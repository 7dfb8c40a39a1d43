//! Responses as server-sent events.

use std::convert::Infallible;
use std::time::Duration;

use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use serde::Serialize;
use utoipa::ToSchema;

use crate::context::RequestContext;
use crate::protocol::envelope::Envelope;
use crate::protocol::error::ApiError;

/// A server-sent event.
#[derive(ToSchema)]
#[allow(dead_code, reason = "it only describes the stream")]
pub struct StreamEvent {
    /// A chunk's JSON, an error's, or `[DONE]`.
    data: Option<String>,
}

/// OpenAI's framing: `chunks`, then `usage_chunk` with the usage filled in, then `[DONE]`.
pub fn stream_chunks<C: Serialize + Send + 'static>(
    context: RequestContext,
    chunks: impl Stream<Item = Result<Envelope<C>, ApiError>> + Send + 'static,
    usage_chunk: Option<Envelope<C>>,
) -> Response {
    let log = context.log.clone();
    let usage = stream::iter(usage_chunk).map(move |chunk| Ok(Envelope { usage: Some(log.get_usage()), ..chunk }));
    stream_until_done(context, chunks.chain(usage))
}

/// `chunks`, then `[DONE]`.
pub fn stream_until_done<C: Serialize>(
    context: RequestContext,
    chunks: impl Stream<Item = Result<C, ApiError>> + Send + 'static,
) -> Response {
    let done = stream::iter([Ok(Event::default().data("[DONE]"))]);
    stream_events(context, chunks.map_ok(|chunk| create_event(&chunk)).chain(done))
}

/// An error, which may be the drain timeout, is the last event.
pub fn stream_events(
    RequestContext { app, log, .. }: RequestContext,
    events: impl Stream<Item = Result<Event, ApiError>> + Send + 'static,
) -> Response {
    let state = (Box::pin(events), Box::pin(app.wait_for_drain_timeout()), log);
    let events = stream::unfold(Some(state), async |state| {
        let (mut events, mut drain_timeout, log) = state?;
        let event = tokio::select! {
            biased;
            event = events.next() => event?,
            error = &mut drain_timeout => Err(error),
        };
        Some(match event {
            Ok(event) => (event, Some((events, drain_timeout, log))),
            Err(error) => {
                log.lock_stats().failed = true;
                (create_event(&error.body), None)
            }
        })
    });
    // Comments keep proxies from closing the stream during a long prefill, and the header from buffering it.
    let keep_alive = KeepAlive::new().interval(Duration::from_secs(5));
    ([("x-accel-buffering", "no")], Sse::new(events.map(Ok::<_, Infallible>)).keep_alive(keep_alive)).into_response()
}

fn create_event(data: &impl Serialize) -> Event {
    Event::default().data(serde_json::to_string(data).expect("responses serialise"))
}
