//! `owner/name@revision:TAG`, and which of that repository's files it means.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use tokio::time::timeout;

use super::snapshot::{Snapshot, explain};
use super::{TIMEOUT_WHEN_CACHED, gguf, is_offline, is_plain};

const TIMEOUT: Duration = Duration::from_secs(30);

/// A model on the Hugging Face hub, as the user named it.
pub struct Repository {
    id: String,
    revision: String,
    /// Chooses among its GGUF files.
    tag: Option<String>,
}

impl Repository {
    pub(super) fn parse(name: &str) -> Option<Self> {
        let name = name.trim_end_matches('/');
        let part = |mark| name.split_once(mark).and_then(|(_, rest)| rest.split([':', '@']).next());
        let id = name.split([':', '@']).next()?;
        let revision = part('@').unwrap_or("main");
        let tag = part(':');
        let mut words = [id, revision].into_iter().chain(tag).flat_map(|part| part.split('/'));
        let once = [':', '@'].iter().all(|mark| name.matches(*mark).count() <= 1);
        (once && id.split('/').count() == 2 && words.all(is_plain)).then(|| Self {
            id: id.to_owned(),
            revision: revision.to_owned(),
            tag: tag.map(str::to_owned),
        })
    }

    pub(super) fn name_failure<T>(&self, outcome: Result<T>) -> Result<T> {
        outcome.with_context(|| format!("cannot get {}", self.id))
    }

    pub(super) async fn snapshot(&self, first_files: &[&str]) -> Result<Snapshot> {
        Snapshot::open(&self.id, self.revision.clone(), first_files).await
    }

    /// Returns their folder.
    pub(super) async fn download(&self, files: &[impl AsRef<str>]) -> Result<PathBuf> {
        let snapshot = self.snapshot(&[files[0].as_ref()]).await?;
        for file in &files[1..] {
            snapshot.required(file.as_ref()).await?;
        }
        Ok(snapshot.folder)
    }

    /// A GGUF file if it is in the cache, or else its header alone, which is downloaded once.
    #[cfg(feature = "native")]
    pub(super) async fn file_or_header(&self, file: &str) -> Result<PathBuf> {
        if let Some(cached) = self.cached_file_or_header(file) {
            return Ok(cached);
        }
        ensure!(!is_offline(), "{file} is not in the cache, and HF_HUB_OFFLINE is set");
        let path = self.headers().join(file);
        super::header::download(&self.id, &self.revision, file, &path).await?;
        Ok(path)
    }

    #[cfg(not(feature = "native"))]
    pub(super) async fn file_or_header(&self, file: &str) -> Result<PathBuf> {
        anyhow::bail!("{file} is a GGUF file, and this build lacks the `native` feature that reads one")
    }

    /// A folder in which each part has its header and its size, and holes for its weights. `None` if there is
    /// no download to spare.
    #[cfg(feature = "native")]
    pub(super) async fn without_weights(&self, parts: &[String]) -> Result<Option<tempfile::TempDir>> {
        if is_offline() || parts.iter().all(|part| self.folder().join(part).exists()) {
            return Ok(None);
        }
        std::fs::create_dir_all(self.root())?;
        let folder = tempfile::tempdir_in(self.root())?;
        for part in parts {
            let path = folder.path().join(part);
            let size = super::header::download(&self.id, &self.revision, part, &path).await?;
            let Some(size) = size else { return Ok(None) };
            std::fs::File::options().write(true).open(path)?.set_len(size)?;
        }
        Ok(Some(folder))
    }

    fn cached_file_or_header(&self, file: &str) -> Option<PathBuf> {
        [self.folder(), self.headers()].into_iter().map(|folder| folder.join(file)).find(|path| path.exists())
    }

    fn root(&self) -> PathBuf {
        super::cache().join(format!("models--{}", self.id.replace('/', "--")))
    }

    /// Where the headers of GGUF files are kept. Other programs read the snapshots, and must find whole files there.
    fn headers(&self) -> PathBuf {
        self.root().join("headers").join(&self.revision)
    }

    /// The parts of the GGUF model that is meant, of those that the cache has whole or else as headers.
    fn cached_parts(&self) -> Option<Vec<String>> {
        let choose = |folder: PathBuf| gguf::choose(&gguf::files_in(&folder), self.tag.as_deref()).ok();
        choose(self.folder()).or_else(|| choose(self.headers()))
    }

    /// Where the cache has this revision, if it does.
    pub(super) fn folder(&self) -> PathBuf {
        let root = self.root();
        let commit = std::fs::read_to_string(root.join("refs").join(&self.revision));
        root.join("snapshots").join(commit.as_deref().unwrap_or(&self.revision).trim())
    }

    fn is_folder(&self, files: &[String], usual: &[&str]) -> bool {
        self.tag.is_none() && files.iter().any(|file| usual.contains(&file.as_str()))
    }

    /// The cached folder if it has one of the `usual` files, or else the cached GGUF file or its header.
    pub(super) fn cached(&self, usual: &[&str]) -> Option<PathBuf> {
        let folder = self.folder();
        let files = gguf::files_in(&self.folder());
        if self.is_folder(&files, usual) {
            return Some(folder);
        }
        self.cached_file_or_header(&self.cached_parts()?[0])
    }

    /// The files of the GGUF model that is meant. `None` without a tag, if the repository has one of the
    /// `usual` files, or no GGUF file, or if the hub will not say.
    pub(super) async fn gguf_parts(&self, usual: &[&str]) -> Result<Option<Vec<String>>> {
        let here = gguf::files_in(&self.folder());
        let tag = self.tag.as_deref();
        if self.is_folder(&here, usual) {
            return Ok(None);
        }
        // The cache may hold only a variant, such as `UD-Q4_K_M`, of a file that fits the tag better.
        let cached = self.cached_parts();
        match self.list(if cached.is_some() { TIMEOUT_WHEN_CACHED } else { TIMEOUT }).await {
            Ok(all) if self.is_folder(&all, usual) || (tag.is_none() && !gguf::has_model(&all)) => Ok(None),
            Ok(all) => gguf::choose(&all, tag).map(Some),
            Err(error) if tag.is_some() && cached.is_none() => Err(error),
            Err(_) => Ok(cached.inspect(|parts| {
                tracing::info!("the hub was not reached; using {} from its cache", parts[0])
            })),
        }
    }

    /// Downloads the repository's file of this kind, if it has one whose header `supported` accepts.
    #[cfg(feature = "native")]
    pub(super) async fn fetch_sidecar(
        &self,
        kind: gguf::Sidecar,
        supported: fn(&std::path::Path) -> Result<()>,
    ) -> Result<()> {
        if kind.among(&gguf::files_in(&self.folder())).is_some() {
            return Ok(());
        }
        // The model is in the cache by now, and must start without the hub.
        let Ok(all) = self.list(TIMEOUT_WHEN_CACHED).await else { return Ok(()) };
        let Some(file) = kind.among(&all).map(std::slice::from_ref) else { return Ok(()) };
        if let Some(headers) = self.without_weights(file).await?
            && let Err(error) = supported(&headers.path().join(&file[0]))
        {
            let loss = match kind {
                gguf::Sidecar::Projector => "the model takes no images",
                gguf::Sidecar::DraftHead => "the model's draft head is left out",
            };
            tracing::warn!("{loss}: {}", error.root_cause());
            return Ok(());
        }
        self.download(file).await.map(drop)
    }

    /// The same owner's repository whose name is this one's and `suffix`.
    pub(super) fn with_suffix(&self, suffix: &str) -> Self {
        Self { id: format!("{}{suffix}", self.id), revision: "main".into(), tag: None }
    }

    /// Whether the hub says at once that it has this repository.
    #[cfg(feature = "native")]
    pub(super) async fn exists(&self) -> bool {
        self.list(TIMEOUT_WHEN_CACHED).await.is_ok()
    }

    async fn list(&self, drain_timeout: Duration) -> Result<Vec<String>> {
        ensure!(!is_offline(), "that file is not in the cache, and HF_HUB_OFFLINE is set");
        let (owner, name) = hf_hub::split_id(&self.id);
        let repository = super::client()?.model(owner, name);
        let asked = timeout(drain_timeout, repository.info().revision(&self.revision).send());
        let info = asked.await.map_err(|_| anyhow!("the hub does not answer"))?.map_err(explain)?;
        let names = info.siblings.into_iter().flatten().map(|file| file.rfilename);
        Ok(names.filter(|name| name.split('/').all(is_plain)).collect())
    }
}
