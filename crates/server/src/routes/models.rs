//! `/v1/models`.

use axum::Json;
use axum::extract::Path;
use axum::extract::rejection::PathRejection;
use dsas_pipeline::Mode;
use serde::Serialize;
use utoipa::ToSchema;

use crate::context::RequestContext;
use crate::protocol::error::{ApiError, ErrorResponse};
use crate::protocol::options::check_model_name;

#[derive(Serialize, ToSchema)]
pub struct ModelList {
    pub object: &'static str,
    pub data: Vec<Model>,
}

#[derive(Serialize, ToSchema)]
pub struct Model {
    pub id: String,
    pub object: &'static str,
    pub created: u64,
    pub owned_by: &'static str,
    /// The context in tokens, prompt and answer together. Absent with an upstream server.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_model_len: Option<usize>,
    /// The modes that it can be asked in.
    pub modes: Vec<Mode>,
    pub default_mode: Mode,
}

fn describe_model(RequestContext { app, model, .. }: &RequestContext) -> Model {
    Model {
        id: model.get_name().into(),
        object: "model",
        created: app.start_time,
        owned_by: "dsas",
        max_model_len: model.get_local().ok().map(|model| model.engine.capacity.max_model_len),
        modes: model.list_modes(),
        default_mode: app.settings.get_default_mode(model),
    }
}

/// Lists the served model.
#[utoipa::path(get, path = "/v1/models", tag = "models", operation_id = "models", responses(
    (status = 200, description = "A list of one.", body = ModelList),
    (status = "default", description = "An error.", body = ErrorResponse),
))]
pub async fn list_models(context: RequestContext) -> Json<ModelList> {
    Json(ModelList { object: "list", data: vec![describe_model(&context)] })
}

/// Describes the served model.
#[utoipa::path(get, path = "/v1/models/{id}", tag = "models", operation_id = "model",
    params(("id" = String, Path, description = "The served name, or `default`.", example = "default")),
    responses(
        (status = 200, description = "The model.", body = Model),
        (status = "default", description = "An error.", body = ErrorResponse),
    ),
)]
pub async fn get_model(
    context: RequestContext,
    id: Result<Path<String>, PathRejection>,
) -> Result<Json<Model>, ApiError> {
    check_model_name(Some(&id.map_err(|_| ApiError::invalid("model", "is not UTF-8"))?), context.model.get_name())?;
    Ok(Json(describe_model(&context)))
}
