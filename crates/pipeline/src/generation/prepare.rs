//! Validates and tokenizes a request, before any response starts.

use std::sync::Arc;

use dsas_prompt::{AnswerStyle, Chat, Constraint, Matcher, Prompt, check_length};

use super::request::{GenerationInput, GenerationOptions, GenerationRequest, RawPrompt};
use crate::attribution::SourceIndex;
use crate::error::PipelineError;
use crate::model::LoadedModel;
use crate::selection::{DocumentSelector, Mode, SelectionOptions};

pub struct PreparedRequest {
    /// A chat's text and spans.
    pub rendered: Option<Prompt>,
    pub options: GenerationOptions,
    pub(super) prompts: Vec<PreparedPrompt>,
    pub(super) constraint: Arc<Constraint>,
}

pub(super) struct PreparedPrompt {
    pub tokens: Vec<u32>,
    pub selector: Option<Arc<DocumentSelector>>,
    pub sources: Option<Arc<SourceIndex>>,
}

impl PreparedRequest {
    pub fn get_prompt_count(&self) -> usize {
        self.prompts.len()
    }

    /// `None` without documents.
    pub fn get_mode(&self) -> Option<Mode> {
        Some(self.prompts.first()?.selector.as_ref()?.options.mode)
    }

    pub(super) fn get_style(&self) -> AnswerStyle {
        self.rendered.as_ref().map_or(AnswerStyle::RAW, |prompt| prompt.style)
    }
}

impl LoadedModel {
    /// CPU-bound, so it belongs in [`Self::run_blocking`].
    pub fn prepare(&self, request: GenerationRequest) -> Result<PreparedRequest, PipelineError> {
        let (rendered, prompts) = match request.input {
            GenerationInput::Chat(chat, selection) => {
                let (rendered, prompt) = self.prepare_chat(&chat, selection)?;
                (Some(rendered), vec![prompt])
            }
            GenerationInput::Raw(prompts) => {
                (None, prompts.into_iter().map(|prompt| self.prepare_raw(prompt)).collect::<Result<_, _>>()?)
            }
        };
        Ok(PreparedRequest { rendered, options: request.options, prompts, constraint: Arc::new(request.constraint) })
    }

    fn prepare_chat(
        &self,
        chat: &Chat,
        selection: SelectionOptions,
    ) -> Result<(Prompt, PreparedPrompt), PipelineError> {
        selection.validate(self)?;
        let max_model_len = self.engine.capacity.max_model_len;
        let rendered = self.format.render(chat, max_model_len);
        let rendered = rendered.map_err(|error| PipelineError::from_prompt_error(error, "messages", max_model_len))?;
        let has_documents = !chat.documents.is_empty() || !rendered.paragraphs.is_empty();
        let selector = has_documents.then(|| DocumentSelector::for_model(self, selection, chat, &rendered));
        let prompt = PreparedPrompt {
            tokens: rendered.tokens.clone(),
            selector: selector.transpose()?.map(Arc::new),
            sources: chat
                .citations
                .then(|| Arc::new(SourceIndex::new(rendered.sentences.clone(), rendered.paragraphs.clone()))),
        };
        Ok((rendered, prompt))
    }

    fn prepare_raw(&self, prompt: RawPrompt) -> Result<PreparedPrompt, PipelineError> {
        let capacity = self.engine.capacity;
        let convert_error = |error| PipelineError::from_prompt_error(error, "prompt", capacity.max_model_len);
        let tokens = match prompt {
            RawPrompt::Text(text) => self.format.encode_raw(&text, capacity.max_model_len).map_err(convert_error)?,
            RawPrompt::Tokens(tokens) => tokens,
        };
        check_length(tokens.len(), capacity.max_model_len).map_err(convert_error)?;
        if tokens.is_empty() || tokens.iter().any(|&token| token as usize >= capacity.vocab_size) {
            let problem = format!("must have at least one token, and ids below {}", capacity.vocab_size);
            return Err(PipelineError::invalid("prompt", problem));
        }
        Ok(PreparedPrompt { tokens, selector: None, sources: None })
    }

    /// `None` if the request's constraint leaves the answer free.
    pub async fn compile_grammar(&self, request: &PreparedRequest) -> Result<Option<Matcher>, PipelineError> {
        if !request.constraint.needs_grammar() {
            return Ok(None);
        }
        let format = self.format.clone();
        let constraint = request.constraint.clone();
        let style = request.get_style();
        let grammar = self.grammar_pool.run(move || format.compile_grammar(&constraint, style)).await?;
        let max_model_len = self.engine.capacity.max_model_len;
        grammar
            .map(Some)
            .map_err(|error| PipelineError::from_prompt_error(error, request.constraint.get_param(), max_model_len))
    }
}
