//! The `roundhouse` binary: its commands, the config and the hub. It builds the router and the server from
//! them.

mod accounts;
mod check;
mod cli;
mod config;
mod deployment;
#[cfg_attr(not(feature = "native"), expect(dead_code, unused_variables, reason = "the engine uses these"))]
mod drivers;
#[cfg(feature = "native")]
mod hardware;
#[cfg_attr(not(feature = "native"), expect(dead_code, reason = "only the engine downloads weights"))]
mod hub;
mod import;
mod launch;
mod logs;
mod memory;
mod serve;
mod stores;
mod syntax;

use std::io::Write;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser};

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
    logs::start(cli.logging())?;
    // Pingora brings a second provider, and rustls would not choose between them.
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    let runtime = tokio::runtime::Runtime::new()?;
    let outcome = runtime.block_on(async {
        match cli.command {
            Command::Serve(arguments) => serve::serve(arguments.config()?, arguments.options).await,
            Command::Check { config, offline } => check::check(&config, offline).await,
            Command::Tenants(arguments) => arguments.run().await,
            Command::Keys(arguments) => arguments.run().await,
            Command::Usage(arguments) => arguments.run().await,
            Command::Request(arguments) => arguments.run().await,
            Command::Audit(arguments) => arguments.run().await,
            Command::Backup(arguments) => arguments.run().await,
            Command::Import(arguments) => arguments.run(),
            Command::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), "roundhouse", &mut script);
                Ok(std::io::stdout().write_all(&script)?)
            }
            Command::Schema => {
                Ok(std::io::stdout().write_all(format!("{:#}\n", config::schema()).as_bytes())?)
            }
            #[cfg(feature = "native")]
            Command::Doctor(arguments) => tokio::task::spawn_blocking(|| arguments.run()).await?,
            #[cfg(feature = "native")]
            Command::Bench(arguments) => tokio::task::spawn_blocking(|| arguments.run()).await?,
        }
    });
    // A model may still be loading.
    runtime.shutdown_background();
    outcome
}
