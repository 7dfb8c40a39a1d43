//! Every failure, as OpenAI's error object.

use std::time::Duration;

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use dsas_engine::Overloaded;
use dsas_pipeline::PipelineError;
use serde::Serialize;
use utoipa::ToSchema;

#[derive(Debug)]
pub struct ApiError {
    status: StatusCode,
    retry_after: Option<Duration>,
    pub body: ErrorResponse,
}

#[derive(Debug, Serialize, ToSchema)]
pub struct ErrorResponse {
    error: ErrorDetail,
}

#[derive(Debug, Serialize, ToSchema)]
struct ErrorDetail {
    message: String,
    r#type: String,
    /// The field at fault, such as `documents[3]` or `dsas.beta`.
    param: Option<String>,
    code: String,
}

impl ApiError {
    pub fn new(status: StatusCode, code: &str, message: impl Into<String>) -> Self {
        let kind = match status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            _ if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        let error = ErrorDetail { message: message.into(), r#type: kind.into(), param: None, code: code.into() };
        Self { status, retry_after: None, body: ErrorResponse { error } }
    }

    /// A 400 whose message is the field's name followed by `problem`.
    pub fn invalid(param: impl Into<String>, problem: impl std::fmt::Display) -> Self {
        PipelineError::invalid(param, problem).into()
    }

    pub fn internal(message: impl Into<String>) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "internal_error", message)
    }

    pub fn at(mut self, param: impl Into<String>) -> Self {
        self.body.error.param = Some(param.into());
        self
    }

    pub fn with_type(mut self, error_type: String) -> Self {
        self.body.error.r#type = error_type;
        self
    }

    pub fn retry_after(self, wait: Duration) -> Self {
        Self { retry_after: Some(wait), ..self }
    }
}

impl From<PipelineError> for ApiError {
    fn from(error: PipelineError) -> Self {
        let message = error.to_string();
        match error {
            PipelineError::Invalid { param, .. } => {
                Self::new(StatusCode::BAD_REQUEST, "invalid_value", message).at(param)
            }
            PipelineError::ContextExceeded { param, .. } => {
                Self::new(StatusCode::BAD_REQUEST, "context_length_exceeded", message).at(param)
            }
            PipelineError::Overloaded(cause) => {
                Self::new(StatusCode::TOO_MANY_REQUESTS, "overloaded", message).retry_after(cause.retry_after)
            }
            PipelineError::OutOfMemory => {
                Self::new(StatusCode::SERVICE_UNAVAILABLE, "out_of_memory", message).retry_after(Duration::from_secs(5))
            }
            PipelineError::ScorerUnavailable => {
                Self::new(StatusCode::SERVICE_UNAVAILABLE, "scorer_unavailable", message)
                    .retry_after(Duration::from_secs(5))
            }
            PipelineError::Internal(_) => Self::internal(message),
        }
    }
}

impl From<Overloaded> for ApiError {
    fn from(error: Overloaded) -> Self {
        PipelineError::from(error).into()
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.status, Json(self.body)).into_response();
        let headers = response.headers_mut();
        headers.extend(self.retry_after.map(|wait| (header::RETRY_AFTER, wait.as_secs().into())));
        if self.status == StatusCode::UNAUTHORIZED {
            headers.insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        response
    }
}
