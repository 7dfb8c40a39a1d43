//! The engine's own Prometheus metrics.

use std::time::Duration;

use dsas_model_runner::SchedulerOutput;
use prometheus::core::Collector;
use prometheus::{Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, Opts, exponential_buckets};

#[derive(Clone)]
pub struct EngineMetrics {
    step_seconds: Histogram,
    /// By `kind`: `decode` or `prefill`.
    batch_size: HistogramVec,
    pub(crate) preemptions: IntCounter,
    /// By `result`: `accepted` or `rejected`.
    draft_tokens: IntCounterVec,
}

impl EngineMetrics {
    pub(crate) fn new() -> Self {
        let create = || -> prometheus::Result<Self> {
            let step_seconds = HistogramOpts::new("dsas_step_seconds", "The time of an engine step.");
            let batch_size = HistogramOpts::new("dsas_batch_size", "Sequences in a step, by kind: decode or prefill.");
            let draft_tokens = Opts::new("dsas_draft_tokens_total", "Guessed tokens: accepted or rejected.");
            Ok(Self {
                step_seconds: Histogram::with_opts(step_seconds.buckets(exponential_buckets(0.001, 2.0, 14)?))?,
                batch_size: HistogramVec::new(batch_size.buckets(exponential_buckets(1.0, 2.0, 9)?), &["kind"])?,
                preemptions: IntCounter::new("dsas_preemptions_total", "Sequences requeued to free their pages.")?,
                draft_tokens: IntCounterVec::new(draft_tokens, &["result"])?,
            })
        };
        let metrics = create().expect("the metrics are valid");
        // A series that first appears above 0 shows no increase.
        metrics.count_drafts(0, 0);
        ["decode", "prefill"].into_iter().for_each(|kind| drop(metrics.batch_size.with_label_values(&[kind])));
        metrics
    }

    pub fn into_collectors(self) -> [Box<dyn Collector>; 4] {
        [
            Box::new(self.step_seconds),
            Box::new(self.batch_size),
            Box::new(self.preemptions),
            Box::new(self.draft_tokens),
        ]
    }

    pub(crate) fn observe_step(&self, step: &SchedulerOutput, elapsed: Duration) {
        if step.decodes.is_empty() && step.prefills.is_empty() {
            return;
        }
        self.step_seconds.observe(elapsed.as_secs_f64());
        for (kind, count) in [("decode", step.decodes.len()), ("prefill", step.prefills.len())] {
            if count > 0 {
                self.batch_size.with_label_values(&[kind]).observe(count as f64);
            }
        }
    }

    pub(crate) fn count_drafts(&self, accepted_count: usize, rejected_count: usize) {
        self.draft_tokens.with_label_values(&["accepted"]).inc_by(accepted_count as u64);
        self.draft_tokens.with_label_values(&["rejected"]).inc_by(rejected_count as u64);
    }

    #[cfg(test)]
    pub(crate) fn get_draft_count(&self, result: &str) -> u64 {
        self.draft_tokens.with_label_values(&[result]).get()
    }
}
