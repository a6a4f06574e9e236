//! From a model's folder or GGUF file to a running engine.

use std::fs::File;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use roundhouse_kernels::{BLOCK_TOKENS, Cpu, Device, Dtype, Gpu, Isa};

use crate::disk::DiskConfig;
use crate::layers::{CacheSizes, Config, Decoder, Layout, Tower};
use crate::models::vision::{PROCESSOR_FILES, Vision};
use crate::models::{Family, Folder};
use crate::options::memory::{Room, free_beside, free_on_gpu};
use crate::scheduler::SchedulerConfig;
use crate::speculate::{DRAFT_STATES, Drafter, Speculator, check_vocabularies};
use crate::weights::Weights;
use crate::weights::lora::{ADAPTER_FILES, Lora, MAX_ADAPTERS};
use crate::worker::ImageInputs;
use crate::{Encoder, Engine, Limits, Options, Placement, PreviousDevice};

/// Whether the engine can run the model that a folder's config, or a GGUF file, describes. A folder needs
/// no weights, so it can be asked before they are downloaded.
pub fn check_config(path: &Path) -> Result<()> {
    if Encoder::is_at(path) {
        return Encoder::check_config(path);
    }
    if path.is_file() { crate::gguf::open(path).map(drop) } else { Folder::read(path).map(drop) }
}

/// The files that go with a model's own.
#[derive(Clone, Copy, Default)]
pub struct Companions<'a> {
    /// Each is a name, and a folder that PEFT has saved.
    pub adapters: &'a [(String, PathBuf)],
    /// The `mmproj` file with a GGUF model's vision tower.
    pub projector: Option<&'a Path>,
    /// A small model with the same vocabulary, which guesses the next tokens.
    pub draft: Option<&'a Path>,
    /// A folder in which the prefix cache outlasts eviction and restarts.
    pub kv_cache_dir: Option<&'a Path>,
}

/// What runs beside a model's decoder.
#[derive(Clone, Default)]
pub(crate) struct Parts {
    vision: Option<Vision>,
    draft: Option<(Arc<Config>, Weights)>,
    disk: Option<Arc<DiskConfig>>,
}

/// A model whose headers have been read.
struct Opened {
    family: &'static Family,
    config: Config,
    weights: Weights,
    parts: Parts,
}

/// The most tokens that are drafted in a step, where drafting is on unasked.
const USUAL_DRAFT: usize = 8;

/// The type of a GPU's activations for a model.
fn gpu_dtype(config: &Config, weights: &Weights) -> Dtype {
    Some(weights.dtype()).filter(|dtype| !config.exceeds_f16 || *dtype != Dtype::F16).unwrap_or(Dtype::Bf16)
}

/// The files of some weights, and those of the `configs` that are in their `folder`.
fn files_of<'a>(
    weights: &Weights,
    folder: &Path,
    configs: impl IntoIterator<Item = &'a str>,
) -> Vec<Arc<File>> {
    let configs = configs.into_iter().filter_map(|name| File::open(folder.join(name)).ok());
    weights.files().into_iter().chain(configs.map(Arc::new)).collect()
}

impl Options {
    /// Checks the device, and the headers of the model at `path`, without loading it.
    pub fn check(self, path: Option<&Path>, companions: Companions) -> Result<()> {
        self.device.unwrap_or_default().check()?;
        match path {
            Some(path) if Encoder::is_at(path) => Encoder::check(path, self),
            _ => path.map_or(Ok(()), |path| self.open(path, companions).map(drop)),
        }
    }

    /// Reads a model's headers.
    fn open(self, path: &Path, companions: Companions) -> Result<Opened> {
        let Companions { projector, draft, kv_cache_dir, .. } = companions;
        self.validate()?;
        ensure!(
            kv_cache_dir.is_some() || self.kv_cache_dir_mib.is_none(),
            "`kv_cache_dir_mib` needs a `kv_cache_dir`"
        );
        let sees = self.image_tokens != Some(0);
        let unusable = |path: &Path| {
            format!("cannot use the vision tower in {} (`image_tokens` of 0 leaves it out)", path.display())
        };
        let mut vision = None;
        let (family, config, weights) = if path.is_file() {
            let (family, config, weights) = crate::gguf::open(path)?;
            if let (Some(projector), true) = (projector, sees) {
                let opened = Vision::of_projector(projector, &config, self.image_tokens);
                vision = Some(opened.with_context(|| unusable(projector))?);
            }
            (family, config, weights)
        } else {
            ensure!(
                projector.is_none(),
                "`mmproj` goes with a GGUF file, and {} is a folder",
                path.display()
            );
            let folder = Folder::read(path)?;
            let weights = folder.weights(path)?;
            if sees {
                vision =
                    Vision::of_folder(path, &folder, self.image_tokens).with_context(|| unusable(path))?;
            }
            (folder.family, folder.config, weights)
        };
        if sees && self.image_tokens.is_some() && vision.is_none() {
            tracing::warn!("`image_tokens` has no effect, since the model takes no images");
        }
        if self.quantize.is_some()
            && let Some(format) = weights.quantised()
        {
            bail!("`quantize` is for float weights, and {} has {format} already", path.display());
        }
        let draft = draft.map(|draft| {
            self.open_draft(path, draft)
                .with_context(|| format!("cannot use {} as the `draft`", draft.display()))
        });
        let parts = Parts { vision, draft: draft.transpose()?, disk: None };
        Ok(Opened { family, config: self.applied_to(config), weights, parts })
    }

    fn open_draft(self, model: &Path, draft: &Path) -> Result<(Arc<Config>, Weights)> {
        ensure!(self.speculate != Some(0), "`speculate` is 0");
        ensure!(!Encoder::is_at(draft), "it is an encoder");
        let options = Self { image_tokens: Some(0), quantize: None, kv_cache_dir_mib: None, ..self };
        let Opened { config, weights, .. } = options.open(draft, Companions::default())?;
        check_vocabularies(model, draft)?;
        Ok((config.into(), weights))
    }
}

impl Engine {
    /// Loads the model in a folder of safetensors or a GGUF file, and starts the engine's threads.
    pub fn load(path: &Path, options: Options) -> Result<Self> {
        Self::load_with(path, options, Companions::default())
    }

    pub fn load_with(path: &Path, options: Options, companions: Companions) -> Result<Self> {
        let adapters = companions.adapters;
        let Opened { family, config, mut weights, mut parts } = options.open(path, companions)?;
        ensure!(adapters.len() <= MAX_ADAPTERS, "a model takes at most {MAX_ADAPTERS} adapters");
        weights.adapters =
            adapters.iter().map(|(name, folder)| Lora::open(name, folder)).collect::<Result<_>>()?;
        weights.adapters.iter_mut().for_each(|adapter| adapter.rename(family.renames));
        if let Some(folder) = companions.kv_cache_dir {
            let mut model = files_of(&weights, path, ["config.json"].into_iter().chain(PROCESSOR_FILES));
            model.extend(parts.vision.iter().flat_map(|vision| vision.weights.files()));
            let adapters = weights.adapters.iter().zip(adapters);
            let adapters =
                adapters.map(|(adapter, (_, path))| files_of(&adapter.weights, path, [ADAPTER_FILES[0]]));
            let limit = options.kv_cache_dir_bytes();
            let disk = DiskConfig { path: folder.to_owned(), limit, model, adapters: adapters.collect() };
            disk.check()?;
            parts.disk = Some(disk.into());
        }
        let mut engine = options.place(&config, gpu_dtype(&config, &weights), |gpu| match gpu {
            Some(gpu) => Self::on_gpu(gpu, &config, weights.clone(), parts.clone(), options),
            None => Self::on_cpu(&config, weights.clone(), parts.clone(), options),
        })?;
        engine.adapters = adapters.iter().map(|(name, _)| name.clone()).collect();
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
        let draft_bytes = parts.draft.as_ref().map_or(0, |(_, weights)| weights.bytes(options.blocks()));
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
        let drafter = draft.as_ref().map(|(draft, _)| Drafter::new(draft, config.vocabulary, step_tokens));
        let mut draft_model = None;
        let mut model = Decoder::load(device, config, weights, layout, |device| {
            let mut caches = CacheSizes::default();
            let Some((draft, weights)) = draft else {
                (kv_tokens, caches) = room(device)?.size_caches(config, options, layout)?;
                return Ok(caches);
            };
            // The caches are sized once both models are on the device.
            let device = for_draft(if layout.fp8 { Dtype::Bf16 } else { gpu_dtype(&draft, &weights) })?;
            let blocks = layout.blocks.filter(|_| weights.quantised().is_none());
            let own = Layout {
                step_tokens: Drafter::step_tokens(step_tokens),
                sequences: Drafter::LOGITS,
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
