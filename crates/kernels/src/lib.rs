//! The fused operations that a decoder is built from, on candle tensors.
//!
//! [`Backend`] is the whole contract. [`Cpu`] and `Cuda` are fast, [`ReferenceBackend`] is their literal reference in plain candle,
//! and [`check`] holds one against the other. This crate has the workspace's only unsafe code.

#![allow(unsafe_code)]

mod backend;
mod batch;
pub mod check;
mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod host;
mod matrix;
mod reference;
mod sampling;

pub use backend::{Attribution, AttributionQuery, Backend, Gating, Heads, KvCache, Linear, Norm, Rope};
pub use batch::{Batch, PAGE_TOKENS, Page, Segment};
pub use cpu::{Cpu, Element, Isa};
#[cfg(feature = "cuda")]
pub use cuda::Cuda;
pub use matrix::{Blocks, Matrix};
pub use reference::ReferenceBackend;
pub use sampling::{Logprobs, SampledToken, SamplingInput, Truncation};

/// Whether a GPU allocation failed. candle erases the types of the driver's and cuBLAS's errors.
pub fn is_out_of_memory(error: &candle_core::Error) -> bool {
    let message = error.to_string();
    ["CUDA_ERROR_OUT_OF_MEMORY", "CUBLAS_STATUS_ALLOC_FAILED"].iter().any(|code| message.contains(code))
}
