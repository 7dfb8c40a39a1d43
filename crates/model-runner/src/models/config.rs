//! `config.json`, reduced to what tells one supported decoder from another.

use dsas_kernels::Heads;
use serde_json::Value;

use super::families::{FAMILIES, Family, RawConfig, find_family};
use super::rope::Rotary;

const MAX_SIZE: usize = u32::MAX as usize;
const MAX_LAYER_COUNT: usize = 4096;
const MAX_HEAD_SIZE: usize = 512;

#[derive(Clone, Debug)]
pub struct Config {
    pub vocab_size: usize,
    /// The most positions that the model was made for.
    pub context: usize,
    /// Whether the checkpoint's weights are f32.
    pub stored_as_f32: bool,
    /// The mean bytes of a weight, if the checkpoint is quantised.
    pub(crate) quantised_size: Option<f64>,
    pub heads: Heads,
    pub kv_heads: Heads,
    pub hidden: usize,
    pub intermediate: usize,
    pub(crate) layers: Vec<LayerConfig>,
    pub(crate) rotary: Rotary,
    pub(crate) norm_epsilon: f32,
    pub(crate) qk_norm: bool,
    pub(crate) tied_embeddings: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct LayerConfig {
    pub rope: bool,
    pub window: Option<usize>,
}

impl Config {
    /// Absent fields take the defaults that transformers gives each family.
    pub fn parse(json: &Value) -> Result<Self, String> {
        let family = find_supported_family(json)?;
        let raw = serde_path_to_error::deserialize::<_, RawConfig>(json).map_err(|error| error.to_string())?;
        let count = raw.num_attention_heads;
        let kv_count = raw.num_key_value_heads.unwrap_or(raw.num_attention_heads);
        let size = raw.head_dim.unwrap_or(family.default_head_size.unwrap_or(raw.hidden_size / count.max(1)));
        let sizes = [
            ("vocab_size", raw.vocab_size),
            ("hidden_size", raw.hidden_size),
            ("intermediate_size", raw.intermediate_size),
            ("num_hidden_layers", raw.num_hidden_layers),
            ("num_attention_heads", count),
            ("num_key_value_heads", kv_count),
            ("max_position_embeddings", raw.max_position_embeddings),
            ("sliding_window", raw.sliding_window.unwrap_or(1)),
        ];
        if let Some((name, value)) = sizes.iter().find(|(_, value)| !(1..=MAX_SIZE).contains(value)) {
            return Err(format!("{name} ({value}) must be from 1 to {MAX_SIZE}"));
        } else if raw.num_hidden_layers > MAX_LAYER_COUNT {
            return Err(format!("num_hidden_layers ({}) must be at most {MAX_LAYER_COUNT}", raw.num_hidden_layers));
        } else if !count.is_multiple_of(kv_count) {
            return Err(format!(
                "num_attention_heads ({count}) must be a multiple of num_key_value_heads ({kv_count})"
            ));
        } else if size % 2 == 1 || !(2..=MAX_HEAD_SIZE).contains(&size) {
            return Err(format!("head_dim ({size}) must be even, and from 2 to {MAX_HEAD_SIZE}"));
        }
        // A null window is none, but an absent one is the family's default.
        let window = if json.get("sliding_window").is_some() { raw.sliding_window } else { family.default_window };
        let configure_layer = |index| LayerConfig {
            rope: (family.has_rope)(&raw, index),
            window: window.filter(|_| (family.has_window)(&raw, index)),
        };
        let rotary = Rotary::parse(json, size, family.default_rope_theta, raw.max_position_embeddings)?;
        Ok(Self {
            vocab_size: raw.vocab_size,
            context: rotary.context,
            stored_as_f32: ["dtype", "torch_dtype"].iter().any(|key| json[key] == "float32"),
            quantised_size: None,
            heads: Heads { count, size },
            kv_heads: Heads { count: kv_count, size },
            hidden: raw.hidden_size,
            intermediate: raw.intermediate_size,
            layers: (0..raw.num_hidden_layers).map(configure_layer).collect(),
            rotary,
            norm_epsilon: raw.rms_norm_eps.unwrap_or(1e-6),
            qk_norm: family.has_qk_norm,
            tied_embeddings: raw.tie_word_embeddings.unwrap_or(family.ties_embeddings_by_default),
        })
    }

    /// The first `layer_count` layers, as a scorer runs them. It computes no logits, so it loads no output matrix. A
    /// sliding window would hide documents by their order in the block table, so it has none.
    pub fn into_scorer(mut self, layer_count: usize) -> Self {
        self.layers.truncate(layer_count);
        self.layers.iter_mut().for_each(|layer| layer.window = None);
        Self { tied_embeddings: true, ..self }
    }

    /// Norms and biases aside.
    pub(crate) fn count_layer_parameters(&self) -> usize {
        self.hidden * (2 * self.heads.width() + 2 * self.kv_heads.width() + 3 * self.intermediate)
    }

    pub(crate) fn count_parameters(&self) -> usize {
        let embedding_count = if self.tied_embeddings { 1 } else { 2 };
        self.layers.len() * self.count_layer_parameters() + embedding_count * self.vocab_size * self.hidden
    }
}

fn find_supported_family(json: &Value) -> Result<&'static Family, String> {
    let model_type = json["model_type"].as_str().unwrap_or("(none)");
    let class = json["architectures"][0].as_str();
    let is_causal = class.is_none_or(|class| class.to_lowercase() == format!("{model_type}forcausallm"));
    let family = find_family(model_type).filter(|_| is_causal).ok_or_else(|| {
        format!(
            "unsupported architecture {} (model_type {model_type}); the supported causal models are {}",
            class.unwrap_or(model_type),
            FAMILIES.map(|family| family.model_type).join(", ")
        )
    })?;
    if let Some(activation) = json["hidden_act"].as_str().filter(|&activation| activation != "silu") {
        return Err(format!("hidden_act is {activation}; only silu is supported"));
    }
    if !json["quantization_config"].is_null() {
        return Err(format!(
            "quantization_config is set (quant_method {}), and quantised safetensors are unsupported; use the \
             model's f32, f16, bf16 or GGUF checkpoint",
            json["quantization_config"]["quant_method"]
        ));
    }
    Ok(family)
}
