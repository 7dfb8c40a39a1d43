//! Ties each sentence of an answer to the sentences of documents that its tokens attended to.

use std::collections::BTreeMap;
use std::sync::Arc;

use dsas_method::Span;
use dsas_prompt::{Delta, Paragraph, Sentence, sentences};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

const MAX_SOURCES: usize = 3;
/// A further source is cited if it has this share of the first one's weight.
const MIN_RELATIVE_WEIGHT: f32 = 0.5;

/// A sentence of the answer. Offsets are half-open, in Unicode code points.
#[derive(Clone, Deserialize, Serialize, ToSchema)]
pub struct Citation {
    pub start: usize,
    pub end: usize,
    pub text: String,
    /// The strongest first.
    pub sources: Vec<Source>,
}

/// A sentence of a document's text.
#[derive(Clone, Deserialize, Serialize, ToSchema)]
pub struct Source {
    pub r#type: String,
    /// The document's index in the request.
    pub document: usize,
    pub id: Option<String>,
    pub start: usize,
    pub end: usize,
}

/// What the choices of one prompt may cite.
pub struct SourceIndex {
    sentences: Vec<Sentence>,
    paragraphs: Vec<Paragraph>,
}

impl SourceIndex {
    pub fn new(sentences: Vec<Sentence>, paragraphs: Vec<Paragraph>) -> Self {
        Self { sentences, paragraphs }
    }

    pub fn list_spans(&self) -> Vec<Span> {
        self.sentences.iter().map(|sentence| sentence.tokens.clone()).collect()
    }

    fn get_source(&self, index: usize) -> Source {
        let Sentence { paragraph, chars, .. } = &self.sentences[index];
        let Paragraph { document, id, .. } = &self.paragraphs[*paragraph];
        Source { r#type: "document".into(), document: *document, id: id.clone(), start: chars.start, end: chars.end }
    }
}

/// Collects the citations of one choice.
pub struct CitationBuilder {
    sources: Arc<SourceIndex>,
    content: String,
    /// The sentence weights of tokens whose text has not been released yet.
    pending: Vec<(usize, f32)>,
    /// A byte offset in `content`, the index of a source, and its weight.
    weights: Vec<(usize, usize, f32)>,
}

impl CitationBuilder {
    pub fn new(sources: Arc<SourceIndex>) -> Self {
        Self { sources, content: String::new(), pending: Vec::new(), weights: Vec::new() }
    }

    /// Takes a token's sentence weights, and the text that was released with it.
    pub fn push(&mut self, sentence_weights: Vec<(usize, f32)>, deltas: &[Delta]) {
        self.pending.extend(sentence_weights);
        for delta in deltas {
            let pending = std::mem::take(&mut self.pending);
            let Delta::Content(text) = delta else { continue };
            // Whitespace and punctuation are not attributed.
            if let Some(letter) = text.rfind(char::is_alphanumeric) {
                let offset = self.content.len() + letter;
                self.weights.extend(pending.into_iter().map(|(source, weight)| (offset, source, weight)));
            }
            self.content += text;
        }
    }

    pub fn finish(self) -> Vec<Citation> {
        let mut weights = self.weights.into_iter().peekable();
        let mut citations = Vec::new();
        for sentence in sentences(&self.content) {
            let mut totals = BTreeMap::new();
            while let Some((_, source, weight)) = weights.next_if(|&(offset, ..)| offset < sentence.bytes.end) {
                *totals.entry(source).or_insert(0.0f32) += weight;
            }
            let mut totals: Vec<_> = totals.into_iter().collect();
            totals.sort_by(|a, b| b.1.total_cmp(&a.1));
            let Some(&(_, largest)) = totals.first() else { continue };
            let cited =
                totals.into_iter().take(MAX_SOURCES).filter(|&(_, total)| total >= MIN_RELATIVE_WEIGHT * largest);
            citations.push(Citation {
                start: sentence.chars.start,
                end: sentence.chars.end,
                text: self.content[sentence.bytes].into(),
                sources: cited.map(|(source, _)| self.sources.get_source(source)).collect(),
            });
        }
        citations
    }
}
