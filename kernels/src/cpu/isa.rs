//! Chooses the instruction set at run time, so that one binary uses the best that each processor has.

use anyhow::{Result, anyhow, ensure};

/// An instruction set that the CPU kernels are compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
#[strum(parse_err_ty = anyhow::Error, parse_err_fn = unknown_isa)]
pub enum Isa {
    Scalar,
    Avx2,
    Avx2Vnni,
    Avx512,
    Avx512Vnni,
    /// Rounds activations to bfloat16 where the weights are bfloat16.
    Avx512Bf16,
    /// Intel's matrix instructions, for weights of bfloat16 or in blocks. It rounds as `Avx512Bf16` does.
    Amx,
    Neon,
}

impl Isa {
    pub const ALL: [Self; 8] = [
        Self::Scalar,
        Self::Avx2,
        Self::Avx2Vnni,
        Self::Avx512,
        Self::Avx512Vnni,
        Self::Avx512Bf16,
        Self::Amx,
        Self::Neon,
    ];

    /// The fastest that this processor has.
    pub fn best() -> Self {
        // The bfloat16 dot product doubles AMD's arithmetic, but is no faster than two FMAs on Intel.
        let pays = |isa: &Self| *isa != Self::Avx512Bf16 || is_amd();
        Self::ALL.into_iter().filter(pays).rfind(|isa| isa.is_available()).unwrap_or(Self::Scalar)
    }

    /// Whether activations are rounded to bfloat16 where the weights are bfloat16.
    pub fn rounds_to_bf16(self) -> bool {
        matches!(self, Self::Avx512Bf16 | Self::Amx)
    }

    pub fn is_available(self) -> bool {
        #[cfg(target_arch = "x86_64")]
        {
            use std::arch::is_x86_feature_detected as has;
            match self {
                Self::Scalar => true,
                Self::Avx2 => has!("avx2") && has!("fma") && has!("f16c"),
                Self::Avx2Vnni => Self::Avx2.is_available() && has!("avxvnni"),
                Self::Avx512 => Self::Avx2.is_available() && has!("avx512f") && has!("avx512bw"),
                Self::Avx512Vnni => Self::Avx512.is_available() && has!("avx512vnni"),
                Self::Avx512Bf16 => Self::Avx512Vnni.is_available() && has!("avx512bf16"),
                Self::Amx => Self::Avx512Bf16.is_available() && super::simd::amx::request_permission(),
                Self::Neon => false,
            }
        }
        #[cfg(target_arch = "aarch64")]
        {
            self == Self::Scalar || self == Self::Neon && std::arch::is_aarch64_feature_detected!("dotprod")
        }
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        (self == Self::Scalar)
    }
}

fn unknown_isa(name: &str) -> anyhow::Error {
    let known = Isa::ALL.map(|isa| isa.to_string()).join(", ");
    anyhow!("unknown instruction set `{name}`; use one of {known}")
}

pub(super) fn is_amd() -> bool {
    #[cfg(target_arch = "x86_64")]
    return std::arch::x86_64::__cpuid(0).ebx.to_le_bytes() == *b"Auth";
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// Proof that this processor has an instruction set.
#[derive(Clone, Copy)]
pub(super) struct Supported(Isa);

impl Supported {
    pub(super) fn new(isa: Isa) -> Result<Self> {
        ensure!(isa.is_available(), "this processor lacks {isa}; the best that it has is {}", Isa::best());
        Ok(Self(isa))
    }

    pub(super) fn without_rounding(self) -> Self {
        if self.0.rounds_to_bf16() { Self(Isa::Avx512Vnni) } else { self }
    }

    pub(super) fn get(self) -> Isa {
        self.0
    }
}
