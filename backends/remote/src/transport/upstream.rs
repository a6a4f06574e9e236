//! Where a server is, and what it takes to reach it: headers, certificates and a proxy.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use http::header::{AUTHORIZATION, CONTENT_LENGTH, CONTENT_TYPE, TRANSFER_ENCODING};
use http::{HeaderMap, HeaderName, HeaderValue, Uri};
use hyper_rustls::ConfigBuilderExt;
use hyper_util::client::proxy::matcher::Matcher;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, RootCertStore};

use super::Url;
use super::proxy::Proxy;

/// Shorter values are no secrets, and hiding them would garble messages.
const SHORTEST_SECRET: usize = 6;

/// The operator's settings for reaching a server.
#[derive(Default)]
pub struct UpstreamOptions {
    pub key: Option<String>,
    pub headers: Vec<(String, String)>,
    /// Certificates in PEM, trusted instead of the system's.
    pub ca_file: Option<PathBuf>,
    /// What stands for `/v1` in OpenAI's paths.
    pub prefix: Option<String>,
    pub connect_timeout: Duration,
    /// Whether the environment's proxy variables apply.
    pub use_proxy: bool,
}

/// A server's URL with the checked settings for reaching it. All the engines behind that URL share one.
pub struct Upstream {
    pub(crate) url: Url,
    pub(super) proxy: Option<Proxy>,
    prefix: Option<String>,
    pub(crate) headers: HeaderMap,
    pub(crate) tls: ClientConfig,
    pub(crate) connect_timeout: Duration,
    secrets: Vec<String>,
}

impl Upstream {
    pub fn new(url: Url, options: UpstreamOptions) -> Result<Arc<Self>> {
        Self::with_proxy_rules(url, options, &Matcher::from_env())
    }

    pub(super) fn with_proxy_rules(url: Url, options: UpstreamOptions, rules: &Matcher) -> Result<Arc<Self>> {
        let proxy = if options.use_proxy { Proxy::for_url(&url, rules)? } else { None };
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
            tls: tls(&url, proxy.as_ref(), &options)?,
            proxy,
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
        if let Some(proxy) = &upstream.proxy {
            let Url { host, port, .. } = &upstream.url;
            tracing::info!("requests to {host}:{port} go through the proxy {}", proxy.address);
        }
        Ok(Arc::new(upstream))
    }

    /// Whether requests go through a proxy. If so, it is the proxy that resolves the URL's host.
    pub fn is_proxied(&self) -> bool {
        self.proxy.is_some()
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

fn tls(url: &Url, proxy: Option<&Proxy>, options: &UpstreamOptions) -> Result<ClientConfig> {
    let uses_tls = url.is_secure() || proxy.is_some_and(|proxy| proxy.address.scheme_str() == Some("https"));
    let provider = rustls::crypto::aws_lc_rs::default_provider();
    let builder =
        ClientConfig::builder_with_provider(provider.into()).with_safe_default_protocol_versions()?;
    let mut roots = RootCertStore::empty();
    let builder = match &options.ca_file {
        Some(path) => {
            ensure!(uses_tls, "`ca_file` needs a `url` that starts with https://");
            let unreadable = || format!("cannot read the certificates in {}", path.display());
            let pem = std::fs::read_to_string(path).with_context(unreadable)?;
            for certificate in CertificateDer::pem_slice_iter(pem.trim_start_matches('\u{feff}').as_bytes()) {
                roots.add(certificate.with_context(unreadable)?).with_context(unreadable)?;
            }
            ensure!(!roots.is_empty(), "{} has no certificate in PEM", path.display());
            builder.with_root_certificates(roots)
        }
        None if uses_tls => builder.with_native_roots().context("cannot load the system's certificates")?,
        // A machine that only talks plain HTTP need have no certificates.
        None => builder.with_root_certificates(roots),
    };
    Ok(builder.with_no_client_auth())
}
