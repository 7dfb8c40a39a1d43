//! Scores from a separate scorer, which encodes each paragraph independently of the others.

use std::sync::Arc;

use dsas_engine::{CacheScope, Chunk, QueuePermit, ScoringRequest};
use dsas_method::focus::{Assessment, AttentionFeatures, Profile};
use dsas_method::{Span, Spans};
use dsas_model_runner::{PAGE_TOKENS, split_evenly};
use dsas_prompt::{Chat, Document, EncodedQuery, Message, Prompt, PromptError, Role, ScoringInput};

use crate::error::PipelineError;
use crate::model::Scorer;

/// Every chunk of a passage ends before this rotary position, and the query starts at it. Each is therefore read as
/// if it were the last in the prompt.
const QUERY_POSITION: usize = 1024;

/// The tokens that a scorer was given.
#[derive(Clone, Copy, Default)]
pub struct ScorerUsage {
    pub token_count: usize,
    pub cached_token_count: usize,
}

/// Tokens that are encoded apart from all others, and the features' columns that read them.
pub(super) struct Passage {
    pub tokens: Vec<u32>,
    /// Each column's index and tokens.
    pub columns: Vec<(usize, Span)>,
}

/// The chunks that one query attends to.
struct Window {
    chunks: Vec<Chunk>,
    /// For each span of each chunk.
    columns: Vec<usize>,
}

/// One request's use of a scorer.
pub struct ScorerSession<'a> {
    pub scorer: &'a Arc<Scorer>,
    pub permit: &'a mut QueuePermit,
    pub scope: CacheScope,
    pub usage: ScorerUsage,
}

pub(super) struct Reading {
    /// One for each K.
    pub features: Vec<AttentionFeatures>,
    /// For each column.
    pub was_cached: Vec<bool>,
}

/// The prompt's `spans`, with one paragraph for each of the input's passages: its first occurrence.
pub fn get_passage_spans(input: &ScoringInput, spans: &Spans) -> Spans {
    let mut paragraphs = vec![spans.paragraphs[0].clone(); input.count_passages()];
    for (&index, span) in input.passage_indexes.iter().zip(&spans.paragraphs).rev() {
        paragraphs[index] = span.clone();
    }
    Spans { paragraphs, question: spans.question.clone(), length: spans.length }
}

pub(super) fn convert_error(error: PromptError) -> PipelineError {
    PipelineError::invalid("messages", format!("cannot be read by the scorer: {error}"))
}

impl Scorer {
    /// Cuts a chat's documents into paragraphs, where no served model's tokenizer does. `param` is the field that
    /// holds them.
    pub(super) fn render(&self, chat: &Chat, max_tokens: usize, param: &'static str) -> Result<Prompt, PipelineError> {
        self.format.render(chat, max_tokens).map_err(|error| PipelineError::from_prompt_error(error, param, max_tokens))
    }

    /// The tokens of each of a passage's chunks, without their header.
    fn split_passage(&self, query: &EncodedQuery, token_count: usize) -> impl Iterator<Item = Span> + use<> {
        split_evenly(0..token_count, self.engine.max_chunk_tokens - query.passage_header.len())
    }

    pub(super) fn count_blocks(&self, query: &EncodedQuery, token_count: usize) -> usize {
        let parts = self.split_passage(query, token_count);
        parts.map(|part| (query.passage_header.len() + part.len()).div_ceil(PAGE_TOKENS)).sum()
    }

    /// What a window holds beside the preamble.
    pub(super) fn get_max_passage_blocks(&self, query: &EncodedQuery) -> usize {
        self.engine.max_window_blocks - query.preamble.len().min(self.engine.max_chunk_tokens).div_ceil(PAGE_TOKENS)
    }

    fn create_windows(&self, query: &EncodedQuery, passages: &[Passage]) -> Vec<Window> {
        let preamble = &query.preamble[..query.preamble.len().min(self.engine.max_chunk_tokens)];
        let preamble = Chunk { tokens: preamble.into(), first_position: 0, masked_count: 0, spans: Vec::new() };
        let header = &query.passage_header;
        let mut chunks = Vec::new();
        for passage in passages {
            for part in self.split_passage(query, passage.tokens.len()) {
                let translate = |token: usize| header.len() + token.clamp(part.start, part.end) - part.start;
                let spans =
                    passage.columns.iter().map(|(column, span)| (*column, translate(span.start)..translate(span.end)));
                let (columns, spans): (Vec<_>, _) = spans.filter(|(_, span)| !span.is_empty()).unzip();
                let tokens: Arc<[u32]> = [header, &passage.tokens[part]].concat().into();
                let first_position = QUERY_POSITION - tokens.len();
                chunks.push((Chunk { tokens, first_position, masked_count: header.len(), spans }, columns));
            }
        }
        chunks.retain(|(_, columns)| !columns.is_empty());
        // Windows of about equal size give comparable shares.
        let max_blocks = self.get_max_passage_blocks(query);
        let total_blocks: usize = chunks.iter().map(|(chunk, _)| chunk.count_blocks()).sum();
        let target_blocks = total_blocks.div_ceil(total_blocks.div_ceil(max_blocks).max(1));
        let mut windows: Vec<Window> = Vec::new();
        let mut block_count = usize::MAX;
        for (chunk, columns) in chunks {
            if block_count >= target_blocks || block_count + chunk.count_blocks() > max_blocks {
                windows.push(Window { chunks: vec![preamble.clone()], columns: Vec::new() });
                block_count = 0;
            }
            block_count += chunk.count_blocks();
            let window = windows.last_mut().expect("one was pushed");
            window.chunks.push(chunk);
            window.columns.extend(columns);
        }
        windows
    }
}

impl<'a> ScorerSession<'a> {
    pub fn new(scorer: &'a Arc<Scorer>, permit: &'a mut QueuePermit, scope: CacheScope) -> Self {
        Self { scorer, permit, scope, usage: ScorerUsage::default() }
    }

    /// A document's score is that of its best paragraph, or 0 if it has none.
    pub async fn score_documents(
        &mut self,
        query: &str,
        documents: &[Document],
        top_k: usize,
        max_tokens: usize,
    ) -> Result<Vec<f64>, PipelineError> {
        let chat =
            Chat { messages: vec![Message::new(Role::User, query)], documents: documents.to_vec(), ..Chat::default() };
        let prepare = move |scorer: &Scorer| match scorer.render(&chat, max_tokens, "documents") {
            Err(PipelineError::ContextExceeded { .. }) => {
                Err(PipelineError::invalid("documents", format!("take more than the limit of {max_tokens} tokens")))
            }
            prompt => prompt.map(|prompt| (Arc::new(ScoringInput::new(&chat, &prompt)), prompt)),
        };
        let (input, prompt) = self.scorer.run_blocking(prepare).await?;
        let mut scores = vec![0.0f64; documents.len()];
        // Without documents, any paragraphs are Open WebUI sources in the query.
        if !documents.is_empty() && !prompt.paragraphs.is_empty() {
            let (assessment, _) = self.assess(&input, top_k).await?;
            for (paragraph, &index) in prompt.paragraphs.iter().zip(&input.passage_indexes) {
                scores[paragraph.document] = scores[paragraph.document].max(assessment.scores[index]);
            }
        }
        Ok(scores)
    }

    /// The assessment of the input's passages, and whether each was cached.
    pub(super) async fn assess(
        &mut self,
        input: &Arc<ScoringInput>,
        top_k: usize,
    ) -> Result<(Assessment, Vec<bool>), PipelineError> {
        let Reading { features, was_cached } = self.read_passages(input, Profile::list_top_ks(top_k)).await?;
        let input = input.clone();
        let assess = move |scorer: &Scorer| {
            let lexical_features = input.compute_lexical_features();
            Ok(scorer.profile.weights.assess(&features[0], &features[features.len() - 1], &lexical_features))
        };
        Ok((self.scorer.run_blocking(assess).await?, was_cached))
    }

    /// What a profile is fitted on.
    pub async fn read_features(&mut self, input: &Arc<ScoringInput>) -> Result<AttentionFeatures, PipelineError> {
        Ok(self.read_passages(input, vec![Profile::TOP_K]).await?.features.remove(0))
    }

    async fn read_passages(&mut self, input: &Arc<ScoringInput>, top_ks: Vec<usize>) -> Result<Reading, PipelineError> {
        let input = input.clone();
        let encode = move |scorer: &Scorer| {
            let encode_passage = |index| {
                let tokens = input.encode_passage(&scorer.format, index, false)?.tokens;
                Ok(Passage { columns: vec![(index, 0..tokens.len())], tokens })
            };
            let passages = (0..input.count_passages()).map(encode_passage).collect::<Result<Vec<_>, _>>();
            Ok((input.encode_query(&scorer.format).map_err(convert_error)?, passages.map_err(convert_error)?))
        };
        let (query, passages) = self.scorer.run_blocking(encode).await?;
        self.read_columns(&query, &passages, passages.len(), top_ks).await
    }

    /// Some column must have tokens.
    pub(super) async fn read_columns(
        &mut self,
        query: &EncodedQuery,
        passages: &[Passage],
        column_count: usize,
        top_ks: Vec<usize>,
    ) -> Result<Reading, PipelineError> {
        // A query that is too long loses its start, which is the oldest turn.
        let skipped_count = query.tokens.len().saturating_sub(self.scorer.engine.max_chunk_tokens);
        let question =
            query.question.start.saturating_sub(skipped_count)..query.question.end.saturating_sub(skipped_count).max(1);
        let mut was_cached = vec![true; column_count];
        let mut results = Vec::new();
        for Window { chunks, columns } in self.scorer.create_windows(query, passages) {
            let request = ScoringRequest {
                chunks: chunks.clone(),
                query: query.tokens[skipped_count..].to_vec(),
                query_position: QUERY_POSITION,
                question: question.clone(),
                top_ks: top_ks.clone(),
                scope: self.scope,
            };
            self.usage.token_count += request.query.len();
            let result = self.scorer.engine.read_features(request).await;
            let result = result.map_err(|failure| PipelineError::from_failure(failure, "documents"))?;
            self.permit.add_compute_time(result.compute_time);
            let mut remaining_columns = columns.iter();
            for (chunk, is_cached) in chunks.iter().zip(result.was_cached) {
                self.usage.token_count += chunk.tokens.len();
                self.usage.cached_token_count += if is_cached { chunk.tokens.len() } else { 0 };
                remaining_columns.by_ref().take(chunk.spans.len()).for_each(|&column| was_cached[column] &= is_cached);
            }
            results.push((result.features, columns));
        }
        let merge = |index: usize| {
            let windows: Vec<_> = results.iter().map(|(features, columns)| (&features[index], &columns[..])).collect();
            AttentionFeatures::merge(&windows, column_count)
        };
        Ok(Reading { features: (0..top_ks.len()).map(merge).collect(), was_cached })
    }
}
