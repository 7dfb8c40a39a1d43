//! A model that is ready for requests.

mod blocking;
mod loader;
mod profiles;
mod scorer;

use std::sync::Arc;

use dsas_engine::Engine;
use dsas_method::focus::{Identity, Profile};
use dsas_model_runner::Budget;
use dsas_prompt::PromptFormat;

pub use self::blocking::BlockingPool;
pub use self::loader::{LoadOptions, OpenedModel, ScorerProfile, resolve_layer_count};
pub use self::profiles::{ProfileFile, parse_profile};
pub use self::scorer::{DEFAULT_SCORER, LazyScorer, Scorer, ScorerSource};
use crate::error::PipelineError;

pub struct LoadedModel {
    /// The name that clients use.
    pub name: String,
    pub identity: Identity,
    /// The backend's name, unless it is the CPU.
    pub accelerator: Option<String>,
    pub budget: Budget,
    pub format: Arc<PromptFormat>,
    pub engine: Engine,
    pub sampling_defaults: SamplingDefaults,
    pub profile: Option<Arc<Profile>>,
    /// What scores in `focus` and rerank. `None` if the model does.
    pub scorer: Option<LazyScorer>,
    pub prompt_pool: BlockingPool,
    /// Separate, so that slow grammars delay no request that has none.
    pub(crate) grammar_pool: BlockingPool,
}

impl LoadedModel {
    /// Returns when the model's or the scorer's thread has ended, which only a panic causes.
    pub async fn wait_until_stopped(&self) {
        match &self.scorer {
            Some(scorer) => {
                tokio::select! { () = self.engine.wait_until_stopped() => {}, () = scorer.wait_until_stopped() => {} }
            }
            None => self.engine.wait_until_stopped().await,
        }
    }

    /// Runs parsing or tokenization off the async threads.
    pub async fn run_blocking<T: Send + 'static, E: From<PipelineError> + Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T, E> + Send + 'static,
    ) -> Result<T, E> {
        let model = self.clone();
        self.prompt_pool.run(move || work(&model)).await?
    }
}

/// What a request gets when it leaves a sampling parameter out.
#[derive(Clone, Copy)]
pub struct SamplingDefaults {
    pub temperature: f32,
    pub top_p: f32,
    pub top_k: usize,
    pub min_p: f32,
}

impl SamplingDefaults {
    /// The values in `generation_config.json`, or else OpenAI's defaults.
    fn from_config(config: &serde_json::Value) -> Self {
        let get_number = |name: &str, default: f64| config[name].as_f64().unwrap_or(default);
        Self {
            temperature: get_number("temperature", 1.0) as f32,
            top_p: get_number("top_p", 1.0) as f32,
            top_k: get_number("top_k", 0.0) as usize,
            min_p: get_number("min_p", 0.0).min(1.0) as f32,
        }
    }
}
