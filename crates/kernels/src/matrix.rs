//! Weights on the host, as a checkpoint stores them.

use candle_core::quantized::GgmlDType;
use candle_core::quantized::ggml_file::qtensor_from_ggml;
use candle_core::{Device, Result, Tensor};

/// `[outputs, inputs]`.
#[derive(Clone)]
pub enum Matrix {
    Dense(Tensor),
    Blocks(Blocks),
}

/// Rows of GGML's quantised blocks.
#[derive(Clone)]
pub struct Blocks {
    pub dtype: GgmlDType,
    pub bytes: Vec<u8>,
    pub outputs: usize,
    pub inputs: usize,
}

impl Blocks {
    /// Whether the CPU multiplies by this type as it is. Other types are dequantised at load.
    pub fn stay_quantised(dtype: GgmlDType) -> bool {
        crate::host::ggml::format(dtype).is_some()
    }
}

impl Matrix {
    pub fn shape(&self) -> Result<(usize, usize)> {
        match self {
            Self::Dense(tensor) => tensor.dims2(),
            Self::Blocks(blocks) => Ok((blocks.outputs, blocks.inputs)),
        }
    }

    pub fn dense(&self) -> Result<Tensor> {
        match self {
            Self::Dense(tensor) => Ok(tensor.clone()),
            Self::Blocks(Blocks { dtype, bytes, outputs, inputs }) => {
                qtensor_from_ggml(*dtype, bytes, vec![*outputs, *inputs], &Device::Cpu)?.dequantize(&Device::Cpu)
            }
        }
    }
}
