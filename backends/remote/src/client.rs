//! HTTP towards an engine, with every wait and size bounded.
//!
//! No error from here holds the engine's address or key, since errors are shown to callers.

use std::time::Duration;

use anyhow::{Context, ensure};
use async_stream::try_stream;
use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt};
use http::header::{AUTHORIZATION, CONTENT_TYPE};
use http::{HeaderValue, Method, Request, StatusCode, Uri};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::{self, connect::HttpConnector};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use roundhouse_api::{Error, ErrorKind};
use rustls::{ClientConfig, RootCertStore};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::time::timeout;
use tokio_util::codec::{FramedRead, LinesCodec, LinesCodecError};
use tokio_util::io::StreamReader;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const QUERY_TIMEOUT: Duration = Duration::from_secs(5);
/// Under the five seconds after which llama-server closes an idle connection.
const IDLE_CONNECTION: Duration = Duration::from_secs(3);
/// For one event or one whole reply. An event may repeat the prompt.
const MAX_MESSAGE_BYTES: usize = 32 << 20;

/// A server's root. One that ends in `/v1` or `/` means the same.
#[derive(Clone)]
pub struct Url {
    root: String,
    secure: bool,
}

impl std::str::FromStr for Url {
    type Err = anyhow::Error;

    fn from_str(url: &str) -> anyhow::Result<Self> {
        let root = url.trim_end_matches('/');
        let root = root.strip_suffix("/v1").unwrap_or(root);
        let scheme = root.parse::<Uri>().ok().and_then(|uri| uri.scheme_str().map(str::to_owned));
        ensure!(
            matches!(scheme.as_deref(), Some("http" | "https")),
            "`url` must be a URL that starts with http:// or https://"
        );
        ensure!(
            !root.contains(['?', '#', '@']),
            "`url` must have no query or user name; put a key in `api_key`"
        );
        Ok(Self { root: root.to_owned(), secure: scheme.as_deref() == Some("https") })
    }
}

pub struct Client {
    http: legacy::Client<HttpsConnector<HttpConnector>, Full<Bytes>>,
    root: String,
    authorization: Option<HeaderValue>,
    silence: Duration,
}

/// Turns an engine's refusal, its status and its JSON body, into our error.
pub(crate) type Translate = fn(StatusCode, &Value) -> Error;

impl Client {
    /// `silence` is how long the engine may say nothing, before or during a reply.
    pub fn new(url: Url, key: Option<&str>, silence: Duration) -> anyhow::Result<Self> {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
        let provider = rustls::crypto::aws_lc_rs::default_provider();
        let tls = if url.secure {
            let tls = HttpsConnectorBuilder::new().with_provider_and_native_roots(provider);
            tls.context("cannot load the system's certificates")?
        } else {
            // A machine that only talks plain HTTP need have no certificates.
            let tls =
                ClientConfig::builder_with_provider(provider.into()).with_safe_default_protocol_versions()?;
            HttpsConnectorBuilder::new()
                .with_tls_config(tls.with_root_certificates(RootCertStore::empty()).with_no_client_auth())
        };
        let http = legacy::Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(IDLE_CONNECTION)
            .build(tls.https_or_http().enable_http1().wrap_connector(tcp));

        let header = key.map(|key| HeaderValue::try_from(format!("Bearer {key}")));
        let mut authorization =
            header.transpose().context("`api_key` has a character that a header cannot carry")?;
        authorization.iter_mut().for_each(|value| value.set_sensitive(true));
        Ok(Self { http, root: url.root, authorization, silence })
    }

    pub(crate) async fn get<T: DeserializeOwned>(
        &self,
        path: &str,
        translate: Translate,
    ) -> Result<T, Error> {
        let body = async { collect(self.send(Method::GET, path, Bytes::new(), translate).await?).await };
        parse(&timeout(QUERY_TIMEOUT, body).await.map_err(|_| silent(QUERY_TIMEOUT))??)
    }

    /// Posts `body`, and yields the `data:` lines of the server-sent events that answer it.
    pub(crate) async fn events(
        &self,
        path: &str,
        body: &Value,
        translate: Translate,
    ) -> Result<impl Stream<Item = Result<String, Error>> + use<>, Error> {
        let (sent, silence) =
            (self.send(Method::POST, path, body.to_string().into(), translate), self.silence);
        let body = timeout(silence, sent).await.map_err(|_| silent(silence))??;
        let reader = StreamReader::new(body.into_data_stream().map_err(std::io::Error::other));
        let mut lines = FramedRead::new(reader, LinesCodec::new_with_max_length(MAX_MESSAGE_BYTES));
        Ok(try_stream! {
            // The clock runs only while this is polled, so a slow client never counts against the engine.
            while let Some(line) = timeout(silence, lines.next()).await.map_err(|_| silent(silence))? {
                let line = line.map_err(|error| match error {
                    LinesCodecError::MaxLineLengthExceeded => bad_backend("the engine sent an endless line"),
                    LinesCodecError::Io(error) => bad_backend(format!("the engine's stream broke off: {error}")),
                })?;
                if let Some(data) = line.strip_prefix("data:") {
                    yield data.trim_start().to_owned();
                }
            }
        })
    }

    async fn send(
        &self,
        method: Method,
        path: &str,
        body: Bytes,
        translate: Translate,
    ) -> Result<Incoming, Error> {
        let mut request = Request::builder()
            .method(method)
            .uri(format!("{}{path}", self.root))
            .header(CONTENT_TYPE, "application/json");
        if let Some(authorization) = &self.authorization {
            request = request.header(AUTHORIZATION, authorization);
        }
        let request = request
            .body(Full::new(body))
            .map_err(|error| Error::new(ErrorKind::Internal, error.to_string()))?;
        let response = self.http.request(request).await.map_err(|error| {
            let kind = if error.is_connect() { ErrorKind::Unavailable } else { ErrorKind::BadBackend };
            Error::new(
                kind,
                format!("the engine does not answer: {}", anyhow::Error::new(error).root_cause()),
            )
        })?;
        let status = response.status();
        if status.is_success() {
            return Ok(response.into_body());
        }
        let body = collect(response.into_body()).await?;
        Err(translate(status, &serde_json::from_slice(&body).unwrap_or_default()))
    }
}

async fn collect(body: Incoming) -> Result<Bytes, Error> {
    let collected = Limited::new(body, MAX_MESSAGE_BYTES).collect().await;
    Ok(collected.map_err(|error| bad_backend(format!("cannot read the engine's reply: {error}")))?.to_bytes())
}

pub(crate) fn parse<T: DeserializeOwned>(json: &[u8]) -> Result<T, Error> {
    serde_json::from_slice(json)
        .map_err(|_| bad_backend("the engine's reply is not in the form that its driver expects"))
}

pub(crate) fn bad_backend(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::BadBackend, message)
}

fn silent(wait: Duration) -> Error {
    Error::new(ErrorKind::Timeout, format!("the engine said nothing for {} s", wait.as_secs()))
}
