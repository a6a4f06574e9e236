//! Chooses the proxy for a server from `HTTPS_PROXY`, `HTTP_PROXY`, `ALL_PROXY` and `NO_PROXY`.
//!
//! reqwest could read those itself, but it would proxy loopback too, and would not tell which proxy it chose.

use anyhow::{Context, Result};
use http::Uri;
use hyper_util::client::proxy::matcher::Matcher;

use super::Url;

/// The proxy that requests to one server go through.
pub(super) struct Proxy {
    /// The proxy's URL without its credentials, and so safe to log.
    pub(super) address: Uri,
    pub(super) settings: reqwest::Proxy,
}

impl Proxy {
    /// `None` if the server is to be reached directly.
    pub(super) fn for_url(url: &Url, rules: &Matcher) -> Result<Option<Self>> {
        // To a proxy, a loopback address would mean the proxy's own machine.
        if url.is_loopback() {
            return Ok(None);
        }
        let Some(chosen) = rules.intercept(&url.root.parse()?) else { return Ok(None) };
        let address = chosen.uri().clone();
        let mut settings = reqwest::Proxy::all(address.to_string()).ok().context(
            "the proxy that the environment names is not a valid URL; correct it, or set `proxy = false`",
        )?;
        if let Some(header) = chosen.basic_auth() {
            settings = settings.custom_http_auth(header.clone());
        }
        if let Some((user, password)) = chosen.raw_auth() {
            settings = settings.basic_auth(user, password);
        }
        Ok(Some(Self { address, settings }))
    }
}
