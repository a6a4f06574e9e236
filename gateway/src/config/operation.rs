//! `[tls]`, `[traces]` and `[alerts]`.

use std::collections::BTreeMap;
use std::str::FromStr;

use anyhow::{Context, Result};
use http::{HeaderMap, HeaderName, HeaderValue};
use roundhouse_policies::AlertSettings;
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

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AlertsEntry {
    /// A URL that is posted JSON, such as Slack's incoming webhook
    webhook: Webhook,
    /// Whether end users' budgets raise alerts too
    #[serde(default)]
    end_users: bool,
}

impl AlertsEntry {
    pub fn settings(&self) -> AlertSettings {
        AlertSettings { webhook: self.webhook.0.clone(), end_users: self.end_users }
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(try_from = "Text")]
struct Webhook(String);

impl TryFrom<Text> for Webhook {
    type Error = &'static str;

    fn try_from(text: Text) -> Result<Self, Self::Error> {
        http_url(&text.0).map(|_| Self(text.0)).ok_or("the webhook must be an http:// or https:// URL")
    }
}

fn http_url(text: &str) -> Option<reqwest::Url> {
    reqwest::Url::parse(text).ok().filter(|url| ["http", "https"].contains(&url.scheme()))
}

/// The URL that takes spans, given as that or as its collector's root.
#[derive(Deserialize, JsonSchema)]
#[serde(try_from = "Text")]
pub struct Collector(#[schemars(with = "String")] pub reqwest::Url);

impl FromStr for Collector {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut url = http_url(text).ok_or("the endpoint must be a URL such as http://127.0.0.1:4318")?;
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
