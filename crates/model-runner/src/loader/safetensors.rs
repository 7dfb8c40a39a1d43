//! Safetensors files.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use bytemuck::Pod;
use candle_core::{Device, Tensor, WithDType};
use dsas_kernels::Matrix;
use half::{bf16, f16};
use rayon::prelude::*;
use safetensors::Dtype;
use safetensors::tensor::Metadata;

use crate::LoadError;
use crate::loader::weights::{Weights, describe_damage};

const READ_BYTES: usize = 2 << 20;

pub struct Shards(pub Vec<Shard>);

pub struct Shard {
    path: PathBuf,
    file: File,
    index: Metadata,
    data_start: u64,
}

impl Shard {
    pub fn open(path: &Path) -> Result<Self, LoadError> {
        let read = || -> Result<_, Box<dyn std::error::Error>> {
            let file = File::open(path)?;
            let length = file.metadata()?.len();
            let mut header_length = [0; 8];
            file.read_exact_at(&mut header_length, 0)?;
            let data_start = u64::from_le_bytes(header_length).saturating_add(8);
            if data_start > length.min(100 << 20) {
                return Err("it does not start with a whole safetensors header".into());
            }
            let mut header = vec![0; data_start as usize - 8];
            file.read_exact_at(&mut header, 8)?;
            let index: Metadata = serde_json::from_slice(&header)?;
            match data_start + index.data_len() as u64 {
                whole if whole == length => Ok((file, index, data_start)),
                whole => Err(format!("it has {length} bytes of {whole}").into()),
            }
        };

        let (file, index, data_start) = read().map_err(|error| LoadError::file(path, describe_damage(error)))?;
        Ok(Self { path: path.into(), file, index, data_start })
    }

    fn read<T: WithDType + Pod>(&self, offset: usize, shape: &[usize]) -> Result<Matrix, LoadError> {
        let mut values: Vec<T> = bytemuck::zeroed_vec(shape.iter().product());
        // Much of the time goes on faulting fresh memory in, which threads can share.
        let pieces = bytemuck::cast_slice_mut(&mut values).par_chunks_mut(READ_BYTES).enumerate();
        let place = |index: usize| self.data_start + (offset + index * READ_BYTES) as u64;
        let read = pieces.try_for_each(|(index, piece)| self.file.read_exact_at(piece, place(index)));
        read.map_err(|error| LoadError::file(&self.path, error))?;
        Ok(Matrix::Dense(Tensor::from_vec(values, shape, &Device::Cpu)?))
    }
}

impl Weights for Shards {
    fn find(&self, name: &str, shape: &[usize]) -> Result<Option<Matrix>, LoadError> {
        let Some((shard, info)) = self.0.iter().find_map(|shard| Some((shard, shard.index.info(name)?))) else {
            return Ok(None);
        };
        if info.shape != shape {
            let problem = format!("{name} has shape {:?}, but config.json implies {shape:?}", info.shape);
            return Err(LoadError::file(&shard.path, problem));
        }
        let offset = info.data_offsets.0;
        Ok(Some(match info.dtype {
            Dtype::BF16 => shard.read::<bf16>(offset, shape)?,
            Dtype::F16 => shard.read::<f16>(offset, shape)?,
            Dtype::F32 => shard.read::<f32>(offset, shape)?,
            other => return Err(LoadError::file(&shard.path, format!("{name} has the unsupported type {other}"))),
        }))
    }
}
