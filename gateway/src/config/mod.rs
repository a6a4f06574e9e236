//! `roundhouse.toml`. Every fault in it is reported with its line.

mod changes;
mod clients;
mod discovery;
mod keys;
mod models;
mod oidc;
mod operation;
mod rules;
mod schema;
mod server;
mod stored_tenant;
mod tenants;
#[cfg(all(test, feature = "native"))]
mod tests;
mod validate;

use std::collections::{BTreeMap, HashMap};
use std::num::{NonZeroU32, NonZeroUsize};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use roundhouse_policies::{LimitsUrl, OnOutage, Price, StoreUrl};
use schemars::JsonSchema;
use serde::Deserialize;
use toml::Spanned;
use toml::de::{DeTable, DeValue, Deserializer, ValueDeserializer};

pub use self::changes::Digests;
use self::clients::{ImageHostEntry, TgiEntry};
pub use self::discovery::{UnknownEngine, UrlFlags};
use self::keys::AdminKeys;
pub use self::models::ModelEntry;
use self::oidc::OidcEntry;
use self::operation::AlertsEntry;
pub use self::operation::{TlsEntry, TracesEntry};
pub use self::schema::schema;
pub use self::stored_tenant::read_stored_tenant;
use self::tenants::TenantEntry;
use crate::drivers::Driver;
use crate::syntax::{self, Address, ConfigError, Text, parsed};

/// A config file, or the command line that stands for one.
#[derive(Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(description = "roundhouse.toml", extend("required" = ["backends", "models"]))]
pub struct Config {
    /// An address and a port
    pub listen: Address,
    /// Serves /metrics and /health without a key
    pub metrics_listen: Option<Address>,
    /// Serves HTTPS, with HTTP/2
    pub tls: Option<TlsEntry>,
    /// Takes HTTP/2 without TLS
    pub h2c: bool,
    /// Sends OpenTelemetry spans
    pub traces: Option<TracesEntry>,
    /// Tells a webhook of budgets and outages
    alerts: Option<AlertsEntry>,
    /// A file of what is done through the admin API
    pub audit_log: Option<Text>,
    /// Opens the admin API and the dashboard; a list while one key replaces another
    #[schemars(with = "Option<AdminKeys>")]
    admin_key: Option<Spanned<AdminKeys>>,
    /// In requests
    #[serde(deserialize_with = "parsed")]
    #[schemars(with = "Option<String>", extend("examples" = ["ignore", "refuse"]))]
    pub unknown_fields: Option<UnknownFields>,
    /// Of one request
    pub max_body_bytes: NonZeroUsize,
    /// Of all requests that wait
    pub max_queued_bytes: NonZeroUsize,
    /// The memory that one tenant's large open requests may hold
    pub max_tenant_bytes: NonZeroUsize,
    /// Cuts off a client that does not read
    pub write_timeout_seconds: NonZeroU32,
    /// How long SIGTERM waits for open requests
    pub drain_seconds: u32,
    /// Origins that may call from a browser
    #[schemars(with = "Vec<String>")]
    pub cors_origins: Vec<Spanned<Text>>,
    /// Hosts whose URLs are passed on as images
    pub image_hosts: Vec<ImageHostEntry>,
    /// TGI's limits
    pub tgi: TgiEntry,
    /// For keys and usage: sqlite://PATH or postgres://...
    #[serde(deserialize_with = "parsed")]
    #[schemars(with = "Option<String>")]
    pub store: Option<StoreUrl>,
    /// For several replicas: redis://...
    #[serde(deserialize_with = "parsed")]
    #[schemars(with = "Option<String>")]
    pub limits: Option<LimitsUrl>,
    /// What requests get meanwhile
    #[serde(deserialize_with = "parsed")]
    #[schemars(with = "Option<String>", extend("examples" = ["serve", "refuse"]))]
    pub on_store_outage: Option<OnOutage>,
    /// How long single requests are kept
    pub usage_retention_days: NonZeroU32,
    /// The tenant of callers without a key
    #[schemars(with = "Option<String>")]
    anonymous_tenant: Option<Spanned<String>>,
    /// Takes an issuer's tokens as keys, and signs people in
    #[schemars(with = "Option<OidcEntry>")]
    oidc: Option<Spanned<OidcEntry>>,
    /// Engines, by name
    // Each is read by its own driver, after the rest.
    #[serde(deserialize_with = "read_later")]
    pub backends: BTreeMap<String, Driver>,
    /// Models, by name
    #[schemars(with = "BTreeMap<String, ModelEntry>")]
    pub models: BTreeMap<String, Spanned<ModelEntry>>,
    /// Tenants, by name
    #[schemars(with = "BTreeMap<String, TenantEntry>")]
    pub tenants: BTreeMap<String, Spanned<TenantEntry>>,
    /// The `price` of each backend that has one. It is no setting of its driver.
    #[serde(skip)]
    backend_prices: HashMap<String, Price>,
    /// What relative paths start from.
    #[serde(skip)]
    pub folder: PathBuf,
    /// For `serve URL`, it stands for the backends and the models.
    #[serde(skip)]
    pub engine: Option<UnknownEngine>,
    /// `None` if it stands for a command line.
    #[serde(skip)]
    pub file: Option<PathBuf>,
    /// The file without its tenants and prices, by which a reload tells what has changed.
    #[serde(skip)]
    pub written: toml::Table,
    #[serde(skip)]
    pub digests: Digests,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            listen: Address::default(),
            metrics_listen: None,
            tls: None,
            h2c: false,
            traces: None,
            alerts: None,
            backend_prices: HashMap::new(),
            audit_log: None,
            admin_key: None,
            unknown_fields: None,
            max_body_bytes: const { NonZeroUsize::new(16 << 20).unwrap() },
            max_tenant_bytes: const { NonZeroUsize::new(256 << 20).unwrap() },
            max_queued_bytes: const { NonZeroUsize::new(256 << 20).unwrap() },
            write_timeout_seconds: const { NonZeroU32::new(30).unwrap() },
            drain_seconds: 30,
            cors_origins: Vec::new(),
            image_hosts: Vec::new(),
            tgi: TgiEntry::default(),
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
            written: toml::Table::new(),
            digests: Digests::default(),
        }
    }
}

/// What becomes of a request that has a field which the gateway does not know.
#[derive(Clone, Copy, PartialEq, strum::EnumString)]
#[strum(serialize_all = "kebab-case", ascii_case_insensitive)]
#[strum(parse_err_ty = String, parse_err_fn = UnknownFields::unknown_name)]
pub enum UnknownFields {
    Ignore,
    Refuse,
}

impl UnknownFields {
    fn unknown_name(_: &str) -> String {
        "`unknown_fields` must be \"ignore\" or \"refuse\"".into()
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
        syntax::read_or_list(text, Self::from_toml)
    }

    fn from_toml(document: &Spanned<DeTable>) -> Result<Self, ConfigError> {
        let mut config = Self::deserialize(Deserializer::from(document.clone()))?;
        let backends = document.get_ref().get("backends").and_then(|backends| backends.get_ref().as_table());
        for (name, entry) in backends.into_iter().flatten() {
            let mut table = entry.get_ref().as_table().cloned().unwrap_or_default();
            let driver = table
                .remove("driver")
                .ok_or_else(|| ConfigError::at(name, format!("the backend `{name}` has no `driver`")))?;
            let driver = Spanned::<String>::deserialize(ValueDeserializer::from(driver))?;
            if let Some(price) = table.remove("price") {
                let price = Price::deserialize(ValueDeserializer::from(price))?;
                rules::validate_price(Some(price), name, &format!("the backend `{name}`"))?;
                config.backend_prices.insert(name.get_ref().to_string(), price);
            }
            let settings = ValueDeserializer::from(Spanned::new(entry.span(), DeValue::Table(table)));
            config.backends.insert(name.get_ref().to_string(), Driver::from_config(&driver, settings)?);
        }
        config.validate()?;
        let file = toml::Table::deserialize(Deserializer::from(document.clone()))?;
        Ok(Self { digests: Digests::of(&file), written: without_tenants_and_prices(file), ..config })
    }
}

fn without_tenants_and_prices(mut written: toml::Table) -> toml::Table {
    written.remove("tenants");
    for kind in ["models", "backends"] {
        for (_, entry) in written.get_mut(kind).and_then(toml::Value::as_table_mut).into_iter().flatten() {
            entry.as_table_mut().map(|entry| entry.remove("price"));
        }
    }
    written
}

fn read_later<'de, D: serde::Deserializer<'de>>(input: D) -> Result<BTreeMap<String, Driver>, D::Error> {
    BTreeMap::<String, toml::Table>::deserialize(input).map(|_| BTreeMap::new())
}
