//! Covers a GEMM job with register tiles.

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, u32x16};

use super::packed_panel::{GemmJob, ROW_SCALES, ROW_STRIDE, ROW_SUMS, Scaling, WIDTH};
use super::step::{Step, Work};
use crate::host::vector::{LANES, prefetch};

const PANELS: usize = WIDTH / LANES;

/// The vectors of columns in a tile of `rows` rows, or 0 if it does not fit. Wide tiles need registers for the
/// packed panel too, which only AVX-512 has to spare.
const fn vectors(rows: usize, sums: usize) -> usize {
    match sums / rows {
        4.. => 4,
        3 => 2,
        2 | 1 => 1,
        0 => 0,
    }
}

/// One tile's share of the words ahead. Each word read moves on by `pace` bytes, and the panels fetch `apart` from each other.
#[derive(Clone, Copy)]
struct Prefetch {
    start: *const u32,
    pace: usize,
    apart: usize,
}

impl Work for GemmJob<'_> {
    /// Covers the job with tiles of even heights, each of at most `SUMS` vectors, which stay in registers.
    #[inline(always)]
    fn run<S: Simd, T: Step<S>, const SUMS: usize>(mut self, simd: S) {
        let (steps, Scaling { group_steps, scales, .. }) = (self.packed_panel.len() / WIDTH / T::WORDS, self.scaling);
        assert!(self.count > 0 && steps > 0);
        let row_words = if T::INTEGER { ROW_SUMS + scales.len() } else { 0 }.max(steps * T::PARTS);
        assert!((self.count - 1) * ROW_STRIDE + row_words <= self.rows.len());
        assert!((self.count - 1) * self.sums.stride + WIDTH <= self.sums.values.len());
        assert!(!T::INTEGER || steps.div_ceil(group_steps) <= scales.len());

        let mut remaining = self.count.div_ceil(SUMS.min(6));
        // The tiles share the prefetching, so that memory is busy for as long as the arithmetic is.
        let words = steps * T::WORDS;
        let pace = (4 * self.ahead.len()).div_ceil(remaining * words * PANELS);
        let (start, share) = (self.ahead.cast(), PANELS * pace * words);
        // Processors with AVX-512 read fastest in order, and older ones in four streams.
        let mut ahead = match vectors(6, SUMS) {
            PANELS => Prefetch { start, pace: PANELS * pace, apart: pace },
            _ => Prefetch { start, pace, apart: pace * words },
        };
        let mut row = 0;
        while remaining > 0 {
            let height = (self.count - row).div_ceil(remaining);
            macro_rules! by_height {
                ($($rows:literal)*) => {
                    // SAFETY: the assertions above cover every access to the rows `row..row + height`.
                    unsafe {
                        match height {
                            $(
                                $rows if const { vectors($rows, SUMS) == 4 } => self.tiles::<S, T, $rows, 4>(simd, row, ahead),
                                $rows if const { vectors($rows, SUMS) == 2 } => self.tiles::<S, T, $rows, 2>(simd, row, ahead),
                                $rows if const { vectors($rows, SUMS) == 1 } => self.tiles::<S, T, $rows, 1>(simd, row, ahead),
                            )*
                            _ => unreachable!("a tile is at most six rows high"),
                        }
                    }
                };
            }
            by_height!(1 2 3 4 5 6);
            ahead.start = ahead.start.wrapping_byte_add(share);
            row += height;
            remaining -= 1;
        }
    }
}

impl GemmJob<'_> {
    /// Multiplies `ROWS` rows by the packed panel, `VECTORS` vectors of columns at a time.
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "constant indexes keep the arrays in registers")]
    unsafe fn tiles<S: Simd, T: Step<S>, const ROWS: usize, const VECTORS: usize>(
        &mut self,
        simd: S,
        first: usize,
        Prefetch { start: ahead, pace, apart }: Prefetch,
    ) {
        let steps = self.packed_panel.len() / WIDTH / T::WORDS;
        let group_steps = if T::INTEGER { self.scaling.group_steps } else { steps };
        // SAFETY: the caller checked the extent of the rows, sums and scaling, and `steps` is the packed panel's.
        unsafe {
            let rows = self.rows.as_ptr().add(first * ROW_STRIDE);
            for panel in (0..PANELS).step_by(VECTORS) {
                let packed_panel = self.packed_panel.as_ptr().add(panel * LANES).cast::<[u32; LANES]>();
                // Each part loads the packed panel afresh. Seeing one address, the compiler would keep the words and spill a sum.
                let packed_panels = [packed_panel, std::hint::black_box(packed_panel)];
                let (out, stride) = (self.sums.values.as_mut_ptr().add(panel * LANES), self.sums.stride);
                let out =
                    |row: usize, vector: usize| out.add((first + row) * stride + vector * LANES).cast::<[f32; LANES]>();
                if !self.accumulate && T::INTEGER {
                    (0..ROWS * VECTORS).for_each(|index| out(index / VECTORS, index % VECTORS).write([0.0; LANES]));
                }

                let (mut step, mut group, mut ahead) = (0, 0, ahead.wrapping_byte_add(panel * apart));
                while step < steps {
                    let mut sums = [[u32x16::splat(simd, 0); VECTORS]; ROWS];
                    if T::CENTRED {
                        for row in 0..ROWS {
                            let start = rows.add(row * ROW_STRIDE + ROW_SUMS + group).read();
                            sums[row] = [u32x16::splat(simd, start); VECTORS];
                        }
                    } else if self.accumulate && !T::INTEGER {
                        for row in 0..ROWS {
                            for vector in 0..VECTORS {
                                sums[row][vector] = f32x16::simd_from(simd, out(row, vector).read()).bitcast();
                            }
                        }
                    }
                    for step in step..steps.min(step + group_steps) {
                        for _ in 0..T::WORDS {
                            for vector in 0..VECTORS {
                                prefetch(ahead.wrapping_byte_add(vector * apart));
                            }
                            ahead = ahead.wrapping_byte_add(pace);
                        }
                        for part in 0..T::PARTS {
                            let mut columns = [u32x16::splat(simd, 0); VECTORS];
                            for vector in 0..VECTORS {
                                let words = packed_panels[part % 2].add(step * T::WORDS * PANELS + vector);
                                let own = u32x16::simd_from(simd, words.add(part / 2 * PANELS).read());
                                let last = u32x16::simd_from(simd, words.add((T::WORDS - 1) * PANELS).read());
                                columns[vector] = T::part([own, last], part);
                            }
                            for row in 0..ROWS {
                                let value =
                                    u32x16::splat(simd, rows.add(row * ROW_STRIDE + step * T::PARTS + part).read());
                                for vector in 0..VECTORS {
                                    sums[row][vector] = T::multiply_add(value, columns[vector], sums[row][vector]);
                                }
                            }
                        }
                    }
                    // Written out, because as a loop it is too long to unroll, and then the sums live in memory.
                    macro_rules! finish {
                        ($($row:literal)*) => {$(
                            if let Some(&sums) = sums.get($row) {
                                let row = rows.add($row * ROW_STRIDE);
                                for vector in 0..VECTORS {
                                    self.finish::<S, T>(sums[vector], row, group, panel + vector, out($row, vector));
                                }
                            }
                        )*};
                    }
                    finish!(0 1 2 3 4 5);
                    (step, group) = (step + group_steps, group + 1);
                }
            }
        }
    }

    /// Writes out one vector of a row's sums. An integer sum is scaled, and added to those of earlier groups.
    #[inline(always)]
    unsafe fn finish<S: Simd, T: Step<S>>(
        &self,
        sum: u32x16<S>,
        row: *const u32,
        group: usize,
        panel: usize,
        out: *mut [f32; LANES],
    ) {
        // SAFETY: as in `tiles`.
        unsafe {
            if !T::INTEGER {
                return out.write(sum.bitcast::<f32x16<S>>().to_array());
            }
            let scales = self.scaling.scales.as_ptr().add(group).cast::<[f32; LANES]>().add(panel).read();
            let scaled = T::total(sum).to_float::<f32x16<S>>() * f32x16::simd_from(sum.simd, scales);
            let row_scale = f32::from_bits(row.add(ROW_SCALES + group).read());
            out.write(scaled.mul_add(row_scale, f32x16::simd_from(sum.simd, out.read())).to_array());
        }
    }
}
