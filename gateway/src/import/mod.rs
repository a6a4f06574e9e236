//! `roundhouse import`: turns another gateway's config into ours, and names all that it could not carry over.

mod deployments;
mod draft;
mod litellm;
mod providers;
mod section;
mod tenant;

use std::path::PathBuf;

use anyhow::Result;
use clap::Subcommand;

use crate::accounts::print;

/// The arguments of `roundhouse import`.
#[derive(Subcommand)]
pub enum Import {
    /// From the config.yaml of LiteLLM's proxy
    Litellm { file: PathBuf },
}

impl Import {
    /// The config goes to standard output. What needs attention goes there as comments, and to standard error.
    pub fn run(self) -> Result<()> {
        let Self::Litellm { file } = self;
        let draft = litellm::convert(litellm::read(&file)?)?;
        eprint!("{}", draft.remarks());
        print(&draft.to_toml())
    }
}
