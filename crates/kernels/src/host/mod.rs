//! Host-side primitives that every backend may use.

pub mod ggml;
pub mod logits;
pub mod memory;
pub mod vector;
pub mod weight_format;
