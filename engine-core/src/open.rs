//! Reads the headers of a model and of the files that go with it, without loading them.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

use crate::disk::DiskConfig;
use crate::layers::{Config, HeadConfig};
use crate::models::heads::family_of_lone_head;
use crate::models::vision::{PROCESSOR_FILES, Vision};
use crate::models::{Family, Folder};
use crate::speculate::check_vocabularies;
use crate::weights::Weights;
use crate::weights::lora::{ADAPTER_FILES, Lora, MAX_ADAPTERS};
use crate::{Encoder, Options};

const LONE_HEAD: &str =
    "is a draft head, and no model; name it as the `draft` of the model that it was made for";

/// Whether the engine can run the model that a folder's config, or a GGUF file, describes. A folder needs
/// no weights, so it can be asked before they are downloaded.
pub fn check_config(path: &Path) -> Result<()> {
    if Encoder::is_at(path) {
        return Encoder::check_config(path);
    }
    ensure!(family_of_lone_head(path).is_none(), "{} {LONE_HEAD}", path.display());
    if path.is_file() { crate::gguf::open(path).map(drop) } else { Folder::read(path).map(drop) }
}

/// The same for a `draft`, which may be a head too.
pub fn check_draft(path: &Path) -> Result<()> {
    if family_of_lone_head(path).is_some() { Ok(()) } else { check_config(path) }
}

/// The files that go with a model's own.
#[derive(Clone, Copy, Default)]
pub struct Companions<'a> {
    /// Each is a name, and a folder that PEFT has saved.
    pub adapters: &'a [(String, PathBuf)],
    /// The `mmproj` file with a GGUF model's vision tower.
    pub projector: Option<&'a Path>,
    /// A small model with the same vocabulary, which guesses the next tokens, or a draft head that was made for the model.
    pub draft: Option<&'a Path>,
    /// A draft head that was found beside the model. It is left out if there is a `draft`, or if it does not fit.
    pub found_head: Option<&'a Path>,
    /// A folder in which the prefix cache outlasts eviction and restarts.
    pub kv_cache_dir: Option<&'a Path>,
}

/// What runs beside a model's decoder.
#[derive(Clone, Default)]
pub(crate) struct Parts {
    pub(crate) vision: Option<Vision>,
    pub(crate) draft: Option<Draft>,
    pub(crate) disk: Option<Arc<DiskConfig>>,
}

/// What guesses tokens for a model.
#[derive(Clone)]
pub(crate) enum Draft {
    Model(Arc<Config>, Weights),
    Head { head: Arc<HeadConfig>, was_asked_for: bool },
}

impl Draft {
    pub(crate) fn weights(&self) -> &Weights {
        match self {
            Self::Model(_, weights) => weights,
            Self::Head { head, .. } => &head.weights,
        }
    }
}

/// A model whose headers have been read.
pub(crate) struct Opened {
    family: &'static Family,
    pub(crate) config: Config,
    pub(crate) weights: Weights,
    pub(crate) parts: Parts,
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

    /// Reads the adapters' headers too, and makes the `kv_cache_dir`.
    pub(crate) fn open_for_loading(self, path: &Path, companions: Companions) -> Result<Opened> {
        let adapters = companions.adapters;
        let Opened { family, config, mut weights, mut parts } = self.open(path, companions)?;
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
            let limit = self.kv_cache_dir_bytes();
            let disk = DiskConfig { path: folder.to_owned(), limit, model, adapters: adapters.collect() };
            disk.check()?;
            parts.disk = Some(disk.into());
        }
        Ok(Opened { family, config, weights, parts })
    }

    /// Reads a model's headers.
    fn open(self, path: &Path, companions: Companions) -> Result<Opened> {
        let Companions { projector, draft, found_head, kv_cache_dir, .. } = companions;
        self.validate()?;
        ensure!(
            kv_cache_dir.is_some() || self.kv_cache_dir_mib.is_none(),
            "`kv_cache_dir_mib` needs a `kv_cache_dir`"
        );
        ensure!(family_of_lone_head(path).is_none(), "{} {LONE_HEAD}", path.display());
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
        let config = self.applied_to(config);
        let draft = match draft {
            Some(draft) => Some(
                self.open_draft(draft, path, family, &config)
                    .with_context(|| format!("cannot use {} as the `draft`", draft.display()))?,
            ),
            None if self.speculate == Some(0) => None,
            None => unasked_head(found_head, path, family, &config),
        };
        Ok(Opened { family, config, weights, parts: Parts { vision, draft, disk: None } })
    }

    /// The other arguments are those of the model.
    fn open_draft(self, draft: &Path, path: &Path, family: &Family, config: &Config) -> Result<Draft> {
        ensure!(self.speculate != Some(0), "`speculate` is 0");
        if family_of_lone_head(draft).is_some() {
            return Ok(Draft::Head { head: family.lone_head(draft, config)?.into(), was_asked_for: true });
        }
        ensure!(!Encoder::is_at(draft), "it is an encoder");
        let options = Self {
            image_tokens: Some(0),
            quantize: None,
            kv_cache_dir_mib: None,
            speculate: Some(0),
            ..self
        };
        let Opened { config, weights, .. } = options.open(draft, Companions::default())?;
        check_vocabularies(path, draft)?;
        Ok(Draft::Model(config.into(), weights))
    }
}

/// The head among the tensors of the model at `path`, or else the one that was `found` beside it.
fn unasked_head(found: Option<&Path>, path: &Path, family: &Family, config: &Config) -> Option<Draft> {
    let own = family.own_head(path, config).transpose();
    let head = own.or_else(|| found.map(|found| family.lone_head(found, config)))?;
    let head =
        head.inspect_err(|error| tracing::warn!("the model's draft head is left out: {error:#}")).ok()?;
    Some(Draft::Head { head: head.into(), was_asked_for: false })
}
