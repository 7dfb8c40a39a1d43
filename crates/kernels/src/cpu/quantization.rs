//! Integer weights. A weight is `code × scale + offset`, with a scale and an offset for each group of inputs.
//!
//! Each block of [`BLOCK`] inputs of a column is its scales and then its codes, in the order that they are read. Low-bit
//! codes lie in *runs*: words of nibbles, then one word with their higher bits, if any. They become bytes in registers
//! or, if many rows use them, in the L1 cache.

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, u32x16};

use super::isa::Isa;
use super::packed_panel::{ROW_WORDS, Scaling, WIDTH};
use crate::host::vector::{LANES, load, prefetch};
use crate::host::weight_format::{CodeFormat, Column};

pub const BLOCK: usize = ROW_WORDS;
/// Inputs mixed by one Hadamard rotation.
const ROTATION: usize = 64;
/// AVX2 sums a group of 128 products in two 16-bit halves. Rounding 64 values adds at most 4 to their length, and the dot
/// product of two vectors no longer than 181 fits 16 bits.
const LONGEST: f32 = 176.0;

/// A block of a packed panel, ready to multiply.
pub struct Unpacked {
    bytes: Vec<AlignedStep>,
    scales: Vec<[f32; WIDTH]>,
    offsets: Vec<[f32; WIDTH]>,
}

impl CodeFormat {
    /// What weights are quantised to at load.
    pub fn int8(isa: Isa) -> Self {
        let bounded = isa.sums_bytes_in_16_bits();
        Self { bits: 8, group: if bounded { 128 } else { BLOCK }, symmetric: true, rotated: true, bounded }
    }

    /// A format that holds both without loss.
    pub fn join(self, other: Self) -> Self {
        let symmetric = self.symmetric && other.symmetric && self.bits == other.bits;
        Self { bits: self.bits.max(other.bits), group: self.group.min(other.group), symmetric, ..self }
    }

    /// The scale at which a group of `values` rounds to whole numbers of at most `limit`.
    #[inline(always)]
    pub fn scale<S: Simd>(self, simd: S, values: &[f32], limit: f32) -> f32 {
        // The floor keeps squares from vanishing.
        let (mut largest, mut squares) = (f32x16::splat(simd, 1e-15), f32x16::splat(simd, 0.0));
        for values in values.chunks_exact(LANES) {
            let values = load(simd, values);
            (largest, squares) = (largest.max(values.abs()), values.mul_add(values, squares));
        }
        let [low, high] = if self.bounded { half_sums(squares) } else { [0.0; 2] };
        (largest.reduce_max() / limit).max(low.max(high).sqrt() / LONGEST)
    }

    /// The inputs that are stored, with the zeros that fill the last rotation.
    pub fn padded(self, inputs: usize) -> usize {
        if self.rotated { inputs.next_multiple_of(ROTATION) } else { inputs }
    }

    /// The words that this many inputs of a column take.
    pub fn words(self, inputs: usize) -> usize {
        let block = |inputs: usize| {
            self.code_words(inputs) + inputs.div_ceil(self.group).div_ceil(1 + usize::from(self.symmetric))
        };
        inputs / BLOCK * block(BLOCK) + block(inputs % BLOCK)
    }

    /// Of those, the words of codes.
    pub fn code_words(self, inputs: usize) -> usize {
        inputs * self.bits / 32
    }

    /// Appends a column's words. Its own groups are `group` long, a multiple of this format's.
    #[inline(always)]
    pub fn pack(self, column: &Column, group: usize, words: &mut Vec<u32>) {
        for (first, codes) in (0..).step_by(BLOCK).zip(column.codes.chunks(BLOCK)) {
            let groups = (first..first + codes.len()).step_by(self.group).map(|input| column.groups[input / group]);
            let mut halves =
                groups.flat_map(|pair| pair.into_iter().take(2 - usize::from(self.symmetric))).map(to_half);
            while let Some(low) = halves.next() {
                words.push(low | halves.next().unwrap_or(0) << 16);
            }
            let steps = codes.as_chunks::<4>().0;
            let word = |step: &[u8; 4]| u32::from_le_bytes(*step);
            if self.bits == 8 {
                words.extend(steps.iter().map(word));
                continue;
            }
            let high_bits = self.bits - 4;
            for run in steps.chunks(run_steps(high_bits)) {
                let pair = |[low, high]: &[[u8; 4]; 2]| word(low) & NIBBLES | (word(high) & NIBBLES) << 4;
                let high = |(index, step)| (word(step) >> 4 & NIBBLES) << (index * high_bits);
                words.extend(run.as_chunks().0.iter().map(pair));
                words.extend((high_bits > 0).then(|| run.iter().enumerate().map(high).sum::<u32>()));
            }
        }
    }

    /// Readies one block of a packed panel: its steps, and their scaling. They are bytes, unless the product takes them `packed`.
    #[inline(always)]
    pub fn unpack<'a, S: Simd>(
        self,
        simd: S,
        block: &'a [u32],
        inputs: usize,
        packed: bool,
        into: &'a mut Unpacked,
    ) -> (&'a [u32], Scaling<'a>) {
        let (halves, codes) = block.split_at(block.len() - self.code_words(inputs) * WIDTH);
        let groups = inputs.div_ceil(self.group);
        let (scales, offsets) = (&mut into.scales[..groups], &mut into.offsets[..groups]);
        for (index, (scale, offset)) in scales.iter_mut().zip(offsets.iter_mut()).enumerate() {
            let (row, shift) = if self.symmetric { (index / 2, index as u32 % 2 * 16) } else { (index, 0) };
            for lane in (0..WIDTH).step_by(LANES) {
                let words = u32x16::from_slice(simd, &halves[row * WIDTH + lane..][..LANES]);
                // The next block's scales. The product fetches its codes.
                prefetch(halves.as_ptr().wrapping_add(block.len() + row * WIDTH + lane));
                let value = from_half(words >> shift);
                value.store_slice(&mut scale[lane..][..LANES]);
                let value =
                    if self.symmetric { value * -((1 << (self.bits - 1)) as f32) } else { from_half(words >> 16) };
                value.store_slice(&mut offset[lane..][..LANES]);
            }
        }
        let (steps, parts) = match self.bits {
            8 => (codes, 1),
            bits if packed => (codes, run_steps(bits - 4)),
            4 => (spread::<S, 0>(simd, codes, &mut into.bytes), 1),
            5 => (spread::<S, 1>(simd, codes, &mut into.bytes), 1),
            _ => (spread::<S, 2>(simd, codes, &mut into.bytes), 1),
        };
        (steps, Scaling { group_steps: self.group / 4 / parts, scales, offsets })
    }
}

/// The sums of the values that become the low halves of words of bytes, and of those that become the high halves.
#[inline(always)]
pub fn half_sums<S: Simd>(values: f32x16<S>) -> [f32; 2] {
    let (low, high) = values.split();
    let (low, high) = (low + high).split();
    let [a, b, c, d] = (low + high).to_array();
    [a + b, c + d]
}

const NIBBLES: u32 = 0x0f0f_0f0f;

/// A step of a packed panel, on a cache line's edge.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
struct AlignedStep([[u32; LANES]; WIDTH / LANES]);

impl Default for Unpacked {
    fn default() -> Self {
        let groups = || bytemuck::zeroed_vec(BLOCK / LANES);
        Self { bytes: bytemuck::zeroed_vec(BLOCK / 4), scales: groups(), offsets: groups() }
    }
}

/// The steps of four codes in a run, each code with this many bits above its nibble.
pub const fn run_steps(high_bits: usize) -> usize {
    match high_bits {
        0 => 2,
        _ => 8 / high_bits,
    }
}

pub const fn run_words(high_bits: usize) -> usize {
    run_steps(high_bits) * (4 + high_bits) / 8
}

/// One step of a run as bytes, from the word with its nibbles and the run's last word.
#[inline(always)]
pub fn to_bytes<S: Simd>([nibbles, last]: [u32x16<S>; 2], high_bits: usize, step: usize) -> u32x16<S> {
    let (mask, at) = (0x1010_1010 * ((1 << high_bits) - 1), (step * high_bits) as u32);
    let high = if at < 4 { last << (4 - at) } else { last >> (at - 4) };
    nibbles >> (step as u32 % 2 * 4) & NIBBLES | high & mask
}

#[inline(always)]
fn spread<'a, S: Simd, const HIGH_BITS: usize>(simd: S, codes: &[u32], bytes: &'a mut [AlignedStep]) -> &'a [u32] {
    let runs = codes.as_chunks::<LANES>().0.as_chunks::<{ WIDTH / LANES }>().0.chunks_exact(run_words(HIGH_BITS));
    let bytes = &mut bytes[..runs.len() * run_steps(HIGH_BITS)];
    for (run, steps) in runs.zip(bytes.chunks_exact_mut(run_steps(HIGH_BITS))) {
        for (index, step) in steps.iter_mut().enumerate() {
            for (panel, bytes) in step.0.iter_mut().enumerate() {
                let words = [
                    u32x16::simd_from(simd, run[index / 2][panel]),
                    u32x16::simd_from(simd, run[run.len() - 1][panel]),
                ];
                *bytes = to_bytes(words, HIGH_BITS, index).to_array();
            }
        }
    }
    bytemuck::cast_slice(bytes)
}

// Scales are stored in 16 bits, with f16's precision but from 2⁻²⁴ to 2⁸ and with no subnormals, which are slow.
const HALF_BIAS: u32 = 103 << 23;

fn to_half(value: f32) -> u32 {
    let magnitude = (value.abs().to_bits() + 0x1000).saturating_sub(HALF_BIAS) >> 13;
    value.to_bits() >> 16 & 0x8000 | magnitude.min(0x7fff)
}

#[inline(always)]
fn from_half<S: Simd>(words: u32x16<S>) -> f32x16<S> {
    ((words & 0x8000) << 16 | (((words & 0x7fff) << 13) + HALF_BIAS)).bitcast()
}

/// Rotates whole runs of [`ROTATION`] values. The rotation is its own inverse.
#[inline(always)]
pub fn apply_hadamard<S: Simd>(simd: S, values: &mut [f32]) {
    for run in values.as_chunks_mut::<ROTATION>().0 {
        let mut vectors =
            [load(simd, run), load(simd, &run[LANES..]), load(simd, &run[2 * LANES..]), load(simd, &run[3 * LANES..])];
        for _ in 0..ROTATION.ilog2() {
            let ((a, b), (c, d)) = (vectors[0].deinterleave(vectors[1]), vectors[2].deinterleave(vectors[3]));
            vectors = [a + b, c + d, a - b, c - d];
        }
        for (vector, values) in vectors.into_iter().zip(run.chunks_exact_mut(LANES)) {
            (vector * (ROTATION as f32).sqrt().recip()).store_slice(values);
        }
    }
}

impl Column {
    /// Rotates padded weights and rounds them to a [`CodeFormat::int8`].
    #[inline(always)]
    pub fn quantise<S: Simd>(&mut self, simd: S, format: CodeFormat, weights: &mut [f32]) {
        apply_hadamard(simd, weights);
        for group in weights.chunks(format.group) {
            // Rounding moves the scale too little for a code to pass 127, or a length 181.
            let scale = from_half(u32x16::splat(simd, to_half(format.scale(simd, group, 127.0))))[0];
            self.groups.push([scale, -128.0 * scale]);
            // Adding 2²³ leaves the nearest whole number in the low bits.
            let inverse = scale.recip();
            self.codes.extend(group.iter().map(|weight| (weight * inverse + (128.0 + 8_388_608.0)).to_bits() as u8));
        }
    }
}
