//! `roundhouse.toml`. Every fault in it is reported with its line.

mod clients;
mod models;
mod tenants;
#[cfg(test)]
mod tests;
mod validate;
mod values;

use std::collections::BTreeMap;
use std::num::{NonZeroU32, NonZeroUsize};
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};

use roundhouse_policies::{LimitsUrl, OnOutage, Price, StoreUrl};
use serde::Deserialize;
use toml::Spanned;
use toml::de::{DeTable, DeValue, Deserializer, ValueDeserializer};

pub use self::clients::{ImageHost, TgiLimits};
pub use self::models::{CanaryEntry, ModelEntry};
use self::tenants::{OidcEntry, TenantEntry};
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
    pub drain_seconds: u32,
    pub cors_origins: Vec<Spanned<Text>>,
    pub image_hosts: Vec<ImageHost>,
    pub tgi: TgiLimits,
    #[serde(deserialize_with = "parsed")]
    pub store: Option<StoreUrl>,
    #[serde(deserialize_with = "parsed")]
    pub limits: Option<LimitsUrl>,
    #[serde(deserialize_with = "parsed")]
    pub on_store_outage: Option<OnOutage>,
    pub usage_retention_days: NonZeroU32,
    anonymous_tenant: Option<Spanned<String>>,
    oidc: Option<Spanned<OidcEntry>>,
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
    /// `None` if it stands for a command line.
    #[serde(skip)]
    pub file: Option<PathBuf>,
    /// What the file says that a reload cannot change.
    #[serde(skip)]
    pub fixed: toml::Table,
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
            drain_seconds: 30,
            cors_origins: Vec::new(),
            image_hosts: Vec::new(),
            tgi: TgiLimits::default(),
            store: None,
            limits: None,
            on_store_outage: None,
            usage_retention_days: const { NonZeroU32::new(90).unwrap() },
            anonymous_tenant: None,
            oidc: None,
            backends: BTreeMap::new(),
            models: BTreeMap::new(),
            tenants: BTreeMap::new(),
            folder: PathBuf::new(),
            engine: None,
            file: None,
            fixed: toml::Table::new(),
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
        let folder = path.parent().map(Path::to_owned).unwrap_or_default();
        Ok(Self { folder, file: Some(path.to_owned()), ..config })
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
        Ok(Self { fixed: fixed_part(document)?, ..config })
    }
}

fn fixed_part(mut document: Spanned<DeTable>) -> Result<toml::Table, Fault> {
    for key in ["tenants", "admin_key", "anonymous_tenant", "oidc"] {
        document.get_mut().remove(key);
    }
    let mut fixed = toml::Table::deserialize(Deserializer::from(document))?;
    let models = fixed.get_mut("models").and_then(toml::Value::as_table_mut);
    for (_, model) in models.into_iter().flatten() {
        model.as_table_mut().map(|model| model.remove("price"));
    }
    Ok(fixed)
}

fn read_later<'de, D: serde::Deserializer<'de>>(input: D) -> Result<BTreeMap<String, Driver>, D::Error> {
    BTreeMap::<String, toml::Table>::deserialize(input).map(|_| BTreeMap::new())
}
