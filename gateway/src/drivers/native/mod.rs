//! The settings of `driver = "native"`. Each key is also a flag, and is declared only here.

mod succession;

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use clap::Args;
use roundhouse_adapt::Settings;
use roundhouse_native::{
    ADAPTER_FILES, Companions, Isa, KvCacheType, Options, Placement, PreviousDevice, Quantize,
};
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer};

use self::succession::DeviceClaim;
use super::{DeviceUse, DevicesInUse, Driver, OpenedBackend, load_model};
use crate::hub::{Sidecar, Source};
use crate::syntax::{Text, parsed};

#[derive(Args, Clone, Default, Deserialize, JsonSchema, PartialEq)]
#[serde(deny_unknown_fields)]
#[group(id = "engine")]
#[command(next_help_heading = "Engine")]
#[schemars(description = "Roundhouse's own engine")]
pub struct NativeSettings {
    #[arg(skip)]
    #[schemars(description = "A folder, a GGUF file or a Hugging Face id")]
    pub model: Text,
    /// Where the model runs: auto, cpu, cuda or hip, or one GPU of several, such as cuda:1 [default: auto]
    #[arg(long)]
    #[serde(default, deserialize_with = "parsed")]
    #[schemars(description = "Where the model runs")]
    #[schemars(with = "Option<String>")]
    #[schemars(extend("examples" = ["auto", "cpu", "cuda", "hip", "cuda:1", "hip:1"]))]
    device: Option<Placement>,
    /// Round float weights as they load: q8_0, q4_0, or fp8 on NVIDIA GPUs from Ada on
    #[arg(long, value_name = "FORMAT")]
    #[serde(default, deserialize_with = "parsed")]
    #[schemars(description = "Rounds float weights as they load")]
    #[schemars(with = "Option<String>", extend("examples" = ["q8_0", "q4_0", "fp8"]))]
    quantize: Option<Quantize>,
    /// Threads for the CPU kernels [default: all cores]
    #[arg(long, value_name = "N")]
    #[schemars(description = "Threads for the CPU kernels")]
    #[schemars(range(max = 1024))]
    threads: Option<NonZeroUsize>,
    /// Force an instruction set, such as scalar, avx2 or avx512 [default: the fastest here]
    #[arg(long)]
    #[serde(default, deserialize_with = "parsed")]
    #[schemars(description = "Forces an instruction set")]
    #[schemars(with = "Option<String>")]
    isa: Option<Isa>,
    /// How keys and values are stored: f16, or q8 in about half the memory [default: f16]
    #[arg(long, value_name = "TYPE")]
    #[serde(default, deserialize_with = "parsed")]
    #[schemars(description = "How keys and values are stored")]
    #[schemars(with = "Option<String>", extend("examples" = ["f16", "q8"]))]
    kv_cache_type: Option<KvCacheType>,
    /// Tokens that the KV pool holds, over all requests [default: 1 to 4 GiB's worth; on a GPU, what is free]
    #[arg(long, value_name = "N")]
    #[schemars(description = "The KV pool, over all requests")]
    kv_cache_tokens: Option<NonZeroUsize>,
    /// Keep the prefix cache in this folder too, so that it outlasts eviction and restarts. It holds what prompts became
    #[arg(long, value_name = "FOLDER")]
    #[schemars(description = "A folder in which the prefix cache outlasts eviction and restarts")]
    kv_cache_dir: Option<PathBuf>,
    /// The most that this folder holds, in MiB [default: 16384]
    #[arg(long, value_name = "N")]
    #[schemars(description = "The most that `kv_cache_dir` holds, in MiB")]
    kv_cache_dir_mib: Option<NonZeroUsize>,
    /// Tokens computed in one step [default: 256; on a GPU, 2048]
    #[arg(long, value_name = "N")]
    #[schemars(description = "Tokens computed in one step")]
    step_tokens: Option<NonZeroUsize>,
    /// Sequences that run at once [default: 64; on a GPU, 256]
    #[arg(long, value_name = "N")]
    #[schemars(description = "Sequences in one step")]
    max_running: Option<NonZeroUsize>,
    /// Sequences that may wait beyond those; more get a 429 [default: 512]
    #[arg(long, value_name = "N")]
    #[schemars(description = "Sequences that may wait beyond those")]
    max_queued: Option<usize>,
    /// Draft up to this many tokens, and verify them in one step [default: 16; on a GPU without --draft or a draft head, 0]
    #[arg(long, value_name = "N")]
    #[schemars(description = "Tokens to draft in one step")]
    speculate: Option<usize>,
    /// A small model with the same vocabulary, or a draft head, to draft tokens with: a folder, a GGUF file or a Hugging Face id
    #[arg(long, value_name = "MODEL")]
    #[schemars(
        description = "A small model with the same vocabulary, or a draft head, to draft tokens with"
    )]
    draft: Option<String>,
    /// The most tokens that one image takes; 0 serves the model without its vision tower [default: the model's]
    #[arg(long, value_name = "N")]
    #[schemars(description = "The most tokens that one image takes; 0 for no images")]
    image_tokens: Option<usize>,
    /// The GGUF file with a GGUF model's vision tower [default: the one in the model's repository or folder]
    #[arg(long, value_name = "FILE")]
    #[schemars(description = "The GGUF file with a GGUF model's vision tower")]
    mmproj: Option<PathBuf>,
    /// On a GPU, launch every kernel on its own, and never replay a step as a graph
    #[arg(long)]
    #[serde(default, rename = "graphs", deserialize_with = "negated")]
    #[schemars(description = "Whether a GPU replays decode steps as graphs")]
    no_graphs: bool,
    /// On a GPU, start no kernel before the previous one has ended
    #[arg(long)]
    #[serde(default, rename = "early_start", deserialize_with = "negated")]
    #[schemars(description = "Whether a GPU may start a kernel before the previous one has ended")]
    no_early_start: bool,
    /// A LoRA adapter to serve under that name: a folder that PEFT saved, or a Hugging Face id. May be repeated
    #[arg(long = "lora", value_name = "NAME=FOLDER")]
    #[serde(default, deserialize_with = "by_name")]
    #[schemars(description = "LoRA adapters by name: folders or Hugging Face ids")]
    #[schemars(with = "BTreeMap<String, String>")]
    pub adapters: Vec<Adapter>,
    #[arg(skip)]
    #[schemars(description = "Sequences on one engine at once; the rest wait in the fair queue")]
    max_concurrent: Option<NonZeroUsize>,
    /// The device of the backend that this one takes over from.
    #[arg(skip)]
    #[serde(skip)]
    previous_device: Option<PreviousDevice>,
}

/// A LoRA adapter: the name that it is served under, and its folder or Hugging Face id.
#[derive(Clone, PartialEq)]
pub struct Adapter {
    pub name: String,
    source: String,
}

impl FromStr for Adapter {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parts = text.split_once('=').map(|(name, source)| [name.trim(), source.trim()]);
        let [name, source] = parts.filter(|parts| !parts.contains(&"")).ok_or("it must be NAME=FOLDER")?;
        Ok(Self { name: name.to_owned(), source: source.to_owned() })
    }
}

fn negated<'de, D: Deserializer<'de>>(input: D) -> Result<bool, D::Error> {
    bool::deserialize(input).map(|is_on| !is_on)
}

fn by_name<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<Adapter>, D::Error> {
    let table = BTreeMap::<String, Text>::deserialize(input)?;
    Ok(table.into_iter().map(|(name, source)| Adapter { name, source: source.0 }).collect())
}

/// Tells each native backend which device it takes over. `folders` has their models, and `backends` has to
/// have all of the config's, changed or not.
pub fn keep_devices(
    backends: &mut BTreeMap<String, Driver>,
    folders: &BTreeMap<String, PathBuf>,
    in_use: &DevicesInUse,
) {
    let claims = folders.iter().filter_map(|(name, folder)| match &backends[name] {
        Driver::Native(settings) => Some(settings.claim(name, folder)),
        _ => None,
    });
    for (name, device) in in_use.assign_to_successors(claims) {
        if let Some(Driver::Native(settings)) = backends.get_mut(&name) {
            settings.previous_device = Some(device);
        }
    }
}

impl NativeSettings {
    pub(super) fn source(&self, base: &Path) -> Result<Source> {
        Source::find(&self.model.0, base)
    }

    /// Checks what takes no download and no loading, and says what will be loaded.
    pub(super) fn check(&self, base: &Path) -> Result<String> {
        let path = self.source(base)?.local_model()?;
        let projector = self.mmproj.as_ref().map(|file| base.join(file));
        let draft = self.local_draft(base)?;
        let companions = Companions {
            adapters: &[],
            projector: projector.as_deref(),
            draft: draft.as_deref(),
            found_head: None,
            kv_cache_dir: self.kv_cache_dir.as_deref(),
        };
        self.options().check(path.as_deref(), companions)?;
        for (name, folder) in self.local_adapters(base)? {
            roundhouse_native::check_adapter(&name, &folder)?;
        }
        Ok(match path {
            Some(path) => path.display().to_string(),
            None => format!("{} from the hub or its cache", self.model.0),
        })
    }

    /// Downloads the model and its adapters if need be, and returns the model's folder or GGUF file.
    pub(super) async fn fetch(&self, base: &Path, settings: Option<Settings>) -> Result<PathBuf> {
        let source = self.source(base)?;
        self.fetch_adapters(base).await?;
        if let Some(draft) = &self.draft {
            let fetched =
                async { Source::find(draft, base)?.model(roundhouse_native::check_draft, |_| Ok(())).await };
            fetched.await.context("the `draft`")?;
        }
        let check_tokenizer = move |path: &Path| match settings {
            Some(settings) => load_model(Some(path), settings).map(drop),
            None => Ok(()),
        };
        let path = source.model(roundhouse_native::check_config, check_tokenizer).await?;
        if path.is_file() && self.finds_its_projector() {
            self.source(base)?.fetch_sidecar(Sidecar::Projector, roundhouse_native::check_projector).await?;
        }
        if self.finds_its_head()
            && let Err(error) = self.fetch_head(base, &path).await
        {
            tracing::warn!("the model's draft head is left out: {error:#}");
        }
        Ok(path)
    }

    /// Downloads the draft head that is published beside the model at `path`, if there is one.
    async fn fetch_head(&self, base: &Path, path: &Path) -> Result<()> {
        let source = self.source(base)?;
        if path.is_file() {
            return source.fetch_sidecar(Sidecar::DraftHead, roundhouse_native::check_draft).await;
        }
        match roundhouse_native::head_suffix(path).and_then(|suffix| source.with_suffix(suffix)) {
            Some(head) => head.fetch_if_offered(roundhouse_native::check_draft).await,
            None => Ok(()),
        }
    }

    /// That head, if it is on this machine.
    fn local_head(&self, base: &Path, path: &Path) -> Option<PathBuf> {
        let source = self.source(base).ok()?;
        if path.is_file() {
            return source.local_sidecar(Sidecar::DraftHead);
        }
        source.with_suffix(roundhouse_native::head_suffix(path)?)?.cached_model().ok()?
    }

    fn finds_its_head(&self) -> bool {
        self.draft.is_none() && self.speculate != Some(0)
    }

    /// Loads the model in `folder`. This blocks.
    pub(super) fn open(&self, name: &str, base: &Path, folder: Option<&Path>) -> Result<OpenedBackend> {
        let folder = folder.context("the model has not been fetched")?;
        let projector = self.mmproj.as_ref().map(|file| base.join(file));
        let draft = self.local_draft(base)?;
        ensure!(draft.is_some() == self.draft.is_some(), "the `draft` has not been fetched");
        let adapters = &self.local_adapters(base)?;
        let found_head = self.local_head(base, folder);
        let kv_cache_dir = self.kv_cache_dir.as_ref().map(|folder| base.join(folder));
        let companions = Companions {
            adapters,
            projector: projector.as_deref(),
            draft: draft.as_deref(),
            found_head: found_head.as_deref(),
            kv_cache_dir: kv_cache_dir.as_deref(),
        };
        let load = |companions| roundhouse_native::load(folder, self.options(), companions);
        let found = self
            .source(base)?
            .local_sidecar(Sidecar::Projector)
            .filter(|_| folder.is_file() && self.finds_its_projector());
        let (backend, device) = match &found {
            // A tower that was not asked for must not keep the model from starting.
            Some(found) => load(Companions { projector: Some(found), ..companions }).or_else(|error| {
                load(companions).inspect(|_| tracing::warn!("the model takes no images: {error:#}"))
            }),
            None => load(companions),
        }?;
        let mut opened = OpenedBackend::single(backend, self.max_concurrent);
        opened.settings.is_local = true;
        opened.device = DeviceUse::new(&self.claim(name, folder), device);
        Ok(opened)
    }

    /// The draft model's folder or file, if there is one and it is on this machine.
    fn local_draft(&self, base: &Path) -> Result<Option<PathBuf>> {
        let Some(draft) = &self.draft else { return Ok(None) };
        Source::find(draft, base).and_then(|source| source.cached_model()).context("the `draft`")
    }

    fn finds_its_projector(&self) -> bool {
        self.mmproj.is_none() && self.image_tokens != Some(0)
    }

    fn claim<'a>(&self, name: &'a str, folder: &'a Path) -> DeviceClaim<'a> {
        DeviceClaim { backend: name, model: folder, device: self.device.unwrap_or_default() }
    }

    /// Downloads those that are on the hub, unless they are in its cache.
    async fn fetch_adapters(&self, base: &Path) -> Result<()> {
        for Adapter { name, source } in &self.adapters {
            let fetched = async { Source::find(source, base)?.fetch_files(&ADAPTER_FILES).await };
            fetched.await.with_context(|| format!("the adapter `{name}`"))?;
        }
        Ok(())
    }

    /// The name and the folder of each that is on this machine.
    fn local_adapters(&self, base: &Path) -> Result<Vec<(String, PathBuf)>> {
        let mut found = Vec::new();
        for Adapter { name, source } in &self.adapters {
            let folder = Source::find(source, base)
                .with_context(|| format!("the adapter `{name}`"))?
                .cached_files(&ADAPTER_FILES);
            ensure!(
                folder.as_ref().is_none_or(|folder| folder.is_dir()),
                "the adapter `{name}` is a GGUF file; name the folder that PEFT saved"
            );
            found.extend(folder.map(|folder| (name.clone(), folder)));
        }
        Ok(found)
    }

    /// Whether a flag that TGI's launcher can stand for is set.
    pub fn has(&self, flag: &str) -> bool {
        match flag {
            "quantize" => self.quantize.is_some(),
            "speculate" => self.speculate.is_some(),
            "step-tokens" => self.step_tokens.is_some(),
            "kv-cache-tokens" => self.kv_cache_tokens.is_some(),
            "max-running" => self.max_running.is_some(),
            _ => false,
        }
    }

    pub fn options(&self) -> Options {
        Options {
            device: self.device,
            previous_device: self.previous_device,
            quantize: self.quantize,
            threads: self.threads,
            isa: self.isa,
            kv_cache_type: self.kv_cache_type,
            kv_cache_tokens: self.kv_cache_tokens,
            kv_cache_dir_mib: self.kv_cache_dir_mib,
            step_tokens: self.step_tokens,
            max_running: self.max_running,
            max_queued: self.max_queued,
            speculate: self.speculate,
            untimed_drafts: false,
            image_tokens: self.image_tokens,
            no_graphs: self.no_graphs,
            no_early_start: self.no_early_start,
        }
    }
}
