//! Where a model's files are: on this machine, or on the Hugging Face hub, through its shared cache.
//!
//! A file that is in the cache is used without asking the hub, so a restart needs no network and
//! serves the same weights.

mod gguf;
#[cfg(feature = "native")]
mod header;
mod repository;
mod snapshot;

use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use hf_hub::HFClient;
use roundhouse_adapt::VOCABULARY_FILES;

pub use self::gguf::Sidecar;
#[cfg(feature = "native")]
pub use self::gguf::name_of_file;
use self::repository::Repository;

/// How long a model that is in the cache waits to hear of a file that the cache knows nothing about.
const TIMEOUT_WHEN_CACHED: Duration = Duration::from_secs(2);
const INDEX: &str = "model.safetensors.index.json";
const WEIGHT_FILES: [&str; 2] = ["model.safetensors", INDEX];
/// Sentence-transformers' list of a model's parts, most of which have a folder of their own.
const MODULES: &str = "modules.json";

/// In the place of the one that the environment names.
static CACHE: OnceLock<PathBuf> = OnceLock::new();

pub fn use_cache(folder: &str) {
    CACHE.get_or_init(|| folder.into());
}

fn cache() -> &'static Path {
    CACHE.get_or_init(hf_hub::resolve_cache_dir)
}

fn client() -> Result<HFClient> {
    Ok(HFClient::builder().cache_dir(cache()).build()?)
}

/// Where a model's files come from.
pub enum Source {
    /// A folder, or a GGUF file.
    Local(PathBuf),
    Hub(Repository),
}

impl Source {
    /// A path that exists, relative to `base`, wins over an id that is spelled the same.
    pub fn find(name: &str, base: &Path) -> Result<Self> {
        let path = base.join(name);
        if path.is_dir() {
            return Ok(Self::Local(path));
        }
        ensure!(!name.contains("://"), "`{name}` is a URL, where a folder or a Hugging Face id is needed");
        let is_named_gguf = name.to_lowercase().ends_with(".gguf");
        if path.exists() {
            // Ollama's files have no extension.
            let mut magic = [0; 4];
            let _ = std::fs::File::open(&path).and_then(|mut file| file.read_exact(&mut magic));
            ensure!(
                is_named_gguf || &magic == b"GGUF",
                "`{name}` is a file, and not GGUF; name the folder that holds the model"
            );
            return Ok(Self::Local(path));
        }
        ensure!(
            !is_named_gguf || name.contains(':'),
            "there is no file `{name}`; one on the hub is named as owner/name:Q4_K_M"
        );
        let repository = Repository::parse(name);
        repository
            .map(Self::Hub)
            .with_context(|| format!("`{name}` is neither a folder nor a Hugging Face id such as owner/name"))
    }

    /// A GGUF file, or a folder with the tokenizer and the files beside it.
    pub async fn tokenizer(self) -> Result<PathBuf> {
        let repository = match self {
            Self::Local(path) => return gguf::unless_it_has(path, &VOCABULARY_FILES),
            Self::Hub(repository) => repository,
        };
        let fetched = async {
            Ok(match repository.gguf_parts(&VOCABULARY_FILES).await? {
                Some(parts) => repository.file_or_header(&parts[0]).await?,
                None => repository.snapshot(&VOCABULARY_FILES).await?.with_tokenizer(&[]).await?.folder,
            })
        };
        repository.name_failure(fetched.await)
    }

    /// The same, if that takes no download.
    pub fn cached_tokenizer(&self) -> Result<Option<PathBuf>> {
        Ok(match self {
            Self::Local(path) => Some(gguf::unless_it_has(path.clone(), &VOCABULARY_FILES)?),
            Self::Hub(repository) => repository.cached(&VOCABULARY_FILES),
        })
    }

    /// The model, if it is on this machine.
    pub fn local_model(&self) -> Result<Option<PathBuf>> {
        let Self::Local(path) = self else { return Ok(None) };
        gguf::unless_it_has(path.clone(), &WEIGHT_FILES).map(Some)
    }

    /// The same, or a model of the hub that is whole in its cache.
    pub fn cached_model(&self) -> Result<Option<PathBuf>> {
        match self {
            Self::Local(_) => self.local_model(),
            Self::Hub(repository) => {
                Ok(repository.cached(&WEIGHT_FILES).filter(|path| path.starts_with(repository.folder())))
            }
        }
    }

    /// A GGUF file, or a folder with the weights too. Weights are downloaded only once `supported` has accepted
    /// their config or header, and `check_tokenizer`, which may block, what comes with them.
    #[cfg(feature = "native")]
    pub async fn model(
        self,
        supported: fn(&Path) -> Result<()>,
        check_tokenizer: impl FnOnce(&Path) -> Result<()> + Send + 'static,
    ) -> Result<PathBuf> {
        let check_tokenizer = |path: PathBuf| tokio::task::spawn_blocking(move || check_tokenizer(&path));
        let repository = match self {
            Self::Local(path) => {
                return gguf::unless_it_has(path, &WEIGHT_FILES)
                    .and_then(|path| supported(&path).map(|()| path));
            }
            Self::Hub(repository) => repository,
        };
        let fetched = async {
            if let Some(parts) = repository.gguf_parts(&WEIGHT_FILES).await? {
                gguf::check_type(&parts[0])?;
                if let Some(headers) = repository.without_weights(&parts).await? {
                    let file = headers.path().join(&parts[0]);
                    supported(&file)?;
                    check_tokenizer(file).await??;
                }
                let file = repository.download(&parts).await?.join(&parts[0]);
                return supported(&file).map(|()| file);
            }
            let snapshot = repository.snapshot(&["config.json"]).await?;
            // A list in the cache may name modules that are still to be fetched.
            if !snapshot.folder.join(MODULES).exists() {
                supported(&snapshot.folder)?;
            }
            let beside = [&[MODULES][..], &roundhouse_native::PROCESSOR_FILES].concat();
            let snapshot = snapshot.with_tokenizer(&beside).await?.with_modules().await?;
            supported(&snapshot.folder)?;
            if !WEIGHT_FILES.iter().any(|file| snapshot.folder.join(file).exists()) {
                check_tokenizer(snapshot.folder.clone()).await??;
            }
            Ok(snapshot.with_weights().await?.folder)
        };
        repository.name_failure(fetched.await)
    }

    /// Downloads a file that goes with a GGUF model on the hub, if there is one that `supported` accepts.
    #[cfg(feature = "native")]
    pub async fn fetch_sidecar(&self, kind: Sidecar, supported: fn(&Path) -> Result<()>) -> Result<()> {
        let Self::Hub(repository) = self else { return Ok(()) };
        repository.name_failure(repository.fetch_sidecar(kind, supported).await)
    }

    /// Such a file in a GGUF model's folder or cached repository. A file that is named by itself has none, since
    /// the files beside it may be those of other models.
    pub fn local_sidecar(&self, kind: Sidecar) -> Option<PathBuf> {
        let folder = match self {
            Self::Local(path) => path.clone(),
            Self::Hub(repository) => repository.folder(),
        };
        kind.among(&gguf::files_in(&folder)).map(|file| folder.join(file))
    }

    /// The folder or the repository whose name is this one's and `suffix`. `None` if there is no such folder.
    pub fn with_suffix(&self, suffix: &str) -> Option<Self> {
        match self {
            Self::Local(path) => {
                let mut name = path.file_name()?.to_owned();
                name.push(suffix);
                let folder = path.with_file_name(name);
                folder.is_dir().then_some(Self::Local(folder))
            }
            Self::Hub(repository) => Some(Self::Hub(repository.with_suffix(suffix))),
        }
    }

    /// Downloads a model that nobody has asked for by name, unless it is in the cache or the hub does not offer it.
    #[cfg(feature = "native")]
    pub async fn fetch_if_offered(self, supported: fn(&Path) -> Result<()>) -> Result<()> {
        if let Self::Hub(repository) = &self
            && self.cached_model()?.is_none()
            && repository.exists().await
        {
            self.model(supported, |_| Ok(())).await?;
        }
        Ok(())
    }

    /// Downloads `files`, unless this is local or they are in the cache.
    pub async fn fetch_files(&self, files: &[&str]) -> Result<()> {
        let Self::Hub(repository) = self else { return Ok(()) };
        repository.name_failure(repository.download(files).await.map(drop))
    }

    /// Their folder, if that takes no download.
    pub fn cached_files(&self, files: &[&str]) -> Option<PathBuf> {
        match self {
            Self::Local(path) => Some(path.clone()),
            Self::Hub(repository) => {
                Some(repository.folder()).filter(|folder| files.iter().all(|file| folder.join(file).exists()))
            }
        }
    }
}

/// Whether a name can be part of a path and of a URL as it is.
fn is_plain(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

fn is_offline() -> bool {
    let switch = std::env::var("HF_HUB_OFFLINE").unwrap_or_default().to_lowercase();
    ["1", "true", "yes", "on"].contains(&switch.as_str())
}
