//! The command line, and what its commands share.

use std::ffi::OsString;
use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::Parser;
use serde_json::{Map, Value};

use crate::output::{Terminal, plain};
use crate::wire::{Client, Root, Server, Transport};
use crate::{bench, diff, suite};

/// Opens the way to a server, with or without keeping connections alive.
pub(crate) type Dial = dyn Fn(&Root, bool) -> anyhow::Result<Arc<dyn Transport>>;

/// Tests, compares and measures any OpenAI-style server.
///
/// Exits 0 if all is well, 1 if it found a fault or a difference, and 2 if it could not run.
#[derive(Parser)]
#[command(name = "conformance", version)]
enum Command {
    /// Check what a server's parameters do, and the shape of its replies
    Test(suite::Args),
    /// Send the same requests to two servers, and tell how and why the replies differ
    Diff(diff::Args),
    /// Measure latency and throughput under load
    Bench(bench::Args),
    /// Set the JSON results of several tests side by side
    Report(suite::ReportArgs),
}

#[derive(clap::Args)]
pub(crate) struct Connection {
    /// The model to ask for [default: the one that a workload's line names, or the first that is listed]
    #[arg(long)]
    model: Option<String>,
    /// The API key
    #[arg(long, env = "CONFORMANCE_KEY", hide_env_values = true)]
    key: Option<String>,
    /// Fields to add to each chat request, as a JSON object
    #[arg(long, value_name = "JSON", value_parser = |text: &str| serde_json::from_str::<Map<String, Value>>(text))]
    extra: Option<Map<String, Value>>,
    /// How long one request may take
    #[arg(long, value_name = "SECONDS", default_value_t = 120.0, value_parser = positive)]
    timeout: f64,
}

/// What differs for the second of two servers.
#[derive(clap::Args)]
pub(crate) struct Second {
    /// The second server's name for the model [default: as for the first]
    #[arg(long)]
    new_model: Option<String>,
    /// The second server's key; give '' for none [default: as for the first]
    #[arg(long, env = "CONFORMANCE_NEW_KEY", hide_env_values = true)]
    new_key: Option<String>,
}

impl Connection {
    pub(crate) fn server(&self, root: &Root) -> anyhow::Result<Server> {
        Ok(Server {
            root: root.clone(),
            model: self.model.clone(),
            key: key(self.key.as_deref())?,
            other_key: None,
            extra: self.extra.clone().unwrap_or_default(),
            timeout: Duration::from_secs_f64(self.timeout),
        })
    }

    pub(crate) fn second(&self, root: &Root, second: &Second) -> anyhow::Result<Server> {
        let model = second.new_model.clone().or(self.model.clone());
        Ok(Server {
            model,
            key: key(second.new_key.as_deref().or(self.key.as_deref()))?,
            ..self.server(root)?
        })
    }
}

/// Checked here and not by clap, whose message would repeat the key.
pub(crate) fn key(given: Option<&str>) -> anyhow::Result<Option<String>> {
    let key = given.map(str::trim).filter(|key| !key.is_empty());
    ensure!(key.is_none_or(|key| !key.contains(char::is_control)), "a key must not hold a control character");
    Ok(key.map(str::to_owned))
}

pub(crate) async fn connect(dial: &Dial, server: Server, keep_alive: bool) -> anyhow::Result<Client> {
    Client::connect(dial(&server.root, keep_alive)?, server).await
}

pub(crate) fn positive(text: &str) -> anyhow::Result<f64> {
    text.parse()
        .ok()
        .filter(|number| (0.001..=1e7).contains(number))
        .context("give a number from 0.001 to 10000000")
}

pub(crate) fn within<const LOW: usize, const HIGH: usize>(text: &str) -> anyhow::Result<usize> {
    let number = text.parse().ok().filter(|number| (LOW..=HIGH).contains(number));
    number.with_context(|| format!("give a whole number from {LOW} to {HIGH}"))
}

pub(crate) async fn run(
    args: impl IntoIterator<Item = impl Into<OsString>>,
    dial: &Dial,
    out: &mut dyn Write,
    errors: &mut dyn Write,
) -> u8 {
    let args = ["conformance".into()].into_iter().chain(args.into_iter().map(Into::into));
    let command = match Command::try_parse_from::<_, OsString>(args) {
        Ok(command) => command,
        Err(usage) => {
            let _ = if usage.use_stderr() { write!(errors, "{usage}") } else { write!(out, "{usage}") };
            return usage.exit_code() as u8;
        }
    };
    let terminal = &mut Terminal(out);
    let all_well = match command {
        Command::Test(args) => suite::test(args, dial, terminal).await,
        Command::Diff(args) => diff::run(args, dial, terminal).await,
        Command::Bench(args) => bench::run(args, dial, terminal).await,
        Command::Report(args) => suite::report(args, terminal),
    };
    all_well.map_or_else(|error| give_up(&error, errors), |well| u8::from(!well))
}

pub(crate) fn give_up(error: &anyhow::Error, errors: &mut dyn Write) -> u8 {
    let _ = writeln!(errors, "error: {}", plain(&format!("{error:#}")));
    2
}
