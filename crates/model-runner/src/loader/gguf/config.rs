//! `config.json` and `generation_config.json`, from a GGUF file's metadata.

use serde_json::{Value, json};

use super::{Gguf, tokenizer};

impl Gguf {
    pub(super) fn architecture(&self) -> &str {
        self.metadata["general.architecture"].as_str().unwrap_or("(none)")
    }

    fn setting(&self, key: &str) -> &Value {
        &self.metadata[format!("{}.{key}", self.architecture())]
    }

    pub(super) fn head_size(&self) -> usize {
        let number = |key| self.setting(key).as_u64();
        let shared = || number("embedding_length")?.checked_div(number("attention.head_count")?);
        number("attention.key_length").or_else(shared).unwrap_or(0) as usize
    }

    pub(super) fn build_generation_config(&self) -> Value {
        let get = |key: &str| &self.metadata[format!("general.sampling.{key}")];
        json!({"temperature": get("temp"), "top_k": get("top_k"), "top_p": get("top_p"), "min_p": get("min_p")})
    }

    pub(super) fn config(&self) -> Result<Value, String> {
        if let Some(expert_count @ 1..) = self.setting("expert_count").as_u64() {
            return Err(format!("expert_count is {expert_count}, and mixtures of experts are unsupported"));
        }
        let window = self.setting("attention.sliding_window").as_u64().filter(|&window| window > 0);
        // Llama 3's rope scaling is stored already worked out.
        let divisors =
            self.find_tensor("rope_freqs.weight").map(|(file, info)| -> Result<Vec<f32>, crate::LoadError> {
                Ok(Self::read_tensor(file, info, None)?.dense()?.to_vec1()?)
            });
        let scaling = |key: &str| self.setting(&format!("rope.scaling.{key}"));
        let rotated = self.setting("rope.dimension_count").as_f64();
        let embedding = self.find_tensor("token_embd.weight").map(|(_, info)| info);
        Ok(json!({
            "model_type": if self.architecture() == "llama" && window.is_some() { "mistral" } else { self.architecture() },
            "dtype": embedding.filter(|info| info.ggml_dtype == candle_core::quantized::GgmlDType::F32).map(|_| "float32"),
            "vocab_size": embedding.and_then(|info| info.shape.dims().first()),
            "hidden_size": self.setting("embedding_length"),
            "intermediate_size": self.setting("feed_forward_length"),
            "num_hidden_layers": self.setting("block_count"),
            "num_attention_heads": self.setting("attention.head_count"),
            "num_key_value_heads": self.setting("attention.head_count_kv"),
            "head_dim": self.head_size(),
            "max_position_embeddings": self.setting("context_length"),
            "rms_norm_eps": self.setting("attention.layer_norm_rms_epsilon"),
            "sliding_window": window,
            "tie_word_embeddings": self.find_tensor("output.weight").is_none(),
            "eos_token_id": tokenizer::end_tokens(&self.metadata),
            // Like llama.cpp for these architectures, this omits `yarn_attn_factor`: it can hold a key of the original
            // config that transformers ignores.
            "rope_parameters": {
                "rope_type": scaling("type").as_str().filter(|&kind| kind != "none"),
                "rope_theta": self.setting("rope.freq_base"),
                "partial_rotary_factor": rotated.map(|rotated| rotated / self.head_size() as f64),
                "factor": scaling("factor"),
                "original_max_position_embeddings": scaling("original_context_length"),
                "beta_fast": scaling("yarn_beta_fast"),
                "beta_slow": scaling("yarn_beta_slow"),
                "truncate": scaling("yarn_truncate"),
                "divisors": divisors.transpose().map_err(|error| error.to_string())?,
            },
        }))
    }
}
