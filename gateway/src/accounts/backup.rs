//! `roundhouse backup`.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;
use roundhouse_policies::Store;

use super::Source;

/// The arguments of `roundhouse backup`.
#[derive(Args)]
pub struct Backup {
    /// The file to make; it must not exist
    file: PathBuf,
    #[command(flatten)]
    source: Source,
}

impl Backup {
    /// The copy gets its name only once it is whole, and only its owner may read it.
    pub async fn run(self) -> Result<()> {
        let failed = || format!("cannot write {}", self.file.display());
        ensure!(!self.file.exists(), "{} exists already", self.file.display());
        let (url, _) = self.source.find()?;
        let folder = std::path::absolute(&self.file)?.with_file_name("");
        let copy = tempfile::NamedTempFile::new_in(folder).with_context(failed)?;
        Store::back_up(&url, copy.path().to_str().context("the file's path must be UTF-8")?).await?;
        copy.as_file().sync_all().with_context(failed)?;
        copy.persist_noclobber(&self.file).with_context(failed)?;
        Ok(())
    }
}
