//! What every inference route does around the pipeline: admit, parse off the async threads, and record.

use std::sync::Arc;

use axum::extract::{FromRequest, FromRequestParts, Request};
use axum::http::request::Parts;
use dsas_engine::QueuePermit;
use dsas_pipeline::{GenerationEvent, GenerationOptions, PreparedRequest};
use futures_util::{Stream, StreamExt};
use tokio::sync::OwnedSemaphorePermit;

use crate::app::App;
use crate::middleware::auth::Caller;
use crate::protocol::body::{JsonBody, Payload};
use crate::protocol::error::ApiError;
use crate::protocol::options::{CommonFields, Delivery, parse_options};
use crate::served::ServedModel;
use crate::telemetry::observer::GenerationObserver;
use crate::telemetry::request_log::RequestLog;

#[derive(Clone)]
pub struct RequestContext {
    pub app: Arc<App>,
    pub model: ServedModel,
    pub log: Arc<RequestLog>,
    pub caller: Caller,
}

/// A request's share of the queue's limits.
pub struct Admission {
    pub queue_permit: QueuePermit,
    pub memory_permit: Option<OwnedSemaphorePermit>,
}

impl FromRequestParts<Arc<App>> for RequestContext {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, app: &Arc<App>) -> Result<Self, ApiError> {
        let log = parts.extensions.remove().expect("the middleware added the log");
        let caller = parts.extensions.remove().expect("the middleware added the caller");
        Ok(Self { app: app.clone(), model: app.get_model()?, log, caller })
    }
}

impl FromRequest<Arc<App>> for Payload {
    type Rejection = ApiError;

    async fn from_request(request: Request, app: &Arc<App>) -> Result<Self, ApiError> {
        Self::read(request, &app.settings.limits, &app.queue_bytes).await
    }
}

impl RequestContext {
    /// Comes before parsing, so that an overloaded server refuses cheaply.
    pub fn admit(&self, payload: &mut Payload) -> Result<Admission, ApiError> {
        Ok(Admission { queue_permit: self.model.acquire_permit()?, memory_permit: payload.memory_permit.take() })
    }

    pub async fn parse<T: Send + 'static>(
        &self,
        payload: Payload,
        convert: impl FnOnce(JsonBody, &Self) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let context = self.clone();
        self.model
            .get_prompt_pool()
            .run(move || convert(payload.parse(&context.app.settings.limits)?, &context))
            .await?
    }

    pub fn take_options(&self, body: &mut JsonBody) -> Result<(GenerationOptions, Delivery), ApiError> {
        let fields: CommonFields = body.take_fields()?;
        let scope = self.caller.get_cache_scope(fields.cache_salt.as_deref());
        parse_options(fields, self.model.get_local()?, &self.app.settings.limits, scope)
    }

    /// The pipeline's events, each counted in the metrics and the log. Dropping the stream cancels the request.
    pub async fn generate(
        &self,
        request: PreparedRequest,
        Admission { queue_permit, mut memory_permit }: Admission,
    ) -> Result<impl Stream<Item = Result<GenerationEvent, ApiError>> + use<>, ApiError> {
        let mut waiting_count = request.get_prompt_count();
        let choice_count = waiting_count * request.options.choice_count;
        let mut observer = GenerationObserver::new(self.log.clone(), request.get_mode(), choice_count);
        let events = self.model.get_local()?.generate(request, queue_permit).await?;
        Ok(events.map(move |event| {
            let event = event?;
            observer.observe(&event);
            waiting_count -= usize::from(matches!(event, GenerationEvent::Prefilled(_)));
            memory_permit.take_if(|_| waiting_count == 0);
            Ok(event)
        }))
    }
}
