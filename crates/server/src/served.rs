//! The model behind the routes: in this process, or on an upstream server.

use std::sync::Arc;

use axum::http::StatusCode;
use dsas_engine::{Load, Overloaded, QueuePermit};
use dsas_pipeline::{BlockingPool, LazyScorer, LoadedModel, Mode, Scorer};

use crate::protocol::error::ApiError;
use crate::upstream::UpstreamModel;

#[derive(Clone)]
pub enum ServedModel {
    Local(Arc<LoadedModel>),
    Upstream(Arc<UpstreamModel>),
}

impl ServedModel {
    pub(crate) fn get_name(&self) -> &str {
        match self {
            Self::Local(model) => &model.name,
            Self::Upstream(model) => &model.name,
        }
    }

    pub(crate) fn get_local(&self) -> Result<&Arc<LoadedModel>, ApiError> {
        let Self::Local(model) = self else {
            let message = "This route needs the model's tokenizer, but the model runs on an upstream server.";
            return Err(ApiError::new(StatusCode::BAD_REQUEST, "unsupported_with_upstream", message));
        };
        Ok(model)
    }

    pub(crate) fn list_modes(&self) -> Vec<Mode> {
        self.get_local().map_or(vec![Mode::Off, Mode::Focus], |model| model.list_modes())
    }

    pub(crate) fn get_default_mode(&self) -> Mode {
        self.get_local().map_or(Mode::Focus, |model| model.get_default_mode())
    }

    pub(crate) fn acquire_permit(&self) -> Result<QueuePermit, Overloaded> {
        match self {
            Self::Local(model) => model.engine.acquire_permit(),
            Self::Upstream(model) => model.queue.acquire_permit(),
        }
    }

    pub(crate) fn get_prompt_pool(&self) -> &BlockingPool {
        match self {
            Self::Local(model) => &model.prompt_pool,
            Self::Upstream(model) => &model.scorer.prompt_pool,
        }
    }

    /// `None` if the model scores for itself.
    pub(crate) async fn load_scorer(&self) -> Result<Option<Arc<Scorer>>, ApiError> {
        let model = match self {
            Self::Local(model) => model,
            Self::Upstream(model) => return Ok(Some(model.scorer.clone())),
        };
        let Some(scorer) = model.scorer.as_ref().filter(|scorer| !scorer.is_replaced_by_self()) else {
            return Ok(None);
        };
        match scorer.load_for_request().await {
            Err(_) if scorer.is_replaced_by_self() => Ok(None),
            loaded => Ok(Some(loaded?)),
        }
    }

    /// A request that is being scored counts as running. The pages are the served model's, if it is local.
    pub(crate) fn get_load(&self) -> Load {
        let model = match self {
            Self::Local(model) => model,
            Self::Upstream(model) => return model.scorer.engine.get_load(),
        };
        let scorer = model.scorer.as_ref().and_then(LazyScorer::get_if_loaded);
        let scorer_load = scorer.map(|scorer| scorer.engine.get_load()).unwrap_or_default();
        let mut load = model.engine.get_load();
        load.waiting_count += scorer_load.waiting_count;
        load.running_count += scorer_load.running_count;
        load
    }
}
