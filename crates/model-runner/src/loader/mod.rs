//! From a model's name to a decoder on a device: files, downloads, tensors and the memory budget.

mod budget;
mod checkpoint;
mod decoder;
mod gguf;
mod hub;
mod safetensors;
mod weights;

pub use budget::{Budget, MAX_RUNNING};
pub use checkpoint::Checkpoint;
