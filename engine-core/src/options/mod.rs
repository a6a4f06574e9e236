//! How the operator wants a model to be run: its device, its number formats, and the sizes of a step.

pub(crate) mod memory;
mod placement;

use std::num::NonZeroUsize;

use anyhow::{Result, bail, ensure};
use roundhouse_kernels::{Cpu, Device, Dtype, Isa};

pub use self::placement::{Placement, PreviousDevice};
use crate::layers::{Config, Layout};
use crate::models::vision::MAX_IMAGE_TOKENS;
use crate::speculate::MAX_DRAFT;

const MAX_THREADS: usize = 1024;
const USUAL_KV_CACHE_DIR_MIB: usize = 16 << 10;
const MAX_KV_CACHE_DIR_MIB: usize = 1 << 26;
pub const MAX_STEP_TOKENS: usize = 16_384;

/// A format to round weights to as they are loaded.
#[derive(Clone, Copy, Debug, PartialEq, strum::EnumString)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
#[strum(parse_err_ty = String, parse_err_fn = unknown_quantize)]
pub enum Quantize {
    Fp8,
    Q8_0,
    Q4_0,
}

fn unknown_quantize(_: &str) -> String {
    "`quantize` must be q8_0, q4_0 or fp8".into()
}

/// How the KV pool stores its numbers.
#[derive(Clone, Copy, Debug, PartialEq, strum::EnumString)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
#[strum(parse_err_ty = String, parse_err_fn = unknown_kv_cache_type)]
pub enum KvCacheType {
    F16,
    #[strum(serialize = "q8", serialize = "q8_0")]
    Q8,
}

fn unknown_kv_cache_type(_: &str) -> String {
    "`kv_cache_type` must be f16 or q8".into()
}

/// How to run a model. `None` is the default.
#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    pub device: Option<Placement>,
    pub previous_device: Option<PreviousDevice>,
    pub quantize: Option<Quantize>,
    pub threads: Option<NonZeroUsize>,
    pub isa: Option<Isa>,
    pub kv_cache_type: Option<KvCacheType>,
    /// Tokens that the KV pool holds, over all sequences.
    pub kv_cache_tokens: Option<NonZeroUsize>,
    /// The most that the folder for the cache on disk holds.
    pub kv_cache_dir_mib: Option<NonZeroUsize>,
    /// Tokens computed in one step.
    pub step_tokens: Option<NonZeroUsize>,
    /// Sequences in one step.
    pub max_running: Option<NonZeroUsize>,
    /// Sequences accepted beyond those.
    pub max_queued: Option<usize>,
    /// The most tokens that are drafted for a sequence in one step. On a GPU without a draft model, the default is none.
    pub speculate: Option<usize>,
    /// Chooses the lengths of drafts by assumed costs, and not by the clock, so that a run can be repeated.
    pub untimed_drafts: bool,
    /// The most tokens of one image, in place of the model's own limit. Zero leaves the vision tower out.
    pub image_tokens: Option<usize>,
    /// On a GPU, launches every kernel on its own.
    pub no_graphs: bool,
    /// On a GPU, starts no kernel before the previous one has ended.
    pub no_early_start: bool,
}

impl Options {
    /// Checks what needs no model and no GPU.
    pub fn validate(self) -> Result<()> {
        for (name, value, most) in [
            ("threads", self.threads, MAX_THREADS),
            ("step_tokens", self.step_tokens, MAX_STEP_TOKENS),
            ("kv_cache_dir_mib", self.kv_cache_dir_mib, MAX_KV_CACHE_DIR_MIB),
        ] {
            ensure!(value.is_none_or(|value| value.get() <= most), "`{name}` must be at most {most}");
        }
        ensure!(self.speculate <= Some(MAX_DRAFT), "`speculate` must be at most {MAX_DRAFT}");
        ensure!(
            self.image_tokens <= Some(MAX_IMAGE_TOKENS),
            "`image_tokens` must be at most {MAX_IMAGE_TOKENS}"
        );
        if let Some(isa) = self.isa.filter(|isa| !isa.is_available()) {
            bail!("this processor lacks {isa} (`isa`); the best that it has is {}", Isa::best());
        }
        Ok(())
    }

    pub(crate) fn cpu(self) -> Result<Cpu> {
        self.validate()?;
        let threads = self.threads.map_or_else(std::thread::available_parallelism, Ok)?;
        let isa = self.isa.unwrap_or_else(Isa::best);
        tracing::info!(%isa, threads, "using the CPU");
        if self.no_graphs || self.no_early_start {
            tracing::warn!("`graphs` and `early_start` are for a GPU, and have no effect on the CPU");
        }
        Cpu::new(isa, threads)
    }

    /// The sizes are the device's defaults.
    pub(crate) fn layout(self, device: &impl Device, step_tokens: usize, sequences: usize) -> Result<Layout> {
        self.validate()?;
        let step_tokens = self.step_tokens.map_or(step_tokens, NonZeroUsize::get);

        let fp8 = self.quantize == Some(Quantize::Fp8);
        ensure!(!fp8 || device.has_fp8(), "`quantize` to fp8 needs an NVIDIA GPU from Ada or Hopper on");
        Ok(Layout {
            step_tokens,
            sequences: self.max_running.map_or(sequences, NonZeroUsize::get).min(step_tokens),
            fp8,
            blocks: self.blocks(),
        })
    }

    pub(crate) fn kv_cache_dir_bytes(self) -> u64 {
        (self.kv_cache_dir_mib.map_or(USUAL_KV_CACHE_DIR_MIB, NonZeroUsize::get) as u64) << 20
    }

    pub(crate) fn blocks(self) -> Option<Dtype> {
        match self.quantize? {
            Quantize::Fp8 => None,
            Quantize::Q8_0 => Some(Dtype::Q8_0),
            Quantize::Q4_0 => Some(Dtype::Q4_0),
        }
    }

    pub(crate) fn applied_to(self, mut config: Config) -> Config {
        config.eight_bit_kv = self.kv_cache_type == Some(KvCacheType::Q8);
        config
    }
}
