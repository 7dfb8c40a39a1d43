//! The state that all requests share.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use axum::http::StatusCode;
use tokio::sync::{Semaphore, watch};

use crate::protocol::envelope::get_unix_time;
use crate::protocol::error::ApiError;
use crate::served::ServedModel;
use crate::settings::Settings;
use crate::telemetry::metrics::Metrics;

/// The steps of a shutdown, in order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Phase {
    Serving,
    /// `/ready` fails.
    NotReady,
    /// New requests are refused.
    Draining,
    /// Requests in flight end with an error.
    DrainTimedOut,
}

pub struct App {
    pub(crate) settings: Settings,
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) model: OnceLock<ServedModel>,
    pub(crate) phase: watch::Sender<Phase>,
    pub(crate) queue_bytes: Arc<Semaphore>,
    pub(crate) start_time: u64,
}

impl App {
    pub fn new(settings: Settings) -> Arc<Self> {
        Arc::new(Self {
            metrics: Arc::new(Metrics::new()),
            model: OnceLock::new(),
            phase: watch::Sender::new(Phase::Serving),
            queue_bytes: Arc::new(Semaphore::new(settings.limits.queue_bytes.max(settings.limits.body_bytes))),
            start_time: get_unix_time(),
            settings,
        })
    }

    /// Starts answering. Until then the server is alive but not ready.
    pub fn set_model(&self, model: ServedModel) {
        self.model.get_or_init(|| {
            if let ServedModel::Local(model) = &model {
                self.metrics.register_engine(model.engine.metrics.clone());
            }
            model
        });
    }

    pub(crate) fn get_model(&self) -> Result<ServedModel, ApiError> {
        self.get_model_before(Phase::Draining)
    }

    pub(crate) fn get_model_before(&self, phase: Phase) -> Result<ServedModel, ApiError> {
        match self.model.get() {
            _ if *self.phase.borrow() >= phase => Err(create_unavailable("draining", "The server is shutting down.")),
            Some(model) => Ok(model.clone()),
            None => Err(create_unavailable("model_loading", "The model is still loading.")),
        }
    }

    /// Resolves to the error for a request that `--drain-timeout` cuts off.
    pub(crate) async fn wait_for_drain_timeout(self: Arc<Self>) -> ApiError {
        // `self` keeps the channel open.
        let _ = self.phase.subscribe().wait_for(|&phase| phase == Phase::DrainTimedOut).await;
        create_unavailable("draining", "The server shut down before the answer was complete.")
    }
}

fn create_unavailable(code: &'static str, message: &str) -> ApiError {
    ApiError::new(StatusCode::SERVICE_UNAVAILABLE, code, message).retry_after(Duration::from_secs(5))
}
