//! The `roundhouse` binary.

mod accounts;
mod capture;
mod check;
mod cli;
mod config;
mod drivers;
mod gateway;
mod hardware;
mod hub;
mod launch;
mod metrics;
mod report;
mod routing;
mod serve;
mod server;
mod teams;
mod wire;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;

use crate::cli::{Cli, Command};

fn main() -> ExitCode {
    match run(Cli::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(cli: Cli) -> Result<()> {
    log_to_stderr(cli.log)?;
    // Blocking threads tokenize; more of them than cores would only hold more prompts in memory.
    let cores = std::thread::available_parallelism()?.get();
    let runtime =
        tokio::runtime::Builder::new_multi_thread().max_blocking_threads(cores + 2).enable_all().build()?;
    let outcome = runtime.block_on(async {
        match cli.command {
            Command::Serve(arguments) => serve::serve(arguments.config()?, arguments.no_auth).await,
            Command::Check { config } => check::check(&config).await,
            Command::Keys(arguments) => arguments.run().await,
            Command::Usage(arguments) => arguments.run().await,
            Command::Doctor => tokio::task::spawn_blocking(hardware::doctor).await?,
            Command::Bench(arguments) => tokio::task::spawn_blocking(|| arguments.run()).await?,
        }
    });
    // A model may still be loading.
    runtime.shutdown_background();
    outcome
}

/// Only our own lines: a library's may hold a header or a body.
fn log_to_stderr(level: Level) -> Result<()> {
    let lines =
        tracing_subscriber::fmt::layer().with_ansi(false).with_target(false).with_writer(std::io::stderr);
    let subscriber =
        tracing_subscriber::registry().with(lines).with(Targets::new().with_target("roundhouse", level));
    Ok(tracing::subscriber::set_global_default(subscriber)?)
}
