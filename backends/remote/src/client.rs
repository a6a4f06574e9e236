//! HTTP towards one engine, with every size bounded.
//!
//! No error from here holds the engine's address or key, since errors are shown to callers.

use std::net::SocketAddr;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use futures::future::BoxFuture;
use futures::{Stream, StreamExt, TryStreamExt};
use http::{Method, Request, StatusCode};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy;
use hyper_util::client::legacy::connect::{HttpConnector, dns::Name};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use roundhouse_api::{Error, ErrorKind, Trace};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::time::timeout;
use tokio_util::codec::{FramedRead, LinesCodec, LinesCodecError};
use tokio_util::io::StreamReader;

use crate::refusal::{bad_backend, refusal, unexpected};
use crate::{Dialect, Endpoint};

const QUERY_TIMEOUT: Duration = Duration::from_secs(5);
/// Under the five seconds after which uvicorn closes an idle connection.
const IDLE_CONNECTION: Duration = Duration::from_secs(3);
/// For one event or one whole reply. An event may repeat the prompt.
const MAX_MESSAGE_BYTES: usize = 32 << 20;

#[derive(Clone)]
pub(crate) struct Client {
    http: legacy::Client<HttpsConnector<HttpConnector<Resolver>>, Full<Bytes>>,
    pub(crate) endpoint: Arc<Endpoint>,
    pub(crate) dialect: &'static Dialect,
}

impl Client {
    /// With `address`, the URL's host is only what the engine is called.
    pub(crate) fn new(
        endpoint: Arc<Endpoint>,
        dialect: &'static Dialect,
        address: Option<SocketAddr>,
    ) -> Self {
        let mut tcp = HttpConnector::new_with_resolver(Resolver(address));
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_connect_timeout(Some(endpoint.connect_timeout));
        let tls = HttpsConnectorBuilder::new().with_tls_config(endpoint.tls.clone());
        let http = legacy::Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .pool_max_idle_per_host(if dialect.keeps_connections { usize::MAX } else { 0 })
            .pool_idle_timeout(IDLE_CONNECTION)
            .build(tls.https_or_http().enable_http1().wrap_connector(tcp));
        Self { http, endpoint, dialect }
    }

    pub(crate) async fn get(&self, path: &str) -> Result<Value, Error> {
        parse(&self.ask(path, None).await?)
    }

    pub(crate) async fn post(&self, path: &str, body: &Value) -> Result<Value, Error> {
        parse(&self.ask(path, Some(body)).await?)
    }

    pub(crate) async fn ask(&self, path: &str, body: Option<&Value>) -> Result<Bytes, Error> {
        let (status, reply) = self.exchange(path, body).await?;
        if status.is_success() { Ok(reply) } else { Err(refusal(self, Some(status.as_u16()), &reply)) }
    }

    /// A question that an engine answers at once, with any status.
    pub(crate) async fn exchange(
        &self,
        path: &str,
        body: Option<&Value>,
    ) -> Result<(StatusCode, Bytes), Error> {
        let answer = async {
            let (status, reply) = self.send(path, body, None).await?;
            Ok((status, collect(reply).await?))
        };
        let wait = QUERY_TIMEOUT.max(self.endpoint.connect_timeout);
        timeout(wait, answer).await.map_err(|_| Error::silent(wait))?
    }

    /// A job whose reply comes whole, with any status. The caller bounds the wait.
    pub(crate) async fn work(
        &self,
        path: &str,
        body: &Value,
        trace: Option<&Trace>,
    ) -> Result<(StatusCode, Bytes), Error> {
        let (status, reply) = self.send(path, Some(body), trace).await?;
        Ok((status, collect(reply).await?))
    }

    /// Posts `body`, and yields the lines that answer it. The caller bounds the waits.
    pub(crate) async fn lines(
        &self,
        path: &str,
        body: Value,
        trace: Option<&Trace>,
    ) -> Result<impl Stream<Item = Result<String, Error>> + Unpin + use<>, Error> {
        let (status, reply) = self.send(path, Some(&body), trace).await?;
        if !status.is_success() {
            return Err(refusal(self, Some(status.as_u16()), &collect(reply).await?));
        }
        let reader = StreamReader::new(reply.into_data_stream().map_err(std::io::Error::other));
        Ok(FramedRead::new(reader, LinesCodec::new_with_max_length(MAX_MESSAGE_BYTES)).map(|line| {
            line.map_err(|error| match error {
                LinesCodecError::MaxLineLengthExceeded => bad_backend("the engine sent an endless line"),
                LinesCodecError::Io(error) => bad_backend(format!("the engine's stream broke off: {error}")),
            })
        }))
    }

    async fn send(
        &self,
        path: &str,
        body: Option<&Value>,
        trace: Option<&Trace>,
    ) -> Result<(StatusCode, Incoming), Error> {
        let mut request = Request::builder()
            .method(if body.is_some() { Method::POST } else { Method::GET })
            .uri(self.endpoint.locate(path))
            .body(Full::new(body.and_then(|body| serde_json::to_vec(body).ok()).unwrap_or_default().into()))
            .map_err(|_| bad_backend("the model's name cannot be part of a URL"))?;
        *request.headers_mut() = self.endpoint.headers.clone();
        let traced = trace.into_iter().flat_map(|trace| {
            [("traceparent", Some(trace.parent_header())), ("tracestate", trace.state.clone())]
        });
        for (name, value) in traced.filter_map(|(name, value)| Some((name, value?.try_into().ok()?))) {
            request.headers_mut().insert(name, value);
        }
        let response = self.http.request(request).await.map_err(|error| {
            let kind = if error.is_connect() { ErrorKind::Unreachable } else { ErrorKind::BadBackend };
            let cause = anyhow::Error::new(error).root_cause().to_string();
            Error::new(kind, format!("the engine does not answer: {}", self.endpoint.censor(&cause)))
        })?;
        Ok((response.status(), response.into_body()))
    }
}

#[derive(Clone)]
struct Resolver(Option<SocketAddr>);

impl tower::Service<Name> for Resolver {
    type Response = std::vec::IntoIter<SocketAddr>;
    type Error = std::io::Error;
    type Future = BoxFuture<'static, std::io::Result<Self::Response>>;

    fn poll_ready(&mut self, _: &mut Context) -> Poll<std::io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, name: Name) -> Self::Future {
        let pinned = self.0;
        Box::pin(async move {
            let found = match pinned {
                Some(address) => vec![address],
                None => tokio::net::lookup_host((name.as_str(), 0)).await?.collect(),
            };
            Ok(found.into_iter())
        })
    }
}

async fn collect(body: Incoming) -> Result<Bytes, Error> {
    let collected = Limited::new(body, MAX_MESSAGE_BYTES).collect().await;
    Ok(collected.map_err(|error| bad_backend(format!("cannot read the engine's reply: {error}")))?.to_bytes())
}

pub(crate) fn parse<T: DeserializeOwned>(json: &[u8]) -> Result<T, Error> {
    serde_json::from_slice(json).map_err(|_| unexpected())
}
