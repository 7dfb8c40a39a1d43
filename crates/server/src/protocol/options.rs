//! The fields that chat and completions share.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::ops::RangeInclusive;

use axum::http::StatusCode;
use dsas_engine::{CacheScope, SamplingParams};
use dsas_pipeline::{GenerationOptions, LoadedModel};
use serde::Deserialize;
use utoipa::ToSchema;

use super::error::ApiError;
use crate::settings::Limits;

pub const MAX_TOP_LOGPROBS: usize = 20;

#[derive(Deserialize, ToSchema)]
pub struct CommonFields {
    /// The served name, or `default`.
    #[schema(example = "default")]
    pub model: Option<String>,
    /// A ceiling. Absent, a chat may fill the context and a completion gets 16.
    #[schema(minimum = 1)]
    pub max_tokens: Option<usize>,
    /// The same as `max_tokens`, and preferred to it.
    #[schema(minimum = 1)]
    pub max_completion_tokens: Option<usize>,
    /// Choices to generate. They share the prompt's prefill.
    #[schema(minimum = 1)]
    pub n: Option<usize>,
    /// 0 is greedy. This, `top_p`, `top_k` and `min_p` default to the model's `generation_config.json`.
    #[schema(minimum = 0, maximum = 2)]
    pub temperature: Option<f32>,
    #[schema(minimum = 0, maximum = 1)]
    pub top_p: Option<f32>,
    /// The sampler's; 0 or -1 keeps every token. DSAS's K is `dsas.top_k`.
    #[schema(minimum = -1)]
    pub top_k: Option<i64>,
    #[schema(minimum = 0, maximum = 1)]
    pub min_p: Option<f32>,
    #[schema(minimum = -2, maximum = 2)]
    pub presence_penalty: Option<f32>,
    #[schema(minimum = -2, maximum = 2)]
    pub frequency_penalty: Option<f32>,
    /// Counts the prompt too. 1 is none.
    #[schema(minimum = 0.01, maximum = 10)]
    pub repetition_penalty: Option<f32>,
    /// From token id to a bias of -100 to 100.
    pub logit_bias: Option<BTreeMap<String, f32>>,
    pub seed: Option<i64>,
    pub stop: Option<Stop>,
    /// Generate past end tokens, as benchmarks do.
    pub ignore_eos: Option<bool>,
    pub stream: Option<bool>,
    pub stream_options: Option<StreamOptions>,
    /// Requests share cached prefixes only if their API key and this match.
    pub cache_salt: Option<String>,
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a string or a list of strings")]
pub enum Stop {
    One(String),
    Many(Vec<String>),
}

#[derive(Deserialize, ToSchema)]
pub struct StreamOptions {
    /// Adds a last chunk with no choices and the usage.
    pub include_usage: Option<bool>,
}

#[derive(Clone, Copy)]
pub enum Delivery {
    Whole,
    Stream { include_usage: bool },
}

impl Delivery {
    pub fn new(stream: Option<bool>, options: Option<StreamOptions>) -> Self {
        let include_usage = options.and_then(|options| options.include_usage).unwrap_or(false);
        if stream == Some(true) { Self::Stream { include_usage } } else { Self::Whole }
    }
}

pub fn check_range<T: PartialOrd + Display>(
    param: &str,
    value: Option<T>,
    range: RangeInclusive<T>,
) -> Result<Option<T>, ApiError> {
    match value {
        Some(value) if !range.contains(&value) => {
            Err(ApiError::invalid(param, format!("must be from {} to {}, not {value}", range.start(), range.end())))
        }
        value => Ok(value),
    }
}

pub fn check_model_name(name: Option<&str>, served_name: &str) -> Result<(), ApiError> {
    match name {
        Some(name) if name != "default" && name != served_name => {
            let message = format!("The model `{name:.100}` does not exist; this server serves `{served_name}`.");
            Err(ApiError::new(StatusCode::NOT_FOUND, "model_not_found", message).at("model"))
        }
        _ => Ok(()),
    }
}

pub fn parse_options(
    fields: CommonFields,
    model: &LoadedModel,
    limits: &Limits,
    scope: CacheScope,
) -> Result<(GenerationOptions, Delivery), ApiError> {
    check_model_name(fields.model.as_deref(), &model.name)?;
    let mut stops = match fields.stop {
        Some(Stop::Many(stops)) => stops,
        Some(Stop::One(stop)) => vec![stop],
        None => Vec::new(),
    };
    if stops.len() > limits.stops {
        return Err(ApiError::invalid(
            "stop",
            format!("has {} strings, and the limit is {}", stops.len(), limits.stops),
        ));
    } else if stops.iter().any(|stop| stop.len() > 4096) {
        return Err(ApiError::invalid("stop", "has a string of more than 4096 bytes"));
    }
    stops.retain(|stop| !stop.is_empty());

    let defaults = model.sampling_defaults;
    let vocab_size = model.engine.capacity.vocab_size;
    let parse_bias = |(token, bias): (String, f32)| match token.parse::<u32>() {
        Ok(token) if (token as usize) < vocab_size => {
            check_range("logit_bias", Some(bias), -100.0..=100.0).map(|_| (token, bias))
        }
        _ => Err(ApiError::invalid(
            "logit_bias",
            format!("has the key `{token:.20}`, which is no token id below {vocab_size}"),
        )),
    };
    let sampling = SamplingParams {
        temperature: check_range("temperature", fields.temperature, 0.0..=2.0)?.unwrap_or(defaults.temperature),
        top_p: check_range("top_p", fields.top_p, 0.0..=1.0)?.unwrap_or(defaults.top_p),
        top_k: check_range("top_k", fields.top_k, -1..=i64::MAX)?.map_or(defaults.top_k, |top_k| top_k.max(0) as usize),
        min_p: check_range("min_p", fields.min_p, 0.0..=1.0)?.unwrap_or(defaults.min_p),
        presence_penalty: check_range("presence_penalty", fields.presence_penalty, -2.0..=2.0)?.unwrap_or(0.0),
        frequency_penalty: check_range("frequency_penalty", fields.frequency_penalty, -2.0..=2.0)?.unwrap_or(0.0),
        repetition_penalty: check_range("repetition_penalty", fields.repetition_penalty, 0.01..=10.0)?.unwrap_or(1.0),
        logit_bias: fields.logit_bias.into_iter().flatten().map(parse_bias).collect::<Result<_, _>>()?,
        logprobs: None,
    };
    let token_limits = [("max_completion_tokens", fields.max_completion_tokens), ("max_tokens", fields.max_tokens)];
    if let Some((param, _)) = token_limits.iter().find(|(_, limit)| *limit == Some(0)) {
        return Err(ApiError::invalid(*param, "must be at least 1"));
    }
    let options = GenerationOptions {
        sampling,
        seed: fields.seed.map_or_else(rand::random, i64::cast_unsigned),
        choice_count: check_range("n", fields.n, 1..=limits.choices)?.unwrap_or(1),
        max_tokens: fields.max_completion_tokens.or(fields.max_tokens),
        stops,
        ignore_eos: fields.ignore_eos.unwrap_or(false),
        scope,
    };
    Ok((options, Delivery::new(fields.stream, fields.stream_options)))
}
