//! The served model's own scores for any number of documents, read in windows that fit the context.

use std::sync::Arc;

use dsas_engine::{CacheScope, QueuePermit};
use dsas_method::ranking;
use dsas_prompt::{Chat, DISTRACTOR, Document, Message, Prompt, PromptError, Role};

use super::scorer::ParagraphScorer;
use crate::error::PipelineError;
use crate::model::LoadedModel;

/// Attention's cost grows with the square of a window.
const MAX_WINDOW_TOKENS: usize = 8192;

/// A document, or part of one, and its index in the caller's list.
type Entry = (usize, Document);

/// A paragraph and its score.
type ScoredEntry = (Entry, f64);

/// Entries that fit one prompt.
struct Window {
    entry_indices: Vec<usize>,
    chat: Chat,
    prompt: Prompt,
}

pub struct WindowedScorer<'a> {
    pub model: &'a Arc<LoadedModel>,
    pub query: &'a str,
    pub top_k: usize,
    /// The most tokens in the windows of one round.
    pub max_tokens: usize,
    pub permit: QueuePermit,
    pub scope: CacheScope,
    /// Takes each window's token count, and how many of those were cached.
    pub on_window: &'a (dyn Fn(usize, usize) + Sync),
}

impl WindowedScorer<'_> {
    /// A document's score is that of its best paragraph, or 0 if it has none.
    pub async fn score_documents(&self, documents: &[Document]) -> Result<Vec<f64>, PipelineError> {
        self.score_best_paragraphs(documents.to_vec(), usize::MAX).await
    }

    async fn score_best_paragraphs(
        &self,
        documents: Vec<Document>,
        previous_window_count: usize,
    ) -> Result<Vec<f64>, PipelineError> {
        let mut scores = vec![0.0; documents.len()];
        for ((index, _), score) in self.score_paragraphs(documents, previous_window_count).await? {
            scores[index] = score.max(scores[index]);
        }
        Ok(scores)
    }

    /// Scores are relative to their window, so the windows' best paragraphs are scored together in a further round.
    /// Each window is then scaled so that its best paragraph has the score from that round.
    async fn score_paragraphs(
        &self,
        documents: Vec<Document>,
        previous_window_count: usize,
    ) -> Result<Vec<ScoredEntry>, PipelineError> {
        let query = self.query.to_owned();
        let max_tokens = self.max_tokens;
        let windows =
            self.model.run_blocking(move |model| create_windows(model, &query, documents, max_tokens)).await?;
        let mut window_scores = Vec::new();
        for window in windows {
            window_scores.push(self.score_window(window).await?);
        }
        // Each round must have fewer windows by a third, which only very long titles prevent.
        if window_scores.len() > 1 && window_scores.len() <= previous_window_count / 3 * 2 {
            let best_paragraphs = window_scores.iter().map(|scored| scored[0].0.1.clone()).collect();
            let round_scores = Box::pin(self.score_best_paragraphs(best_paragraphs, window_scores.len())).await?;
            for (scored, round_score) in window_scores.iter_mut().zip(round_scores) {
                let best = scored[0].1.max(f64::MIN_POSITIVE);
                scored.iter_mut().for_each(|(_, score)| *score = *score / best * round_score);
            }
        }
        Ok(window_scores.concat())
    }

    /// A window's paragraphs, the best first.
    async fn score_window(
        &self,
        Window { entry_indices, chat, prompt }: Window,
    ) -> Result<Vec<ScoredEntry>, PipelineError> {
        let scorer = ParagraphScorer::from_model(self.model, &prompt, &chat.documents, self.top_k);
        let result =
            self.model.read_features(&prompt, scorer.get_feature_set(), self.permit.share(), self.scope).await?;
        (self.on_window)(prompt.tokens.len(), result.cached_token_count);
        let scores = scorer.compute_scores(&result.evidence.features);
        let scored = ranking(&scores).into_iter().filter_map(|index| {
            let paragraph = &prompt.paragraphs[index];
            // The distractor has no entry.
            let entry_index = *entry_indices.get(paragraph.document)?;
            let title = chat.documents[paragraph.document].title.clone();
            let text = prompt.text[paragraph.bytes.clone()].into();
            Some(((entry_index, Document { title, text, ..Document::default() }), scores[index]))
        });
        Ok(scored.collect())
    }
}

/// Halves the list, and then a document, until each part fits. Parts with no text are left out.
fn create_windows(
    model: &LoadedModel,
    query: &str,
    documents: Vec<Document>,
    max_tokens: usize,
) -> Result<Vec<Window>, PipelineError> {
    let max_model_len = model.engine.capacity.max_model_len;
    let create_chat = |documents| Chat {
        messages: vec![Message::new(Role::User, query)],
        documents,
        // Several paragraphs must fit a window, to be compared.
        max_paragraph_tokens: (max_model_len / 8).clamp(16, Chat::default().max_paragraph_tokens),
        ..Chat::default()
    };
    let query_prompt =
        model.format.render(&create_chat(Vec::new()), max_model_len / 2).map_err(|error| match error {
            PromptError::TooLong { .. } => PipelineError::invalid(
                "query",
                format!("must take less than half of the context of {max_model_len} tokens"),
            ),
            error => PipelineError::from_prompt_error(error, "query", max_model_len),
        })?;
    let window_limit = max_model_len.min(MAX_WINDOW_TOKENS + query_prompt.tokens.len());

    let mut parts: Vec<Vec<Entry>> = vec![documents.into_iter().enumerate().collect()];
    let mut windows = Vec::new();
    let mut token_count = 0;
    while let Some(part) = parts.pop() {
        let (entry_indices, documents): (Vec<_>, _) = part.into_iter().unzip();
        let mut chat = create_chat(documents);
        match model.format.render(&chat, window_limit) {
            Ok(prompt) if entry_indices.is_empty() || prompt.paragraphs.is_empty() => {}
            Ok(mut prompt) => {
                if prompt.paragraphs.len() == 1 {
                    chat.documents.push(Document { text: DISTRACTOR.into(), ..Document::default() });
                    prompt = model.format.render(&chat, max_model_len).unwrap_or(prompt);
                }
                token_count += prompt.tokens.len();
                windows.push(Window { entry_indices, chat, prompt });
            }
            Err(PromptError::TooLong { .. }) => {
                parts.extend(split_in_half(entry_indices.into_iter().zip(chat.documents).collect())?.into_iter().rev());
            }
            Err(error) => return Err(PipelineError::from_prompt_error(error, "documents", max_model_len)),
        }
        if token_count > max_tokens {
            return Err(PipelineError::invalid(
                "documents",
                format!("take more than the limit of {max_tokens} tokens"),
            ));
        }
    }
    Ok(windows)
}

fn split_in_half(mut entries: Vec<Entry>) -> Result<[Vec<Entry>; 2], PipelineError> {
    if let [(index, document)] = &mut entries[..] {
        let index = *index;
        let middle = document.text.floor_char_boundary(document.text.len() / 2);
        if middle < document.title.as_ref().map_or(0, String::len).max(1) {
            let problem = "does not fit the context with its title and the query";
            return Err(PipelineError::invalid(format!("documents[{index}]"), problem));
        }
        let space = document.text[..middle].rfind(char::is_whitespace).filter(|&space| space > middle / 2);
        let text = document.text.split_off(space.unwrap_or(middle));
        let rest = Document { title: document.title.clone(), text, ..Document::default() };
        entries.push((index, rest));
    }
    // By size, so that short documents beside a long one stay together.
    let sizes = || entries.iter().map(|(_, document)| document.text.len() + 1);
    let half = sizes().sum::<usize>() / 2;
    let first_count = sizes()
        .scan(0, |total, size| Some(std::mem::replace(total, *total + size) + size / 2))
        .take_while(|&middle| middle < half)
        .count();
    let second = entries.split_off(first_count.clamp(1, entries.len() - 1));
    Ok([entries, second])
}
