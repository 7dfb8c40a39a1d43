//! The wire types of rerank.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use crate::protocol::documents::Document;
use crate::protocol::envelope::Usage;

/// Unknown fields are ignored, and null means absent.
#[derive(Deserialize, ToSchema)]
pub struct RerankRequest {
    /// The served name, or `default`.
    #[schema(example = "default")]
    pub model: Option<String>,
    #[schema(min_length = 1)]
    pub query: String,
    #[schema(value_type = Vec<RerankDocument>)]
    pub documents: Vec<Value>,
    /// The fields of each record to rank it by, in order. Default its `title` and `text` or, without a `text`, all.
    pub rank_fields: Option<Vec<String>>,
    /// How many results to return. Default all.
    #[schema(minimum = 1)]
    pub top_n: Option<usize>,
    /// Adds each document's text to its result. Default false.
    pub return_documents: Option<bool>,
    /// Requests share cached prefixes only if their API key and this match.
    pub cache_salt: Option<String>,
}

/// A chat's document, or a record with any fields.
#[derive(ToSchema)]
#[serde(untagged)]
#[allow(dead_code, reason = "it only describes the items of `documents`")]
pub enum RerankDocument {
    Document(Document),
    #[schema(value_type = Object)]
    Record(Map<String, Value>),
}

#[derive(Serialize, ToSchema)]
pub struct Ranking {
    pub id: String,
    pub model: String,
    /// The best first.
    pub results: Vec<Ranked>,
    pub usage: Usage,
}

#[derive(Serialize, ToSchema)]
pub struct Ranked {
    /// The document's index in the request.
    pub index: usize,
    /// From 0 to 1: the score of its best paragraph.
    pub relevance_score: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub document: Option<RankedText>,
}

#[derive(Serialize, ToSchema)]
pub struct RankedText {
    pub text: String,
}
