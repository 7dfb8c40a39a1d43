//! Maths on vectors of 16 lanes, which compile to as many registers as the instruction set needs.

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, u32x16};

pub const LANES: usize = 16;

#[inline(always)]
pub fn load<S: Simd>(simd: S, values: &[f32]) -> f32x16<S> {
    f32x16::from_slice(simd, &values[..LANES])
}

/// eˣ to within 3e-7 of its value, and exactly 0 from −88 down.
#[inline(always)]
pub fn exp<S: Simd>(x: f32x16<S>) -> f32x16<S> {
    // Adding this rounds to a whole number n, and leaves n + 127 in the low bits.
    const ROUNDER: f32 = 12_582_912.0 + 127.0;
    let splat = |value: f32| f32x16::splat(x.simd, value);
    let clamped = splat(87.0).min(splat(-88.0).max(x));
    let rounded = clamped.mul_add(std::f32::consts::LOG2_E, ROUNDER);
    let n = rounded - ROUNDER;
    let rest = n.mul_add(2.121_944_4e-4, n.mul_add(-0.693_359_4, clamped));
    let mut series = splat(1.0 / 720.0);
    for coefficient in [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        series = series.mul_add(rest, coefficient);
    }
    series * (rounded.bitcast::<u32x16<S>>() << 23).bitcast::<f32x16<S>>()
}

#[inline(always)]
pub fn silu<S: Simd>(x: f32x16<S>) -> f32x16<S> {
    x / (exp(-x) + 1.0)
}

/// The nearest bf16, ties to even, in the low half of a word. Free of branches, so that loops of it vectorise.
#[inline(always)]
pub fn bf16_bits(value: f32) -> u32 {
    let bits = value.to_bits();
    if value.is_nan() { 0x7fc0 } else { (bits + 0x7fff + (bits >> 16 & 1)) >> 16 }
}

#[inline(always)]
pub fn bf16_pair(low: f32, high: f32) -> u32 {
    bf16_bits(low) | bf16_bits(high) << 16
}

/// Reads four quarters side by side, which is as fast as memory goes.
#[inline(always)]
pub fn sum_in_streams<S: Simd>(simd: S, values: &[f32]) -> f32 {
    let (quarter, mut sum) = (values.len() / 4, f32x16::splat(simd, 0.0));
    for at in (0..quarter).step_by(LANES) {
        let near = load(simd, &values[at..]) + load(simd, &values[quarter + at..]);
        sum += near + load(simd, &values[2 * quarter + at..]) + load(simd, &values[3 * quarter + at..]);
    }
    sum.reduce_sum()
}

/// How early to fetch parts of rows, which lie too far apart for the processor to see them coming.
pub const ROWS_AHEAD: usize = 12;

/// Asks for the cache lines of this many words.
#[inline(always)]
pub fn prefetch_all<T>(start: *const T, words: usize) {
    for line in 0..=words / LANES {
        prefetch(start.cast::<u32>().wrapping_add(line * LANES));
    }
}

/// Asks for a cache line. The address may be anything.
#[inline(always)]
pub fn prefetch(_address: *const u32) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64, and a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(_address.cast());
    }
}
