//! The settings of the drivers that speak HTTP.

use std::collections::BTreeMap;
use std::num::{NonZeroU32, NonZeroUsize};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, ensure};
use roundhouse_remote::{
    Dialect, RENAMABLE, Remote, Settings, Upstream, UpstreamOptions, Url, known_api_prefix,
};
use roundhouse_router::PoolSettings;
use schemars::JsonSchema;
use serde::de::Error;
use serde::{Deserialize, Deserializer};

use super::{OpenedBackend, seconds, with_deadlines};
use crate::syntax::Text;

#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(description = "An engine over HTTP")]
pub struct RemoteSettings {
    /// The server's root
    #[serde(deserialize_with = "url")]
    #[schemars(with = "String")]
    url: Url,
    /// Its name there
    pub model: Option<Text>,
    /// Sent as a bearer token
    pub api_key: Option<Text>,
    /// Sent with every request
    #[serde(default)]
    headers: BTreeMap<String, Text>,
    /// Certificates in PEM, to trust
    ca_file: Option<Text>,
    /// What stands before /chat/completions
    api_prefix: Option<Text>,
    /// Whether HTTPS_PROXY, HTTP_PROXY, ALL_PROXY and NO_PROXY apply to it
    proxy: Option<bool>,
    /// Renames, adds or switches off a field
    #[serde(default, deserialize_with = "fields")]
    #[schemars(with = "BTreeMap<String, String>")]
    #[schemars(extend("additionalProperties" = {"type": ["string", "boolean"]}))]
    fields: Vec<(String, Option<String>)>,
    /// Lowers the engine's context
    pub context: Option<NonZeroUsize>,
    /// Whether it is sent images
    images: Option<bool>,
    /// More LoRA adapters that it has
    #[serde(default)]
    adapters: Vec<String>,
    /// Whether each address of its host name is an engine
    pool: Option<bool>,
    /// Sequences on one engine at once; the rest wait in the fair queue
    max_concurrent: Option<NonZeroUsize>,
    /// Between health probes
    pub probe_seconds: Option<NonZeroU32>,
    /// The longest wait for a connection
    connect_timeout_seconds: Option<NonZeroU32>,
    /// The default of the two waits for tokens
    timeout_seconds: Option<NonZeroU32>,
    /// The longest wait for a first token
    first_token_timeout_seconds: Option<NonZeroU32>,
    /// The longest wait between tokens
    next_token_timeout_seconds: Option<NonZeroU32>,
}

fn url<'de, D: Deserializer<'de>>(input: D) -> Result<Url, D::Error> {
    Text::deserialize(input)?.0.parse().map_err(Error::custom)
}

fn fields<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<(String, Option<String>)>, D::Error> {
    let field = |(ours, theirs): (String, toml::Value)| match theirs {
        _ if !RENAMABLE.contains(&&*ours) => {
            Err(format!("`fields` has `{ours}`; it takes {}", RENAMABLE.join(", ")))
        }
        toml::Value::String(_) if ours == "stream_options" => {
            Err("in `fields`, `stream_options` must be true or false".into())
        }
        toml::Value::String(theirs) if !theirs.is_empty() => Ok((ours, Some(theirs))),
        toml::Value::Boolean(has) => Ok((ours.clone(), has.then_some(ours))),
        _ => Err(format!("in `fields`, `{ours}` must be the engine's name for it, true or false")),
    };
    toml::Table::deserialize(input)?.into_iter().map(field).collect::<Result<_, _>>().map_err(Error::custom)
}

impl RemoteSettings {
    /// With every default.
    pub fn at(url: Url) -> Self {
        Self {
            url,
            model: None,
            api_key: None,
            headers: BTreeMap::new(),
            ca_file: None,
            api_prefix: None,
            proxy: None,
            fields: vec![],
            context: None,
            images: None,
            adapters: vec![],
            pool: None,
            max_concurrent: None,
            probe_seconds: None,
            connect_timeout_seconds: None,
            timeout_seconds: None,
            first_token_timeout_seconds: None,
            next_token_timeout_seconds: None,
        }
    }

    /// Relative paths start from `base`.
    pub fn upstream(&self, base: &Path) -> Result<Arc<Upstream>> {
        let prefix = self.api_prefix.as_ref().map(|prefix| &*prefix.0).or(known_api_prefix(&self.url));
        let options = UpstreamOptions {
            key: self.api_key.clone().map(|key| key.0),
            headers: self.headers.iter().map(|(name, value)| (name.clone(), value.0.clone())).collect(),
            ca_file: self.ca_file.as_ref().map(|file| base.join(&file.0)),
            prefix: prefix.map(str::to_owned),
            connect_timeout: seconds(self.connect_timeout_seconds, 5),
            use_proxy: self.proxy.unwrap_or(true),
        };
        Upstream::new(self.url.clone(), options)
    }

    pub(super) fn open(self, dialect: &'static Dialect, base: &Path) -> Result<OpenedBackend> {
        // A hosted API's addresses all lead to one service.
        let is_service = dialect.is_hosted() && self.url.is_secure();
        let upstream = self.upstream(base)?;
        // A proxy resolves the host itself, so no one of its addresses can be chosen.
        let is_pool = self.pool.unwrap_or(!is_service && !upstream.is_proxied());
        ensure!(
            !(is_pool && upstream.is_proxied()),
            "`pool` does not work through a proxy; set `proxy = false`, or list the host in NO_PROXY"
        );
        let name = if is_pool { self.url.name() } else { None };
        let pool = PoolSettings {
            host: name.map(|(host, port)| (host.to_owned(), port)),
            max_concurrent: self.max_concurrent.map(NonZeroUsize::get),
            probe_every: seconds(self.probe_seconds, if is_service { 30 } else { 2 }),
            is_local: false,
            is_service,
            location: Some(self.url.location()),
        };
        let waits = [self.first_token_timeout_seconds, self.next_token_timeout_seconds]
            .map(|wait| wait.or(self.timeout_seconds));
        let Self { model, context, images, adapters, fields, .. } = self;
        let settings = Settings {
            model: model.map(|model| model.0),
            context: context.map(NonZeroUsize::get),
            images,
            adapters,
            fields,
        };
        let open = move |address| {
            with_deadlines(Arc::new(Remote::new(dialect, upstream.clone(), address, settings.clone())), waits)
        };
        Ok(OpenedBackend { settings: pool, factory: Box::new(open), device: None })
    }
}
