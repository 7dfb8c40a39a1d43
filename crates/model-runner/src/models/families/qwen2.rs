//! Qwen2 and Qwen2.5. Their biases need no setting, because the loader reads any bias that a checkpoint has.

use super::{Family, RawConfig, llama};

pub const FAMILY: Family = Family {
    model_type: "qwen2",
    default_window: Some(4096),
    is_interleaved_in_gguf: false,
    has_window,
    ..llama::FAMILY
};

fn has_window(config: &RawConfig, layer: usize) -> bool {
    config.use_sliding_window == Some(true)
        && config.is_listed_as_sliding(layer).unwrap_or(layer >= config.max_window_layers.unwrap_or(28))
}
