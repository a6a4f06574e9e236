//! `roundhouse.toml`. Every fault in it is reported with its line.

mod models;
#[cfg(test)]
mod tests;
mod validate;
mod values;

use std::collections::BTreeMap;
use std::num::{NonZeroU32, NonZeroUsize};
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};

use roundhouse_policies::Tenant;
use serde::Deserialize;
use toml::Spanned;
use toml::de::{DeTable, DeValue, Deserializer, ValueDeserializer};

pub use self::models::{CanaryEntry, ModelEntry};
pub use self::values::{Address, Text, parsed};
use crate::drivers::{Driver, UnknownEngine};

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub listen: Address,
    pub metrics_listen: Option<Address>,
    pub admin_key: Option<Spanned<Text>>,
    #[serde(deserialize_with = "parsed")]
    pub unknown_fields: Option<UnknownFields>,
    pub max_body_bytes: NonZeroUsize,
    pub max_queued_bytes: NonZeroUsize,
    pub write_timeout_seconds: NonZeroU32,
    pub cors_origins: Vec<Spanned<Text>>,
    /// Each is read by its own driver, after the rest.
    #[serde(deserialize_with = "read_later")]
    pub backends: BTreeMap<String, Driver>,
    pub models: BTreeMap<String, Spanned<ModelEntry>>,
    pub tenants: BTreeMap<String, Spanned<TenantEntry>>,
    /// What relative paths start from.
    #[serde(skip)]
    pub folder: PathBuf,
    /// For `serve URL`, it stands for the backends and the models.
    #[serde(skip)]
    pub engine: Option<UnknownEngine>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            listen: Address::default(),
            metrics_listen: None,
            admin_key: None,
            unknown_fields: None,
            max_body_bytes: const { NonZeroUsize::new(16 << 20).unwrap() },
            max_queued_bytes: const { NonZeroUsize::new(256 << 20).unwrap() },
            write_timeout_seconds: const { NonZeroU32::new(30).unwrap() },
            cors_origins: Vec::new(),
            backends: BTreeMap::new(),
            models: BTreeMap::new(),
            tenants: BTreeMap::new(),
            folder: PathBuf::new(),
            engine: None,
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum UnknownFields {
    Ignore,
    Refuse,
}

impl std::str::FromStr for UnknownFields {
    type Err = &'static str;

    fn from_str(word: &str) -> Result<Self, Self::Err> {
        match word.to_ascii_lowercase().as_str() {
            "ignore" => Ok(Self::Ignore),
            "refuse" => Ok(Self::Refuse),
            _ => Err("`unknown_fields` must be \"ignore\" or \"refuse\""),
        }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TenantEntry {
    keys: Vec<Spanned<Text>>,
    models: Option<Vec<Spanned<String>>>,
    requests_per_minute: Option<NonZeroU32>,
    max_concurrent: Option<NonZeroU32>,
    cache_group: Option<String>,
    weight: Option<NonZeroU32>,
    max_queued: Option<u32>,
    queue_timeout_seconds: Option<NonZeroU32>,
}

/// What is wrong, and at which bytes of the file.
pub struct Fault(Option<Range<usize>>, String);

impl Fault {
    pub fn at<T>(place: &Spanned<T>, message: impl Into<String>) -> Self {
        Self(Some(place.span()), message.into())
    }
}

impl From<toml::de::Error> for Fault {
    /// Without the offending text, which may be a key.
    fn from(error: toml::de::Error) -> Self {
        let message = match error.message().rsplit_once(", expected ") {
            Some((found, expected)) if found.starts_with("invalid type: ") => {
                format!("the value should be {expected}")
            }
            _ => error.message().to_owned(),
        };
        Self(error.span(), message)
    }
}

impl Config {
    pub fn read(path: &Path) -> Result<Self> {
        let text =
            std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
        let config = Self::parse(&text).with_context(|| path.display().to_string())?;
        Ok(Self { folder: path.parent().map(Path::to_owned).unwrap_or_default(), ..config })
    }

    fn parse(text: &str) -> Result<Self> {
        Self::from_toml(text).map_err(|Fault(place, message)| match place {
            Some(place) => anyhow!(
                "line {}: {message}",
                1 + text.bytes().take(place.start).filter(|byte| *byte == b'\n').count()
            ),
            None => anyhow!(message),
        })
    }

    fn from_toml(text: &str) -> Result<Self, Fault> {
        let document = DeTable::parse(text)?;
        let mut config = Self::deserialize(Deserializer::from(document.clone()))?;
        let backends = document.get_ref().get("backends").and_then(|backends| backends.get_ref().as_table());
        for (name, entry) in backends.into_iter().flatten() {
            let mut table = entry.get_ref().as_table().cloned().unwrap_or_default();
            let driver = table
                .remove("driver")
                .ok_or_else(|| Fault::at(name, format!("the backend `{name}` has no `driver`")))?;
            let driver = Spanned::<String>::deserialize(ValueDeserializer::from(driver))?;
            let settings = ValueDeserializer::from(Spanned::new(entry.span(), DeValue::Table(table)));
            config.backends.insert(name.get_ref().to_string(), Driver::from_config(&driver, settings)?);
        }
        config.validate()?;
        Ok(config)
    }

    pub fn tenants(&self) -> Vec<Tenant> {
        let tenant = |(name, entry): (&String, &Spanned<TenantEntry>)| {
            let entry = entry.get_ref();
            Tenant {
                name: name.as_str().into(),
                keys: entry.keys.iter().map(|key| key.get_ref().0.clone()).collect(),
                models: entry
                    .models
                    .as_ref()
                    .map(|models| models.iter().map(|model| model.get_ref().clone()).collect()),
                requests_per_minute: entry.requests_per_minute,
                max_concurrent: entry.max_concurrent,
                cache_group: entry.cache_group.clone(),
                weight: entry.weight,
                max_queued: entry.max_queued,
                queue_timeout_seconds: entry.queue_timeout_seconds,
            }
        };
        self.tenants.iter().map(tenant).collect()
    }
}

fn read_later<'de, D: serde::Deserializer<'de>>(input: D) -> Result<BTreeMap<String, Driver>, D::Error> {
    BTreeMap::<String, toml::Table>::deserialize(input).map(|_| BTreeMap::new())
}
