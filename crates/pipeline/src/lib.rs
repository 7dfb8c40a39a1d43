//! One path for every interface: select paragraphs, generate from them, and attribute the answer.
//!
//! An adapter builds a [`GenerationRequest`] and converts the [`GenerationEvent`]s to its own format. This crate has
//! no HTTP and no tensors.

mod attribution;
mod error;
mod generation;
mod model;
mod selection;

pub use attribution::{Citation, Source};
pub use error::PipelineError;
pub use generation::*;
pub use model::*;
pub use selection::*;
