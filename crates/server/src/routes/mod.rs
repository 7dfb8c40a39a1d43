//! The router and its OpenAPI description. Each API is one module, with its own wire types.

mod chat;
mod completions;
mod models;
mod rerank;
mod status;

use std::sync::Arc;

use axum::Router;
use axum::http::{Method, StatusCode, header};
use axum::middleware::{from_fn_with_state, map_request};
use axum::response::IntoResponse;
use axum::routing::{get, post};
use tower_http::catch_panic::CatchPanicLayer;
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer};
use utoipa::OpenApi;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};

use self::chat::ChunkChoice;
use crate::middleware::logging::REQUEST_ID;
use crate::middleware::{auth, drain, linger, logging};
use crate::protocol::envelope::Envelope;
use crate::protocol::error::{ApiError, ErrorResponse};
use crate::{App, playground};

pub fn create_router(app: Arc<App>) -> Router {
    let router = Router::new()
        .route("/v1/chat/completions", post(chat::complete))
        .route("/v1/chat/completions/render", post(chat::render))
        .route("/v1/completions", post(completions::complete))
        .route("/v1/rerank", post(rerank::rerank))
        .route("/v2/rerank", post(rerank::rerank))
        .route("/rerank", post(rerank::rerank))
        .route("/v1/models", get(models::list_models))
        .route("/v1/models/{*id}", get(models::get_model))
        .route("/health", get(status::get_health))
        .route("/ready", get(status::get_readiness))
        .route("/metrics", get(status::get_metrics))
        .route("/openapi.yaml", get(get_openapi))
        .merge(playground::create_router())
        .fallback(async || {
            ApiError::new(StatusCode::NOT_FOUND, "unknown_route", "No such route; /openapi.yaml lists them.")
        })
        .method_not_allowed_fallback(async |method: Method| {
            ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "wrong_method", format!("This route does not take {method}."))
        })
        .layer(CatchPanicLayer::custom(|_| ApiError::internal("The request failed inside the server.").into_response()))
        .layer(from_fn_with_state(app.clone(), drain::enforce_drain_timeout))
        .layer(from_fn_with_state(app.clone(), auth::authorize))
        .layer(map_request(linger::add_lingering))
        .layer(from_fn_with_state(app.clone(), logging::log_request))
        .with_state(app.clone());
    let origins = match &app.settings.allowed_origins[..] {
        [] => return router,
        origins if origins.iter().any(|origin| origin == "*") => AllowOrigin::any(),
        origins => AllowOrigin::list(origins.to_vec()),
    };
    let cors = CorsLayer::new().allow_origin(origins).allow_methods([Method::GET, Method::POST]);
    router.layer(cors.allow_headers(AllowHeaders::mirror_request()).expose_headers([REQUEST_ID, header::RETRY_AFTER]))
}

#[derive(OpenApi)]
#[openapi(
    info(title = "dsas", description = "An OpenAI-compatible server that answers questions over many documents."),
    paths(chat::complete, chat::render, completions::complete, rerank::rerank, models::list_models, models::get_model, status::get_health, status::get_readiness, status::get_metrics, get_openapi),
    components(schemas(Envelope<ChunkChoice>)),
    security(("key" = []), ()),
)]
struct Api;

fn generate_openapi() -> String {
    let mut api = Api::openapi();
    api.components
        .get_or_insert_default()
        .add_security_scheme("key", SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer)));
    api.to_yaml().expect("the description serialises")
}

/// This description.
#[utoipa::path(get, path = "/openapi.yaml", tag = "server", operation_id = "openapi", responses(
    (status = 200, description = "OpenAPI 3.1.", content_type = "application/yaml"),
    (status = "default", description = "An error.", body = ErrorResponse),
))]
async fn get_openapi() -> impl IntoResponse {
    ([(header::CONTENT_TYPE, "application/yaml")], generate_openapi())
}

#[cfg(test)]
mod tests {
    #[test]
    fn openapi_yaml_matches_the_types() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../openapi.yaml");
        if std::env::var_os("UPDATE_OPENAPI").is_some() {
            std::fs::write(path, super::generate_openapi()).unwrap();
        }
        let committed = std::fs::read_to_string(path).unwrap();
        assert!(committed == super::generate_openapi(), "openapi.yaml is stale; run this test with UPDATE_OPENAPI=1");
    }
}
