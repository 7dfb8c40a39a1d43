//! Linear layers, with the bias, the gated activation and the residual sum fused in.

use std::cell::{Cell, RefCell};
use std::mem::MaybeUninit;

use candle_core::{Device, Result, Tensor};
use fearless_simd::dispatch;
use fearless_simd::prelude::*;
use rayon::prelude::*;

use super::gemm::GemmKernel;
use super::pack::get_panel_outputs;
use super::packed_panel::{GemmJob, ROW_STRIDE, Scaling, Strided, WIDTH};
use super::quantization::{BLOCK, Unpacked, apply_hadamard};
use crate::Linear;
use crate::host::memory::{Shared, aligned, filled, read};
use crate::host::vector::{LANES, ROWS_AHEAD, load, prefetch_all, silu};
use crate::host::weight_format::CodeFormat;

// Kept from call to call, since allocating and clearing them would cost a twentieth of the time.
thread_local! {
    static ENCODED: Cell<Vec<u32>> = Cell::default();
    static PANEL_SCRATCH: RefCell<(Vec<f32>, Unpacked)> = RefCell::default();
}

/// How one layer's packed panels are read. The inputs go a block at a time, so that a packed panel's part stays in the cache while
/// all rows pass it.
#[derive(Clone, Copy)]
struct Reader {
    gemm: GemmKernel,
    codes: Option<CodeFormat>,
    inputs: usize,
}

impl Reader {
    fn new(gemm: GemmKernel, linear: &Linear) -> Self {
        match linear.codes {
            None => Self { gemm, codes: None, inputs: linear.inputs },
            codes @ Some(format) => {
                Self { gemm: GemmKernel::for_codes(gemm.isa, format), codes, inputs: format.padded(linear.inputs) }
            }
        }
    }

    fn words(self, inputs: usize) -> usize {
        WIDTH * self.codes.map_or(inputs.div_ceil(self.gemm.per_word()), |format| format.words(inputs))
    }

    /// A packed panel's blocks, each with its number of inputs.
    fn blocks(self, packed_panel: &[u32]) -> impl Iterator<Item = (&[u32], usize)> {
        let full = self.gemm.row_values();
        packed_panel
            .chunks(self.words(full))
            .zip((0..self.inputs).step_by(full).map(move |first| full.min(self.inputs - first)))
    }

    /// Rows of `width` values, as the product takes them: all rows' first block, then all rows' second, and so on.
    fn encode_rows<'a>(self, x: &[f32], width: usize, buffer: &'a mut Vec<u32>) -> &'a [u32] {
        let (full, count) = (self.gemm.row_values(), x.len() / width);
        let encoded = aligned(buffer, width.div_ceil(full) * count * ROW_STRIDE);
        let shared = Shared::new(encoded);
        x.par_chunks(width).enumerate().with_min_len(4).for_each(|(row, values)| {
            dispatch!(self.gemm.isa.level, simd => for (block, values) in values.chunks(full).enumerate() {
                prefetch_all(values.as_ptr().wrapping_add(full), full);
                // SAFETY: each row has its own words in every block.
                self.encode(simd, values, unsafe { shared.piece((block * count + row) * ROW_STRIDE, ROW_STRIDE) });
            });
        });
        encoded
    }

    #[inline(always)]
    fn encode<S: Simd>(self, simd: S, values: &[f32], words: &mut [u32]) {
        match self.codes {
            None => self.gemm.encode(values, words),
            Some(format) if format.rotated => {
                let mut rotated = [0.0; BLOCK];
                let rotated = &mut rotated[..format.padded(values.len())];
                rotated[..values.len()].copy_from_slice(values);
                apply_hadamard(simd, rotated);
                self.gemm.quantise(simd, rotated, format, words);
            }
            Some(format) => self.gemm.quantise(simd, values, format, words),
        }
    }

    /// What the product should fetch while it works on `block`: the next one, but for its scales.
    fn ahead(self, block: &[u32], inputs: usize) -> *const [u32] {
        let length = self.codes.map_or(block.len(), |format| WIDTH * format.code_words(inputs));
        std::ptr::slice_from_raw_parts(block.as_ptr().wrapping_add(2 * block.len() - length), length)
    }

    fn open<'a>(self, block: &'a [u32], inputs: usize, scratch: &'a mut Unpacked) -> (&'a [u32], Scaling<'a>) {
        match self.codes {
            None => (block, Scaling::default()),
            Some(format) => {
                dispatch!(self.gemm.isa.level, simd => format.unpack(simd, block, inputs, self.gemm.packed.is_some(), scratch))
            }
        }
    }
}

pub fn embed(gemm: GemmKernel, table: &Linear, tokens: &[u32]) -> Result<Tensor> {
    table.check_tokens(tokens)?;
    let (reader, guard) = (Reader::new(gemm, table), read(&table.weight)?);
    let (packed_panels, panel_words): (&[u32], _) = (bytemuck::cast_slice(&guard), reader.words(reader.inputs));
    let mut rows = vec![0.0; tokens.len() * table.inputs];
    rows.par_chunks_mut(table.inputs).zip(tokens).for_each_init(Unpacked::default, |scratch, (row, &token)| {
        let (packed_panel, column) = (token as usize / WIDTH, token as usize % WIDTH);
        let mut values = Vec::with_capacity(reader.inputs + 1);
        for (block, inputs) in reader.blocks(&packed_panels[packed_panel * panel_words..][..panel_words]) {
            let (steps, scaling) = reader.open(block, inputs, scratch);
            for (step, &word) in steps[column..].iter().step_by(WIDTH).enumerate() {
                match reader.gemm.per_word() {
                    1 => values.push(f32::from_bits(word)),
                    2 => values.extend([word << 16, word & 0xffff_0000].map(f32::from_bits)),
                    _ => {
                        let [scale, offset] =
                            [scaling.scales, scaling.offsets].map(|groups| groups[step / scaling.group_steps][column]);
                        values.extend(word.to_le_bytes().map(|code| f32::from(code) * scale + offset));
                    }
                }
            }
        }
        if table.codes.is_some_and(|format| format.rotated) {
            dispatch!(gemm.isa.level, simd => apply_hadamard(simd, &mut values));
        }
        row.copy_from_slice(&values[..table.inputs]);
    });
    Tensor::from_vec(rows, (tokens.len(), table.inputs), &Device::Cpu)
}

pub fn project(gemm: GemmKernel, x: &[f32], linear: &Linear) -> Result<Vec<f32>> {
    let write = |out: &mut MaybeUninit<f32>, value| *out = MaybeUninit::new(value);
    // SAFETY: `multiply` hands over every output of every row.
    unsafe { filled(x.len() / linear.inputs * linear.outputs, |y| multiply(gemm, x, linear, y, write)) }
}

pub fn project_add(gemm: GemmKernel, x: &[f32], linear: &Linear, sum: &mut [f32]) -> Result<()> {
    multiply(gemm, x, linear, sum, |sum, value| *sum += value)
}

/// Gives `deliver` each place in `y` with its value.
fn multiply<T: Send>(
    gemm: GemmKernel,
    x: &[f32],
    linear: &Linear,
    y: &mut [T],
    deliver: impl Fn(&mut T, f32) + Sync,
) -> Result<()> {
    let (mut reader, count) = (Reader::new(gemm, linear), x.len() / linear.inputs);
    // Spreading low-bit codes to bytes pays only if several tiles then use them. The sums are the same.
    let stays_packed = count <= 5 && reader.gemm.multiplies_bytes();
    reader.gemm.packed = reader.codes.map(|format| format.bits).filter(|&bits| bits < 8 && stays_packed);
    assert_eq!((x.len(), y.len()), (count * linear.inputs, count * linear.outputs));
    let (weight, bias) = (read(&linear.weight)?, linear.bias.as_ref().map(read).transpose()?);
    let (packed_panels, bias): (&[u32], _) = (bytemuck::cast_slice(&weight), bias.as_deref());
    let mut encoded = ENCODED.take();
    let blocks = reader.encode_rows(x, linear.inputs, &mut encoded);

    let (per_strip, y) = (get_panel_outputs(linear.gated), Shared::new(y));
    packed_panels.par_chunks(reader.words(reader.inputs)).enumerate().with_max_len(4).for_each(
        |(index, packed_panel)| {
            PANEL_SCRATCH.with_borrow_mut(|(sums, scratch)| {
                let sums = aligned(sums, count * WIDTH);
                for (number, ((block, inputs), rows)) in
                    reader.blocks(packed_panel).zip(blocks.chunks(count * ROW_STRIDE)).enumerate()
                {
                    let (packed_panel, scaling) = reader.open(block, inputs, scratch);
                    let sums = Strided { values: sums, stride: WIDTH };
                    reader.gemm.multiply(GemmJob {
                        count,
                        rows,
                        packed_panel,
                        scaling,
                        sums,
                        accumulate: number > 0,
                        ahead: reader.ahead(block, inputs),
                    });
                }
                let (first, bias) = (index * per_strip, bias.map(|bias| &bias[index * WIDTH..][..WIDTH]));
                dispatch!(gemm.isa.level, simd => for (row, sums) in sums.chunks_exact_mut(WIDTH).enumerate() {
                    // SAFETY: each packed panel has its own columns.
                    let out = unsafe { y.piece(row * linear.outputs + first, per_strip.min(linear.outputs - first)) };
                    prefetch_all(out.as_ptr().wrapping_add(ROWS_AHEAD * linear.outputs), per_strip);
                    finish(simd, sums, bias, linear.gated);
                    out.iter_mut().zip(sums).for_each(|(out, sum)| deliver(out, *sum));
                });
            });
        },
    );
    ENCODED.set(encoded);
    Ok(())
}

#[inline(always)]
fn finish<S: Simd>(simd: S, sums: &mut [f32], bias: Option<&[f32]>, gated: bool) {
    for (sum, bias) in sums.iter_mut().zip(bias.unwrap_or_default()) {
        *sum += bias;
    }
    if gated {
        let (gates, ups) = sums.split_at_mut(WIDTH / 2);
        for (gate, up) in gates.chunks_exact_mut(LANES).zip(ups.chunks_exact(LANES)) {
            (silu(load(simd, gate)) * load(simd, up)).store_slice(gate);
        }
    }
}
