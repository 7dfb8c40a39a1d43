//! Citations, and the same as OpenAI's `annotations`.

use std::collections::BTreeMap;

use dsas_pipeline::Citation;
use dsas_prompt::Document;
use serde::Serialize;
use utoipa::ToSchema;

use super::error::ApiError;

/// Every annotation repeats its document's URL.
const MAX_URL_BYTES: usize = 8192;

/// Only with `dsas.citations`. In a stream these come once, whole, before the finish reason.
#[derive(Default, Serialize, ToSchema)]
pub struct Cited {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub citations: Option<Vec<Citation>>,
    /// For cited documents that have a `url`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub annotations: Vec<Annotation>,
}

#[derive(Serialize, ToSchema)]
pub struct Annotation {
    pub r#type: &'static str,
    pub url_citation: UrlCitation,
}

#[derive(Serialize, ToSchema)]
pub struct UrlCitation {
    pub start_index: usize,
    pub end_index: usize,
    pub url: String,
    pub title: String,
}

/// The URL and title of each document that has a URL, by its index.
#[derive(Default)]
pub struct DocumentLinks(BTreeMap<usize, (String, String)>);

impl DocumentLinks {
    pub fn new(documents: &[Document]) -> Result<Self, ApiError> {
        let mut links = BTreeMap::new();
        for (index, Document { url, title, .. }) in documents.iter().enumerate() {
            let Some(url) = url else { continue };
            if url.len() > MAX_URL_BYTES {
                return Err(ApiError::invalid(
                    format!("documents[{index}].url"),
                    format!("is longer than {MAX_URL_BYTES} bytes"),
                ));
            }
            links.insert(index, (url.clone(), title.clone().unwrap_or_default()));
        }
        Ok(Self(links))
    }

    pub fn annotate(&self, citations: Option<Vec<Citation>>) -> Cited {
        let annotations = citations.iter().flatten().flat_map(|citation| {
            let links: BTreeMap<_, _> =
                citation.sources.iter().filter_map(|source| self.0.get_key_value(&source.document)).collect();
            links.into_values().cloned().map(|(url, title)| Annotation {
                r#type: "url_citation",
                url_citation: UrlCitation { start_index: citation.start, end_index: citation.end, url, title },
            })
        });
        Cited { annotations: annotations.collect(), citations }
    }
}
