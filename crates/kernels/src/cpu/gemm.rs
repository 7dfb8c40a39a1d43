//! Chooses the arithmetic that multiplies a row by a packed panel, and puts rows in the form that it takes.

use std::hint::black_box;
use std::time::Instant;

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, i32x16, u32x16};

use super::isa::{Isa, Kind};
use super::packed_panel::{GemmJob, ROW_SCALES, ROW_SUMS, ROW_WORDS, Scaling, Strided};
use super::quantization::half_sums;
#[cfg(test)]
use super::step::emulated;
#[cfg(target_arch = "aarch64")]
use super::step::neon;
use super::step::{Codes, Plain, Shorts, Step, Widened, Work};
#[cfg(target_arch = "x86_64")]
use super::step::{avx2, avx512};
use crate::host::vector::{LANES, bf16_pair, load};
use crate::host::weight_format::CodeFormat;

#[derive(Clone, Copy)]
pub struct GemmKernel {
    pub isa: Isa,
    operands: Operands,
    /// The largest magnitude in an integer row.
    limit: usize,
    /// The bits of each code, if a packed panel holds runs of them. Only products of bytes can take those.
    pub packed: Option<usize>,
}

/// What a packed panel holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Element {
    F32,
    Bf16,
    Byte,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Operands {
    F32,
    /// f32 rows, and bf16 packed panels widened in registers.
    Widened,
    /// bf16 on both sides.
    Pairs,
    /// 16-bit rows, and bytes widened in registers.
    Shorts,
    /// Bytes on both sides.
    Bytes,
    /// The same, with the middle code counted as zero.
    CentredBytes,
}

impl GemmKernel {
    #[inline(never)]
    pub fn multiply(self, job: GemmJob) {
        let GemmJob { count, rows, scaling, sums: Strided { values, stride }, .. } = job;
        self.run(GemmJob { sums: Strided { values, stride }, ..job });
        if !scaling.offsets.is_empty() && !self.is_centred() {
            // As a product of their own, offsets cost half of what they would at the end of each group.
            Self::new(self.isa, Element::F32).run(GemmJob {
                count,
                rows: &rows[ROW_SUMS..],
                packed_panel: bytemuck::cast_slice(scaling.offsets),
                scaling: Scaling::default(),
                sums: Strided { values, stride },
                accumulate: true,
                ahead: &job.packed_panel[..0],
            });
        }
    }

    pub fn new(isa: Isa, element: Element) -> Self {
        let operands = match element {
            Element::F32 => Operands::F32,
            Element::Bf16 if isa.multiplies_pairs() => Operands::Pairs,
            Element::Bf16 => Operands::Widened,
            Element::Byte => return Self::for_codes(isa, CodeFormat::int8(isa)),
        };
        Self { isa, operands, limit: 0, packed: None }
    }

    pub fn for_codes(isa: Isa, format: CodeFormat) -> Self {
        /// 512 products of this limit and a byte still fit 32 bits.
        const SHORTS: (Operands, usize) = (Operands::Shorts, 16_383);
        let CodeFormat { bits, group, symmetric, bounded, .. } = format;
        let bytes = |centred| if centred { Operands::CentredBytes } else { Operands::Bytes };
        let (operands, limit) = match isa.kind {
            #[cfg(target_arch = "aarch64")]
            Kind::NeonDot if bits < 8 => (Operands::Bytes, 127),
            // Its bytes are signed, so codes of 8 bits must be centred, which leaves no room for offsets.
            #[cfg(target_arch = "aarch64")]
            Kind::NeonDot if !symmetric => SHORTS,
            _ if isa.multiplies_bytes() => (bytes(symmetric), 127),
            // Each pair of products must fit 16 bits too.
            _ if bounded => (Operands::CentredBytes, 64),
            // Rows give up what range they must, which is a bit at most.
            _ if isa.sums_bytes_in_16_bits() && bits < 8 => {
                let largest = if symmetric { 1 << (bits - 1) } else { (1 << bits) - 1 };
                (bytes(symmetric), 127.min(32_767 / (group / 2 * largest)))
            }
            _ => SHORTS,
        };
        Self { isa, operands, limit, packed: None }
    }

    pub fn multiplies_bytes(self) -> bool {
        self.per_word() == 4 && self.operands != Operands::Shorts
    }

    pub fn is_centred(self) -> bool {
        self.operands == Operands::CentredBytes
    }

    /// The same bf16 packed panels, against rows that are not rounded.
    pub fn exact(self) -> Self {
        if self.operands == Operands::Pairs { Self { operands: Operands::Widened, ..self } } else { self }
    }

    /// Values in a word of a packed panel.
    pub fn per_word(self) -> usize {
        match self.operands {
            Operands::F32 => 1,
            Operands::Widened | Operands::Pairs => 2,
            _ => 4,
        }
    }

    /// The values of a row that one multiplication takes.
    pub fn row_values(self) -> usize {
        if self.operands == Operands::Pairs { 2 * ROW_WORDS } else { ROW_WORDS }
    }

    /// Writes a row for a floating-point product.
    #[inline(always)]
    pub fn encode(self, row: &[f32], words: &mut [u32]) {
        if self.operands != Operands::Pairs {
            // The last pair of an odd row reads this.
            words[row.len()] = 0;
            return words[..row.len()].copy_from_slice(bytemuck::cast_slice(row));
        }
        let (pairs, odd) = row.as_chunks::<2>();
        for (word, &[low, high]) in words.iter_mut().zip(pairs) {
            *word = bf16_pair(low, high);
        }
        if let &[last] = odd {
            words[pairs.len()] = bf16_pair(last, 0.0);
        }
    }

    /// Writes a row of whole vectors for an integer product, with a scale for each group.
    #[inline(always)]
    pub fn quantise<S: Simd>(self, simd: S, row: &[f32], format: CodeFormat, words: &mut [u32]) {
        let mut whole = [0i32; ROW_WORDS];
        for (group, (values, whole)) in row.chunks(format.group).zip(whole.chunks_mut(format.group)).enumerate() {
            let (scale, mut sums) = (format.scale(simd, values, self.limit as f32), f32x16::splat(simd, 0.0));
            for (values, whole) in values.chunks_exact(LANES).zip(whole.chunks_exact_mut(LANES)) {
                let rounded = (load(simd, values) * scale.recip()).round_ties_even();
                sums += rounded;
                rounded.to_int::<i32x16<S>>().store_slice(whole);
            }
            // A NaN lives on in the sums, so it is not hidden.
            let [low, high] = half_sums(sums);
            [words[ROW_SCALES + group], words[ROW_SUMS + group]] = if self.is_centred() {
                [(scale + 0.0 * (low + high)).to_bits(), self.start(format, [low, high])]
            } else {
                [scale, (low + high) * scale].map(f32::to_bits)
            };
        }
        let whole = &whole[..row.len()];
        if self.multiplies_bytes() {
            bytemuck::cast_slice_mut(words)
                .iter_mut()
                .zip(whole)
                .for_each(|(byte, &value): (&mut i8, _)| *byte = value as i8);
        } else {
            for (words, &[a, b, c, d]) in words.as_chunks_mut().0.iter_mut().zip(whole.as_chunks().0) {
                *words = [a & 0xffff | c << 16, b & 0xffff | d << 16].map(i32::cast_unsigned);
            }
        }
    }

    /// Where a centred group's sums start: below zero by what the middle code will add, given the row's half sums.
    #[inline(always)]
    fn start(self, format: CodeFormat, sums: [f32; 2]) -> u32 {
        let [low, high] = sums.map(|sum| (-(sum as i32) << (format.bits - 1)).cast_unsigned());
        match self.isa.kind {
            // It centres the codes themselves.
            #[cfg(target_arch = "aarch64")]
            Kind::NeonDot => 0,
            _ if self.isa.sums_bytes_in_16_bits() => low & 0xffff | high << 16,
            _ => low.wrapping_add(high),
        }
    }

    /// This thread's operations a second, in a loop that touches no memory.
    pub fn ceiling(self) -> f64 {
        struct Spin<'a>(&'a mut f64);

        impl Work for Spin<'_> {
            #[inline(always)]
            fn run<S: Simd, T: Step<S>, const SUMS: usize>(self, simd: S) {
                const ROUNDS: usize = 20_000_000;
                let (zero, start) = (black_box(u32x16::splat(simd, 0)), Instant::now());
                // Hidden one by one, because a hidden array would live partly in memory.
                let mut sums = [zero; SUMS];
                for sum in &mut sums {
                    *sum = black_box(zero);
                }
                for _ in 0..ROUNDS {
                    for sum in &mut sums {
                        *sum = T::multiply_add(*sum, zero, *sum);
                    }
                }
                for sum in sums {
                    black_box(sum);
                }
                *self.0 = (2 * ROUNDS * SUMS * LANES) as f64 / T::PARTS as f64 / start.elapsed().as_secs_f64();
            }
        }

        let mut steps_per_second = 0.0;
        self.run(Spin(&mut steps_per_second));
        steps_per_second * self.per_word() as f64
    }

    pub(super) fn run(self, work: impl Work) {
        let level = self.isa.level;
        match self.isa.kind {
            #[cfg(test)]
            Kind::Emulated => match self.operands {
                Operands::Pairs => work.run::<_, emulated::Pairs, 24>(portable(level)),
                _ if self.multiplies_bytes() => self.run_bytes::<_, emulated::Fours, 24, 24>(portable(level), work),
                _ => self.run_widening::<_, 2>(portable(level), work),
            },
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512 | Kind::Avx512Bf16 => {
                let simd = level.as_avx512().expect("the kind came from the level");
                match self.operands {
                    // SAFETY: `Pairs` is chosen only where the processor has AVX-512 bf16.
                    Operands::Pairs => unsafe { avx512::run_pairs(simd, work) },
                    Operands::F32 => vectorized::<_, Plain, 24>(simd, work),
                    Operands::Widened => vectorized::<_, Widened, 24>(simd, work),
                    _ => self.run_bytes::<_, avx512::Fours, 24, 24>(simd, work),
                }
            }
            #[cfg(target_arch = "x86_64")]
            Kind::Avx2 => {
                let simd = level.as_avx2().expect("the kind came from the level");
                match self.multiplies_bytes() {
                    true => self.run_bytes::<_, avx2::Fours, 6, 5>(simd, work),
                    false => self.run_widening::<_, 6>(simd, work),
                }
            }
            #[cfg(target_arch = "aarch64")]
            Kind::NeonDot if self.multiplies_bytes() => {
                self.run_bytes::<_, neon::Fours, 5, 5>(level.as_neon().expect("the kind came from the level"), work);
            }
            // NEON has 32 registers of four lanes, and SSE2 has 16.
            _ => self.run_widening::<_, { if cfg!(target_arch = "aarch64") { 5 } else { 2 } }>(portable(level), work),
        }
    }

    /// Packed codes may leave room for fewer sums, as registers go to their masks.
    fn run_bytes<S: Simd, T: Step<S>, const SUMS: usize, const PACKED_SUMS: usize>(self, simd: S, work: impl Work) {
        match self.is_centred() {
            true => self.run_codes::<S, T, true, SUMS, PACKED_SUMS>(simd, work),
            false => self.run_codes::<S, T, false, SUMS, PACKED_SUMS>(simd, work),
        }
    }

    fn run_codes<S: Simd, T: Step<S>, const CENTRED: bool, const SUMS: usize, const PACKED_SUMS: usize>(
        self,
        simd: S,
        work: impl Work,
    ) {
        match self.packed {
            None => vectorized::<S, Codes<T, 8, CENTRED>, SUMS>(simd, work),
            Some(4) => vectorized::<S, Codes<T, 4, CENTRED>, PACKED_SUMS>(simd, work),
            Some(5) => vectorized::<S, Codes<T, 5, CENTRED>, PACKED_SUMS>(simd, work),
            Some(_) => vectorized::<S, Codes<T, 6, CENTRED>, PACKED_SUMS>(simd, work),
        }
    }

    fn run_widening<S: Simd, const SUMS: usize>(self, simd: S, work: impl Work) {
        match self.operands {
            Operands::F32 => vectorized::<S, Plain, SUMS>(simd, work),
            Operands::Shorts => vectorized::<S, Shorts, SUMS>(simd, work),
            _ => vectorized::<S, Widened, SUMS>(simd, work),
        }
    }
}

fn portable(level: fearless_simd::Level) -> impl Simd {
    #[cfg(target_arch = "x86_64")]
    let simd = level.as_sse2();
    #[cfg(target_arch = "aarch64")]
    let simd = level.as_neon();
    simd.expect("every processor of the architecture has it")
}

fn vectorized<S: Simd, T: Step<S>, const SUMS: usize>(simd: S, work: impl Work) {
    simd.vectorize(
        #[inline(always)]
        || work.run::<S, T, SUMS>(simd),
    );
}
