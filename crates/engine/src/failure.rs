//! Why a request fails inside the engine.

#[derive(Clone, Debug, thiserror::Error)]
pub enum Failure {
    #[error("{0}")]
    Model(String),
    #[error("the GPU is out of memory")]
    OutOfMemory,
    /// The request's grammar has reached a dead end, or grown too complex.
    #[error("{0}")]
    Grammar(String),
}

impl From<candle_core::Error> for Failure {
    fn from(error: candle_core::Error) -> Self {
        if dsas_kernels::is_out_of_memory(&error) { Self::OutOfMemory } else { Self::Model(get_first_line(error)) }
    }
}

/// The rest is a backtrace, or a parser's state.
pub(crate) fn get_first_line(error: impl ToString) -> String {
    error.to_string().lines().next().unwrap_or_default().into()
}
