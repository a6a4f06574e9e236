//! HTTP towards one engine, with every size bounded.
//!
//! No error from here holds the engine's address or key, since errors are shown to callers.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::TryStreamExt;
use http::{HeaderMap, Method, Request, StatusCode};
use roundhouse_api::{Error, ErrorKind, JobId, Trace};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::time::timeout;

use crate::dialect::lines::Lines;
use crate::dialect::refusal::{bad_backend, refusal, unexpected};
use crate::transport::{Body, SendError, Transport};
use crate::{Dialect, Upstream};

const QUERY_TIMEOUT: Duration = Duration::from_secs(5);
/// For one event or one whole reply. An event may repeat the prompt.
pub(super) const MAX_MESSAGE_BYTES: usize = 32 << 20;

/// What tells an engine's logs and traces which request a job belongs to.
#[derive(Clone, Copy, Default)]
pub(crate) struct Origin<'a> {
    pub(crate) id: Option<JobId>,
    pub(crate) trace: Option<&'a Trace>,
}

/// Sends requests to one engine, and turns its failures into our errors.
#[derive(Clone)]
pub(crate) struct Client {
    transport: Transport,
    pub(crate) upstream: Arc<Upstream>,
    pub(crate) dialect: &'static Dialect,
}

impl Client {
    /// With `address`, the URL's host is only what the engine is called.
    pub(crate) fn new(
        upstream: Arc<Upstream>,
        dialect: &'static Dialect,
        address: Option<SocketAddr>,
    ) -> Self {
        let transport = Transport::new(&upstream, address, dialect.keeps_connections);
        Self { transport, upstream, dialect }
    }

    pub(crate) async fn get(&self, path: &str) -> Result<Value, Error> {
        parse(&self.fetch(path, None).await?)
    }

    pub(crate) async fn post(&self, path: &str, body: &Value) -> Result<Value, Error> {
        parse(&self.fetch(path, Some(body)).await?)
    }

    /// Like [`Client::exchange`], but a status other than success is an error.
    pub(crate) async fn fetch(&self, path: &str, body: Option<&Value>) -> Result<Bytes, Error> {
        let (status, reply) = self.exchange(path, body).await?;
        if status.is_success() { Ok(reply) } else { Err(refusal(self, Some(status.as_u16()), &reply)) }
    }

    /// Sends a request that an engine answers at once, and returns the reply whatever its status.
    pub(crate) async fn exchange(
        &self,
        path: &str,
        body: Option<&Value>,
    ) -> Result<(StatusCode, Bytes), Error> {
        let answer = async {
            let (status, reply) = self.send(path, body.map(written), Origin::default()).await?;
            Ok((status, collect(reply).await?))
        };
        let wait = QUERY_TIMEOUT.max(self.upstream.connect_timeout);
        timeout(wait, answer).await.map_err(|_| Error::silent(wait))?
    }

    /// Sends a job whose reply is not streamed, and returns the reply whatever its status. The caller bounds
    /// the wait.
    pub(crate) async fn post_job(
        &self,
        path: &str,
        body: &Value,
        origin: Origin<'_>,
    ) -> Result<(StatusCode, Bytes), Error> {
        let (status, reply) = self.send(path, Some(written(body)), origin).await?;
        Ok((status, collect(reply).await?))
    }

    /// Posts `body`, and yields the lines that answer it. The caller bounds the waits.
    pub(crate) async fn lines(&self, path: &str, body: Vec<u8>, origin: Origin<'_>) -> Result<Lines, Error> {
        let (status, reply) = self.send(path, Some(body), origin).await?;
        if !status.is_success() {
            return Err(refusal(self, Some(status.as_u16()), &collect(reply).await?));
        }
        Ok(Lines::new(reply))
    }

    async fn send(
        &self,
        path: &str,
        body: Option<Vec<u8>>,
        origin: Origin<'_>,
    ) -> Result<(StatusCode, Body), Error> {
        let mut request = Request::builder()
            .method(if body.is_some() { Method::POST } else { Method::GET })
            .uri(self.upstream.url_for(path))
            .body(())
            .map_err(|_| bad_backend("the model's name cannot be part of a URL"))?;
        *request.headers_mut() = self.upstream.headers.clone();
        if let Some(Ok(id)) = origin.id.map(|id| id.to_string().try_into()) {
            request.headers_mut().entry("x-request-id").or_insert(id);
        }
        if let Some(trace) = origin.trace {
            add_trace_headers(trace, request.headers_mut());
        }
        self.transport.send(request, body.unwrap_or_default()).await.map_err(|error| {
            let (kind, error) = match error {
                SendError::Connect(error) => (ErrorKind::Unreachable, error),
                SendError::Exchange(error) => (ErrorKind::BadBackend, error),
            };
            let cause = self.upstream.redact(&error.root_cause().to_string());
            Error::new(kind, format!("the engine does not answer: {cause}"))
        })
    }
}

pub(super) fn written(body: &Value) -> Vec<u8> {
    sonic_rs::to_vec(body).unwrap_or_default()
}

fn add_trace_headers(trace: &Trace, headers: &mut HeaderMap) {
    if let Ok(parent) = trace.parent_header().try_into() {
        headers.insert("traceparent", parent);
    }
    if let Some(state) = &trace.state
        && let Ok(state) = state.try_into()
    {
        headers.insert("tracestate", state);
    }
}

async fn collect(mut body: Body) -> Result<Bytes, Error> {
    let mut whole = Vec::new();
    let unread = |cause: String| bad_backend(format!("cannot read the engine's reply: {cause}"));
    while let Some(part) = body.try_next().await.map_err(|error| unread(error.to_string()))? {
        whole.extend_from_slice(&part);
        if whole.len() > MAX_MESSAGE_BYTES {
            return Err(unread(format!("it is over the limit of {MAX_MESSAGE_BYTES} bytes")));
        }
    }
    Ok(whole.into())
}

pub(crate) fn parse<T: DeserializeOwned>(json: &[u8]) -> Result<T, Error> {
    sonic_rs::from_slice(json).map_err(|_| unexpected())
}

#[cfg(test)]
mod tests {
    use serde::de::IgnoredAny;

    use super::*;

    #[test]
    fn a_reply_that_is_nested_without_end_does_not_overflow_the_stack() {
        let endless = "[".repeat(1_000_000);
        assert!(parse::<Value>(endless.as_bytes()).is_err());
        assert!(parse::<IgnoredAny>(endless.as_bytes()).is_err());
    }
}
