//! From a checkpoint and a backend to a running engine.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result, anyhow, ensure};
use bytesize::ByteSize;
use dsas_engine::{DeviceLock, Engine, MIN_SCORER_BLOCKS, QueueLimits, ScoringEngine};
use dsas_kernels::Backend;
use dsas_kernels::check::{Case, compare};
use dsas_method::focus::Profile;
use dsas_model_runner::{Budget, Checkpoint, Config, Decoder, Runner};
use dsas_prompt::{ModelFiles, PromptFormat};

use super::blocking::{BlockingPool, PROMPT_CONCURRENCY};
use super::profiles::{ProfileFile, select_profile};
use super::scorer::{LazyScorer, Scorer, ScorerSource};
use super::{LoadedModel, SamplingDefaults};

const GRAMMAR_CONCURRENCY: usize = 1;
/// What a scorer's weights are assumed to need before its config is read: the larger built-in scorer's, rounded up.
const SCORER_PARAMETER_COUNT: f64 = 0.3e9;

/// A model whose config is read and whose device is open, but whose weights are not loaded.
pub struct OpenedModel {
    pub thread_pool: rayon::ThreadPool,
    pub checkpoint: Checkpoint,
    pub config: Config,
    pub backend: Arc<dyn Backend>,
}

pub struct LoadOptions {
    /// The hub id or path.
    pub source: String,
    pub served_name: String,
    /// Without one, a built-in profile that fits is used.
    pub profile: Option<ProfileFile>,
    /// `None` if the model scores for itself.
    pub scorer: Option<ScorerSource>,
    pub cache_bytes: Option<u64>,
    pub max_model_len: Option<usize>,
    pub drafts: bool,
    pub queue_limits: QueueLimits,
}

/// Where a scorer's profile comes from.
#[derive(Clone)]
pub enum ScorerProfile {
    BuiltIn,
    File(Box<ProfileFile>),
    /// None yet, for calibration: it reads this many layers, or else the default count.
    Blank(Option<usize>),
}

/// How many layers a new profile reads.
pub fn resolve_layer_count(requested: Option<usize>, model_layer_count: usize) -> Result<usize> {
    let layer_count = requested.unwrap_or((5 * model_layer_count).div_ceil(8));
    ensure!((1..=model_layer_count).contains(&layer_count), "--layers must be from 1 to {model_layer_count}");
    Ok(layer_count)
}

impl OpenedModel {
    /// Everything that can be refused without the weights is refused before they are downloaded.
    pub fn load(self, options: LoadOptions) -> Result<LoadedModel> {
        let scorer_weight_bytes =
            options.scorer.as_ref().map(|_| (SCORER_PARAMETER_COUNT * self.backend.weight_size(None)) as u64);
        let budget = Budget::plan(
            &self.config,
            &*self.backend,
            options.cache_bytes,
            options.max_model_len,
            scorer_weight_bytes,
        )?;
        let check_ms = self.check_kernels()?.as_millis() as u64;
        let Self { thread_pool, checkpoint, config, backend } = self;
        let files = read_model_files(&checkpoint)?;
        let format = PromptFormat::load(&files, config.vocab_size).map_err(Error::msg)?;
        let identity = checkpoint.compute_identity(&config, &options.source)?;
        let profile = select_profile(options.profile, &identity, false)?;
        let decoder = thread_pool.install(|| Decoder::load(&checkpoint, config, backend.clone()))?;
        let runner = Runner::new(decoder, budget, thread_pool.current_num_threads())?;
        let device_lock = DeviceLock::default();
        tracing::info!(
            model = options.source,
            device = backend.name(),
            dtype = backend.dtype().as_str(),
            threads = thread_pool.current_num_threads(),
            weights = %ByteSize(budget.weight_bytes),
            cache = %ByteSize(budget.cache_bytes),
            context = runner.capacity.max_model_len,
            profile = profile.is_some(),
            check_ms,
            "loaded"
        );
        Ok(LoadedModel {
            name: options.served_name,
            identity,
            accelerator: get_accelerator(&*backend),
            budget,
            format: Arc::new(format),
            scorer: options
                .scorer
                .map(|source| LazyScorer::new(source, Some(budget.scorer_cache_bytes), device_lock.clone())),
            engine: Engine::start(runner, thread_pool, device_lock, options.queue_limits, options.drafts),
            sampling_defaults: SamplingDefaults::from_config(&files.generation_config),
            profile: profile.map(Arc::new),
            prompt_pool: BlockingPool::new(PROMPT_CONCURRENCY),
            grammar_pool: BlockingPool::new(GRAMMAR_CONCURRENCY),
        })
    }

    /// Loads only the layers that the profile reads. Without `cache_bytes`, the cache is sized from free memory.
    pub(super) fn load_scorer(
        self,
        source: &ScorerSource,
        cache_bytes: Option<u64>,
        device_lock: DeviceLock,
    ) -> Result<Scorer> {
        self.check_kernels()?;
        let Self { thread_pool, checkpoint, config, backend } = self;
        let format = PromptFormat::load(&read_model_files(&checkpoint)?, config.vocab_size).map_err(Error::msg)?;
        let identity = checkpoint.compute_identity(&config, &source.name)?;
        let profile = match source.profile.clone() {
            ScorerProfile::Blank(requested) => {
                let layer_count = resolve_layer_count(requested, identity.layers)?;
                Some(Profile { scorer: true, ..Profile::blank(identity, layer_count) })
            }
            ScorerProfile::File(file) => select_profile(Some(*file), &identity, true)?,
            ScorerProfile::BuiltIn => select_profile(None, &identity, true)?,
        };
        let profile = profile.context(
            "it has no built-in scorer profile: make one with `dsas calibrate --as-scorer`, and pass it as --scorer-profile",
        )?;
        let config = config.into_scorer(profile.layers);
        let min_cache_bytes = MIN_SCORER_BLOCKS as u64 * Budget::get_block_bytes(&config, &*backend);
        if let Some(cache_bytes) = cache_bytes.filter(|&bytes| bytes < min_cache_bytes) {
            let [needed, available] = [min_cache_bytes, cache_bytes].map(ByteSize);
            return Err(anyhow!("it needs a cache of {needed}, and its part of --cache-size is {available}"));
        }
        let budget = Budget::plan(&config, &*backend, cache_bytes, None, None)?;
        let decoder = thread_pool.install(|| Decoder::load(&checkpoint, config, backend.clone()))?;
        let runner = Runner::new(decoder, budget, thread_pool.current_num_threads())?;
        tracing::info!(
            model = source.name,
            device = backend.name(),
            layers = profile.layers,
            weights = %ByteSize(budget.weight_bytes),
            cache = %ByteSize(budget.cache_bytes),
            "loaded the scorer"
        );
        Ok(Scorer {
            name: source.name.clone(),
            accelerator: get_accelerator(&*backend),
            profile,
            format,
            engine: ScoringEngine::start(runner, thread_pool, device_lock),
            prompt_pool: BlockingPool::new(PROMPT_CONCURRENCY),
        })
    }

    /// Returns the time that it took.
    fn check_kernels(&self) -> Result<Duration> {
        let start = Instant::now();
        let Config { heads, kv_heads, .. } = self.config;
        self.thread_pool
            .install(|| compare(&*self.backend, &Case::quick(heads.size, heads.count / kv_heads.count)))
            .map_err(|error| anyhow!("the kernels failed their start-up check, so they will not serve: {error}"))?;
        Ok(start.elapsed())
    }
}

fn get_accelerator(backend: &dyn Backend) -> Option<String> {
    (!backend.device().is_cpu()).then(|| backend.name())
}

fn read_model_files(checkpoint: &Checkpoint) -> Result<ModelFiles> {
    let chat_template = checkpoint.text("chat_template.jinja")?;
    Ok(ModelFiles {
        tokenizer: checkpoint.tokenizer()?,
        tokenizer_config: checkpoint.json("tokenizer_config.json")?,
        config: checkpoint.json("config.json")?,
        generation_config: checkpoint.json("generation_config.json")?,
        tool_template: match chat_template {
            Some(_) => checkpoint.text("additional_chat_templates/tool_use.jinja")?,
            None => None,
        },
        chat_template,
    })
}
