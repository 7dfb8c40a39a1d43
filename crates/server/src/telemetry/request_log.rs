//! One log line, one count and one trace for each request, made when its last byte is produced or its client leaves.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

use axum::http::StatusCode;
use opentelemetry::{Context, KeyValue};

use super::metrics::Metrics;
use super::trace;
use crate::protocol::envelope::Usage;

pub struct RequestLog {
    pub metrics: Arc<Metrics>,
    pub arrived: Instant,
    id: String,
    route: String,
    trace: Context,
    stats: Mutex<RequestStats>,
}

#[derive(Default)]
pub struct RequestStats {
    pub status: Option<StatusCode>,
    pub mode: Option<&'static str>,
    pub usage: Usage,
    pub unfinished_choices: usize,
    pub failed: bool,
    /// When prefill started and ended.
    pub prefill: Option<(Instant, Instant)>,
}

impl RequestLog {
    pub fn new(metrics: Arc<Metrics>, id: String, route: String, trace: Context) -> Self {
        metrics.in_flight.inc();
        Self { metrics, arrived: Instant::now(), id, route, trace, stats: Mutex::default() }
    }

    pub fn count_prompt(&self, mode: &str, tokens: usize, cached: usize) {
        self.metrics.tokens.with_label_values(&[mode, "prompt"]).inc_by(tokens as u64);
        self.metrics.tokens.with_label_values(&[mode, "cached"]).inc_by(cached as u64);
        let usage = &mut self.lock_stats().usage;
        usage.prompt_tokens += tokens;
        usage.prompt_tokens_details.cached_tokens += cached;
    }

    pub fn get_usage(&self) -> Usage {
        let usage = self.lock_stats().usage;
        Usage { total_tokens: usage.prompt_tokens + usage.completion_tokens, ..usage }
    }

    pub fn lock_stats(&self) -> MutexGuard<'_, RequestStats> {
        self.stats.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
    }
}

impl Drop for RequestLog {
    fn drop(&mut self) {
        let stats = self.lock_stats();
        let outcome = match stats.status {
            Some(StatusCode::TOO_MANY_REQUESTS) => "overloaded",
            Some(StatusCode::SERVICE_UNAVAILABLE) => "unavailable",
            Some(status) if status.is_client_error() => "rejected",
            Some(status) if status.is_server_error() || stats.failed => "failed",
            Some(_) if stats.unfinished_choices == 0 => "ok",
            _ => "cancelled",
        };
        self.metrics.requests.with_label_values(&[&self.route, outcome]).inc();
        self.metrics.in_flight.dec();
        let Usage { prompt_tokens, completion_tokens, .. } = stats.usage;
        let mut attributes = vec![
            KeyValue::new("http.route", self.route.clone()),
            KeyValue::new("dsas.request_id", self.id.clone()),
            KeyValue::new("dsas.outcome", outcome),
            KeyValue::new("gen_ai.usage.input_tokens", prompt_tokens as i64),
            KeyValue::new("gen_ai.usage.output_tokens", completion_tokens as i64),
        ];
        attributes
            .extend(stats.status.map(|status| KeyValue::new("http.response.status_code", i64::from(status.as_u16()))));
        attributes.extend(stats.mode.map(|mode| KeyValue::new("dsas.mode", mode)));
        trace::export_spans(
            &self.trace,
            trace::FinishedRequest {
                route: &self.route,
                arrived: self.arrived,
                prefill: stats.prefill,
                failed: outcome == "failed",
                attributes,
            },
        );

        let count = |tokens: usize| stats.mode.map(|_| tokens);
        tracing::info!(
            id = self.id,
            route = self.route,
            status = stats.status.map(|status| status.as_u16()),
            outcome,
            mode = stats.mode,
            prompt_tokens = count(prompt_tokens),
            cached_tokens = count(stats.usage.prompt_tokens_details.cached_tokens),
            completion_tokens = count(completion_tokens),
            ms = self.arrived.elapsed().as_millis() as u64,
            "request"
        );
    }
}
