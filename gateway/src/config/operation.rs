//! `[tls]` and `[traces]`.

use std::collections::BTreeMap;
use std::str::FromStr;

use anyhow::{Context, Result};
use http::{HeaderMap, HeaderName, HeaderValue};
use serde::Deserialize;

use super::Text;
use super::models::Fraction;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TlsEntry {
    pub certificate: Text,
    pub key: Text,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TracesEntry {
    pub endpoint: Collector,
    pub share: Option<Fraction>,
    pub service_name: Option<Text>,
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
#[derive(Deserialize)]
#[serde(try_from = "Text")]
pub struct Collector(pub reqwest::Url);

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
