//! From a model's folder or GGUF file to a running engine.

use std::num::NonZeroUsize;
use std::path::Path;

use anyhow::{Context, Result};
use roundhouse_kernels::{BLOCK_TOKENS, Cpu, Device, Dtype, Gpu, Isa};

use crate::layers::{CacheSizes, Config, Decoder, Layout, Tower};
use crate::models::vision::Vision;
use crate::open::{Draft, Opened, Parts};
use crate::options::memory::{Room, free_beside, free_on_gpu};
use crate::scheduler::SchedulerConfig;
use crate::speculate::{
    DRAFT_STATES, DraftHead, DraftModel, Drafter, FULL_BATCH, Source, Speculator, drafter_step_tokens,
};
use crate::weights::Weights;
use crate::worker::ImageInputs;
use crate::{Companions, Engine, Limits, Options, Placement, PreviousDevice};

/// The most tokens that are drafted in a step, where drafting is on unasked.
const USUAL_DRAFT: usize = 16;

/// The type of a GPU's activations for a model.
fn gpu_dtype(config: &Config, weights: &Weights) -> Dtype {
    Some(weights.dtype()).filter(|dtype| !config.exceeds_f16 || *dtype != Dtype::F16).unwrap_or(Dtype::Bf16)
}

impl Engine {
    /// Loads the model in a folder of safetensors or a GGUF file, and starts the engine's threads.
    pub fn load(path: &Path, options: Options) -> Result<Self> {
        Self::load_with(path, options, Companions::default())
    }

    pub fn load_with(path: &Path, options: Options, companions: Companions) -> Result<Self> {
        let Opened { config, weights, parts, .. } = options.open_for_loading(path, companions)?;
        let mut engine = options.place(&config, gpu_dtype(&config, &weights), |gpu| match gpu {
            Some(gpu) => Self::on_gpu(gpu, &config, weights.clone(), parts.clone(), options),
            None => Self::on_cpu(&config, weights.clone(), parts.clone(), options),
        })?;
        engine.adapters = companions.adapters.iter().map(|(name, _)| name.clone()).collect();
        Ok(engine)
    }

    pub(crate) fn on_cpu(config: &Config, weights: Weights, parts: Parts, options: Options) -> Result<Self> {
        // Here a draft changes no bit of the result, and costs nearly nothing where it is wrong.
        let options = Options { speculate: options.speculate.or(Some(USUAL_DRAFT)), ..options };
        let device = options.cpu()?;
        let layout = options.layout(&device, 256, 64)?;
        let tower_bytes = parts
            .vision
            .as_ref()
            .map_or(0, |vision| vision.weights.bytes(None) + vision.tower.buffer_bytes());
        let draft_bytes = parts.draft.as_ref().map_or(0, |draft| draft.weights().bytes(options.blocks()));
        let free = free_beside(&device, weights.bytes(options.blocks()) + tower_bytes + draft_bytes);
        let free = match tower_bytes >> 20 {
            0 => free?,
            mib => free.with_context(|| format!("images take {mib} MiB, which `image_tokens` lowers"))?,
        };
        let room = Room::new(free, true);
        // A pool that cannot fit is refused before the weights are read.
        room.size_caches(config, options, layout)?;
        // The draft model borrows the model's threads.
        let isa = options.isa.unwrap_or_else(Isa::best);
        let for_draft = |_| Cpu::new(isa, NonZeroUsize::MIN);
        Self::on((device, isa.to_string(), for_draft), config, weights, parts, options, layout, |_| Ok(room))
    }

    /// By default the pool takes nearly all the memory that the model leaves.
    pub(crate) fn on_gpu(
        device: Gpu,
        config: &Config,
        weights: Weights,
        parts: Parts,
        options: Options,
    ) -> Result<Self> {
        if weights.dtype() == Dtype::F32 {
            tracing::warn!("a GPU rounds this model's float32 weights to bfloat16");
        }
        let layout = options.layout(&device, 2048, 256)?;
        let id = device.id();
        let for_draft = |dtype| options.open_gpu(id, dtype);
        let name = device.to_string();
        let mut engine =
            Self::on((device, name, for_draft), config, weights, parts, options, layout, |device| {
                Ok(Room::new(free_on_gpu(device)?, device.shares_host_memory()))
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

    /// Devices with one `device_name` compute alike. `for_draft` opens the same device once more, for weights of some type.
    fn on<D: Device>(
        (mut device, device_name, for_draft): (D, String, impl FnOnce(Dtype) -> Result<D>),
        config: &Config,
        weights: Weights,
        Parts { vision, draft, disk }: Parts,
        options: Options,
        layout: Layout,
        room: impl FnOnce(&D) -> Result<Room>,
    ) -> Result<Self> {
        let Layout { step_tokens, sequences, .. } = layout;
        let mut kv_tokens = 0;
        let most_drafted = options.speculate.unwrap_or(if draft.is_some() { USUAL_DRAFT } else { 0 });
        let mut capacity =
            SchedulerConfig { step_tokens, sequences, draft: most_drafted, ..Default::default() };
        let mut tower = None;
        let mut images = None;
        if let Some(Vision { tower: tower_config, processor, weights }) = vision {
            let loaded = Tower::load(&mut device, &tower_config, weights, config.hidden, step_tokens);
            tower = Some(loaded.context("cannot load the vision tower (`image_tokens` of 0 leaves it out)")?);
            let is_bidirectional = config.looks_ahead();
            capacity.image_tokens = if is_bidirectional { tower_config.max_tokens } else { 0 };
            let has_multimodal_rope = config.has_multimodal_rope();
            images =
                Some(ImageInputs { processor, width: config.hidden, has_multimodal_rope, is_bidirectional });
        }
        let step_tokens = step_tokens + capacity.image_tokens;
        let layout = Layout { step_tokens, sequences: capacity.logits(), ..layout };
        let head = match &draft {
            Some(Draft::Head { head, was_asked_for }) => Some(DraftHead::layout(head, !was_asked_for)),
            _ => None,
        };
        let mut draft_model = None;
        let mut model = Decoder::load_with_head(device, config, weights, layout, head, |device| {
            let mut caches = CacheSizes::default();
            let Some(Draft::Model(draft, weights)) = draft.clone() else {
                (kv_tokens, caches) = room(device)?.size_caches(config, options, layout)?;
                return Ok(caches);
            };
            // The caches are sized once both models are on the device.
            let device = for_draft(if layout.fp8 { Dtype::Bf16 } else { gpu_dtype(&draft, &weights) })?;
            let blocks = layout.blocks.filter(|_| weights.quantised().is_none());
            let own = Layout {
                step_tokens: drafter_step_tokens(step_tokens),
                sequences: FULL_BATCH,
                fp8: false,
                blocks,
            };
            let loaded = Decoder::load(device, &draft, weights, own, |device| {
                (kv_tokens, caches) =
                    room(device)?.beside_draft(&draft).size_caches(config, options, layout)?;
                Ok(CacheSizes { blocks: caches.blocks, window_blocks: caches.blocks, states: DRAFT_STATES })
            });
            draft_model = Some(Box::new(loaded.context("cannot load the `draft`")?));
            Ok(caches)
        })?;
        model.tower = tower;
        model.draft = draft_model;
        let source = match &draft {
            Some(Draft::Model(draft, _)) => Some(Source::Model(DraftModel::new(draft, step_tokens).into())),
            Some(Draft::Head { head, .. }) if model.has_draft_head() => {
                tracing::info!("drafting with the model's head");
                Some(Source::Head(DraftHead::new(head.kind, config.hidden).into()))
            }
            _ => None,
        };
        let drafter = source.map(|source| Drafter::new(source, config.vocabulary));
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
        let Options { quantize, image_tokens, .. } = options;
        let settings = format!("{device_name} {quantize:?} {} {image_tokens:?}", config.eight_bit_kv);
        let disk = disk.map(|disk| disk.start(&model, &settings)).transpose()?;
        Self::start(model, capacity, limits, images, Speculator::new(drafter, !options.untimed_drafts), disk)
    }
}
