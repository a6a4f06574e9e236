//! The command line.

use std::path::PathBuf;

use clap::{Parser, Subcommand};
use tracing::Level;

use crate::accounts::{Keys, Usage};
use crate::hardware::Bench;
use crate::launch::Serve;

/// One validated OpenAI-style endpoint, with keys and quotas, in front of any LLM engine.
#[derive(Parser)]
#[command(version)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// How much to log: error, warn, info or debug
    #[arg(long, global = true, env = "ROUNDHOUSE_LOG", default_value = "info", value_name = "LEVEL")]
    pub log: Level,
}

#[derive(Subcommand)]
pub enum Command {
    /// Serve one model, or all that a config file describes
    Serve(Serve),
    /// Say what is wrong with a config file, and which of its backends answer
    Check {
        #[arg(long, value_name = "FILE")]
        config: PathBuf,
    },
    /// Create, list and revoke keys
    Keys(Keys),
    /// Report requests, tokens and cost
    Usage(Usage),
    /// List the devices here, and check each one's kernels against the CPU's plainest
    Doctor,
    /// Time the steps of a model with random weights, beside the least that the hardware allows
    Bench(Bench),
}
