//! The routes for probes and scrapers.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::header;
use axum::response::IntoResponse;
use serde::Serialize;
use utoipa::ToSchema;

use crate::app::{App, Phase};
use crate::protocol::error::{ApiError, ErrorResponse};
use crate::served::ServedModel;

#[derive(Serialize, ToSchema)]
pub struct Status {
    pub status: &'static str,
}

/// Whether the process is alive.
#[utoipa::path(get, path = "/health", tag = "server", operation_id = "health", security(()), responses((status = 200, description = "It is.", body = Status)))]
pub async fn get_health() -> Json<Status> {
    Json(Status { status: "ok" })
}

/// Whether the model is loaded and the server is not draining.
#[utoipa::path(get, path = "/ready", tag = "server", operation_id = "ready", security(()), responses(
    (status = 200, description = "Ready.", body = Status),
    (status = 503, description = "Loading or draining.", body = ErrorResponse),
))]
pub async fn get_readiness(State(app): State<Arc<App>>) -> Result<Json<Status>, ApiError> {
    app.get_model_before(Phase::NotReady).map(|_| Json(Status { status: "ready" }))
}

/// Prometheus metrics.
#[utoipa::path(get, path = "/metrics", tag = "server", operation_id = "metrics", security(()), responses(
    (status = 200, description = "The text exposition format.", body = String, content_type = "text/plain"),
))]
pub async fn get_metrics(State(app): State<Arc<App>>) -> impl IntoResponse {
    let load = app.model.get().map(ServedModel::get_load).unwrap_or_default();
    ([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], app.metrics.render(load))
}
