//! Checkpoints, and one steerable decoder for every supported family.
//!
//! [`Checkpoint`] finds a model's files and [`Decoder`] holds its weights. [`Runner`] adds a paged cache, and executes
//! a [`SchedulerOutput`]. It decides nothing: neither which pages a sequence owns, nor which paragraphs matter.

mod execution;
mod loader;
mod models;
mod steering;

pub use candle_core::DType;
pub use dsas_kernels::{PAGE_TOKENS, Page};
pub use execution::*;
pub use loader::{Budget, Checkpoint, MAX_RUNNING};
pub use models::{Config, Decoder};
pub use steering::{AttentionStudy, Evidence, FeatureSet, LayerGates, Probe, Steering, SteeringMode};

/// Why a model cannot be served, in one line.
#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error("{0}")]
    Missing(String),
    #[error("{path}: {problem}")]
    File { path: std::path::PathBuf, problem: String },
    #[error("{0}")]
    Memory(String),
    #[error("{0}")]
    Device(#[from] candle_core::Error),
}

impl LoadError {
    fn file(path: &std::path::Path, problem: impl ToString) -> Self {
        Self::File { path: path.to_owned(), problem: problem.to_string() }
    }
}
