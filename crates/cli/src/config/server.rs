//! The flags of the HTTP server.

use std::num::NonZeroUsize;
use std::time::Duration;

use anyhow::{Result, anyhow};
use bytesize::ByteSize;
use dsas_engine::QueueLimits;
use dsas_method::SteeringParams;
use dsas_pipeline::Mode;
use dsas_server::{HeaderValue, Limits, Settings};

#[derive(clap::Args)]
pub struct ServerArgs {
    /// A key that clients must send; repeat it, or separate keys with commas
    #[arg(long, env = "DSAS_API_KEY", hide_env_values = true, value_delimiter = ',')]
    api_key: Vec<String>,
    /// A host name that clients may use when there is no key; repeatable
    #[arg(long, env = "DSAS_ALLOWED_HOST", value_delimiter = ',')]
    allowed_host: Vec<String>,
    /// An origin whose pages may call the server (CORS), or *; repeatable
    #[arg(long, env = "DSAS_ALLOWED_ORIGIN", value_delimiter = ',')]
    allowed_origin: Vec<HeaderValue>,
    /// Seconds that requests in flight get to finish after SIGTERM
    #[arg(long, env = "DSAS_DRAIN_TIMEOUT", default_value = "120", value_parser = parse_seconds)]
    drain_timeout: Duration,
    /// Seconds after SIGTERM in which /ready fails but requests are still taken, so that a balancer can notice
    #[arg(long, env = "DSAS_DRAIN_DELAY", default_value = "0", value_parser = parse_seconds)]
    drain_delay: Duration,
    #[command(flatten)]
    defaults: DefaultArgs,
    #[command(flatten)]
    limits: LimitArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Defaults for a request's `dsas` options")]
struct DefaultArgs {
    /// off, paper or focus [default: focus if the model's profile shows a gain or with --upstream, else paper]
    #[arg(long, env = "DSAS_DEFAULT_MODE", value_parser = parse_mode)]
    default_mode: Option<Mode>,
    /// The strength of the position weight, 0 to 16
    #[arg(long, env = "DSAS_DEFAULT_ALPHA", default_value_t = SteeringParams::default().alpha)]
    default_alpha: f64,
    /// The lowest gate, 0 to 1, in both modes; above 0, focus leaves nothing out [default: 0.7 in paper, 0 in focus]
    #[arg(long, env = "DSAS_DEFAULT_BETA")]
    default_beta: Option<f64>,
    /// The tokens that score a paragraph
    #[arg(long, env = "DSAS_DEFAULT_TOP_K", default_value_t = SteeringParams::default().top_k)]
    default_top_k: usize,
    /// The share of the layers that are steered, 0 to 1
    #[arg(long, env = "DSAS_DEFAULT_LAYER_FRACTION", default_value_t = SteeringParams::default().layer_fraction)]
    default_layer_fraction: f64,
    /// Contextual gate weighting
    #[arg(long, env = "DSAS_DEFAULT_CGW", default_value_t = true, action = clap::ArgAction::Set)]
    default_cgw: bool,
    /// Reciprocal attention suppression
    #[arg(long, env = "DSAS_DEFAULT_RAS", default_value_t = true, action = clap::ArgAction::Set)]
    default_ras: bool,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Limits")]
struct LimitArgs {
    /// Bytes in a request body
    #[arg(long, env = "DSAS_MAX_BODY_SIZE", default_value = "32MiB")]
    max_body_size: ByteSize,
    /// Values in a request's JSON
    #[arg(long, env = "DSAS_MAX_JSON_VALUES", default_value_t = 262_144)]
    max_json_values: usize,
    /// Documents in a request
    #[arg(long, env = "DSAS_MAX_DOCUMENTS", default_value_t = 4096)]
    max_documents: usize,
    /// Messages in a request
    #[arg(long, env = "DSAS_MAX_MESSAGES", default_value_t = 4096)]
    max_messages: usize,
    /// The largest `n`
    #[arg(long, env = "DSAS_MAX_CHOICES", default_value = "16")]
    max_choices: NonZeroUsize,
    /// Stop strings in a request
    #[arg(long, env = "DSAS_MAX_STOPS", default_value_t = 16)]
    max_stops: usize,
    /// Tokens in the documents of a rerank request
    #[arg(long, env = "DSAS_MAX_RERANK_TOKENS", default_value_t = 262_144)]
    max_rerank_tokens: usize,
    /// Requests waiting for their first token
    #[arg(long, env = "DSAS_MAX_WAITING", default_value = "256")]
    max_waiting: NonZeroUsize,
    /// Bytes in the bodies of waiting requests
    #[arg(long, env = "DSAS_MAX_WAITING_SIZE", default_value = "256MiB")]
    max_waiting_size: ByteSize,
    /// Estimated seconds of prefill that a new request may queue behind
    #[arg(long, env = "DSAS_MAX_WAIT", default_value = "300", value_parser = parse_seconds)]
    max_wait: Duration,
    /// Seconds for sending a request, and for a reader that stalls
    #[arg(long, env = "DSAS_CLIENT_TIMEOUT", default_value = "60", value_parser = parse_seconds)]
    client_timeout: Duration,
}

pub fn parse_seconds(text: &str) -> Result<Duration> {
    Ok(Duration::try_from_secs_f64(text.trim_end_matches('s').parse()?)?)
}

pub fn parse_mode(text: &str) -> serde_json::Result<Mode> {
    serde_json::from_value(text.into())
}

impl ServerArgs {
    pub fn create_settings(&self) -> Result<Settings> {
        let Self { defaults, limits, .. } = self;
        let paper_params = SteeringParams {
            alpha: defaults.default_alpha,
            beta: defaults.default_beta.unwrap_or(SteeringParams::default().beta),
            top_k: defaults.default_top_k,
            layer_fraction: defaults.default_layer_fraction,
            cgw: defaults.default_cgw,
            ras: defaults.default_ras,
        };
        paper_params
            .validate()
            .map_err(|error| anyhow!("--default-{} must be {}", error.name.replace('_', "-"), error.expected))?;
        let remove_blank = |values: &[String]| {
            values.iter().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty()).collect()
        };
        Ok(Settings {
            api_keys: remove_blank(&self.api_key),
            allowed_hosts: remove_blank(&self.allowed_host),
            allowed_origins: self.allowed_origin.clone(),
            default_mode: defaults.default_mode,
            paper_params,
            focus_params: SteeringParams { beta: defaults.default_beta.unwrap_or(0.0), ..paper_params },
            limits: Limits {
                body_bytes: limits.max_body_size.0 as usize,
                queue_bytes: limits.max_waiting_size.0 as usize,
                json_values: limits.max_json_values,
                documents: limits.max_documents,
                messages: limits.max_messages,
                choices: limits.max_choices.get(),
                stops: limits.max_stops,
                rerank_tokens: limits.max_rerank_tokens,
                timeout: limits.client_timeout,
            },
            drain_timeout: self.drain_timeout,
            drain_delay: self.drain_delay,
        })
    }

    pub fn get_queue_limits(&self) -> QueueLimits {
        QueueLimits { requests: self.limits.max_waiting.get(), wait: self.limits.max_wait }
    }
}
