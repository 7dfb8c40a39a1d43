//! The shapes in which a request may give its documents.

use serde::Deserialize;
use serde_json::{Map, Value};
use utoipa::ToSchema;

use super::error::ApiError;

#[derive(Deserialize, ToSchema)]
#[serde(
    untagged,
    expecting = "expected a string, or an object with `text` or `data` whose `title` and `url`, if any, are strings and whose `id` is a string or an integer"
)]
pub enum Document {
    Plain(String),
    Text {
        text: String,
        title: Option<String>,
        id: Option<DocumentId>,
        /// Citations of the document also come as OpenAI's `annotations`.
        url: Option<String>,
    },
    /// Cohere's shape.
    Data {
        data: DocumentData,
        id: Option<DocumentId>,
    },
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged)]
pub enum DocumentId {
    Text(String),
    Number(i64),
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged)]
pub enum DocumentData {
    Text(String),
    /// `title` is the title, and `text`, `snippet` or `content` the text. Other fields follow it as `name: value` lines.
    #[schema(value_type = Object)]
    Fields(Map<String, Value>),
}

pub fn convert_documents(documents: Vec<Document>) -> Result<Vec<dsas_prompt::Document>, ApiError> {
    documents.into_iter().enumerate().map(|(index, document)| convert_document(index, document)).collect()
}

pub fn convert_document(index: usize, document: Document) -> Result<dsas_prompt::Document, ApiError> {
    let (id, title, url, text) = match document {
        Document::Plain(text) => (None, None, None, text),
        Document::Text { text, title, id, url } => (id, title, url, text),
        Document::Data { data: DocumentData::Text(text), id } => (id, None, None, text),
        Document::Data { data: DocumentData::Fields(fields), id } => {
            let empty = || ApiError::invalid(format!("documents[{index}]"), "has no text in its `data`");
            let dsas_prompt::Document { title, url, text, .. } =
                dsas_prompt::Document::from_fields(fields).ok_or_else(empty)?;
            (id, title, url, text)
        }
    };
    let id = id.map(|id| match id {
        DocumentId::Text(id) => id,
        DocumentId::Number(id) => id.to_string(),
    });

    if id.as_ref().is_some_and(|id| id.len() > dsas_prompt::Document::MAX_ID_BYTES) {
        return Err(ApiError::invalid(
            format!("documents[{index}].id"),
            format!("is longer than {} bytes", dsas_prompt::Document::MAX_ID_BYTES),
        ));
    }
    Ok(dsas_prompt::Document { id, title: title.filter(|title| !title.trim().is_empty()), url, text })
}
