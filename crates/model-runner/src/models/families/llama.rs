//! Llama 2 and 3, SmolLM2 and their fine-tunes. The other families are differences from this one.

use super::Family;

pub const FAMILY: Family = Family {
    model_type: "llama",
    default_head_size: None,
    default_rope_theta: 1e4,
    default_window: None,
    ties_embeddings_by_default: false,
    has_qk_norm: false,
    is_interleaved_in_gguf: true,
    has_rope: |_, _| true,
    has_window: |_, _| false,
};
