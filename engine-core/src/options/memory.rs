//! Sizes the KV pool from the memory that is free, so that a model which cannot fit fails with a clear error.

use anyhow::{Result, ensure};
use roundhouse_kernels::{BLOCK_TOKENS, Cpu, Device, Gpu};

use super::Options;
use crate::config::Config;

const MIB: u64 = 1 << 20;
/// Memory kept back for activations, the tokenizer and the server.
const RESERVE: u64 = 150 * MIB;
/// GPU memory kept back for graphs, the matrix library's code and buffers that grow with the batch.
const GPU_RESERVE: u64 = 768 * MIB;
const MAX_KV_TOKENS: u64 = 1 << 24;

/// In the host's memory, the pool holds one whole window, but takes 1 to 4 GiB and at most half of what is free.
pub(crate) fn modest_pool(config: &Config, free: u64) -> u64 {
    let window = (config.kv.bytes_per_token() as u64).saturating_mul(config.window as u64);
    window.clamp(1024 * MIB, 4096 * MIB).min(free / 2)
}

/// What would be left for the KV pool after `weights` bytes.
pub(crate) fn free_beside(device: &Cpu, weights: u64) -> Result<u64> {
    let free = device.free_memory()?;
    let needed = weights + RESERVE;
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

pub(crate) fn kv_tokens(config: &Config, options: Options, default_bytes: u64, free: u64) -> Result<usize> {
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
