//! Where a model's files are: in a folder, or on the Hugging Face hub, through its shared cache.
//!
//! A file that is in the cache is used without asking the hub, so a restart needs no network and
//! serves the same weights.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClient, HFError, HFRepository, RepoTypeModel};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use roundhouse_adapt::TOKENIZER_FILES;
use serde::Deserialize;
use tokio::time::timeout;

/// How long a model that is in the cache waits to hear of a file that the cache knows nothing about.
const PATIENCE_WHEN_CACHED: Duration = Duration::from_secs(2);
const INDEX: &str = "model.safetensors.index.json";
/// What sentence-transformers keeps beside a model.
const ENCODER_FILES: [&str; 4] = [
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "1_Pooling/config.json",
];

pub enum Source {
    Folder(PathBuf),
    Hub { id: String, revision: String },
}

impl Source {
    /// A folder that exists, relative to `base`, wins over an id that is spelled the same.
    pub fn find(name: &str, base: &Path) -> Result<Self> {
        let path = base.join(name);
        if path.is_dir() {
            return Ok(Self::Folder(path));
        }
        ensure!(!name.contains("://"), "`{name}` is a URL, where a folder or a Hugging Face id is needed");
        ensure!(
            !name.to_lowercase().ends_with(".gguf"),
            "`{name}` is GGUF; the native engine reads safetensors"
        );
        ensure!(!path.exists(), "`{name}` is a file; name the folder that holds the model");
        let (id, revision) =
            name.trim_end_matches('/').split_once('@').unwrap_or((name.trim_end_matches('/'), "main"));
        let is_id = id.split('/').count() == 2 && id.split('/').chain(revision.split('/')).all(is_plain);
        ensure!(is_id, "`{name}` is neither a folder nor a Hugging Face id such as owner/name");
        Ok(Self::Hub { id: id.to_owned(), revision: revision.to_owned() })
    }

    /// A folder with the tokenizer and the files beside it.
    pub async fn tokenizer(self) -> Result<PathBuf> {
        let (id, revision) = match self {
            Self::Folder(folder) => return Ok(folder),
            Self::Hub { id, revision } => (id, revision),
        };
        let fetched =
            async { Snapshot::open(&id, revision, TOKENIZER_FILES[0]).await?.with_tokenizer(&[]).await };
        Ok(fetched.await.with_context(|| format!("cannot get {id}"))?.folder)
    }

    /// The same, if that takes no download.
    pub async fn cached_tokenizer(&self) -> Option<PathBuf> {
        let (id, revision) = match self {
            Self::Folder(folder) => return Some(folder.clone()),
            Self::Hub { id, revision } => (id, revision),
        };
        let (owner, name) = hf_hub::split_id(id);
        let download = HFClient::new().ok()?.model(owner, name);
        let download = download.download_file().filename(TOKENIZER_FILES[0]).revision(revision);
        Some(download.local_files_only(true).send().await.ok()?.parent()?.to_owned())
    }

    /// A folder with the weights too. They are downloaded only if `supported` accepts the config.
    pub async fn model(self, supported: fn(&Path) -> Result<()>) -> Result<PathBuf> {
        let (id, revision) = match self {
            Self::Folder(folder) => return supported(&folder).map(|()| folder),
            Self::Hub { id, revision } => (id, revision),
        };
        let fetched = async {
            let snapshot = Snapshot::open(&id, revision, "config.json").await?;
            supported(&snapshot.folder)?;
            snapshot.with_tokenizer(&ENCODER_FILES).await?.with_weights().await
        };
        Ok(fetched.await.with_context(|| format!("cannot get {id}"))?.folder)
    }
}

/// Whether a name can be part of a path and of a URL as it is.
fn is_plain(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

/// One commit of a repository, and its folder in the cache.
struct Snapshot {
    repository: HFRepository<RepoTypeModel>,
    revision: String,
    folder: PathBuf,
    offline: bool,
    /// Whether it was in the cache before this start.
    known: bool,
}

impl Snapshot {
    async fn open(id: &str, revision: String, first_file: &str) -> Result<Self> {
        let switch = std::env::var("HF_HUB_OFFLINE").unwrap_or_default().to_lowercase();
        let offline = ["1", "true", "yes", "on"].contains(&switch.as_str());
        let (owner, name) = hf_hub::split_id(id);
        let repository = HFClient::new()?.model(owner, name);
        let mut snapshot = Self { repository, revision, folder: PathBuf::new(), offline, known: false };
        snapshot.known = snapshot.cached(first_file).await.is_ok();
        snapshot.folder = snapshot.required(first_file).await?;
        snapshot.folder.pop();
        // The folder is named after the commit, which all other files must come from too.
        snapshot.revision = snapshot.folder.file_name().unwrap_or_default().to_string_lossy().into_owned();
        Ok(snapshot)
    }

    /// `more` are other files to fetch where they exist.
    async fn with_tokenizer(self, more: &[&str]) -> Result<Self> {
        self.required(TOKENIZER_FILES[0]).await?;
        for file in TOKENIZER_FILES[1..].iter().chain(more) {
            let patience = if self.known { PATIENCE_WHEN_CACHED } else { Duration::MAX };
            match timeout(patience, self.optional(file))
                .await
                .unwrap_or_else(|_| Err(anyhow!("it is silent")))
            {
                Err(error) if self.known => {
                    tracing::warn!(
                        "using the cached files, since the hub cannot say whether there is a {file}: {error:#}"
                    );
                    break;
                }
                other => other?,
            };
        }
        Ok(self)
    }

    async fn with_weights(self) -> Result<Self> {
        #[derive(Deserialize)]
        struct Index {
            weight_map: BTreeMap<String, String>,
        }

        if !self.folder.join(INDEX).exists() && self.optional("model.safetensors").await?.is_some() {
            return Ok(self);
        }
        let index = self.optional(INDEX).await?.ok_or_else(|| self.missing("model.safetensors"))?;
        let index: Index = serde_json::from_slice(&std::fs::read(index)?)
            .with_context(|| format!("{INDEX} is not valid"))?;
        for shard in BTreeSet::from_iter(index.weight_map.into_values()) {
            ensure!(is_plain(&shard), "{INDEX} names the file `{shard}`, which is not beside it");
            self.required(&shard).await?;
        }
        Ok(self)
    }

    async fn required(&self, file: &str) -> Result<PathBuf> {
        self.optional(file).await?.ok_or_else(|| self.missing(file))
    }

    fn missing(&self, file: &str) -> anyhow::Error {
        if self.offline {
            anyhow!("{file} is not in the cache, and HF_HUB_OFFLINE is set")
        } else {
            anyhow!("it is no folder here, and the hub has no {file} under that name")
        }
    }

    async fn cached(&self, file: &str) -> Result<PathBuf, HFError> {
        self.repository
            .download_file()
            .filename(file)
            .revision(&self.revision)
            .local_files_only(true)
            .send()
            .await
    }

    async fn optional(&self, file: &str) -> Result<Option<PathBuf>> {
        let mut found = self.cached(file).await;
        if matches!(found, Err(HFError::LocalEntryNotFound { .. })) && !self.offline {
            let download = self.repository.download_file().filename(file).revision(&self.revision);
            found = download.progress(Bar::new(file)?).send().await;
        }
        match found {
            Ok(path) => Ok(Some(path)),
            Err(HFError::EntryNotFound { .. } | HFError::LocalEntryNotFound { .. }) => Ok(None),
            Err(HFError::AuthRequired { .. } | HFError::Forbidden { .. } | HFError::RepoNotFound { .. }) => {
                bail!(
                    "it is no folder here, and the hub does not offer it; check the name, or set HF_TOKEN if it is gated or private"
                )
            }
            Err(HFError::Request { source, .. }) => {
                bail!("the hub does not answer: {}", anyhow!(source).root_cause())
            }
            Err(error) => Err(error.into()),
        }
    }
}

/// A progress bar on a terminal, and one line in a log.
struct Bar(ProgressBar);

impl Bar {
    fn new(file: &str) -> Result<Self> {
        let style =
            ProgressStyle::with_template("{msg:32} {wide_bar} {bytes:>10} of {total_bytes:10} {eta:>4}")?;
        Ok(Self(
            ProgressBar::no_length()
                .with_style(style)
                .with_message(file.to_owned())
                .with_finish(ProgressFinish::AndClear),
        ))
    }
}

impl ProgressHandler for Bar {
    fn on_progress(&self, event: &ProgressEvent) {
        let (ProgressEvent::Download(event), bar) = (event, &self.0) else { return };
        match event {
            DownloadEvent::Start { total_bytes, .. } => {
                tracing::info!("downloading {} ({})", bar.message(), indicatif::HumanBytes(*total_bytes));
                bar.set_length(*total_bytes);
            }
            DownloadEvent::Progress { files } => {
                files.iter().for_each(|file| bar.set_position(file.bytes_completed))
            }
            DownloadEvent::AggregateProgress { bytes_completed, .. } => bar.set_position(*bytes_completed),
            DownloadEvent::Complete => bar.finish_and_clear(),
        }
    }
}
