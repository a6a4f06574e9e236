//! Sends spans to a collector, by OTLP over HTTP in JSON. No request ever waits for it.

use std::time::Duration;

use anyhow::Result;
use http::HeaderValue;
use http::header::CONTENT_TYPE;
use serde_json::{Value, json};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{sleep, timeout};

use super::TraceSettings;

/// A span's kind, and its status.
pub(super) const SERVER: u8 = 2;
pub(super) const ERROR: u8 = 2;

/// More are dropped.
const MAX_WAITING: usize = 8192;
const BATCH: usize = 1024;
const PAUSE: Duration = Duration::from_millis(250);
const PATIENCE: Duration = Duration::from_secs(5);

enum Message {
    Span(String),
    /// Dropped once all before it have been tried.
    Flush(#[expect(dead_code)] oneshot::Sender<()>),
}

#[derive(Clone)]
pub(super) struct Exporter(mpsc::Sender<Message>);

impl Exporter {
    pub(super) fn start(entry: &TraceSettings) -> Result<Self> {
        let mut headers = entry.headers.clone();
        headers.entry(CONTENT_TYPE).or_insert(HeaderValue::from_static("application/json"));
        let client = reqwest::Client::builder().default_headers(headers).timeout(PATIENCE).build()?;
        let name = &entry.service_name;
        let resource = json!({"attributes": attributes(json!({"service.name": name, "service.version": env!("CARGO_PKG_VERSION")}))});
        let (url, (sender, mut messages)) = (entry.endpoint.clone(), mpsc::channel(MAX_WAITING));
        tokio::spawn(async move {
            let (mut batch, mut was_failing) = (Vec::new(), false);
            while messages.recv_many(&mut batch, BATCH).await > 0 {
                let spans = batch
                    .iter()
                    .filter_map(|it| if let Message::Span(span) = it { Some(&**span) } else { None });
                let spans = Vec::from_iter(spans).join(",");
                let scope = format!(r#"{{"scope":{{"name":"roundhouse"}},"spans":[{spans}]}}"#);
                let body =
                    format!(r#"{{"resourceSpans":[{{"resource":{resource},"scopeSpans":[{scope}]}}]}}"#);
                if !spans.is_empty() {
                    let failure = client
                        .post(url.clone())
                        .body(body)
                        .send()
                        .await
                        .and_then(|it| it.error_for_status())
                        .err();
                    if let (false, Some(error)) =
                        (std::mem::replace(&mut was_failing, failure.is_some()), failure)
                    {
                        tracing::warn!("spans are being lost: {}", error.without_url());
                    }
                }
                if std::mem::take(&mut batch).len() < BATCH {
                    sleep(PAUSE).await;
                }
            }
        });
        Ok(Self(sender))
    }

    pub(super) fn send(&self, span: &Value) {
        let _ = self.0.try_send(Message::Span(span.to_string()));
    }

    pub(super) async fn flush(&self) {
        let (sender, sent) = oneshot::channel();
        drop(
            timeout(PATIENCE, async { (self.0.send(Message::Flush(sender)).await.is_ok(), sent.await) })
                .await,
        );
    }
}

/// An object's fields as OTLP lists them. Nulls are left out.
pub(super) fn attributes(object: Value) -> Value {
    let fields = object.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
    fields.map(|(key, value)| json!({"key": key, "value": typed(value)})).collect()
}

fn typed(value: &Value) -> Value {
    match value {
        Value::Array(items) => json!({"arrayValue": {"values": Value::from_iter(items.iter().map(typed))}}),
        Value::Number(number) if number.is_f64() => json!({"doubleValue": number}),
        Value::Number(number) => json!({"intValue": number.to_string()}),
        text => json!({"stringValue": text}),
    }
}
