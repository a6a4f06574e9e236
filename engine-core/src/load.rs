//! From a model's folder or GGUF file to a running engine.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use roundhouse_kernels::{BLOCK_TOKENS, Device, Dtype, Gpu};

use crate::layers::{CacheSizes, Config, Decoder, Layout};
use crate::models::{Family, Folder};
use crate::options::memory::{Room, free_beside, free_on_gpu};
use crate::scheduler::SchedulerConfig;
use crate::weights::Weights;
use crate::weights::lora::{Lora, MAX_ADAPTERS};
use crate::{Encoder, Engine, Limits, Options, Placement, PreviousDevice};

/// Whether the engine can run the model that a folder's config, or a GGUF file, describes. A folder needs
/// no weights, so it can be asked before they are downloaded.
pub fn check_config(path: &Path) -> Result<()> {
    if Encoder::is_at(path) {
        return Encoder::check_config(path);
    }
    if path.is_file() { crate::gguf::open(path).map(drop) } else { Folder::read(path).map(drop) }
}

impl Options {
    /// Checks the device, and the headers of the model at `path`, without loading it.
    pub fn check(self, path: Option<&Path>) -> Result<()> {
        self.device.unwrap_or_default().check()?;
        match path {
            Some(path) if Encoder::is_at(path) => Encoder::check(path, self),
            _ => path.map_or(Ok(()), |path| self.open(path).map(drop)),
        }
    }

    /// Reads a model's headers.
    fn open(self, path: &Path) -> Result<(&'static Family, Config, Weights)> {
        let (family, config, weights) = if path.is_file() {
            crate::gguf::open(path)?
        } else {
            let folder = Folder::read(path)?;
            let weights = folder.weights(path)?;
            (folder.family, folder.config, weights)
        };
        if self.quantize.is_some()
            && let Some(format) = weights.quantised()
        {
            bail!("`quantize` is for float weights, and {} has {format} already", path.display());
        }
        Ok((family, self.applied_to(config), weights))
    }
}

impl Engine {
    /// Loads the model in a folder of safetensors or a GGUF file, and starts the engine's threads.
    pub fn load(path: &Path, options: Options) -> Result<Self> {
        Self::load_with_adapters(path, options, &[])
    }

    /// Each adapter is a name, and a folder that PEFT has saved.
    pub fn load_with_adapters(path: &Path, options: Options, adapters: &[(String, PathBuf)]) -> Result<Self> {
        let (family, config, mut weights) = options.open(path)?;
        ensure!(adapters.len() <= MAX_ADAPTERS, "a model takes at most {MAX_ADAPTERS} adapters");
        weights.adapters =
            adapters.iter().map(|(name, folder)| Lora::open(name, folder)).collect::<Result<_>>()?;
        weights.adapters.iter_mut().for_each(|adapter| adapter.rename(family.renames));
        let dtype = Some(weights.dtype()).filter(|dtype| !config.exceeds_f16 || *dtype != Dtype::F16);
        let mut engine = options.place(&config, dtype.unwrap_or(Dtype::Bf16), |gpu| match gpu {
            Some(gpu) => Self::on_gpu(gpu, &config, weights.clone(), options),
            None => Self::on_cpu(&config, weights.clone(), options),
        })?;
        engine.adapters = adapters.iter().map(|(name, _)| name.clone()).collect();
        Ok(engine)
    }

    pub(crate) fn on_cpu(config: &Config, weights: Weights, options: Options) -> Result<Self> {
        let device = options.cpu()?;
        let layout = options.layout(&device, 256, 64)?;
        let free = free_beside(&device, weights.bytes(options.blocks()))?;
        let room = Room { free, is_shared: true };
        // A pool that cannot fit is refused before the weights are read.
        room.size_caches(config, options, layout)?;
        Self::on(device, config, weights, options, layout, |_| Ok(room))
    }

    /// By default the pool takes nearly all the memory that the model leaves.
    pub(crate) fn on_gpu(device: Gpu, config: &Config, weights: Weights, options: Options) -> Result<Self> {
        if weights.dtype() == Dtype::F32 {
            tracing::warn!("a GPU rounds this model's float32 weights to bfloat16");
        }
        let layout = options.layout(&device, 2048, 256)?;
        let id = device.id();
        let mut engine = Self::on(device, config, weights, options, layout, |device| {
            Ok(Room { free: free_on_gpu(device)?, is_shared: device.shares_host_memory() })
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
        room: impl FnOnce(&D) -> Result<Room>,
    ) -> Result<Self> {
        let Layout { step_tokens, sequences, .. } = layout;
        let mut kv_tokens = 0;
        let mut capacity =
            SchedulerConfig { step_tokens, sequences, draft: options.speculate, ..Default::default() };
        let layout = Layout { sequences: capacity.logits(), ..layout };
        let model = Decoder::load(device, config, weights, layout, |device| {
            let (tokens, caches) = room(device)?.size_caches(config, options, layout)?;
            kv_tokens = tokens;
            Ok(caches)
        })?;
        let CacheSizes { blocks, window_blocks, states } = model.caches;
        capacity =
            SchedulerConfig { blocks, window: config.sliding_window(), window_blocks, states, ..capacity };
        let limits = Limits {
            vocabulary: config.vocabulary,
            context: config.context.min(kv_tokens),
            kv_tokens: capacity.blocks * BLOCK_TOKENS,
            running: if states > 0 { sequences.min(states) } else { sequences },
            sequences: capacity.sequences.saturating_add(options.max_queued.unwrap_or(512)),
        };
        tracing::info!(context = limits.context, kv_tokens, "model loaded");
        if limits.context < config.context {
            tracing::warn!(
                "the KV pool holds less than the model's window of {} tokens; see `kv_cache_tokens`",
                config.context
            );
        }
        Self::start(model, capacity, limits)
    }
}
