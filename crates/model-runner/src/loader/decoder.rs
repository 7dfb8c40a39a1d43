//! Reads a checkpoint's tensors into a decoder, in its backend's layout.

use std::sync::Arc;

use candle_core::{DType, Tensor};
use dsas_kernels::{Backend, Linear, Norm, Rope};
use dsas_method::focus::Identity;
use sha2::{Digest, Sha256};

use super::Checkpoint;
use super::weights::Weights;
use crate::LoadError;
use crate::models::{Config, Decoder, Layer};

impl Decoder {
    pub fn load(checkpoint: &Checkpoint, config: Config, backend: Arc<dyn Backend>) -> Result<Self, LoadError> {
        let weights = checkpoint.weights()?;
        let loader = Loader { weights: &*weights, config: &config, backend: &*backend };
        // The largest tensors go first, while there is room for their unpacked copies.
        let embedding = loader.linear("model.embed_tokens", config.vocab_size, config.hidden)?;
        let head = match config.tied_embeddings {
            true => embedding.clone(),
            false => loader.linear("lm_head", config.vocab_size, config.hidden)?,
        };
        let layers = (0..config.layers.len()).map(|index| loader.layer(index)).collect::<Result<_, _>>()?;
        let final_norm = loader.norm("model.norm", config.hidden)?;
        let frequencies = Tensor::new(&config.rotary.frequencies[..], backend.device())?;
        let rope = Rope { frequencies, scale: config.rotary.scale };
        Ok(Self { backend, config, embedding, layers, final_norm, head, rope })
    }
}

impl Checkpoint {
    /// What ties a profile to this model.
    pub fn compute_identity(&self, config: &Config, name: &str) -> Result<Identity, LoadError> {
        let weights = self.weights()?;
        let mut digest = Sha256::new();
        for layer in 0..config.layers.len() {
            for norm in ["input_layernorm", "post_attention_layernorm"] {
                let weight = weights.get(&format!("model.layers.{layer}.{norm}.weight"), &[config.hidden])?.dense()?;
                // Rounded, so that a copy of the model in a wider type is the same model.
                weight.to_dtype(DType::F32)?.to_dtype(DType::BF16)?.write_bytes(&mut digest)?;
            }
        }
        let fingerprint = format!("{:.16x}", digest.finalize());
        Ok(Identity { name: name.into(), layers: config.layers.len(), heads: config.heads.count, fingerprint })
    }
}

struct Loader<'a> {
    weights: &'a dyn Weights,
    config: &'a Config,
    backend: &'a dyn Backend,
}

impl Loader<'_> {
    fn layer(&self, index: usize) -> Result<Layer, LoadError> {
        let Config { hidden, intermediate, heads, kv_heads, qk_norm, .. } = *self.config;
        let name = |part: &str| format!("model.layers.{index}.{part}");
        let head_norm = |part: &str| qk_norm.then(|| self.norm(&name(part), heads.size)).transpose();
        let fused = |parts: [&str; 2], gated, outputs| self.fused(&parts.map(name), gated, outputs, hidden);
        Ok(Layer {
            attention_norm: self.norm(&name("input_layernorm"), hidden)?,
            query: self.linear(&name("self_attn.q_proj"), heads.width(), hidden)?,
            key_value: fused(["self_attn.k_proj", "self_attn.v_proj"], false, kv_heads.width())?,
            query_norm: head_norm("self_attn.q_norm")?,
            key_norm: head_norm("self_attn.k_norm")?,
            output: self.linear(&name("self_attn.o_proj"), hidden, heads.width())?,
            mlp_norm: self.norm(&name("post_attention_layernorm"), hidden)?,
            gate_up: fused(["mlp.gate_proj", "mlp.up_proj"], true, intermediate)?,
            down: self.linear(&name("mlp.down_proj"), hidden, intermediate)?,
        })
    }

    fn linear(&self, name: &str, outputs: usize, inputs: usize) -> Result<Linear, LoadError> {
        self.fused(&[name.into()], false, outputs, inputs)
    }

    /// Modules of one shape as one layer, with their biases if the checkpoint has them.
    fn fused(&self, names: &[String], gated: bool, outputs: usize, inputs: usize) -> Result<Linear, LoadError> {
        let mut parts = Vec::new();
        let mut biases = Vec::new();
        for name in names {
            parts.push(self.weights.get(&format!("{name}.weight"), &[outputs, inputs])?);
            biases.push(self.weights.find_vector(&format!("{name}.bias"), outputs)?);
        }
        let bias = biases.into_iter().collect::<Option<Vec<_>>>().map(|biases| Tensor::cat(&biases, 0)).transpose()?;
        Ok(self.backend.pack(&parts, gated, bias.as_ref())?)
    }

    fn norm(&self, name: &str, size: usize) -> Result<Norm, LoadError> {
        let weight = self.weights.get(&format!("{name}.weight"), &[size])?.dense()?.to_dtype(DType::F32)?;
        Ok(Norm { weight: weight.to_device(self.backend.device())?, epsilon: self.config.norm_epsilon })
    }
}
