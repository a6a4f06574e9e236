//! The arguments that several commands share: how to reach a server, and parsers for numbers.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use serde_json::{Map, Value};

use crate::wire::{Client, Root, Server, Transport};

/// Opens the way to a server, with or without keeping connections alive.
pub(crate) type Connector = dyn Fn(&Root, bool) -> anyhow::Result<Arc<dyn Transport>>;

/// The flags that say which model to call, with which key and timeout.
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
pub(crate) struct SecondServer {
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

    pub(crate) fn second(&self, root: &Root, second: &SecondServer) -> anyhow::Result<Server> {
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

pub(crate) async fn connect(
    connector: &Connector,
    server: Server,
    keep_alive: bool,
) -> anyhow::Result<Client> {
    Client::connect(connector(&server.root, keep_alive)?, server).await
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
