//! `[tls]` and `[traces]`.

use std::collections::BTreeMap;
use std::str::FromStr;

use anyhow::{Context, Result};
use http::{HeaderMap, HeaderName, HeaderValue};
use schemars::JsonSchema;
use serde::Deserialize;

use super::Text;
use super::models::Fraction;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TlsEntry {
    /// The chain, in PEM
    pub certificate: Text,
    /// Its private key, in PEM
    pub key: Text,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TracesEntry {
    /// A collector's OTLP/HTTP address
    pub endpoint: Collector,
    /// Of the requests that have no traceparent
    pub share: Option<Fraction>,
    /// Of the spans' resource
    pub service_name: Option<Text>,
    /// Sent to the collector
    #[serde(default)]
    headers: BTreeMap<String, Text>,
}

impl TracesEntry {
    pub fn header_map(&self) -> Result<HeaderMap> {
        let header = |(name, value): (&String, &Text)| {
            let header = HeaderName::try_from(name).ok().zip(HeaderValue::try_from(&value.0).ok());
            header.with_context(|| format!("`traces`: the header `{name}` is not valid"))
        };
        self.headers.iter().map(header).collect()
    }
}

/// The URL that takes spans, given as that or as its collector's root.
#[derive(Deserialize, JsonSchema)]
#[serde(try_from = "Text")]
pub struct Collector(#[schemars(with = "String")] pub reqwest::Url);

impl FromStr for Collector {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let url = reqwest::Url::parse(text).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        let mut url = url.ok_or("the endpoint must be a URL such as http://127.0.0.1:4318")?;
        url.set_path(&format!(
            "{}/v1/traces",
            url.path().trim_end_matches('/').trim_end_matches("/v1/traces")
        ));
        Ok(Self(url))
    }
}

impl TryFrom<Text> for Collector {
    type Error = &'static str;

    fn try_from(text: Text) -> Result<Self, Self::Error> {
        text.0.parse()
    }
}
