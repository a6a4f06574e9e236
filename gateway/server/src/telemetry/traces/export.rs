//! Sends spans to a collector in batches, by OTLP over HTTP in JSON. No request ever waits for it.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;
use bytes::Bytes;
use opentelemetry::KeyValue;
use opentelemetry_http::{HttpClient, HttpError};
use opentelemetry_otlp::{Protocol, RetryPolicy, WithExportConfig, WithHttpConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::trace::{SpanData, SpanExporter};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{sleep, timeout};

use super::TraceSettings;

/// Spans beyond these are dropped.
const MAX_WAITING: usize = 8192;
const MAX_BATCH: usize = 1024;
/// After a batch that was not full, the next has this long to grow.
const PAUSE: Duration = Duration::from_millis(250);
const TIMEOUT: Duration = Duration::from_secs(5);

/// What the task that sends spans is given.
enum Message {
    Span(Box<SpanData>),
    /// The sender is dropped once all spans before it have been tried.
    Flush(oneshot::Sender<()>),
}

/// The queue of the task that sends spans.
#[derive(Clone)]
pub(super) struct Exporter(mpsc::Sender<Message>);

impl Exporter {
    pub(super) fn start(settings: &TraceSettings) -> Result<Self> {
        let client =
            reqwest::Client::builder().default_headers(settings.headers.clone()).timeout(TIMEOUT).build()?;
        let collector =
            Collector { client, url: settings.endpoint.clone(), is_failing: AtomicBool::new(false) };
        let mut otlp = opentelemetry_otlp::SpanExporter::builder()
            .with_http()
            .with_protocol(Protocol::HttpJson)
            .with_endpoint(settings.endpoint.as_str())
            .with_http_client(collector)
            .with_retry_policy(RetryPolicy::disabled())
            .build()?;
        let resource = Resource::builder_empty()
            .with_service_name(settings.service_name.clone())
            .with_attribute(KeyValue::new("service.version", env!("CARGO_PKG_VERSION")));
        otlp.set_resource(&resource.build());
        let (sender, messages) = mpsc::channel(MAX_WAITING);
        tokio::spawn(send_batches(otlp, messages));
        Ok(Self(sender))
    }

    pub(super) fn send(&self, span: SpanData) {
        let _ = self.0.try_send(Message::Span(Box::new(span)));
    }

    pub(super) async fn flush(&self) {
        let (sender, tried) = oneshot::channel();
        let flush = async {
            let _ = self.0.send(Message::Flush(sender)).await;
            let _ = tried.await;
        };
        let _ = timeout(TIMEOUT, flush).await;
    }
}

async fn send_batches(otlp: opentelemetry_otlp::SpanExporter, mut messages: mpsc::Receiver<Message>) {
    let mut batch = Vec::new();
    while messages.recv_many(&mut batch, MAX_BATCH).await > 0 {
        let is_full = batch.len() == MAX_BATCH;
        let mut spans = Vec::new();
        let mut flushes = Vec::new();
        for message in batch.drain(..) {
            match message {
                Message::Span(span) => spans.push(*span),
                Message::Flush(sender) => flushes.push(sender),
            }
        }
        if !spans.is_empty() {
            // `Collector` logs a failure.
            let _ = otlp.export(spans).await;
        }
        drop(flushes);
        if !is_full {
            sleep(PAUSE).await;
        }
    }
}

/// Posts the exporter's requests. It logs the first failure of a run without the URL, which may hold a password.
#[derive(Debug)]
struct Collector {
    client: reqwest::Client,
    url: reqwest::Url,
    is_failing: AtomicBool,
}

#[async_trait]
impl HttpClient for Collector {
    async fn send_bytes(&self, request: http::Request<Bytes>) -> Result<http::Response<Bytes>, HttpError> {
        let (head, body) = request.into_parts();
        let sent = self.client.post(self.url.clone()).headers(head.headers).body(body).send().await;
        let sent = sent.and_then(reqwest::Response::error_for_status).map_err(reqwest::Error::without_url);
        let was_failing = self.is_failing.swap(sent.is_err(), Relaxed);
        if !was_failing && let Err(error) = &sent {
            tracing::warn!("spans are being lost: {error}");
        }
        Ok(http::Response::builder().status(sent?.status()).body(Bytes::new())?)
    }
}
