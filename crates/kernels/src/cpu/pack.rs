//! Lays a layer's weights out as packed panels, each output a column.

use bytemuck::Pod;
use candle_core::{DType, Result, Tensor, WithDType};
use fearless_simd::{Level, dispatch};
use half::bf16;
use half::slice::HalfFloatSliceExt;
use rayon::prelude::*;

use super::Cpu;
use super::packed_panel::WIDTH;
use crate::host::ggml;
use crate::host::memory::{aligned_zeros, read_as, write};
use crate::host::vector::LANES;
use crate::host::weight_format::{CodeFormat, Column};
use crate::{Backend, Blocks, Linear, Matrix};

/// Outputs of one packed panel. A gated packed panel holds half as many, each gate beside its `up` column.
pub fn get_panel_outputs(gated: bool) -> usize {
    if gated { WIDTH / 2 } else { WIDTH }
}

pub fn pack(cpu: &Cpu, parts: &[Matrix], gated: bool, bias: Option<&Tensor>) -> Result<Linear> {
    let (per_part, inputs) = parts[0].shape()?;
    let shape = Shape { rows: per_part * parts.len(), gated };
    let coded = parts.iter().map(|part| match part {
        Matrix::Blocks(blocks) => ggml::format(blocks.dtype).map(|format| (blocks, format)),
        Matrix::Dense(_) => None,
    });
    let coded: Option<Vec<(&Blocks, CodeFormat)>> = coded.collect();
    let (level, int8) = (cpu.gemm.isa.level, CodeFormat::int8(cpu.gemm.isa));

    let (codes, weight) = match coded {
        _ if cpu.int8 => (Some(int8), quantise(level, int8, parts, shape)?),
        Some(coded) => {
            let format = coded.iter().fold(coded[0].1, |format, part| format.join(part.1));
            let fill = |row: usize, Scratch { column, words, .. }: &mut Scratch| {
                let (blocks, own) = coded[row / per_part];
                dispatch!(level, _ => {
                    ggml::read(blocks.dtype, row_of(&blocks.bytes, row, per_part), column);
                    format.pack(column, own.group, words);
                });
            };
            (Some(format), shape.packed_panels(format.words(inputs), fill)?)
        }
        None if cpu.dtype() == DType::BF16 => (None, copy::<bf16>(parts, shape)?),
        None => (None, copy::<f32>(parts, shape)?),
    };
    // A bias is laid out like a matrix of one input.
    let bias = bias.map(|bias| bias.to_dtype(DType::F32)?.to_vec1::<f32>()).transpose()?;
    let bias = bias.as_ref().map(|bias| shape.copied_strips(|row| bytemuck::bytes_of(&bias[row]))).transpose()?;
    Ok(Linear { weight, bias, inputs, outputs: shape.outputs(), gated, codes })
}

fn copy<T: WithDType + Pod>(parts: &[Matrix], shape: Shape) -> Result<Tensor> {
    with_rows::<T>(parts, |rows| shape.copied_strips(|row| bytemuck::cast_slice(rows[row])))
}

fn quantise(level: Level, format: CodeFormat, parts: &[Matrix], shape: Shape) -> Result<Tensor> {
    let (_, inputs) = parts[0].shape()?;
    let packed_panels = |widen: &(dyn Fn(usize, &mut [f32]) + Sync)| {
        shape.packed_panels(format.words(format.padded(inputs)), |row, Scratch { column, words, floats }| {
            floats.clear();
            floats.resize(format.padded(inputs), 0.0);
            widen(row, &mut floats[..inputs]);
            dispatch!(level, simd => {
                column.quantise(simd, format, floats);
                format.pack(column, format.group, words);
            });
        })
    };
    // The usual case is widened a row at a time, which spares an f32 copy of the whole matrix.
    if parts.iter().all(|part| matches!(part, Matrix::Dense(tensor) if tensor.dtype() == DType::BF16)) {
        with_rows::<bf16>(parts, |rows| packed_panels(&|row, floats| rows[row].convert_to_f32_slice(floats)))
    } else {
        with_rows::<f32>(parts, |rows| packed_panels(&|row, floats| floats.copy_from_slice(rows[row])))
    }
}

/// Lends `work` the rows of all the parts in turn, as `T`.
fn with_rows<T: WithDType>(parts: &[Matrix], work: impl FnOnce(&[&[T]]) -> Result<Tensor>) -> Result<Tensor> {
    let (_, inputs) = parts[0].shape()?;
    let dense = parts.iter().map(|part| part.dense()?.to_dtype(T::DTYPE)).collect::<Result<Vec<_>>>()?;
    let values = dense.iter().map(read_as::<T>).collect::<Result<Vec<_>>>()?;
    work(&values.iter().flat_map(|part| part.chunks_exact(inputs)).collect::<Vec<_>>())
}

/// One of the equal rows of a part, given its index among all the parts' rows.
fn row_of(part: &[u8], row: usize, rows: usize) -> &[u8] {
    &part[row % rows * (part.len() / rows)..][..part.len() / rows]
}

#[derive(Clone, Copy)]
struct Shape {
    /// Of all the parts together.
    rows: usize,
    gated: bool,
}

#[derive(Default)]
struct Scratch {
    floats: Vec<f32>,
    column: Column,
    words: Vec<u32>,
}

impl Shape {
    fn outputs(self) -> usize {
        self.rows / (1 + usize::from(self.gated))
    }

    fn copied_strips<'a>(self, source: impl Fn(usize) -> &'a [u8] + Sync) -> Result<Tensor> {
        self.packed_panels(source(0).len().div_ceil(4), |row, Scratch { words, .. }| {
            let (start, bytes) = (words.len(), source(row));
            words.resize(start + bytes.len().div_ceil(4), 0);
            bytemuck::cast_slice_mut(&mut words[start..])[..bytes.len()].copy_from_slice(bytes);
        })
    }

    /// `fill` appends a row's `length` words to the scratch's.
    fn packed_panels(self, length: usize, fill: impl Fn(usize, &mut Scratch) + Sync) -> Result<Tensor> {
        let (outputs, per_strip) = (self.outputs(), get_panel_outputs(self.gated));
        let packed_panels = aligned_zeros(outputs.div_ceil(per_strip) * length * WIDTH)?;
        write(&packed_panels, |packed_panels| {
            let packed_panels =
                bytemuck::cast_slice_mut::<_, u32>(packed_panels).par_chunks_mut(length * WIDTH).enumerate();
            packed_panels.for_each_init(Scratch::default, |scratch, (index, packed_panel)| {
                // A vector of columns at a time, so that whole cache lines are written.
                for first in (0..WIDTH).step_by(LANES) {
                    scratch.words.clear();
                    for column in first..first + LANES {
                        let (output, start) = (index * per_strip + column % per_strip, scratch.words.len());
                        scratch.column.codes.clear();
                        scratch.column.groups.clear();
                        if output < outputs {
                            fill(column / per_strip * outputs + output, scratch);
                        }
                        // The extra line keeps the columns out of each other's cache sets.
                        scratch.words.resize(start + length + LANES, 0);
                    }
                    let columns: [&[u32]; LANES] =
                        std::array::from_fn(|lane| &scratch.words[lane * (length + LANES)..][..length]);
                    for (step, line) in (0..length).zip(packed_panel.chunks_exact_mut(WIDTH)) {
                        line[first..][..LANES].copy_from_slice(&columns.map(|column| column[step]));
                    }
                }
            });
            Ok(())
        })?;
        Ok(packed_panels)
    }
}
