//! The arithmetic of one step of a product, for each kind of operand and instruction set.

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, i16x32, i32x16, u16x32, u32x16};

use super::quantization::{run_steps, run_words, to_bytes};

/// Something to compile for each arithmetic. `SUMS` vectors of sums fit the registers.
pub trait Work {
    fn run<S: Simd, T: Step<S>, const SUMS: usize>(self, simd: S);
}

/// The arithmetic of one step. Sums are the bits of f32, or of i32 if `INTEGER`.
pub trait Step<S: Simd> {
    /// A step takes this many words of a row, each against its own form of the packed panel's word.
    const PARTS: usize = 1;
    /// The words of each column that a step takes.
    const WORDS: usize = 1;
    const INTEGER: bool = false;
    /// Whether a group's sums start from a word of the row, and come out as if the middle code were zero.
    const CENTRED: bool = false;

    /// Given the word that it shares with one other part, and the step's last word.
    #[inline(always)]
    fn part([words, _]: [u32x16<S>; 2], _part: usize) -> u32x16<S> {
        words
    }

    /// Codes of 8 bits, as a centred product multiplies them.
    #[inline(always)]
    fn centre(words: u32x16<S>) -> u32x16<S> {
        words
    }

    #[inline(always)]
    fn multiply_add(row: u32x16<S>, packed_panel: u32x16<S>, sum: u32x16<S>) -> u32x16<S> {
        row.bitcast::<f32x16<S>>().mul_add(packed_panel.bitcast::<f32x16<S>>(), sum.bitcast::<f32x16<S>>()).bitcast()
    }

    /// A group's integer sums as i32.
    #[inline(always)]
    fn total(sum: u32x16<S>) -> i32x16<S> {
        sum.bitcast()
    }
}

pub struct Plain;

impl<S: Simd> Step<S> for Plain {}

pub struct Widened;

impl<S: Simd> Step<S> for Widened {
    const PARTS: usize = 2;

    #[inline(always)]
    fn part([words, _]: [u32x16<S>; 2], part: usize) -> u32x16<S> {
        if part == 0 { words << 16 } else { words & 0xffff_0000 }
    }
}

pub struct Shorts;

impl<S: Simd> Step<S> for Shorts {
    const PARTS: usize = 2;
    const INTEGER: bool = true;

    /// The even bytes, then the odd ones.
    #[inline(always)]
    fn part([words, _]: [u32x16<S>; 2], part: usize) -> u32x16<S> {
        if part == 0 { words & 0x00ff_00ff } else { (words.bitcast::<u16x32<S>>() >> 8).bitcast() }
    }

    #[inline(always)]
    fn multiply_add(row: u32x16<S>, packed_panel: u32x16<S>, sum: u32x16<S>) -> u32x16<S> {
        sum + row
            .bitcast::<i16x32<S>>()
            .pairwise_dot_product(packed_panel.bitcast::<i16x32<S>>())
            .bitcast::<u32x16<S>>()
    }
}

/// A product of bytes, on codes that are bytes already or else lie in runs.
pub struct Codes<T, const BITS: usize, const CENTRED: bool>(T);

impl<S: Simd, T: Step<S>, const BITS: usize, const CENTRED: bool> Step<S> for Codes<T, BITS, CENTRED> {
    const PARTS: usize = if BITS == 8 { 1 } else { run_steps(BITS - 4) };
    const WORDS: usize = if BITS == 8 { 1 } else { run_words(BITS - 4) };
    const INTEGER: bool = true;
    const CENTRED: bool = CENTRED;

    #[inline(always)]
    fn part(words: [u32x16<S>; 2], part: usize) -> u32x16<S> {
        match BITS {
            8 if CENTRED => T::centre(words[0]),
            8 => words[0],
            _ => to_bytes(words, BITS - 4, part),
        }
    }

    #[inline(always)]
    fn multiply_add(row: u32x16<S>, packed_panel: u32x16<S>, sum: u32x16<S>) -> u32x16<S> {
        T::multiply_add(row, packed_panel, sum)
    }

    #[inline(always)]
    fn total(sum: u32x16<S>) -> i32x16<S> {
        T::total(sum)
    }
}

#[cfg(target_arch = "x86_64")]
pub mod avx2 {
    use std::arch::x86_64::_mm256_maddubs_epi16;

    use fearless_simd::{Avx2, i16x16};

    use super::*;

    type Words = u32x16<Avx2>;

    /// The sums of neighbouring products of signed and unsigned bytes.
    #[inline(always)]
    fn pairs(row: Words, packed_panel: Words) -> i16x32<Avx2> {
        let (simd, row, packed_panel) = (row.simd, row.split(), packed_panel.split());
        // SAFETY: `Avx2` proves the instruction. The unsigned operand comes first.
        let (low, high): (i16x16<Avx2>, i16x16<Avx2>) = unsafe {
            (
                _mm256_maddubs_epi16(packed_panel.0.into(), row.0.into()).simd_into(simd),
                _mm256_maddubs_epi16(packed_panel.1.into(), row.1.into()).simd_into(simd),
            )
        };
        low.combine(high)
    }

    /// Sums in 16 bits, which spares a second multiply in every step. They may wrap on the way, if they end in range.
    pub struct Fours;

    impl Step<Avx2> for Fours {
        const INTEGER: bool = true;

        #[inline(always)]
        fn multiply_add(row: Words, packed_panel: Words, sum: Words) -> Words {
            (sum.bitcast::<i16x32<Avx2>>() + pairs(row, packed_panel)).bitcast()
        }

        #[inline(always)]
        fn total(sum: Words) -> i32x16<Avx2> {
            sum.bitcast::<i16x32<Avx2>>().pairwise_dot_product(1)
        }
    }
}

#[cfg(target_arch = "x86_64")]
pub mod avx512 {
    use std::arch::x86_64::{__m512bh, __m512i, _mm512_dpbf16_ps, _mm512_dpbusd_epi32};
    use std::mem::transmute;

    use fearless_simd::Avx512;

    use super::*;

    type Words = u32x16<Avx512>;

    struct Pairs;

    impl Step<Avx512> for Pairs {
        #[inline(always)]
        fn multiply_add(row: Words, packed_panel: Words, sum: Words) -> Words {
            // SAFETY: only `run_pairs` reaches this, and both vector types are 512 plain bits.
            let total: f32x16<Avx512> = unsafe {
                let (row, packed_panel) =
                    (transmute::<__m512i, __m512bh>(row.into()), transmute::<__m512i, __m512bh>(packed_panel.into()));
                _mm512_dpbf16_ps(sum.bitcast::<f32x16<Avx512>>().into(), row, packed_panel).simd_into(sum.simd)
            };
            total.bitcast()
        }
    }

    pub struct Fours;

    impl Step<Avx512> for Fours {
        const INTEGER: bool = true;

        #[inline(always)]
        fn multiply_add(row: Words, packed_panel: Words, sum: Words) -> Words {
            // SAFETY: `Avx512` includes VNNI. The unsigned operand comes first.
            unsafe { _mm512_dpbusd_epi32(sum.into(), packed_panel.into(), row.into()).simd_into(sum.simd) }
        }
    }

    // All that `Avx512` stands for is enabled too, or its operations would not be inlined.
    #[target_feature(enable = "avx512bf16,avx512bitalg,avx512bw,avx512cd,avx512dq,avx512f,avx512ifma,avx512vbmi")]
    #[target_feature(enable = "avx512vbmi2,avx512vl,avx512vnni,avx512vpopcntdq,adx,aes,bmi1,bmi2,cmpxchg16b,fma,gfni")]
    #[target_feature(enable = "lzcnt,movbe,pclmulqdq,popcnt,rdrand,rdseed,sha,vaes,vpclmulqdq")]
    #[target_feature(enable = "xsave,xsavec,xsaveopt,xsaves")]
    pub unsafe fn run_pairs(simd: Avx512, work: impl Work) {
        work.run::<_, Pairs, 24>(simd);
    }
}

#[cfg(target_arch = "aarch64")]
pub mod neon {
    use std::arch::aarch64::uint32x4_t;
    use std::arch::asm;
    use std::mem::transmute;

    use fearless_simd::Neon;

    use super::*;

    type Words = u32x16<Neon>;

    /// Both operands are signed, so codes of 8 bits must be centred. Shorter ones are read as they are.
    pub struct Fours;

    impl Step<Neon> for Fours {
        const INTEGER: bool = true;

        #[inline(always)]
        fn centre(words: Words) -> Words {
            words ^ 0x8080_8080
        }

        #[inline(always)]
        fn multiply_add(row: Words, packed_panel: Words, sum: Words) -> Words {
            // SAFETY: this step is chosen only where the processor has the instruction, and both arrays are 512 plain bits.
            unsafe {
                let registers = |words: Words| transmute::<[u32; 16], [uint32x4_t; 4]>(words.to_array());
                let mut sums = registers(sum);
                for ((sum, row), packed_panel) in sums.iter_mut().zip(registers(row)).zip(registers(packed_panel)) {
                    // The intrinsic is not stable.
                    asm!(
                        ".arch_extension dotprod", "sdot {:v}.4s, {:v}.16b, {:v}.16b",
                        inout(vreg) *sum, in(vreg) row, in(vreg) packed_panel, options(pure, nomem, nostack, preserves_flags),
                    );
                }
                Words::simd_from(sum.simd, transmute::<[uint32x4_t; 4], [u32; 16]>(sums))
            }
        }
    }
}

/// AVX-512's two products, from their definitions.
#[cfg(test)]
pub mod emulated {
    use super::*;

    pub struct Pairs;

    impl<S: Simd> Step<S> for Pairs {
        #[inline(never)]
        fn multiply_add(row: u32x16<S>, packed_panel: u32x16<S>, sum: u32x16<S>) -> u32x16<S> {
            let add = |sum, part| {
                Widened::multiply_add(Widened::part([row; 2], part), Widened::part([packed_panel; 2], part), sum)
            };
            add(add(sum, 1), 0)
        }
    }

    pub struct Fours;

    impl<S: Simd> Step<S> for Fours {
        const INTEGER: bool = true;

        #[inline(never)]
        fn multiply_add(row: u32x16<S>, packed_panel: u32x16<S>, sum: u32x16<S>) -> u32x16<S> {
            u32x16::from_fn(sum.simd, |lane| {
                let bytes = row[lane].to_le_bytes().into_iter().zip(packed_panel[lane].to_le_bytes());
                sum[lane].wrapping_add_signed(
                    bytes.map(|(signed, unsigned)| i32::from(signed as i8) * i32::from(unsigned)).sum(),
                )
            })
        }
    }
}
