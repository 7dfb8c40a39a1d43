//! Messages and documents to tokens and spans, and tokens back to streamed text.
//!
//! Text from a request is only ever text: it never becomes a control token, and documents never meet the template.

mod format;
mod grammar;
mod input;
mod output;
mod render;
mod sentences;
mod vocabulary;

pub use format::{ModelFiles, PromptFormat};
pub use grammar::{Constraint, ContentFormat, ToolChoice};
pub use input::chat::{Chat, Document, Message, Prompt, Role, ToolCall};
pub use input::paragraphs::Paragraph;
pub use input::scoring::{DISTRACTOR, EncodedPassage, EncodedQuery, ScoringInput};
pub use llguidance::Matcher;
pub use output::parser::{AnswerStyle, Delta, OutputParser};
pub use sentences::{Sentence, TextRange, sentences};

#[derive(Debug, thiserror::Error)]
pub enum PromptError {
    #[error("{message}")]
    Invalid { param: &'static str, message: String },
    /// `tokens` is a lower bound unless `exact`.
    #[error("the prompt has {}{tokens} tokens", if *exact { "" } else { "at least " })]
    TooLong { tokens: usize, exact: bool },
}

impl PromptError {
    fn invalid(param: &'static str, message: impl ToString) -> Self {
        Self::Invalid { param, message: message.to_string() }
    }
}

/// A prompt must leave room for one token of the answer.
pub fn check_length(token_count: usize, max_model_len: usize) -> Result<(), PromptError> {
    if token_count < max_model_len { Ok(()) } else { Err(PromptError::TooLong { tokens: token_count, exact: true }) }
}
