//! Which engine this is, which models it has, and how busy it is.

use std::sync::Arc;

use roundhouse_api::{Error, ErrorKind, Load};
use serde::Deserialize;
use serde_json::Value;

use crate::client::Client;
use crate::dialect::{Gauges, Sign};
use crate::engines::ROUNDHOUSE;
use crate::refusal::{bad_backend, refusal};
use crate::{DIALECTS, Dialect, Endpoint};

/// A name that an engine answers to.
#[derive(Clone, Default, PartialEq)]
pub struct Card {
    pub name: String,
    /// For a LoRA adapter, its model.
    pub base: Option<String>,
    pub(crate) context: Option<usize>,
    pub(crate) vocabulary: Option<usize>,
    /// Changes whenever the model does, where the engine has such a thing.
    pub(crate) version: Option<String>,
}

impl Card {
    pub fn is_called(&self, name: &str) -> bool {
        // Ollama adds the tag, and ignores letter case.
        self.name == name
            || self.name.strip_suffix(":latest").is_some_and(|short| short.eq_ignore_ascii_case(name))
    }
}

pub(crate) fn positive(value: &Value) -> Option<usize> {
    usize::deserialize(value).ok().filter(|count| *count > 0)
}

/// The engine at `endpoint`, unless `known`, and its models. An error of the kind `BadBackend` will not pass by waiting.
pub async fn recognise(
    endpoint: Arc<Endpoint>,
    known: Option<&'static Dialect>,
) -> Result<(&'static Dialect, Vec<Card>), Error> {
    for dialect in known.map_or_else(|| [&[&ROUNDHOUSE][..], &DIALECTS].concat(), |known| vec![known]) {
        let (client, Sign(path, place, expected)) =
            (Client::new(endpoint.clone(), dialect, None), &dialect.sign);
        if known.is_none() {
            // A connection that a proxy takes and drops is an engine that is not up yet.
            let (status, body) = client
                .exchange(path, None)
                .await
                .map_err(|error| Error { kind: ErrorKind::Unavailable, ..error })?;
            match status.as_u16() {
                502..=504 => {
                    return Err(Error::new(ErrorKind::Unavailable, format!("the engine answers {status}")));
                }
                401 | 403 if dialect.is_hosted() && expected.is_none() => {
                    return Err(refusal(&client, Some(401), &body));
                }
                _ => {}
            }
            let body: Value = serde_json::from_slice(&body).unwrap_or_default();
            let found = body.pointer(place).filter(|_| status.is_success());
            if !found.is_some_and(|found| expected.is_none_or(|expected| found == expected)) {
                continue;
            }
        }
        let cards = (dialect.list)(&client).await?;
        return if cards.is_empty() { Err(no_model()) } else { Ok((dialect, cards)) };
    }
    Err(bad_backend("it is no engine that Roundhouse knows, and has no /v1/models"))
}

fn no_model() -> Error {
    Error::new(ErrorKind::Unavailable, "the engine has no model yet")
}

/// The card of the model that the operator `named`, or of the only one.
pub(crate) fn choose<'a>(
    dialect: &Dialect,
    cards: &'a [Card],
    named: Option<&str>,
) -> Result<&'a Card, Error> {
    let mut bases = cards.iter().filter(|card| card.base.is_none());
    let (first, second) = (bases.next().ok_or_else(no_model)?, bases.next());
    match named {
        Some(name) => cards.iter().find(|card| card.is_called(name)).ok_or_else(|| {
            Error::new(ErrorKind::Unavailable, "the engine does not list the backend's `model`")
        }),
        None if second.is_none() || dialect.one_model => Ok(first),
        None => Err(bad_backend("the engine has several models; name one in the backend's `model`")),
    }
}

/// `None` if the engine was started without its metrics.
pub(crate) async fn load(client: &Client, gauges: &Gauges) -> Option<Load> {
    let text = client.ask(gauges.path, None).await.ok()?;
    let text = String::from_utf8_lossy(&text);
    let sum = |name: &str| {
        let series = text
            .lines()
            .filter_map(|line| line.strip_prefix(name).filter(|rest| rest.starts_with(['{', ' '])));
        let values =
            series.filter_map(|rest| rest.rsplit('}').next()?.split_whitespace().next()?.parse::<f64>().ok());
        values.reduce(|sum, value| sum + value).map(|sum| sum.clamp(0.0, 1e9) as usize)
    };
    Some(Load { running: sum(gauges.running)?, waiting: sum(gauges.waiting).unwrap_or(0), ..Load::default() })
}
