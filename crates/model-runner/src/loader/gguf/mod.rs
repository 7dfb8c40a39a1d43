//! A GGUF model, seen as the Hugging Face checkpoint that it was converted from.

mod config;
mod file;
mod tokenizer;

use std::path::PathBuf;

use candle_core::quantized::GgmlDType;
use candle_core::quantized::gguf_file::TensorInfo;
use candle_core::{DType, Device, Tensor};
use dsas_kernels::{Blocks, Matrix};
use serde_json::Value;

use self::file::get_stored_size;
pub use self::file::{GgufFile, get_split_names};
use crate::LoadError;
use crate::loader::weights::Weights;
use crate::models::find_family;

/// A module's name in transformers, and in GGUF.
const NAMES: [(&str, &str); 15] = [
    ("model.layers.", "blk."),
    ("model.embed_tokens", "token_embd"),
    ("model.norm", "output_norm"),
    ("lm_head", "output"),
    ("input_layernorm", "attn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
];

pub struct Gguf {
    /// Of the first split, which holds the metadata.
    pub path: PathBuf,
    metadata: Value,
    files: Vec<GgufFile>,
}

impl Gguf {
    /// `files` are all splits, in order.
    pub fn new(mut files: Vec<GgufFile>) -> Result<Self, LoadError> {
        let path = files[0].path.clone();
        let metadata = files[0].metadata.take();
        let split_count = metadata["split.count"].as_u64().unwrap_or(1).max(1);
        if split_count != files.len() as u64 {
            let problem =
                format!("split.count is {split_count}, so the name must end in -00001-of-{split_count:05}.gguf");
            return Err(LoadError::file(&path, problem));
        }
        Ok(Self { path, metadata, files })
    }

    fn find_tensor(&self, name: &str) -> Option<(&GgufFile, &TensorInfo)> {
        self.files.iter().find_map(|file| Some((file, file.tensors.get(name)?)))
    }

    /// What the checkpoint's file of this name held, or null.
    pub fn json(&self, name: &str) -> Result<Value, LoadError> {
        let json = match name {
            "config.json" => self.config(),
            "tokenizer.json" => tokenizer::tokenizer(&self.metadata),
            "tokenizer_config.json" => Ok(tokenizer::config(&self.metadata)),
            "generation_config.json" => Ok(self.build_generation_config()),
            _ => Ok(Value::Null),
        };
        json.map_err(|problem| LoadError::file(&self.path, problem))
    }

    /// The mean bytes of a weight, if most stay quantised once loaded.
    pub fn quantised_size(&self) -> Option<f64> {
        let tensors = || self.files.iter().flat_map(|file| file.tensors.values());
        let kept = tensors().filter(|info| Blocks::stay_quantised(info.ggml_dtype));
        let (weights, bytes) =
            kept.fold((0, 0), |sum, info| (sum.0 + info.shape.elem_count(), sum.1 + get_stored_size(info)));
        let all: usize = tensors().map(|info| info.shape.elem_count()).sum();
        (2 * weights > all).then(|| (bytes + 2 * (all - weights)) as f64 / all as f64)
    }

    /// `order` maps each row to the stored one.
    fn read_tensor(
        file: &GgufFile,
        info: &TensorInfo,
        order: Option<&dyn Fn(usize) -> usize>,
    ) -> Result<Matrix, LoadError> {
        let mut bytes = file.read_bytes(info)?;
        let shape = info.shape.dims();
        if let Some(order) = order {
            let rows: Vec<&[u8]> = bytes.chunks_exact(bytes.len() / shape[0]).collect();
            bytes = (0..shape[0]).map(|row| rows[order(row)]).collect::<Vec<_>>().concat();
        }
        let dtype = match (info.ggml_dtype, shape) {
            (GgmlDType::F32, _) => DType::F32,
            (GgmlDType::F16, _) => DType::F16,
            (GgmlDType::BF16, _) => DType::BF16,
            (dtype, &[outputs, inputs]) if inputs.is_multiple_of(dtype.block_size()) => {
                return Ok(Matrix::Blocks(Blocks { dtype, bytes, outputs, inputs }));
            }
            (dtype, _) => {
                return Err(LoadError::file(&file.path, format!("a tensor of shape {shape:?} cannot be {dtype:?}")));
            }
        };
        Ok(Matrix::Dense(Tensor::from_raw_buffer(&bytes, dtype, shape, &Device::Cpu)?))
    }
}

impl Weights for &Gguf {
    fn find(&self, name: &str, shape: &[usize]) -> Result<Option<Matrix>, LoadError> {
        let stored = NAMES.iter().fold(name.to_owned(), |name, (theirs, ours)| name.replace(theirs, ours));
        let Some((file, info)) = self.find_tensor(&stored) else { return Ok(None) };
        if info.shape.dims() != shape {
            return Err(LoadError::file(
                &file.path,
                format!("{stored} has shape {:?}, but the metadata implies {shape:?}", info.shape),
            ));
        }
        let interleaved = find_family(self.architecture()).is_some_and(|family| family.is_interleaved_in_gguf)
            && (name.contains("q_proj") || name.contains("k_proj"));
        let size = self.head_size();
        let order = |row: usize| row / size * size + row % (size / 2) * 2 + row % size / (size / 2);
        Gguf::read_tensor(file, info, interleaved.then_some(&order)).map(Some)
    }
}
