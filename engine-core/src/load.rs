//! From a model's folder or GGUF file to a running engine.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Result, bail, ensure};
use roundhouse_kernels::{BLOCK_TOKENS, Cpu, Device, Dtype, Gpu, Isa};

use crate::config::Config;
use crate::drafter::MAX_DRAFT;
use crate::lora::{Lora, MAX_ADAPTERS};
use crate::models::{Layout, Llama};
use crate::scheduler::Capacity;
use crate::weights::Weights;
use crate::{Encoder, Engine, Limits, Placement, PreviousDevice};

const MIB: u64 = 1 << 20;
/// Memory kept back for activations, the tokenizer and the server.
const RESERVE: u64 = 150 * MIB;
/// GPU memory kept back for graphs, the matrix library's code and buffers that grow with the batch.
const GPU_RESERVE: u64 = 768 * MIB;
const MAX_KV_TOKENS: u64 = 1 << 24;
const MAX_THREADS: usize = 1024;
pub const MAX_STEP_TOKENS: usize = 16_384;

/// A format to round weights to as they are loaded.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Quantize {
    Fp8,
    Q8_0,
    Q4_0,
}

impl FromStr for Quantize {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name.to_ascii_lowercase().as_str() {
            "fp8" => Ok(Self::Fp8),
            "q8_0" => Ok(Self::Q8_0),
            "q4_0" => Ok(Self::Q4_0),
            _ => Err("`quantize` must be q8_0, q4_0 or fp8"),
        }
    }
}

/// How the KV pool stores its numbers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum KvCacheType {
    F16,
    Q8,
}

impl FromStr for KvCacheType {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name.to_ascii_lowercase().as_str() {
            "f16" => Ok(Self::F16),
            "q8" | "q8_0" => Ok(Self::Q8),
            _ => Err("`kv_cache_type` must be f16 or q8"),
        }
    }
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
    /// Tokens computed in one step.
    pub step_tokens: Option<NonZeroUsize>,
    /// Sequences in one step.
    pub max_running: Option<NonZeroUsize>,
    /// Sequences accepted beyond those.
    pub max_queued: Option<usize>,
    /// The most tokens that are drafted for a sequence in one step.
    pub speculate: usize,
    /// On a GPU, launches every kernel on its own.
    pub no_graphs: bool,
    /// On a GPU, starts no kernel before the previous one has ended.
    pub no_early_start: bool,
}

impl Options {
    /// Checks what needs no model and no GPU.
    pub fn validate(self) -> Result<()> {
        for (name, value, most) in
            [("threads", self.threads, MAX_THREADS), ("step_tokens", self.step_tokens, MAX_STEP_TOKENS)]
        {
            ensure!(value.is_none_or(|value| value.get() <= most), "`{name}` must be at most {most}");
        }
        ensure!(self.speculate <= MAX_DRAFT, "`speculate` must be at most {MAX_DRAFT}");
        if let Some(isa) = self.isa.filter(|isa| !isa.is_available()) {
            bail!("this processor lacks {isa} (`isa`); the best that it has is {}", Isa::best());
        }
        Ok(())
    }

    /// Checks the device, and the headers of the model at `path`, without loading it.
    pub fn check(self, path: Option<&Path>) -> Result<()> {
        self.device.unwrap_or_default().check()?;
        match path {
            Some(path) if Encoder::is_at(path) => Encoder::check(path, self),
            _ => path.map_or(Ok(()), |path| self.open(path).map(drop)),
        }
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

    pub(crate) fn blocks(self) -> Option<Dtype> {
        match self.quantize? {
            Quantize::Fp8 => None,
            Quantize::Q8_0 => Some(Dtype::Q8_0),
            Quantize::Q4_0 => Some(Dtype::Q4_0),
        }
    }

    pub(crate) fn applied_to(self, mut config: Config) -> Config {
        config.kv.eight_bit = self.kv_cache_type == Some(KvCacheType::Q8);
        config
    }

    /// Reads a model's headers.
    fn open(self, path: &Path) -> Result<(Config, Weights)> {
        let (config, weights) = if path.is_file() {
            crate::gguf::open(path)?
        } else {
            (Config::read(path)?, Weights::open(path)?)
        };
        if let Some(dtype) = weights.quantised().filter(|_| self.quantize.is_some()) {
            bail!("`quantize` is for float weights, and {} has {dtype:?} already", path.display());
        }
        Ok((self.applied_to(config), weights))
    }
}

impl Engine {
    /// Loads the model in a folder of safetensors or a GGUF file, and starts the engine's threads.
    pub fn load(path: &Path, options: Options) -> Result<Self> {
        Self::load_with_adapters(path, options, &[])
    }

    /// Each adapter is a name, and a folder that PEFT has saved.
    pub fn load_with_adapters(path: &Path, options: Options, adapters: &[(String, PathBuf)]) -> Result<Self> {
        let (config, mut weights) = options.open(path)?;
        ensure!(adapters.len() <= MAX_ADAPTERS, "a model takes at most {MAX_ADAPTERS} adapters");
        weights.adapters =
            adapters.iter().map(|(name, folder)| Lora::open(name, folder)).collect::<Result<_>>()?;
        // Gemma's activations are beyond the range of float16.
        let dtype = Some(weights.dtype()).filter(|dtype| !config.family.gemma || *dtype != Dtype::F16);
        let mut engine = options.place(&config, dtype.unwrap_or(Dtype::Bf16), |gpu| match gpu {
            Some(gpu) => Self::on_gpu(gpu, &config, weights.clone(), options),
            None => Self::on_cpu(&config, weights.clone(), options),
        })?;
        engine.adapters = adapters.iter().map(|(name, _)| name.clone()).collect();
        Ok(engine)
    }

    pub(crate) fn on_cpu(config: &Config, weights: Weights, options: Options) -> Result<Self> {
        let device = options.cpu()?;
        let (layout, free) =
            (options.layout(&device, 256, 64)?, free_beside(&device, weights.bytes(options.blocks()))?);
        let tokens = kv_tokens(config, options, modest_pool(config, free), free)?;
        Self::on(device, config, weights, options, layout, |_| Ok(tokens))
    }

    /// By default the pool takes nearly all the memory that the model leaves.
    pub(crate) fn on_gpu(device: Gpu, config: &Config, weights: Weights, options: Options) -> Result<Self> {
        if weights.dtype() == Dtype::F32 {
            tracing::warn!("a GPU rounds this model's float32 weights to bfloat16");
        }
        let layout = options.layout(&device, 2048, 256)?;
        let id = device.id();
        let mut engine = Self::on(device, config, weights, options, layout, |device| {
            let free = free_on_gpu(device)?;
            let bytes = if device.shares_host_memory() { modest_pool(config, free) } else { free / 20 * 19 };
            kv_tokens(config, options, bytes, free)
        })?;
        engine.device = Placement::Gpu(id);
        if options.previous_device == Some(PreviousDevice::Gpu(id)) && options.kv_cache_tokens.is_none() {
            tracing::warn!(
                "the KV pool has only the memory that the old engine left, and does not grow once that is gone; \
                 restart, or set `kv_cache_tokens`"
            );
        }
        Ok(engine.joined_on_drop())
    }

    fn on<D: Device>(
        device: D,
        config: &Config,
        weights: Weights,
        options: Options,
        layout: Layout,
        size_pool: impl FnOnce(&D) -> Result<usize>,
    ) -> Result<Self> {
        let (Layout { step_tokens, sequences, .. }, mut kv_tokens) = (layout, 0);
        let mut capacity = Capacity { blocks: 0, step_tokens, sequences, draft: options.speculate };
        let layout = Layout { sequences: capacity.logits(), ..layout };
        let model = Llama::load(device, config, weights, layout, |device| {
            kv_tokens = size_pool(device)?;
            Ok(kv_tokens.div_ceil(BLOCK_TOKENS))
        })?;
        capacity.blocks = model.blocks;
        let limits = Limits {
            vocabulary: config.vocabulary,
            context: config.window.min(kv_tokens),
            kv_tokens: capacity.blocks * BLOCK_TOKENS,
            running: capacity.sequences,
            sequences: capacity.sequences.saturating_add(options.max_queued.unwrap_or(512)),
        };
        tracing::info!(context = limits.context, kv_tokens, "model loaded");
        if limits.context < config.window {
            tracing::warn!(
                "the KV pool holds less than the model's window of {} tokens; see `kv_cache_tokens`",
                config.window
            );
        }
        Self::start(model, capacity, limits)
    }
}

/// In the host's memory, the pool holds one whole window, but takes 1 to 4 GiB and at most half of what is free.
fn modest_pool(config: &Config, free: u64) -> u64 {
    let window = (config.kv.bytes_per_token() as u64).saturating_mul(config.window as u64);
    window.clamp(1024 * MIB, 4096 * MIB).min(free / 2)
}

/// What would be left for the KV pool after `weights` bytes.
pub(crate) fn free_beside(device: &Cpu, weights: u64) -> Result<u64> {
    let (free, needed) = (device.free_memory()?, weights + RESERVE);
    ensure!(
        needed < free,
        "the model is too large for this machine's memory: it needs {} MiB, and {} MiB are free",
        needed / MIB,
        free / MIB
    );
    Ok(free - needed)
}

/// What is left for the KV pool, once the model is loaded.
pub(crate) fn free_on_gpu(device: &Gpu) -> Result<u64> {
    let free = device.free_memory()?;
    ensure!(
        free > GPU_RESERVE,
        "the model leaves {} MiB of GPU memory, and a KV pool needs more than {} MiB",
        free / MIB,
        GPU_RESERVE / MIB
    );
    Ok(free - GPU_RESERVE)
}

fn kv_tokens(config: &Config, options: Options, default_bytes: u64, free: u64) -> Result<usize> {
    let per_token = config.kv.bytes_per_token() as u64;
    let default = (default_bytes / per_token).clamp(BLOCK_TOKENS as u64, MAX_KV_TOKENS);
    let tokens = options.kv_cache_tokens.map_or(default, |asked| asked.get() as u64);
    let bytes = tokens.saturating_mul(per_token);
    ensure!(
        bytes <= free,
        "a KV pool of {tokens} tokens (`kv_cache_tokens`) needs {} MiB of memory, and {} MiB are free beside the weights",
        bytes / MIB,
        free / MIB
    );
    Ok(tokens as usize)
}
