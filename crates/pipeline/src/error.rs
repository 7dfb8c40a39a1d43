//! Why a request is refused or fails.

use std::fmt::Display;

use dsas_engine::{Failure, Overloaded};
use dsas_prompt::PromptError;

/// `param` is the field at fault, such as `documents[3]`.
#[derive(Debug, thiserror::Error)]
pub enum PipelineError {
    #[error("{message}")]
    Invalid { param: String, message: String },
    /// Clients match on how the message begins.
    #[error(
        "This model's maximum context length is {max_model_len} tokens, but {cause} and the answer needs at least \
         one. Send less text or fewer documents."
    )]
    ContextExceeded { param: &'static str, max_model_len: usize, cause: PromptError },
    #[error("The server is busy: {0}.")]
    Overloaded(#[from] Overloaded),
    #[error("The GPU is out of memory, possibly because another program is using it. Try again later.")]
    OutOfMemory,
    #[error("The scorer could not be loaded. The server's log has the cause.")]
    ScorerUnavailable,
    #[error("{0}")]
    Internal(String),
}

impl PipelineError {
    /// The message is the field's name followed by `problem`.
    pub fn invalid(param: impl Into<String>, problem: impl Display) -> Self {
        let param = param.into();
        Self::Invalid { message: format!("`{param}` {problem}."), param }
    }

    /// `param` is the field that holds the prompt.
    pub(crate) fn from_prompt_error(error: PromptError, param: &'static str, max_model_len: usize) -> Self {
        match error {
            PromptError::Invalid { param, message } => Self::Invalid { param: param.into(), message },
            cause @ PromptError::TooLong { .. } => Self::ContextExceeded { param, max_model_len, cause },
        }
    }

    /// `grammar_param` is the field that holds the request's grammar.
    pub(crate) fn from_failure(failure: Failure, grammar_param: &str) -> Self {
        match failure {
            Failure::Model(cause) => Self::Internal(format!("The model failed: {cause}.")),
            Failure::OutOfMemory => Self::OutOfMemory,
            Failure::Grammar(cause) => {
                Self::invalid(grammar_param, format!("has a schema that cannot be enforced: {cause:.300}"))
            }
        }
    }
}
