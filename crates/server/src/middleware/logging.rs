//! Gives each request its id and its [`RequestLog`].

use std::sync::Arc;

use axum::extract::{MatchedPath, Request, State};
use axum::http::{HeaderName, HeaderValue};
use axum::middleware::Next;
use axum::response::Response;

use super::auth::OPEN_PATHS;
use crate::app::App;
use crate::protocol::envelope::generate_id;
use crate::telemetry::request_log::RequestLog;
use crate::telemetry::trace;

pub const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");

pub async fn log_request(State(app): State<Arc<App>>, mut request: Request, next: Next) -> Response {
    if OPEN_PATHS.contains(&request.uri().path()) {
        return next.run(request).await;
    }
    let is_valid = |id: &&str| {
        (1..=128).contains(&id.len()) && id.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.:".contains(&byte))
    };
    let given_id = request.headers().get(REQUEST_ID).and_then(|id| id.to_str().ok()).filter(is_valid);
    let id = given_id.map_or_else(|| generate_id("req_"), String::from);
    let route = request.extensions().get::<MatchedPath>().map_or("unknown", MatchedPath::as_str).to_owned();
    let log =
        Arc::new(RequestLog::new(app.metrics.clone(), id.clone(), route, trace::extract_parent(request.headers())));

    request.extensions_mut().insert(log.clone());
    let mut response = next.run(request).await;
    log.lock_stats().status = Some(response.status());
    response.headers_mut().extend(HeaderValue::from_str(&id).map(|id| (REQUEST_ID, id)));
    response
}
