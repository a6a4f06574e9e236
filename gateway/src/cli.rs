//! Declares the commands and their flags, from which the help and the shell completions are made.

use std::path::PathBuf;

use clap::{Parser, Subcommand};
use tracing::Level;

use crate::accounts::{Audit, Backup, Keys, Story, Tenants, Usage};
#[cfg(feature = "native")]
use crate::hardware::{Bench, Doctor};
use crate::import::Import;
use crate::launch::Serve;
use crate::logs::LogFormat;

/// One validated OpenAI-style endpoint, with keys and quotas, in front of any LLM engine.
#[derive(Parser)]
#[command(version)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// How much to log: error, warn, info or debug [default: info]
    #[arg(long, global = true, env = "ROUNDHOUSE_LOG", value_name = "LEVEL")]
    log: Option<Level>,
    /// Whether the log is lines of text, or of JSON
    #[arg(
        long,
        global = true,
        env = "ROUNDHOUSE_LOG_FORMAT",
        default_value = "text",
        ignore_case = true,
        value_name = "FORMAT"
    )]
    log_format: LogFormat,
}

impl Cli {
    pub fn logging(&self) -> (Level, LogFormat) {
        let tgi = if let Command::Serve(serve) = &self.command { serve.tgi() } else { Default::default() };
        // TGI's may go on with the levels of its own modules.
        let level = self.log.or_else(|| tgi.get("log-level")?.split(',').next()?.parse().ok());
        (level.unwrap_or(Level::INFO), tgi.get("json-output").map_or(self.log_format, |_| LogFormat::Json))
    }
}

#[derive(Subcommand)]
pub enum Command {
    /// Serve one model, or all that a config file describes
    Serve(Box<Serve>),
    /// Say what is wrong with a config file, and which of its backends answer
    Check {
        #[arg(long, value_name = "FILE")]
        config: PathBuf,
        /// Read the file alone, and nothing that it names
        #[arg(long)]
        offline: bool,
    },
    /// Create, list, change and remove tenants in the store
    Tenants(Box<Tenants>),
    /// Create, list, change and revoke keys
    Keys(Box<Keys>),
    /// Report requests, tokens and cost
    Usage(Box<Usage>),
    /// Tell what happened to one request
    Request(Story),
    /// List who has changed what, newest first
    Audit(Box<Audit>),
    /// Copy a SQLite store to a file, also while it is in use
    Backup(Backup),
    /// Print a config that does what another gateway's does
    #[command(subcommand)]
    Import(Import),
    /// Print a script that completes these commands in a shell
    Completions { shell: clap_complete::Shell },
    /// Print the config file's JSON Schema, for editors
    Schema,
    /// List the devices here, and check each one's kernels against the CPU's plainest
    #[cfg(feature = "native")]
    Doctor(Doctor),
    /// Time the steps of a model with random weights, beside the least that the hardware allows
    #[cfg(feature = "native")]
    Bench(Box<Bench>),
}
