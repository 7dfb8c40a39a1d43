//! Metrics, logs and traces. They hold counts and times, and never a request's text.

pub mod metrics;
pub mod observer;
pub mod request_log;
pub mod trace;
