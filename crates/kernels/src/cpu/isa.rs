//! The vector instructions to use, chosen at run time.

use fearless_simd::Level;

/// An instruction set that this processor has.
#[derive(Clone, Copy, Debug)]
pub struct Isa {
    pub(super) level: Level,
    pub(super) kind: Kind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// What every processor of the architecture has: SSE2, or NEON.
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "x86_64")]
    Avx512Bf16,
    #[cfg(target_arch = "aarch64")]
    NeonDot,
    /// The tiles and rounding of `Avx512Bf16` without its instructions, so that any machine can test them.
    #[cfg(test)]
    Emulated,
}

impl Isa {
    /// Fastest first.
    pub fn available() -> Vec<Self> {
        let mut all = Vec::new();
        #[cfg(target_arch = "x86_64")]
        {
            let level = Level::new();
            if level.as_avx512().is_some() {
                if is_x86_feature_detected!("avx512bf16") {
                    all.push(Self { level, kind: Kind::Avx512Bf16 });
                }
                all.push(Self { level, kind: Kind::Avx512 });
            }
            all.extend(level.as_avx2().map(|avx2| Self { level: Level::Avx2(avx2), kind: Kind::Avx2 }));
        }
        #[cfg(target_arch = "aarch64")]
        if std::arch::is_aarch64_feature_detected!("dotprod") {
            all.push(Self { level: Level::baseline(), kind: Kind::NeonDot });
        }
        all.push(Self { level: Level::baseline(), kind: Kind::Portable });
        all
    }

    pub fn best() -> Self {
        Self::available()[0]
    }

    #[cfg(test)]
    pub(super) fn emulated_avx512_bf16() -> Self {
        Self { level: Level::baseline(), kind: Kind::Emulated }
    }

    pub fn name(&self) -> &'static str {
        match self.kind {
            Kind::Portable => "portable",
            #[cfg(target_arch = "x86_64")]
            Kind::Avx2 => "avx2",
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512 => "avx512",
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512Bf16 => "avx512-bf16",
            #[cfg(target_arch = "aarch64")]
            Kind::NeonDot => "neon-dot",
            #[cfg(test)]
            Kind::Emulated => "emulated avx512-bf16",
        }
    }

    /// Whether one instruction multiplies fours of bytes.
    pub(super) fn multiplies_bytes(&self) -> bool {
        #[cfg(target_arch = "x86_64")]
        if self.kind == Kind::Avx512 {
            return true;
        }
        #[cfg(target_arch = "aarch64")]
        if self.kind == Kind::NeonDot {
            return true;
        }
        self.multiplies_pairs()
    }

    /// Whether bytes are multiplied fastest when their sums stay within 16 bits.
    pub(super) fn sums_bytes_in_16_bits(&self) -> bool {
        #[cfg(target_arch = "x86_64")]
        if self.kind == Kind::Avx2 {
            return true;
        }
        false
    }

    /// Whether one instruction multiplies pairs of bf16.
    pub(super) fn multiplies_pairs(&self) -> bool {
        match self.kind {
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512Bf16 => true,
            #[cfg(test)]
            Kind::Emulated => true,
            _ => false,
        }
    }
}
