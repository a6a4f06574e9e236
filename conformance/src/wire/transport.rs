//! The way to a server.

use std::time::Duration;

use anyhow::{Context, ensure};
use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use http::HeaderMap;
use reqwest::Url;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Under the five seconds after which several engines close an idle connection.
const IDLE_CONNECTION: Duration = Duration::from_secs(2);

/// A POST if it has a body, else a GET.
#[derive(Clone)]
pub(crate) struct Call {
    pub(crate) path: String,
    pub(crate) key: Option<String>,
    pub(crate) body: Option<String>,
}

/// An HTTP response whose body has not been read yet.
pub(crate) struct Response {
    pub(crate) status: u16,
    pub(crate) headers: HeaderMap,
    pub(crate) body: BoxStream<'static, Result<Bytes, String>>,
}

/// Dropping the future or the body hangs up.
#[async_trait]
pub(crate) trait Transport: Send + Sync {
    async fn send(&self, call: Call) -> Result<Response, String>;
}

/// A server's root. A URL that ends in `/v1` or `/` means the same.
#[derive(Clone)]
pub(crate) struct Root(Url);

impl std::str::FromStr for Root {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let mut url = url.context("a URL must start with http:// or https://, and name a host")?;
        let extras = [url.query(), url.fragment(), url.password()];
        ensure!(
            url.username().is_empty() && extras.iter().all(Option::is_none),
            "a URL must have no query, fragment or user name; give a key with --key"
        );
        let path = url.path().trim_end_matches('/').to_owned();
        url.set_path(path.strip_suffix("/v1").unwrap_or(&path));
        Ok(Self(url))
    }
}

impl std::fmt::Display for Root {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str(self.0.as_str().trim_end_matches('/'))
    }
}

/// The transport to a real server. Tests replace it with one that needs no socket.
pub(crate) struct Http {
    root: String,
    client: reqwest::Client,
}

impl Http {
    /// Without `keep_alive` each request has its own connection, so that one check cannot upset the next.
    pub(crate) fn new(root: &Root, keep_alive: bool) -> anyhow::Result<Self> {
        let mut builder = reqwest::Client::builder()
            .http1_only()
            .user_agent(concat!("conformance/", env!("CARGO_PKG_VERSION")))
            .redirect(reqwest::redirect::Policy::none())
            .connect_timeout(CONNECT_TIMEOUT)
            .pool_idle_timeout(IDLE_CONNECTION)
            .pool_max_idle_per_host(if keep_alive { usize::MAX } else { 0 });
        if root.0.scheme() == "http" {
            // A machine that only talks plain HTTP need have no certificates.
            builder = builder.tls_certs_only([]);
        }
        if matches!(root.0.host_str(), Some("localhost" | "127.0.0.1" | "[::1]")) {
            builder = builder.no_proxy();
        }
        Ok(Self { root: root.to_string(), client: builder.build().context("cannot set up HTTP")? })
    }
}

#[async_trait]
impl Transport for Http {
    async fn send(&self, call: Call) -> Result<Response, String> {
        let url = format!("{}{}", self.root, call.path);
        let mut request = match call.body {
            Some(body) => self.client.post(url).header("content-type", "application/json").body(body),
            None => self.client.get(url),
        };
        if let Some(key) = call.key {
            request = request.bearer_auth(key);
        }
        let cause = |error| anyhow::Error::new(error).root_cause().to_string();
        let response = request.send().await.map_err(cause)?;
        Ok(Response {
            status: response.status().as_u16(),
            headers: response.headers().clone(),
            body: response.bytes_stream().map_err(cause).boxed(),
        })
    }
}
