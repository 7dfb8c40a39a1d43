//! A request's `dsas` options.

use dsas_method::SteeringParams;
use dsas_pipeline::{Mode, SelectionOptions};
use dsas_prompt::Chat;
use serde::Deserialize;
use utoipa::ToSchema;

use super::body::UnsupportedField;
use super::citations::DocumentLinks;
use super::documents::{Document, convert_documents};
use super::error::ApiError;
use crate::served::ServedModel;
use crate::settings::Settings;

pub const MISPLACED_OPTIONS: [UnsupportedField; 2] =
    [("alpha", "", "put it inside `dsas`"), ("beta", "", "put it inside `dsas`")];

#[derive(Default, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct DsasOptions {
    /// Default `focus` if the model's profile shows a gain or with an upstream server, else `paper`.
    pub mode: Option<Mode>,
    /// The strength of the position weight; 0 turns it off. Default 1.
    #[schema(minimum = 0, maximum = 16)]
    pub alpha: Option<f64>,
    /// The lowest gate; 1 equals mode `off`. Default 0.7 in `paper`. In `focus` it is 0, which leaves out what is set aside.
    #[schema(minimum = 0, maximum = 1)]
    pub beta: Option<f64>,
    /// The tokens that score a paragraph. Default 10.
    #[schema(minimum = 1)]
    pub top_k: Option<usize>,
    /// The share of the layers, counted from the last, that are steered. Default 0.5.
    #[schema(minimum = 0, maximum = 1)]
    pub layer_fraction: Option<f64>,
    /// Contextual gate weighting. Default true.
    pub cgw: Option<bool>,
    /// Reciprocal attention suppression. Default true.
    pub ras: Option<bool>,
    /// The part of the last user message that is the question. Default all of it.
    pub question: Option<String>,
    /// Longer documents are cut into several paragraphs. Default 512.
    #[schema(minimum = 16)]
    pub max_paragraph_tokens: Option<usize>,
    /// Adds each steered layer's figures to the response.
    pub explain: Option<bool>,
    /// Adds where attention went to the response. It takes at most 64 paragraphs, and reuses no cache.
    pub attention: Option<bool>,
    /// Ties each sentence of the answer to the sentences of documents behind it.
    pub citations: Option<bool>,
}

/// The chat has no messages yet.
pub fn convert_documents_and_options(
    documents: Option<Vec<Document>>,
    options: Option<DsasOptions>,
    settings: &Settings,
    model: &ServedModel,
) -> Result<(Chat, SelectionOptions, DocumentLinks), ApiError> {
    let options = options.unwrap_or_default();
    let selection = convert_selection(&options, settings, model);
    let max_paragraph_tokens = options.max_paragraph_tokens.unwrap_or(Chat::default().max_paragraph_tokens);
    if max_paragraph_tokens < 16 {
        return Err(ApiError::invalid("dsas.max_paragraph_tokens", "must be at least 16"));
    }
    let chat = Chat {
        documents: convert_documents(documents.unwrap_or_default())?,
        citations: options.citations.unwrap_or(false),
        question: options.question,
        max_paragraph_tokens,
        ..Chat::default()
    };
    let links = if chat.citations { DocumentLinks::new(&chat.documents)? } else { DocumentLinks::default() };
    Ok((chat, selection, links))
}

fn convert_selection(options: &DsasOptions, settings: &Settings, model: &ServedModel) -> SelectionOptions {
    let mode = options.mode.unwrap_or_else(|| settings.get_default_mode(model));
    let defaults = match mode {
        Mode::Off | Mode::Paper => settings.paper_params,
        Mode::Focus => settings.focus_params,
    };
    let params = SteeringParams {
        alpha: options.alpha.unwrap_or(defaults.alpha),
        beta: options.beta.unwrap_or(defaults.beta),
        top_k: options.top_k.unwrap_or(defaults.top_k),
        layer_fraction: options.layer_fraction.unwrap_or(defaults.layer_fraction),
        cgw: options.cgw.unwrap_or(defaults.cgw),
        ras: options.ras.unwrap_or(defaults.ras),
    };
    SelectionOptions {
        mode,
        params,
        explain: options.explain.unwrap_or(false),
        attention: options.attention.unwrap_or(false),
    }
}
