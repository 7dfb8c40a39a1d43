//! What the operator configures.

use std::time::Duration;

use axum::http::HeaderValue;
use dsas_method::SteeringParams;
use dsas_pipeline::Mode;

use crate::served::ServedModel;

pub struct Settings {
    pub api_keys: Vec<String>,
    pub allowed_hosts: Vec<String>,
    pub allowed_origins: Vec<HeaderValue>,
    /// `None` leaves it to the model.
    pub default_mode: Option<Mode>,
    /// For a request that leaves a parameter out.
    pub paper_params: SteeringParams,
    pub focus_params: SteeringParams,
    pub limits: Limits,
    pub drain_delay: Duration,
    pub drain_timeout: Duration,
}

impl Settings {
    pub(crate) fn get_default_mode(&self, model: &ServedModel) -> Mode {
        self.default_mode.unwrap_or_else(|| model.get_default_mode())
    }
}

#[derive(Clone, Copy)]
pub struct Limits {
    pub body_bytes: usize,
    /// The bodies of all requests that have no first token yet.
    pub queue_bytes: usize,
    pub json_values: usize,
    pub documents: usize,
    pub messages: usize,
    pub choices: usize,
    pub stops: usize,
    pub rerank_tokens: usize,
    /// For sending a request, and for a reader that stalls.
    pub timeout: Duration,
}
