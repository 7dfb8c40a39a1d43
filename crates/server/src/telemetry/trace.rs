//! A finished request as OpenTelemetry spans. They go nowhere unless an exporter is set up.

use std::time::{Instant, SystemTime};

use axum::http::HeaderMap;
use opentelemetry::trace::{Span, SpanKind, Status, TraceContextExt, Tracer};
use opentelemetry::{Context, KeyValue, global};
use opentelemetry_http::HeaderExtractor;

/// The trace that a request's `traceparent` header names.
pub fn extract_parent(headers: &HeaderMap) -> Context {
    global::get_text_map_propagator(|propagator| propagator.extract(&HeaderExtractor(headers)))
}

pub struct FinishedRequest<'a> {
    pub route: &'a str,
    pub arrived: Instant,
    /// When prefill started and ended.
    pub prefill: Option<(Instant, Instant)>,
    pub failed: bool,
    pub attributes: Vec<KeyValue>,
}

pub fn export_spans(
    parent: &Context,
    FinishedRequest { route, arrived, prefill, failed, attributes }: FinishedRequest,
) {
    let tracer = global::tracer("dsas");
    let now = Instant::now();
    let clock = SystemTime::now();
    let at = |instant: Instant| clock - (now - instant);
    let request = tracer.span_builder(route.to_owned()).with_kind(SpanKind::Server).with_attributes(attributes);
    let context = parent.with_span(request.with_start_time(at(arrived)).start_with_context(&tracer, parent));
    if let Some((started, ended)) = prefill {
        for (name, from, to) in [("queue", arrived, started), ("prefill", started, ended), ("decode", ended, now)] {
            tracer
                .span_builder(name)
                .with_start_time(at(from))
                .start_with_context(&tracer, &context)
                .end_with_timestamp(at(to));
        }
    }
    if failed {
        context.span().set_status(Status::error(""));
    }
    context.span().end_with_timestamp(clock);
}
