//! Prometheus metrics. Every label takes its values from a fixed list.

use dsas_engine::{EngineMetrics, Load};
use dsas_pipeline::ScorerUsage;
use prometheus::core::Collector;
use prometheus::{
    Gauge, GaugeVec, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge, Opts, Registry, TextEncoder,
};

/// From a GPU's milliseconds to a CPU's minutes.
const SECONDS: [f64; 24] = [
    0.001, 0.002, 0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1.0, 2.0, 3.5, 5.0, 7.5, 10.0, 15.0,
    25.0, 40.0, 60.0, 120.0, 300.0,
];
const PARAGRAPHS: [f64; 10] = [1.0, 2.0, 5.0, 10.0, 20.0, 50.0, 100.0, 200.0, 500.0, 1000.0];

pub struct Metrics {
    registry: Registry,
    pub requests: IntCounterVec,
    pub in_flight: IntGauge,
    pub tokens: IntCounterVec,
    scorer_tokens: IntCounterVec,
    pub steering: IntCounterVec,
    pub paragraphs: HistogramVec,
    pub set_aside: IntCounter,
    pub first_token: HistogramVec,
    pub between_tokens: HistogramVec,
    pub queue: HistogramVec,
    pub prefill: HistogramVec,
    pub decode: HistogramVec,
    pub total: HistogramVec,
    pages: GaugeVec,
    running: Gauge,
    waiting: Gauge,
    cache_usage: Gauge,
}

fn register<C: Collector + Clone + 'static>(registry: &Registry, metric: prometheus::Result<C>) -> C {
    metric
        .and_then(|metric| registry.register(Box::new(metric.clone())).map(|()| metric))
        .expect("a valid, unique metric")
}

impl Metrics {
    pub fn new() -> Self {
        let registry = Registry::new();
        let counter =
            |name, help, labels: &[&str]| register(&registry, IntCounterVec::new(Opts::new(name, help), labels));
        let gauge = |name, help| register(&registry, Gauge::new(name, help));
        let by_mode = |name, help, buckets: &[f64]| {
            register(&registry, HistogramVec::new(HistogramOpts::new(name, help).buckets(buckets.to_vec()), &["mode"]))
        };
        let seconds = |name, help| by_mode(name, help, &SECONDS);
        let metrics = Self {
            requests: counter("dsas_requests_total", "Requests, by route and outcome.", &["route", "outcome"]),
            in_flight: register(
                &registry,
                IntGauge::new("dsas_requests_in_flight", "Requests being read or answered."),
            ),
            tokens: counter(
                "dsas_tokens_total",
                "Tokens, by kind: prompt, cached (part of prompt) or completion.",
                &["mode", "kind"],
            ),
            scorer_tokens: counter(
                "dsas_scorer_tokens_total",
                "Tokens given to the scorer model, by kind: prompt, or cached (part of prompt).",
                &["kind"],
            ),
            steering: counter(
                "dsas_steering_total",
                "Prompts with documents: applied, or the reason why not.",
                &["mode", "result"],
            ),
            paragraphs: by_mode("dsas_paragraphs", "Paragraphs in a prompt with documents.", &PARAGRAPHS),
            set_aside: register(
                &registry,
                IntCounter::new("dsas_paragraphs_set_aside_total", "Paragraphs that focus found irrelevant."),
            ),
            first_token: seconds("dsas_time_to_first_token_seconds", "From a request's arrival to its first token."),
            between_tokens: seconds("dsas_time_between_tokens_seconds", "Between two tokens of a choice."),
            queue: seconds("dsas_queue_seconds", "From a request's arrival to the start of its prefill."),
            prefill: seconds("dsas_prefill_seconds", "From the start of prefill to the first token."),
            decode: seconds("dsas_decode_seconds", "From the first token to the last."),
            total: seconds("dsas_request_seconds", "From a request's arrival to its last token."),
            pages: register(
                &registry,
                GaugeVec::new(Opts::new("dsas_cache_pages", "Cache pages: in_use, cached or free."), &["state"]),
            ),
            // Kubernetes' inference gateways route by these three names.
            running: gauge("vllm:num_requests_running", "Sequences in prefill or decode."),
            waiting: gauge("vllm:num_requests_waiting", "Requests whose prefill has not started."),
            cache_usage: gauge(
                "vllm:kv_cache_usage_perc",
                "The share of the cache that running sequences hold, 0 to 1.",
            ),
            registry,
        };
        metrics.start_at_zero();
        metrics
    }

    /// A series that first appears at 1 shows no increase, which would hide a server's first requests and failures.
    fn start_at_zero(&self) {
        let histograms = [
            &self.first_token,
            &self.between_tokens,
            &self.queue,
            &self.prefill,
            &self.decode,
            &self.total,
            &self.paragraphs,
        ];
        for mode in ["none", "off", "paper", "focus"] {
            for histogram in histograms {
                histogram.with_label_values(&[mode]);
            }
            self.tokens.with_label_values(&[mode, "completion"]);
        }
        for mode in ["none", "off", "paper", "focus", "rerank"] {
            self.tokens.with_label_values(&[mode, "prompt"]);
            self.tokens.with_label_values(&[mode, "cached"]);
        }
        self.count_scorer_tokens(ScorerUsage::default());
        for mode in ["paper", "focus"] {
            self.steering.with_label_values(&[mode, "applied"]);
        }
        for route in ["/v1/chat/completions", "/v1/completions", "/v1/rerank"] {
            for outcome in ["ok", "failed", "overloaded"] {
                self.requests.with_label_values(&[route, outcome]);
            }
        }
    }

    pub fn count_scorer_tokens(&self, usage: ScorerUsage) {
        self.scorer_tokens.with_label_values(&["prompt"]).inc_by(usage.token_count as u64);
        self.scorer_tokens.with_label_values(&["cached"]).inc_by(usage.cached_token_count as u64);
    }

    pub fn register_engine(&self, metrics: EngineMetrics) {
        for collector in metrics.into_collectors() {
            self.registry.register(collector).expect("a unique metric");
        }
    }

    pub fn render(&self, load: Load) -> String {
        let free = load.page_count - load.used_page_count - load.cached_page_count;
        for (state, pages) in [("in_use", load.used_page_count), ("cached", load.cached_page_count), ("free", free)] {
            self.pages.with_label_values(&[state]).set(pages as f64);
        }
        self.running.set(load.running_count as f64);
        self.waiting.set(load.waiting_count as f64);
        self.cache_usage.set(load.used_page_count as f64 / load.page_count.max(1) as f64);
        TextEncoder::new().encode_to_string(&self.registry.gather()).expect("text encodes")
    }
}
