//! What sets each model family apart. A family is one file here, and one entry in [`FAMILIES`].

mod llama;
mod mistral;
mod qwen2;
mod qwen3;
mod smollm3;

use serde::Deserialize;

pub const FAMILIES: [&Family; 5] = [&llama::FAMILY, &mistral::FAMILY, &qwen2::FAMILY, &qwen3::FAMILY, &smollm3::FAMILY];

/// The defaults are those that transformers gives an absent field.
pub struct Family {
    pub model_type: &'static str,
    /// `None` is `hidden_size / num_attention_heads`.
    pub default_head_size: Option<usize>,
    pub default_rope_theta: f32,
    pub default_window: Option<usize>,
    pub ties_embeddings_by_default: bool,
    pub has_qk_norm: bool,
    /// Whether GGUF files interleave the two rotary halves of each query and key head.
    pub is_interleaved_in_gguf: bool,
    /// By layer index.
    pub has_rope: fn(&RawConfig, usize) -> bool,
    pub has_window: fn(&RawConfig, usize) -> bool,
}

pub fn find_family(model_type: &str) -> Option<&'static Family> {
    FAMILIES.into_iter().find(|family| family.model_type == model_type)
}

/// The fields of `config.json` that any family reads.
#[derive(Deserialize)]
pub struct RawConfig {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_hidden_layers: usize,
    pub num_attention_heads: usize,
    pub max_position_embeddings: usize,
    pub num_key_value_heads: Option<usize>,
    pub head_dim: Option<usize>,
    pub rms_norm_eps: Option<f32>,
    pub tie_word_embeddings: Option<bool>,
    pub sliding_window: Option<usize>,
    pub use_sliding_window: Option<bool>,
    pub max_window_layers: Option<usize>,
    pub layer_types: Option<Vec<String>>,
    pub no_rope_layers: Option<Vec<u8>>,
    pub no_rope_layer_interval: Option<usize>,
}

impl RawConfig {
    /// `None` if `layer_types` does not list the layer.
    fn is_listed_as_sliding(&self, layer: usize) -> Option<bool> {
        Some(self.layer_types.as_ref()?.get(layer)? == "sliding_attention")
    }
}
