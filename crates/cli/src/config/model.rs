//! The flags that choose a model and a device.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use bytesize::ByteSize;
use clap::ValueEnum;
use dsas_engine::{DeviceLock, QueueLimits};
use dsas_kernels::{Backend, Cpu, Isa};
use dsas_model_runner::{Checkpoint, Config, DType};
use dsas_pipeline::{
    DEFAULT_SCORER, LazyScorer, LoadOptions, LoadedModel, Mode, OpenedModel, Scorer, ScorerProfile, ScorerSource,
};

use super::profiles::read_profile;

const SELF_SCORER: &str = "self";

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Model")]
pub struct ModelArgs {
    /// A Hugging Face hub id, a directory, or a .gguf file (owner/name/file.gguf on the hub)
    #[arg(long, env = "DSAS_MODEL", default_value = "HuggingFaceTB/SmolLM2-1.7B-Instruct")]
    model: String,
    /// A branch, tag or commit of a model on the hub [default: main]
    #[arg(long, env = "DSAS_REVISION")]
    revision: Option<String>,
    /// The name that clients use [default: the value of --model]
    #[arg(long, env = "DSAS_SERVED_MODEL_NAME")]
    served_model_name: Option<String>,
    /// A profile from `dsas calibrate`, for the served model's own scores [default: the model's own, if one is built in]
    #[arg(long, env = "DSAS_PROFILE")]
    pub profile: Option<PathBuf>,
    /// The model whose attention scores paragraphs in mode focus and in rerank, named as --model is, or `self` for the
    /// served model [default: self with --profile, else HuggingFaceTB/SmolLM2-135M-Instruct]
    #[arg(long, env = "DSAS_SCORER")]
    scorer: Option<String>,
    /// The scorer's profile, from `dsas calibrate --as-scorer` [default: the scorer's own, if one is built in]
    #[arg(long, env = "DSAS_SCORER_PROFILE")]
    scorer_profile: Option<PathBuf>,
    /// auto, cpu, cuda or cuda:N
    #[arg(long, env = "DSAS_DEVICE", default_value = "auto")]
    device: DeviceChoice,
    /// The type of weights and cache; auto is bf16, except for an f32 checkpoint on the CPU
    #[arg(long, env = "DSAS_DTYPE", default_value = "auto")]
    dtype: Precision,
    /// Quantise the weights at load, on the CPU
    #[arg(long, env = "DSAS_QUANT", default_value = "none")]
    quant: Quant,
    /// Guess an answer's next tokens from the prompt, and check several at once
    #[arg(long, env = "DSAS_DRAFT", default_value_t = true, action = clap::ArgAction::Set)]
    draft: bool,
    /// CPU threads for the model [default: every core]
    #[arg(long, env = "DSAS_THREADS")]
    threads: Option<NonZeroUsize>,
    /// The CPU's instruction set: avx512-bf16, avx512, avx2, neon-dot or portable, which on a GPU leaves out what
    /// compute capability 8.0 lacks [default: the best it has]
    #[arg(long, env = "DSAS_ISA", value_parser = parse_isa)]
    isa: Option<Isa>,
    /// The most tokens in a prompt and its answer [default: the model's]
    #[arg(long, env = "DSAS_MAX_CONTEXT", value_parser = clap::value_parser!(u32).range(2..))]
    pub max_context: Option<u32>,
    /// Bytes for keys, values and held residuals, such as 4GiB [default: from free memory]
    #[arg(long, env = "DSAS_CACHE_SIZE")]
    cache_size: Option<ByteSize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum DeviceChoice {
    Auto,
    Cpu,
    Cuda(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Precision {
    Auto,
    F32,
    Bf16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Quant {
    None,
    Int8,
}

impl FromStr for DeviceChoice {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            "cuda" => Ok(Self::Cuda(0)),
            _ => text
                .strip_prefix("cuda:")
                .and_then(|index| index.parse().ok())
                .map(Self::Cuda)
                .ok_or("expected auto, cpu, cuda or cuda:N"),
        }
    }
}

fn parse_isa(name: &str) -> Result<Isa, String> {
    let available = Isa::available();
    let names = || available.iter().map(Isa::name).collect::<Vec<_>>().join(", ");
    available.iter().copied().find(|isa| isa.name() == name).ok_or_else(|| format!("this processor has {}", names()))
}

impl ModelArgs {
    pub fn name(&self) -> &str {
        &self.model
    }

    pub fn get_served_name(&self) -> &str {
        self.served_model_name.as_ref().unwrap_or(&self.model)
    }

    /// The settings that change an answer's rounding or its time.
    pub fn arithmetic(&self) -> String {
        format!("{:?}", (self.device, self.dtype, self.quant, self.draft, self.threads, self.isa().name()))
    }

    pub fn isa(&self) -> Isa {
        self.isa.unwrap_or_else(Isa::best)
    }

    /// The flags that change a prefill's attention and are no part of the model's identity, if not at their defaults.
    pub fn list_key_qualifiers(&self) -> Vec<String> {
        let quant = (self.quant != Quant::None).then(|| format!("quant {:?}", self.quant));
        let dtype = (self.dtype != Precision::Auto).then(|| format!("dtype {:?}", self.dtype));
        quant.into_iter().chain(dtype).collect()
    }

    pub fn open(&self) -> Result<OpenedModel> {
        self.open_checkpoint(&self.model, self.revision.as_deref())
    }

    fn open_checkpoint(&self, name: &str, revision: Option<&str>) -> Result<OpenedModel> {
        let threads = self.threads.or(std::thread::available_parallelism().ok()).map_or(1, NonZeroUsize::get);
        let thread_pool = rayon::ThreadPoolBuilder::new()
            .num_threads(threads)
            .thread_name(|index| format!("model-{index}"))
            .build()?;
        let checkpoint = Checkpoint::open(name, revision)?;
        let config = checkpoint.config()?;
        Ok(OpenedModel { backend: self.create_backend(&config)?, thread_pool, checkpoint, config })
    }

    /// `None` if the served model scores for itself.
    fn get_scorer_source(&self) -> Result<Option<ScorerSource>> {
        let has_only_own_profile = self.profile.is_some() && self.scorer_profile.is_none();
        let name = self.scorer.as_deref().unwrap_or(if has_only_own_profile { SELF_SCORER } else { DEFAULT_SCORER });
        let profile = match &self.scorer_profile {
            Some(_) if name == SELF_SCORER => bail!("--scorer self takes --profile, not --scorer-profile"),
            Some(path) => ScorerProfile::File(Box::new(read_profile(path)?)),
            None => ScorerProfile::BuiltIn,
        };
        Ok((name != SELF_SCORER).then(|| self.create_scorer_source(name, None, profile)))
    }

    fn create_scorer_source(&self, name: &str, revision: Option<String>, profile: ScorerProfile) -> ScorerSource {
        let args = self.clone();
        let checkpoint_name = name.to_owned();
        let open = Box::new(move || args.open_checkpoint(&checkpoint_name, revision.as_deref()));
        let is_default = self.scorer.is_none() && self.scorer_profile.is_none();
        ScorerSource { name: name.into(), profile, is_default, open }
    }

    /// Downloads and loads the model, and its scorer too if the default mode uses one. `default_mode` overrides the
    /// model's own.
    pub async fn load(self, queue_limits: QueueLimits, default_mode: Option<Mode>) -> Result<Arc<LoadedModel>> {
        let options = LoadOptions {
            source: self.model.clone(),
            served_name: self.get_served_name().into(),
            profile: self.profile.as_deref().map(read_profile).transpose()?,
            scorer: self.get_scorer_source()?,
            cache_bytes: self.cache_size.map(|size| size.0),
            max_model_len: self.max_context.map(|tokens| tokens as usize),
            drafts: self.draft,
            queue_limits,
        };
        let model = tokio::task::spawn_blocking(move || self.open()?.load(options)).await??;
        if let Some(scorer) = &model.scorer
            && default_mode.unwrap_or(model.get_default_mode()) == Mode::Focus
            && let Err(error) = scorer.load().await
        {
            if !scorer.is_replaced_by_self() || model.profile.is_none() {
                return Err(error);
            }
            tracing::warn!("the model scores for itself, as with --scorer self: {error}");
        }
        Ok(Arc::new(model))
    }

    /// Loads the model with neither a profile nor a scorer.
    pub async fn load_for_calibration(self) -> Result<Arc<LoadedModel>> {
        // DSAS_PROFILE may name the file that is about to be made.
        let args = Self { profile: None, scorer: Some(SELF_SCORER.into()), scorer_profile: None, ..self };
        args.load(QueueLimits::NONE, None).await
    }

    /// Loads the model as a scorer with a blank profile.
    pub async fn load_as_scorer(&self, layer_count: Option<usize>) -> Result<Arc<Scorer>> {
        self.load_alone(self.create_scorer_source(
            &self.model,
            self.revision.clone(),
            ScorerProfile::Blank(layer_count),
        ))
        .await
    }

    /// Loads the scorer, for a model that runs elsewhere.
    pub async fn load_scorer(&self) -> Result<Arc<Scorer>> {
        let problem = "with --upstream the model runs elsewhere, so it cannot take --scorer self or --profile";
        let source = self.get_scorer_source()?.filter(|_| self.profile.is_none());
        self.load_alone(source.context(problem)?).await
    }

    async fn load_alone(&self, source: ScorerSource) -> Result<Arc<Scorer>> {
        LazyScorer::new(source, self.cache_size.map(|size| size.0), DeviceLock::default()).load().await
    }

    fn create_backend(&self, config: &Config) -> Result<Arc<dyn Backend>> {
        let needs_cpu = self.dtype == Precision::F32 || self.quant == Quant::Int8;
        let ordinal = match self.device {
            DeviceChoice::Cuda(ordinal) => Some(ordinal),
            #[cfg(feature = "cuda")]
            DeviceChoice::Auto if !needs_cpu => dsas_kernels::Cuda::is_available().then_some(0).or_else(|| {
                tracing::warn!("no NVIDIA driver or GPU was found, so the model runs on the CPU");
                None
            }),
            _ => None,
        };
        match ordinal {
            Some(_) if needs_cpu => bail!("the CUDA kernels are bf16; --dtype f32 and --quant int8 need --device cpu"),
            #[cfg(feature = "cuda")]
            Some(ordinal) => {
                let failed = |error| anyhow::anyhow!("cannot use cuda:{ordinal} (--device cpu avoids it): {error}");
                let portable = self.isa.is_some_and(|isa| isa.name() == "portable");
                return Ok(Arc::new(dsas_kernels::Cuda::new(ordinal, config.heads.size, portable).map_err(failed)?));
            }
            #[cfg(not(feature = "cuda"))]
            Some(_) => bail!("this build has no CUDA support; build it with --features cuda"),
            None => {}
        }
        let is_f32 = self.dtype == Precision::F32 || (self.dtype == Precision::Auto && config.stored_as_f32);
        Ok(Arc::new(
            Cpu::new(self.isa(), if is_f32 { DType::F32 } else { DType::BF16 })?.with_int8(self.quant == Quant::Int8),
        ))
    }
}
