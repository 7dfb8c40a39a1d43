//! The decoder of every family. A layer runs in separate operations, because steering must see every row's keys
//! before any row attends.

use std::sync::Arc;

use candle_core::{DType, Result, Tensor};
use dsas_kernels::{Backend, Batch, Gating, KvCache, Linear, Norm, Rope};

use super::Config;

pub struct Decoder {
    pub(crate) backend: Arc<dyn Backend>,
    pub(crate) config: Config,
    pub(crate) embedding: Linear,
    pub(crate) layers: Vec<Layer>,
    pub(crate) final_norm: Norm,
    pub(crate) head: Linear,
    pub(crate) rope: Rope,
}

pub(crate) struct Layer {
    pub(crate) attention_norm: Norm,
    pub(crate) query: Linear,
    pub(crate) key_value: Linear,
    pub(crate) query_norm: Option<Norm>,
    pub(crate) key_norm: Option<Norm>,
    pub(crate) output: Linear,
    pub(crate) mlp_norm: Norm,
    pub(crate) gate_up: Linear,
    pub(crate) down: Linear,
}

impl Decoder {
    /// The start of the residual stream.
    pub(crate) fn embed(&self, tokens: &[u32]) -> Result<Tensor> {
        self.backend.embed(&self.embedding, tokens)
    }

    /// What a layer's attention reads of the residual stream.
    pub(crate) fn compute_attention_input(&self, layer: usize, residual: &Tensor) -> Result<Tensor> {
        self.backend.rms_norm(residual, &self.layers[layer].attention_norm)
    }

    pub(crate) fn compute_keys_values(&self, layer: usize, input: &Tensor, batch: &Batch) -> Result<Tensor> {
        let Layer { key_value, key_norm, .. } = &self.layers[layer];
        let keys_values = self.backend.project(input, key_value)?;
        self.backend.apply_rope(&keys_values, self.config.kv_heads, key_norm.as_ref(), self.get_rope(layer), batch)?;
        Ok(keys_values)
    }

    pub(crate) fn compute_queries(&self, layer: usize, input: &Tensor, batch: &Batch) -> Result<Tensor> {
        let Layer { query, query_norm, .. } = &self.layers[layer];
        let queries = self.backend.project(input, query)?;
        self.backend.apply_rope(&queries, self.config.heads, query_norm.as_ref(), self.get_rope(layer), batch)?;
        Ok(queries)
    }

    pub(crate) fn attend(
        &self,
        layer: usize,
        queries: &Tensor,
        cache: &KvCache,
        batch: &Batch,
        gating: Option<&Gating>,
    ) -> Result<Tensor> {
        self.backend.attend(queries, cache, layer, batch, self.config.layers[layer].window, gating)
    }

    /// Adds the layer's attention output and its MLP to `residual`, in place.
    pub(crate) fn update_residual(&self, layer: usize, attended: &Tensor, residual: &Tensor) -> Result<()> {
        let Layer { output, mlp_norm, gate_up, down, .. } = &self.layers[layer];
        self.backend.project_add(attended, output, residual)?;
        let inner = self.backend.project(&self.backend.rms_norm(residual, mlp_norm)?, gate_up)?;
        self.backend.project_add(&inner, down, residual)
    }

    pub(crate) fn compute_logits(&self, residual: &Tensor) -> Result<Tensor> {
        let logits = Tensor::zeros((residual.dim(0)?, self.config.vocab_size), DType::F32, self.backend.device())?;
        self.backend.project_add(&self.backend.rms_norm(residual, &self.final_norm)?, &self.head, &logits)?;
        Ok(logits)
    }

    fn get_rope(&self, layer: usize) -> Option<&Rope> {
        self.config.layers[layer].rope.then_some(&self.rope)
    }
}
