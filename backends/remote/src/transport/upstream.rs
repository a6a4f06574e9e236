//! Where an engine is, and what it takes to be let in.

use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use http::header::{AUTHORIZATION, CONTENT_LENGTH, CONTENT_TYPE, TRANSFER_ENCODING};
use http::{HeaderMap, HeaderName, HeaderValue, Uri};
use hyper_rustls::ConfigBuilderExt;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, RootCertStore};

/// Shorter values are no secrets, and hiding them would garble messages.
const SHORTEST_SECRET: usize = 6;

/// A server's root. One that ends in `/v1` or `/` means the same. Its query goes with every request.
#[derive(Clone)]
pub struct Url {
    root: String,
    query: String,
    host: String,
    port: u16,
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
        let (path, secure) = (uri.path().trim_end_matches('/'), scheme == "https");
        let usual = (authority.as_str() == authority.host()).then_some(if secure { 443 } else { 80 });
        Ok(Self {
            root: format!("{scheme}://{authority}{}", path.strip_suffix("/v1").unwrap_or(path)),
            query: uri.query().map(|query| format!("?{query}")).unwrap_or_default(),
            host: authority.host().trim_matches(['[', ']']).to_ascii_lowercase(),
            port: authority.port_u16().or(usual).context("the port in `url` must be a number up to 65535")?,
            secure,
        })
    }
}

impl Url {
    /// The host and the port, if the host is a name that could stand for several machines.
    pub fn name(&self) -> Option<(&str, u16)> {
        (self.host != "localhost" && self.host.parse::<IpAddr>().is_err()).then_some((&self.host, self.port))
    }

    pub fn is_secure(&self) -> bool {
        self.secure
    }
}

#[derive(Default)]
pub struct UpstreamOptions {
    pub key: Option<String>,
    pub headers: Vec<(String, String)>,
    /// Certificates in PEM, trusted instead of the system's.
    pub ca_file: Option<PathBuf>,
    /// What stands for `/v1` in OpenAI's paths.
    pub prefix: Option<String>,
    pub connect_timeout: Duration,
}

/// All that the engines behind one URL share.
pub struct Upstream {
    url: Url,
    prefix: Option<String>,
    pub(crate) headers: HeaderMap,
    pub(crate) tls: ClientConfig,
    pub(crate) connect_timeout: Duration,
    secrets: Vec<String>,
}

impl Upstream {
    pub fn new(url: Url, options: UpstreamOptions) -> Result<Arc<Self>> {
        let mut headers =
            HeaderMap::from_iter([(CONTENT_TYPE, HeaderValue::from_static("application/json"))]);
        let mut add = |name: HeaderName, value: &str, setting: &str| {
            ensure!(
                !headers.contains_key(&name) && ![CONTENT_LENGTH, TRANSFER_ENCODING].contains(&name),
                "the header `{name}` is already set"
            );
            let mut value = HeaderValue::try_from(value)
                .with_context(|| format!("`{setting}` has a character that a header cannot carry"))?;
            value.set_sensitive(true);
            headers.insert(name, value);
            Ok(())
        };
        if let Some(key) = &options.key {
            add(AUTHORIZATION, &format!("Bearer {key}"), "api_key")?;
        }
        for (name, value) in &options.headers {
            add(name.parse().with_context(|| format!("`{name}` is not a header's name"))?, value, name)?;
        }

        let values = options.headers.iter().flat_map(|(_, value)| value.split(' '));
        let queried =
            url.query.split(['?', '&']).map(|pair| pair.split_once('=').map_or(pair, |(_, value)| value));
        let secrets = options.key.as_deref().into_iter().chain(values).chain(queried).chain([&*url.host]);
        let secrets = secrets.filter(|secret| secret.len() >= SHORTEST_SECRET).map(str::to_owned).collect();
        let prefix = options
            .prefix
            .as_ref()
            .map(|prefix| format!("/{}", prefix.trim_matches('/')).trim_end_matches('/').to_owned());
        let upstream = Self {
            tls: tls(&url, &options)?,
            url,
            prefix,
            headers,
            secrets,
            connect_timeout: options.connect_timeout,
        };
        ensure!(
            upstream.url_for("/v1/models").parse::<Uri>().is_ok(),
            "`api_prefix` must be a path, such as /v1"
        );
        Ok(Arc::new(upstream))
    }

    pub(crate) fn url_for(&self, path: &str) -> String {
        let (prefix, path) = self.prefix.as_deref().zip(path.strip_prefix("/v1")).unwrap_or(("", path));
        format!("{}{prefix}{path}{}", self.url.root, self.url.query)
    }

    /// An engine's words, fit to show a caller: engines quote the keys and URLs that they refuse.
    pub(crate) fn redact(&self, words: &str) -> String {
        let words = self.secrets.iter().fold(words.to_owned(), |words, secret| words.replace(secret, "***"));
        words.chars().take(500).map(|c| if c.is_control() { ' ' } else { c }).collect()
    }
}

fn tls(url: &Url, options: &UpstreamOptions) -> Result<ClientConfig> {
    let provider = rustls::crypto::aws_lc_rs::default_provider();
    let builder =
        ClientConfig::builder_with_provider(provider.into()).with_safe_default_protocol_versions()?;
    let mut roots = RootCertStore::empty();
    let builder = match &options.ca_file {
        Some(path) => {
            ensure!(url.secure, "`ca_file` needs a `url` that starts with https://");
            let unreadable = || format!("cannot read the certificates in {}", path.display());
            let pem = std::fs::read_to_string(path).with_context(unreadable)?;
            for certificate in CertificateDer::pem_slice_iter(pem.trim_start_matches('\u{feff}').as_bytes()) {
                roots.add(certificate.with_context(unreadable)?).with_context(unreadable)?;
            }
            ensure!(!roots.is_empty(), "{} has no certificate in PEM", path.display());
            builder.with_root_certificates(roots)
        }
        None if url.secure => builder.with_native_roots().context("cannot load the system's certificates")?,
        // A machine that only talks plain HTTP need have no certificates.
        None => builder.with_root_certificates(roots),
    };
    Ok(builder.with_no_client_auth())
}
