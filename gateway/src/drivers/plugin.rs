//! The settings of `driver = "plugin"`, a driver in a shared library.

use std::collections::BTreeMap;
use std::num::{NonZeroU32, NonZeroUsize};
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use roundhouse_plugin::Plugin;
use schemars::JsonSchema;
use serde::Deserialize;

use super::{OpenedBackend, with_deadlines};
use crate::syntax::Text;

#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(description = "A driver in a shared library")]
pub struct PluginSettings {
    /// Its file
    library: Text,
    /// Passed to it as text
    #[serde(default)]
    #[schemars(with = "BTreeMap<String, String>")]
    #[schemars(extend("additionalProperties" = {"type": ["string", "number", "boolean"]}))]
    options: BTreeMap<String, Scalar>,
    /// Sequences on one engine at once; the rest wait in the fair queue
    max_concurrent: Option<NonZeroUsize>,
    /// The longest wait for a first token
    first_token_timeout_seconds: Option<NonZeroU32>,
    /// The longest wait between tokens
    next_token_timeout_seconds: Option<NonZeroU32>,
}

/// A plugin's option, as the text that it gets.
#[derive(Clone, Deserialize)]
#[serde(try_from = "toml::Value")]
struct Scalar(String);

impl TryFrom<toml::Value> for Scalar {
    type Error = String;

    fn try_from(value: toml::Value) -> Result<Self, String> {
        match value {
            toml::Value::String(text) => Text::try_from(text).map(|text| Self(text.0)),
            toml::Value::Array(_) | toml::Value::Table(_) => {
                Err("an option must be a string, a number or a boolean".into())
            }
            other => Ok(Self(other.to_string())),
        }
    }
}

impl PluginSettings {
    /// Checks the library without starting its engine, and returns its name.
    pub(super) fn check(&self, base: &Path) -> Result<String> {
        Plugin::check(&base.join(&self.library.0))?;
        Ok(self.library.0.clone())
    }

    pub(super) fn open(self, base: &Path) -> Result<OpenedBackend> {
        let options = Vec::from_iter(self.options.into_iter().map(|(name, value)| (name, value.0)));
        let plugin = Arc::new(Plugin::open(&base.join(&self.library.0), &options)?);
        let waits = [self.first_token_timeout_seconds, self.next_token_timeout_seconds];
        Ok(OpenedBackend::single(with_deadlines(plugin, waits), self.max_concurrent))
    }
}
