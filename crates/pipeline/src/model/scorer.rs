//! A small model that scores paragraphs for any other, and its loading on first use.

use std::sync::Arc;

use anyhow::{Result, anyhow};
use dsas_engine::{DeviceLock, ScoringEngine};
use dsas_method::focus::Profile;
use dsas_prompt::PromptFormat;
use tokio::sync::watch;

use super::blocking::BlockingPool;
use super::loader::{OpenedModel, ScorerProfile};
use crate::error::PipelineError;

pub const DEFAULT_SCORER: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

pub struct Scorer {
    pub name: String,
    /// The backend's name, unless it is the CPU.
    pub accelerator: Option<String>,
    pub profile: Profile,
    pub format: PromptFormat,
    pub engine: ScoringEngine,
    pub prompt_pool: BlockingPool,
}

impl Scorer {
    /// Runs tokenization or a regression off the async threads.
    pub(crate) async fn run_blocking<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T, PipelineError> + Send + 'static,
    ) -> Result<T, PipelineError> {
        let scorer = self.clone();
        self.prompt_pool.run(move || work(&scorer)).await?
    }
}

pub struct ScorerSource {
    /// The hub id or path.
    pub name: String,
    pub profile: ScorerProfile,
    /// Whether the operator named no scorer. If it cannot load, as on a machine that is offline, the served model
    /// then scores for itself where it can.
    pub is_default: bool,
    pub open: Box<dyn Fn() -> Result<OpenedModel> + Send + Sync>,
}

#[derive(Clone)]
enum LoadState {
    Unloaded,
    Loading,
    Loaded(Arc<Scorer>),
    Failed(String),
}

pub struct LazyScorer {
    source: Arc<ScorerSource>,
    cache_bytes: Option<u64>,
    device_lock: DeviceLock,
    state: watch::Sender<LoadState>,
}

impl LazyScorer {
    pub fn new(source: ScorerSource, cache_bytes: Option<u64>, device_lock: DeviceLock) -> Self {
        Self { source: Arc::new(source), cache_bytes, device_lock, state: watch::Sender::new(LoadState::Unloaded) }
    }

    pub fn get_name(&self) -> &str {
        &self.source.name
    }

    /// Whether it is the default scorer, and its last attempt to load has failed.
    pub fn is_replaced_by_self(&self) -> bool {
        self.source.is_default && matches!(*self.state.borrow(), LoadState::Failed(_))
    }

    pub fn get_if_loaded(&self) -> Option<Arc<Scorer>> {
        if let LoadState::Loaded(scorer) = &*self.state.borrow() { Some(scorer.clone()) } else { None }
    }

    /// Callers share one attempt, which continues if they are cancelled. After a failure, the next call tries again.
    pub async fn load(&self) -> Result<Arc<Scorer>> {
        let starts_attempt = self.state.send_if_modified(|state| {
            let is_unloaded = matches!(state, LoadState::Unloaded | LoadState::Failed(_));
            if is_unloaded {
                *state = LoadState::Loading;
            }
            is_unloaded
        });
        if starts_attempt {
            self.start_attempt();
        }
        let mut states = self.state.subscribe();
        match &*states.wait_for(|state| !matches!(state, LoadState::Loading)).await? {
            LoadState::Loaded(scorer) => Ok(scorer.clone()),
            LoadState::Failed(cause) => Err(anyhow!("cannot load the scorer {}: {cause}", self.source.name)),
            LoadState::Unloaded | LoadState::Loading => unreachable!("an attempt has ended"),
        }
    }

    /// For a request. The cause of a failure can hold paths and the hub's address, so it is only logged.
    pub async fn load_for_request(&self) -> Result<Arc<Scorer>, PipelineError> {
        self.load().await.map_err(|error| {
            tracing::error!("{error}");
            PipelineError::ScorerUnavailable
        })
    }

    fn start_attempt(&self) {
        let source = self.source.clone();
        let cache_bytes = self.cache_bytes;
        let device_lock = self.device_lock.clone();
        let attempt =
            tokio::task::spawn_blocking(move || (source.open)()?.load_scorer(&source, cache_bytes, device_lock));
        let state = self.state.clone();
        tokio::spawn(async move {
            state.send_replace(match attempt.await.unwrap_or_else(|panic| Err(panic.into())) {
                Ok(scorer) => LoadState::Loaded(Arc::new(scorer)),
                Err(error) => LoadState::Failed(error.to_string()),
            })
        });
    }

    pub(super) async fn wait_until_stopped(&self) {
        // `self` keeps the channel open.
        let _ = self.state.subscribe().wait_for(|state| matches!(state, LoadState::Loaded(_))).await;
        self.get_if_loaded().expect("it stays loaded").engine.wait_until_stopped().await;
    }
}
