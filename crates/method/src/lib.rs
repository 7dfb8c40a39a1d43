//! The maths of DSAS (Li et al., NeurIPS 2025, arXiv 2510.12251), with no tensors.
//!
//! In each steered layer the kernels sum the question's scores by column. [`flows`] turns those sums into one
//! number a paragraph, [`gates`] turns flows into gates, and [`Factors`] lays the gates out for attention.
//! [`focus`] is this project's own mode.

mod factors;
pub mod focus;
mod gates;
mod params;
mod spans;

pub use factors::{Factors, Gated};
pub use gates::{flows, gates, key_paragraphs, ranking, top_sum};
pub use params::{ParamError, SteeringParams};
pub use spans::{Span, Spans};

/// Stored results are keyed by this. Increase it when the same request and profile give other scores or answers.
pub const VERSION: u32 = 1;
