//! The settings of the drivers that speak HTTP.

use std::collections::BTreeMap;
use std::num::{NonZeroU32, NonZeroUsize};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, ensure};
use roundhouse_remote::{Dialect, RENAMABLE, Remote, Settings, Upstream, UpstreamOptions, Url};
use serde::de::Error;
use serde::{Deserialize, Deserializer};

use super::{seconds, with_deadlines};
use crate::config::Text;
use crate::routing::{Opener, PoolSettings};

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RemoteSettings {
    #[serde(deserialize_with = "url")]
    url: Url,
    pub model: Option<Text>,
    pub api_key: Option<Text>,
    #[serde(default)]
    headers: BTreeMap<String, Text>,
    ca_file: Option<Text>,
    api_prefix: Option<Text>,
    proxy: Option<bool>,
    #[serde(default, deserialize_with = "fields")]
    fields: Vec<(String, Option<String>)>,
    pub context: Option<NonZeroUsize>,
    images: Option<bool>,
    #[serde(default)]
    adapters: Vec<String>,
    pool: Option<bool>,
    max_concurrent: Option<NonZeroUsize>,
    pub probe_seconds: Option<NonZeroU32>,
    connect_timeout_seconds: Option<NonZeroU32>,
    timeout_seconds: Option<NonZeroU32>,
    first_token_timeout_seconds: Option<NonZeroU32>,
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
    pub fn endpoint(&self, base: &Path) -> Result<Arc<Upstream>> {
        let access = UpstreamOptions {
            key: self.api_key.clone().map(|key| key.0),
            headers: self.headers.iter().map(|(name, value)| (name.clone(), value.0.clone())).collect(),
            ca_file: self.ca_file.as_ref().map(|file| base.join(&file.0)),
            prefix: self.api_prefix.clone().map(|prefix| prefix.0),
            connect_timeout: seconds(self.connect_timeout_seconds, 5),
            use_proxy: self.proxy.unwrap_or(true),
        };
        Upstream::new(self.url.clone(), access)
    }

    pub(super) fn open(self, dialect: &'static Dialect, base: &Path) -> Result<(PoolSettings, Opener)> {
        // A hosted API's addresses are doors to one service.
        let is_service = dialect.is_hosted() && self.url.is_secure();
        let endpoint = self.endpoint(base)?;
        // A proxy resolves the host itself, so no one of its addresses can be chosen.
        let is_pool = self.pool.unwrap_or(!is_service && !endpoint.is_proxied());
        ensure!(
            !(is_pool && endpoint.is_proxied()),
            "`pool` does not work through a proxy; set `proxy = false`, or list the host in NO_PROXY"
        );
        let name = if is_pool { self.url.name() } else { None };
        let pool = PoolSettings {
            name: name.map(|(host, port)| (host.to_owned(), port)),
            max_concurrent: self.max_concurrent.map(NonZeroUsize::get),
            probe_every: seconds(self.probe_seconds, if is_service { 30 } else { 2 }),
            is_local: false,
            device: None,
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
            with_deadlines(Arc::new(Remote::new(dialect, endpoint.clone(), address, settings.clone())), waits)
        };
        Ok((pool, Box::new(open)))
    }
}
