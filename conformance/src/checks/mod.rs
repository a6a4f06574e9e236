//! The checks, a file to a group. Each tests an effect, and none judges what a model knows.

use futures::future::LocalBoxFuture;
use serde::{Deserialize, Serialize};

use crate::probe::{Outcome, Probe};

/// Whether a check is required of a server, or only advice.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Level {
    /// The API's description requires it.
    Required,
    /// Applications rely on it, though the API is silent.
    Advice,
}

/// One behaviour that a server should have, and the function that tests it.
pub(crate) struct Check {
    name: &'static str,
    pub(crate) level: Level,
    /// What a correct server does.
    pub(crate) expected: &'static str,
    pub(crate) run: for<'a> fn(&'a Probe) -> LocalBoxFuture<'a, Outcome>,
}

/// A check runs the function of its name, or the expression given.
macro_rules! check {
    ($level:ident, $name:ident, $expected:literal) => {
        check!($level, $name, $expected, |p| $name(p))
    };
    ($level:ident, $name:ident, $expected:literal, |$probe:ident| $run:expr) => {
        Check {
            name: stringify!($name),
            level: crate::checks::Level::$level,
            expected: $expected,
            run: |$probe| Box::pin($run),
        }
    };
}

/// What every group is written with.
mod prelude {
    pub(super) use std::rc::Rc;

    pub(super) use serde_json::{Value, json};

    pub(super) use super::Check;
    pub(super) use crate::probe::*;
    pub(super) use crate::schema::Nulls::{self, Exact, Loose};
    pub(super) use crate::wire::*;
}

mod anthropic;
mod auth;
mod cancel;
mod chat;
mod choices;
mod completions;
mod context;
mod defaults;
mod embeddings;
mod errors;
mod isolation;
mod length;
mod logprobs;
mod models;
mod ollama;
mod parity;
mod reasoning;
mod responses;
mod roles;
mod sampling;
mod seed;
mod stop;
mod stream;
mod structured;
mod tgi;
mod tools;
mod unicode;
mod usage;

/// Those that may leave a faulty server busy come last.
const GROUPS: &[(&str, &[Check])] = &[
    ("models", models::CHECKS),
    ("chat", chat::CHECKS),
    ("completions", completions::CHECKS),
    ("stream", stream::CHECKS),
    ("parity", parity::CHECKS),
    ("usage", usage::CHECKS),
    ("length", length::CHECKS),
    ("stop", stop::CHECKS),
    ("unicode", unicode::CHECKS),
    ("sampling", sampling::CHECKS),
    ("defaults", defaults::CHECKS),
    ("seed", seed::CHECKS),
    ("n", choices::CHECKS),
    ("logprobs", logprobs::CHECKS),
    ("roles", roles::CHECKS),
    ("reasoning", reasoning::CHECKS),
    ("tools", tools::CHECKS),
    ("structured", structured::CHECKS),
    ("responses", responses::CHECKS),
    ("ollama", ollama::CHECKS),
    ("tgi", tgi::CHECKS),
    ("auth", auth::CHECKS),
    ("errors", errors::CHECKS),
    ("isolation", isolation::CHECKS),
    ("anthropic", anthropic::CHECKS),
    ("embeddings", embeddings::CHECKS),
    ("context", context::CHECKS),
    ("cancel", cancel::CHECKS),
];

/// Every check with its id, `group.name`, in the order in which they run.
pub(crate) fn all() -> impl Iterator<Item = (String, &'static Check)> {
    GROUPS.iter().flat_map(|(group, checks)| {
        checks.iter().map(move |check| (format!("{group}.{}", check.name), check))
    })
}
