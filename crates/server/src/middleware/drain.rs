//! Answers a request that has no response yet when `--drain-timeout` expires.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::Response;

use crate::app::App;
use crate::protocol::error::ApiError;

pub async fn enforce_drain_timeout(
    State(app): State<Arc<App>>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    tokio::select! {
        biased;
        response = next.run(request) => Ok(response),
        error = app.wait_for_drain_timeout() => Err(error),
    }
}
