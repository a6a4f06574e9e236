//! Describes an engine's API as data, and has the one writer and one reader that follow such a description. A
//! setting that has no name in the description is refused, so none can be dropped unnoticed.

pub(crate) mod body;
pub(crate) mod client;
pub(crate) mod encode;
pub(crate) mod enforcement;
mod framing;
pub(crate) mod grammar;
pub(crate) mod hosts;
mod ids;
pub(crate) mod lines;
pub(crate) mod llama_schema;
pub(crate) mod message;
pub(crate) mod probe;
pub(crate) mod refusal;
pub(crate) mod repeats;
pub(crate) mod stream;

use futures::future::BoxFuture;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use roundhouse_api::{Capabilities, Constraint, EngineDefaults, Error, Generation, Level, Message};
use serde_json::Value;

use crate::dialect::client::Client;
use crate::dialect::encode::{Embedder, Reranker};
use crate::dialect::hosts::Host;
use crate::dialect::probe::ModelCard;
use crate::dialect::stream::{Chunk, StreamState};

/// The future that a dialect's own request to its engine returns.
pub(crate) type Answer<'a, T> = BoxFuture<'a, Result<T, Error>>;

/// All that is particular to one kind of engine: its routes, its field names, and how to ask it about itself.
pub struct Dialect {
    /// The config's `driver`.
    pub name: &'static str,
    /// What messages call it.
    pub title: &'static str,
    pub(crate) fingerprint: Fingerprint,
    /// How to generate at each level that the engine offers, the best first.
    pub(crate) routes: &'static [RouteSpec],
    /// A route that fails when the engine cannot generate.
    pub(crate) health: Option<&'static str>,
    pub(crate) list: fn(&Client) -> Answer<Vec<ModelCard>>,
    /// Whether all that it lists is one model, under several names or with adapters.
    pub one_model: bool,
    /// Whether a request must give one of those names.
    pub(crate) checks_names: bool,
    /// Adds what its list of models does not say.
    pub(crate) describe: for<'a> fn(&'a Client, &'a mut Capabilities) -> Answer<'a, ()>,
    pub(crate) load_metrics: Option<LoadMetrics>,
    pub(crate) busy_is_503: bool,
    /// Whether a connection that it offers to keep alive can be used again.
    pub(crate) keeps_connections: bool,
    pub(crate) reports_every_id: bool,
    /// For an engine that can be started so that it takes a grammar and ignores it: how to start it instead.
    pub(crate) grammar_advice: Option<&'static str>,
    pub(crate) embedder: Option<Embedder>,
    pub(crate) reranker: Option<Reranker>,
    pub(crate) engine_defaults:
        for<'a> fn(&'a Client, &'a Capabilities, Value) -> BoxFuture<'a, EngineDefaults>,
}

impl Dialect {
    pub fn offers(&self, level: Level) -> bool {
        self.routes.iter().any(|route| route.level == level)
    }

    /// Whether it may well be somebody else's service, which applies its own template.
    pub fn is_hosted(&self) -> bool {
        self.routes[0].level == Level::Chat
    }
}

/// A request whose reply tells this kind of engine from the others.
pub(crate) struct Fingerprint {
    pub(crate) path: &'static str,
    /// A JSON pointer into the reply.
    pub(crate) pointer: &'static str,
    /// The string that must be there. With `None`, any value will do.
    pub(crate) expected: Option<&'static str>,
}

/// The Prometheus series that tell how many requests an engine is running and queueing.
pub(crate) struct LoadMetrics {
    pub(crate) path: &'static str,
    pub(crate) running: &'static str,
    pub(crate) waiting: &'static str,
}

/// How to ask an engine to generate at one level, and how to read its reply.
pub(crate) struct RouteSpec {
    pub(crate) level: Level,
    /// `{model}` stands for the model's name.
    pub(crate) path: &'static str,
    /// The settings that the route honours, separated by spaces. Each is `name`, or `name=theirs` if the
    /// engine calls it something else, or `name=` if it needs no field. A job that wants any other is
    /// refused.
    pub(crate) fields: &'static [&'static str],
    /// Like `fields`, for the settings that go into the object named `nest`. Forwarded fields go there too.
    pub(crate) nested: &'static str,
    pub(crate) nest: &'static str,
    /// The highest value or the longest list that it takes.
    pub(crate) limits: &'static [(&'static str, f64)],
    /// Whether its events have ids.
    pub(crate) ids: bool,
    /// Returns the fields that make the engine enforce a grammar, or `None` if it cannot.
    pub(crate) grammar: fn(&Constraint) -> Option<Value>,
    /// Writes one message of a conversation.
    pub(crate) message: fn(&Message, &FieldNames) -> Value,
    /// Adds what every request has, and what renaming cannot say.
    pub(crate) finish: fn(&Generation, &mut Value),
    pub(crate) read: fn(&[u8], &Generation, &mut StreamState) -> Result<Chunk, Error>,
}

/// The engine's name for each setting on one route, with the operator's renamings applied.
pub(crate) struct FieldNames {
    pub(crate) route: &'static RouteSpec,
    /// Our name, the engine's, and whether that is nested. The first entry for a name counts.
    table: Vec<(String, String, bool)>,
    switched_off: Vec<String>,
    pub(crate) host: Option<&'static Host>,
}

impl FieldNames {
    /// The operator's names come before the host's, and those before the route's. `None` is a field that the
    /// engine lacks.
    pub(crate) fn new(
        route: &'static RouteSpec,
        host: Option<&'static Host>,
        operators: &[(String, Option<String>)],
    ) -> Self {
        let mut renamed = operators.to_vec();
        for (ours, theirs) in host.iter().flat_map(|host| host.fields) {
            if operators.iter().all(|(name, _)| name != ours) {
                renamed.push((ours.to_string(), theirs.map(str::to_owned)));
            }
        }
        let pairs = |list: &'static str| {
            list.split_whitespace().map(|pair| pair.split_once('=').unwrap_or((pair, pair)))
        };
        let top = || route.fields.iter().flat_map(|list| pairs(list));
        let own = top().map(|pair| (pair, false)).chain(pairs(route.nested).map(|pair| (pair, true)));
        let own = own.filter(|((ours, _), _)| renamed.iter().all(|(name, _)| name != ours));
        let given = renamed.iter().filter_map(|(ours, theirs)| {
            let is_nested = !route.nest.is_empty() && top().all(|(name, _)| name != ours);
            Some((ours.clone(), theirs.clone()?, is_nested))
        });
        let own = own.map(|((ours, theirs), is_nested)| (ours.into(), theirs.into(), is_nested));
        let switched_off =
            renamed.iter().filter(|(_, theirs)| theirs.is_none()).map(|(ours, _)| ours.clone());
        Self { route, table: given.chain(own).collect(), switched_off: switched_off.collect(), host }
    }

    /// For a field that a route's `finish` adds, and that is therefore not in its table.
    pub(crate) fn is_switched_off(&self, name: &str) -> bool {
        self.switched_off.iter().any(|other| other == name)
    }

    /// The engine's name for a setting, and whether that is nested.
    pub(crate) fn get(&self, name: &str) -> Option<(&str, bool)> {
        self.table
            .iter()
            .find(|(ours, ..)| ours == name)
            .map(|(_, theirs, is_nested)| (&**theirs, *is_nested))
    }
}

/// Puts the model's name, percent-encoded, in place of `{model}` in a route's path.
pub(crate) fn with_model(path: &str, model: &str) -> String {
    const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
    match path.split_once("{model}") {
        Some((before, after)) => format!("{before}{}{after}", utf8_percent_encode(model, RESERVED)),
        None => path.into(),
    }
}
