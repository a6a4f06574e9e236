//! Reads which models an engine has, and how busy it is.

use roundhouse_api::{Error, ErrorKind, Load};
use serde::Deserialize;
use serde_json::Value;

use crate::dialect::client::Client;
use crate::dialect::refusal::bad_backend;
use crate::dialect::{Dialect, LoadMetrics};

/// One entry in an engine's list of models.
#[derive(Clone, Default, PartialEq)]
pub struct ModelCard {
    pub name: String,
    /// For a LoRA adapter, its model.
    pub base: Option<String>,
    pub(crate) context: Option<usize>,
    pub(crate) vocabulary: Option<usize>,
    /// Changes whenever the model does, where the engine has such a thing.
    pub(crate) version: Option<String>,
}

impl ModelCard {
    pub fn is_called(&self, name: &str) -> bool {
        // Ollama adds the tag, and ignores letter case.
        self.name == name
            || self.name.strip_suffix(":latest").is_some_and(|short| short.eq_ignore_ascii_case(name))
    }
}

pub(crate) fn positive(value: &Value) -> Option<usize> {
    usize::deserialize(value).ok().filter(|count| *count > 0)
}

pub(crate) fn no_model() -> Error {
    Error::new(ErrorKind::Unavailable, "the engine has no model yet")
}

/// The card of the model that the operator `named`, or of the only one.
pub(crate) fn choose<'a>(
    dialect: &Dialect,
    cards: &'a [ModelCard],
    named: Option<&str>,
) -> Result<&'a ModelCard, Error> {
    let mut bases = cards.iter().filter(|card| card.base.is_none());
    let first = bases.next().ok_or_else(no_model)?;
    let second = bases.next();
    match named {
        Some(name) => cards.iter().find(|card| card.is_called(name)).ok_or_else(|| {
            Error::new(ErrorKind::Unavailable, "the engine does not list the backend's `model`")
        }),
        None if second.is_none() || dialect.one_model => Ok(first),
        None => Err(bad_backend("the engine has several models; name one in the backend's `model`")),
    }
}

/// `None` if the engine was started without its metrics.
pub(crate) async fn load(client: &Client, load_metrics: &LoadMetrics) -> Option<Load> {
    let text = client.fetch(load_metrics.path, None).await.ok()?;
    let text = String::from_utf8_lossy(&text);
    let sum = |name: &str| {
        let series = text
            .lines()
            .filter_map(|line| line.strip_prefix(name).filter(|rest| rest.starts_with(['{', ' '])));
        let values =
            series.filter_map(|rest| rest.rsplit('}').next()?.split_whitespace().next()?.parse::<f64>().ok());
        values.reduce(|sum, value| sum + value).map(|sum| sum.clamp(0.0, 1e9) as usize)
    };
    Some(Load {
        running: sum(load_metrics.running)?,
        waiting: sum(load_metrics.waiting).unwrap_or(0),
        ..Load::default()
    })
}
