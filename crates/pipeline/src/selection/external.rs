//! Selection and citations for an answer that another server generates. Only the scorer runs here.

use std::sync::Arc;

use dsas_method::ranking;
use dsas_model_runner::Evidence;
use dsas_prompt::{Chat, Delta, EncodedQuery, Paragraph, ScoringInput, Sentence, sentences};

use super::independent::{Passage, ScorerSession, convert_error};
use super::options::{Mode, SelectionOptions};
use super::report::Report;
use super::scorer::ParagraphScorer;
use super::selector::DocumentSelector;
use crate::attribution::{Citation, CitationBuilder, SourceIndex};
use crate::error::PipelineError;
use crate::model::Scorer;

pub struct ExternalSelection {
    pub report: Report,
    /// The index of the message that holds the documents, and its content with the kept paragraphs.
    pub message: Option<(usize, String)>,
    paragraphs: Vec<Paragraph>,
    input: Arc<ScoringInput>,
}

impl SelectionOptions {
    /// Refuses what needs the answering model's attention.
    pub fn validate_external(&self) -> Result<(), PipelineError> {
        self.validate_params()?;
        let (param, problem) = match self.mode {
            Mode::Paper => ("dsas.mode", "is `paper`, which steers"),
            Mode::Focus if self.params.beta > 0.0 && self.params.beta < 1.0 => {
                ("dsas.beta", "is between 0 and 1, which steers")
            }
            _ if self.attention => ("dsas.attention", "reads"),
            _ => return Ok(()),
        };
        Err(PipelineError::invalid(
            param,
            format!("{problem} the model's attention, but the model runs on an upstream server"),
        ))
    }
}

impl ScorerSession<'_> {
    /// `max_tokens` bounds the chat, in the scorer's tokens.
    pub async fn select(
        &mut self,
        chat: Chat,
        options: SelectionOptions,
        max_tokens: usize,
    ) -> Result<ExternalSelection, PipelineError> {
        let prepare = move |scorer: &Scorer| {
            let prompt = scorer.render(&chat, max_tokens, "messages")?;
            let input = Arc::new(ScoringInput::new(&chat, &prompt));
            Ok((chat, prompt, input))
        };
        let (chat, prompt, input) = self.scorer.run_blocking(prepare).await?;
        self.permit.reserve_tokens(prompt.tokens.len())?;
        let source = ParagraphScorer::Separate(input.clone());
        let selector = DocumentSelector::new(options, &prompt, source, &self.scorer.name, self.scorer.profile.layers)?;
        selector.run_scorer(self).await?;
        Ok(ExternalSelection {
            message: chat.write_documents(&prompt.paragraphs, selector.get_pruning()),
            report: selector.create_report(Evidence::default()),
            paragraphs: prompt.paragraphs,
            input,
        })
    }

    /// Reads each sentence of `answer` as if the scorer had replied with it, and cites what its tokens attend to.
    pub async fn cite(
        &mut self,
        selection: &Arc<ExternalSelection>,
        answer: &str,
    ) -> Result<Vec<Citation>, PipelineError> {
        let selection = selection.clone();
        let (query, passages, sources) =
            self.scorer.run_blocking(move |scorer| selection.encode_sources(scorer)).await?;
        let source_count = sources.list_spans().len();
        let mut builder = CitationBuilder::new(Arc::new(sources));
        let mut read_length = 0;
        for sentence in sentences(answer).into_iter().filter(|_| source_count > 0) {
            let reply = self.scorer.format.encode_text(&answer[sentence.bytes.clone()]).map_err(convert_error)?;
            let tokens = [&query.tokens[..], &reply].concat();
            let query = EncodedQuery { question: query.tokens.len() - 1..tokens.len(), tokens, ..query.clone() };
            let reading = self.read_columns(&query, &passages, source_count, vec![usize::MAX]).await?;
            let weights = reading.features[0].sum_squared_shares(self.scorer.profile.model.heads);
            let text = answer[read_length..sentence.bytes.end].into();
            read_length = sentence.bytes.end;
            builder.push(weights.into_iter().enumerate().collect(), &[Delta::Content(text)]);
        }
        Ok(builder.finish())
    }
}

impl ExternalSelection {
    /// The kept paragraphs, with a column for each sentence. Of identical paragraphs, the first is cited. They are
    /// the best that fit one window, so that they stay cached from sentence to sentence.
    fn encode_sources(&self, scorer: &Scorer) -> Result<(EncodedQuery, Vec<Passage>, SourceIndex), PipelineError> {
        let query = self.input.encode_query(&scorer.format).map_err(convert_error)?;
        let scores: Vec<f64> = self.report.paragraphs.iter().map(|paragraph| paragraph.score).collect();
        let mut block_count = 0;
        let mut is_seen = vec![false; self.input.count_passages()];
        let mut passages = Vec::new();
        let mut sources = Vec::new();
        for paragraph in ranking(&scores) {
            let index = self.input.passage_indexes[paragraph];
            if self.report.paragraphs[paragraph].set_aside || std::mem::replace(&mut is_seen[index], true) {
                continue;
            }
            let encoded = self.input.encode_passage(&scorer.format, index, true).map_err(convert_error)?;
            block_count += scorer.count_blocks(&query, encoded.tokens.len());
            if block_count > scorer.get_max_passage_blocks(&query) && !passages.is_empty() {
                break;
            }
            let start = self.paragraphs[paragraph].chars.start;
            let mut columns = Vec::new();
            for (range, tokens) in encoded.sentences.into_iter().filter(|(_, tokens)| !tokens.is_empty()) {
                columns.push((sources.len(), tokens.clone()));
                sources.push(Sentence { paragraph, chars: start + range.chars.start..start + range.chars.end, tokens });
            }
            passages.push(Passage { tokens: encoded.tokens, columns });
        }
        Ok((query, passages, SourceIndex::new(sources, self.paragraphs.clone())))
    }
}
