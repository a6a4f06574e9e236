//! From a model's folder to a running engine.

use std::num::NonZeroUsize;
use std::path::Path;

use anyhow::{Result, ensure};
use roundhouse_kernels::{BLOCK_TOKENS, Cpu, Device, Isa};

use crate::config::Config;
use crate::models::Llama;
use crate::scheduler::Capacity;
use crate::weights::Weights;
use crate::{Engine, Limits};

const MIB: u64 = 1 << 20;
/// Memory kept back for activations, the tokenizer and the server.
const RESERVE: u64 = 150 * MIB;
const MAX_THREADS: usize = 1024;
const MAX_STEP_TOKENS: usize = 16_384;

/// How to run a model. `None` is the default.
#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    pub threads: Option<NonZeroUsize>,
    pub isa: Option<Isa>,
    /// Tokens that the KV pool holds, over all sequences.
    pub kv_cache_tokens: Option<NonZeroUsize>,
    /// Tokens computed in one step.
    pub step_tokens: Option<NonZeroUsize>,
    /// Sequences in one step.
    pub max_running: Option<NonZeroUsize>,
    /// Sequences accepted beyond those.
    pub max_queued: Option<usize>,
}

impl Engine {
    /// Loads the safetensors model in `folder`, and starts the engine's threads.
    pub fn load(folder: &Path, options: Options) -> Result<Self> {
        let (config, weights) = (Config::read(folder)?, Weights::open(folder)?);
        let threads = options.threads.map_or_else(std::thread::available_parallelism, Ok)?;
        ensure!(threads.get() <= MAX_THREADS, "`threads` is {threads}; at most {MAX_THREADS} are allowed");
        let step_tokens = options.step_tokens.map_or(256, NonZeroUsize::get);
        ensure!(
            step_tokens <= MAX_STEP_TOKENS,
            "`step_tokens` is {step_tokens}; at most {MAX_STEP_TOKENS} are allowed"
        );
        let isa = options.isa.unwrap_or_else(Isa::best);
        let device = Cpu::new(isa, threads)?;

        let (free, needed) = (device.free_memory()?, weights.bytes() + RESERVE);
        ensure!(
            needed < free,
            "the model is too large for this machine's memory: it needs {} MiB, and {} MiB are free",
            needed / MIB,
            free / MIB
        );
        let kv_tokens = kv_tokens(&config, options.kv_cache_tokens, free - needed)?;
        let capacity = Capacity {
            blocks: kv_tokens.div_ceil(BLOCK_TOKENS),
            step_tokens,
            sequences: options.max_running.map_or(64, NonZeroUsize::get).min(step_tokens),
        };
        let limits = Limits {
            vocabulary: config.vocabulary,
            context: config.window.min(kv_tokens),
            kv_tokens: capacity.blocks * BLOCK_TOKENS,
            sequences: capacity.sequences.saturating_add(options.max_queued.unwrap_or(512)),
        };
        let model = Llama::load(device, &config, weights, capacity)?;
        tracing::info!(device = "cpu", %isa, threads, context = limits.context, kv_tokens, "model loaded");
        if limits.context < config.window {
            tracing::warn!(
                "the KV pool holds less than the model's window of {} tokens; see `kv_cache_tokens`",
                config.window
            );
        }
        Self::start(model, capacity, limits)
    }
}

/// By default the pool holds one whole window, but takes 1 to 4 GiB and at most half of what is `free`.
fn kv_tokens(config: &Config, asked: Option<NonZeroUsize>, free: u64) -> Result<usize> {
    let per_token = config.kv.bytes_per_token() as u64;
    let modest = per_token.saturating_mul(config.window as u64).clamp(1024 * MIB, 4096 * MIB).min(free / 2);
    let tokens =
        asked.map_or((modest / per_token).clamp(BLOCK_TOKENS as u64, 1 << 24), |asked| asked.get() as u64);
    let bytes = tokens.saturating_mul(per_token);
    ensure!(
        bytes <= free,
        "a KV pool of {tokens} tokens (`kv_cache_tokens`) needs {} MiB of memory, and {} MiB are free beside the weights",
        bytes / MIB,
        free / MIB
    );
    Ok(tokens as usize)
}
