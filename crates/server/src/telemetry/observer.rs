//! Counts and times a generation's events.

use std::sync::Arc;
use std::time::{Duration, Instant};

use dsas_pipeline::{GenerationEvent, Mode, Report};
use prometheus::HistogramVec;

use super::request_log::RequestLog;

pub struct GenerationObserver {
    log: Arc<RequestLog>,
    mode: &'static str,
    /// One for each choice.
    last_token_times: Vec<Option<Instant>>,
}

impl GenerationObserver {
    /// `mode` is `None` without documents.
    pub fn new(log: Arc<RequestLog>, mode: Option<Mode>, choice_count: usize) -> Self {
        let mode = mode.map_or("none", Mode::name);
        log.lock_stats().mode = Some(mode);
        log.lock_stats().unfinished_choices = choice_count;
        Self { log, mode, last_token_times: vec![None; choice_count] }
    }

    pub fn observe(&mut self, event: &GenerationEvent) {
        match event {
            GenerationEvent::Prefilled(event) => {
                self.observe_first_token(event.prefill_start, event.report.as_ref());
                self.count_prompt_tokens(event.token_count, event.cached_token_count);
                self.log.metrics.count_scorer_tokens(event.scorer_usage);
            }
            GenerationEvent::Token(event) => {
                self.count_completion_tokens(1);
                self.observe_token_time(event.choice);
                if event.finish_reason.is_some() {
                    self.finish_choice();
                }
            }
        }
    }

    pub fn observe_first_token(&self, prefill_start: Instant, report: Option<&Report>) {
        let metrics = &self.log.metrics;
        self.observe_time(&metrics.queue, prefill_start - self.log.arrived);
        self.observe_time(&metrics.prefill, prefill_start.elapsed());
        self.observe_time(&metrics.first_token, self.log.arrived.elapsed());
        self.log.lock_stats().prefill.get_or_insert((prefill_start, Instant::now()));
        if let Some(report) = report {
            metrics.paragraphs.with_label_values(&[self.mode]).observe(report.paragraphs.len() as f64);
            metrics.set_aside.inc_by(report.paragraphs.iter().filter(|paragraph| paragraph.set_aside).count() as u64);
            metrics.steering.with_label_values(&[self.mode, report.reason.as_deref().unwrap_or("applied")]).inc();
        }
    }

    pub fn count_prompt_tokens(&self, token_count: usize, cached_token_count: usize) {
        self.log.count_prompt(self.mode, token_count, cached_token_count);
    }

    pub fn count_completion_tokens(&self, token_count: usize) {
        self.log.metrics.tokens.with_label_values(&[self.mode, "completion"]).inc_by(token_count as u64);
        self.log.lock_stats().usage.completion_tokens += token_count;
    }

    pub fn observe_token_time(&mut self, choice: usize) {
        if let Some(last) = self.last_token_times[choice].replace(Instant::now()) {
            self.observe_time(&self.log.metrics.between_tokens, last.elapsed());
        }
    }

    pub fn finish_choice(&self) {
        let mut stats = self.log.lock_stats();
        stats.unfinished_choices -= 1;
        if let (0, Some((_, first_token_time))) = (stats.unfinished_choices, stats.prefill) {
            self.observe_time(&self.log.metrics.decode, first_token_time.elapsed());
            self.observe_time(&self.log.metrics.total, self.log.arrived.elapsed());
        }
    }

    fn observe_time(&self, histogram: &HistogramVec, time: Duration) {
        histogram.with_label_values(&[self.mode]).observe(time.as_secs_f64());
    }
}
