//! The `url` of a backend, checked once when the config is read.

use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use http::Uri;

/// A server's root. One that ends in `/v1` or `/` means the same. Its query goes with every request.
#[derive(Clone)]
pub struct Url {
    pub(super) root: String,
    pub(super) query: String,
    pub(super) host: String,
    pub(super) port: u16,
    secure: bool,
}

impl std::str::FromStr for Url {
    type Err = anyhow::Error;

    fn from_str(url: &str) -> Result<Self> {
        let shape = "`url` must be a URL that starts with http:// or https://";
        let uri = url.parse::<Uri>().ok().context(shape)?;
        let scheme = uri.scheme_str().map(str::to_ascii_lowercase).filter(|it| it == "http" || it == "https");
        let (scheme, authority) =
            scheme.zip(uri.authority()).filter(|(_, it)| !it.host().is_empty()).context(shape)?;
        ensure!(!authority.as_str().contains('@'), "`url` must have no user name; put a key in `api_key`");
        ensure!(!url.contains('#'), "`url` must have no `#`");
        let path = uri.path().trim_end_matches('/');
        let secure = scheme == "https";
        let has_port = authority.as_str() != authority.host();
        let port = if has_port {
            authority.port_u16().context("the port in `url` must be a number up to 65535")?
        } else if secure {
            443
        } else {
            80
        };
        Ok(Self {
            root: format!("{scheme}://{authority}{}", path.strip_suffix("/v1").unwrap_or(path)),
            query: uri.query().map(|query| format!("?{query}")).unwrap_or_default(),
            host: authority.host().trim_matches(['[', ']']).to_ascii_lowercase(),
            port,
            secure,
        })
    }
}

impl Url {
    /// The host and the port, if the host is a name that could stand for several machines.
    pub fn name(&self) -> Option<(&str, u16)> {
        (self.host != "localhost" && self.host.parse::<IpAddr>().is_err()).then_some((&self.host, self.port))
    }

    /// What stands between the host and the routes: nothing, or a path without a final `/`.
    pub(crate) fn path(&self) -> &str {
        self.root.match_indices('/').nth(2).map_or("", |(start, _)| &self.root[start..])
    }

    /// Whether the host is this machine by its spelling alone. A connection to `0.0.0.0` reaches it too.
    pub(super) fn is_loopback(&self) -> bool {
        match self.host.parse::<IpAddr>() {
            Ok(address) => address.to_canonical().is_loopback() || address.is_unspecified(),
            Err(_) => self.host.trim_end_matches('.').rsplit('.').next() == Some("localhost"),
        }
    }

    /// The host and the port, in a form that means the same engine on every machine.
    pub fn location(&self) -> String {
        let mut host = self.host.clone();
        if self.is_loopback() {
            host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
        }
        format!("{}:{}", host.trim(), self.port)
    }

    pub fn is_secure(&self) -> bool {
        self.secure
    }
}
