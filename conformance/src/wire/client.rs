//! One server, with every wait and size bounded.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use bytes::Bytes;
use futures::StreamExt;
use futures::stream::BoxStream;
use serde_json::{Map, Value, json};
use tokio::time::{Instant, sleep, timeout_at};

use super::events::Parser;
use super::{CHAT, COMPLETIONS, Call, EMBEDDINGS, Key, MODELS, Reply, Request, Root, Transport, items};

const MAX_REPLY_BYTES: usize = 64 << 20;
/// Parsed JSON takes many times the room of its text, so its values are limited too.
const MAX_REPLY_VALUES: usize = 4_000_000;
const MAX_EVENTS: usize = 250_000;
const RATE_LIMIT_RETRIES: usize = 5;
const MAX_RETRY_SECONDS: u64 = 60;
/// Anything shorter is a placeholder such as `none`, and may well be a word of the reply.
const MIN_SECRET_BYTES: usize = 6;

/// Where a server is, and what to send with each request to it.
#[derive(Clone)]
pub(crate) struct Server {
    pub(crate) root: Root,
    pub(crate) model: Option<String>,
    pub(crate) key: Option<String>,
    /// Another tenant's.
    pub(crate) other_key: Option<String>,
    /// Fields to add to each chat request that lacks them.
    pub(crate) extra: Map<String, Value>,
    /// How long one request may take, to the end of its reply.
    pub(crate) timeout: Duration,
}

/// Sends requests to one server, for the model that was chosen on it.
#[derive(Clone)]
pub(crate) struct Client {
    transport: Arc<dyn Transport>,
    pub(crate) server: Server,
    pub(crate) model: String,
    /// The model's entry in `/v1/models`, or null.
    pub(crate) listing: Value,
    sent: Arc<AtomicUsize>,
}

/// A reply that has begun. Dropping it hangs up.
pub(crate) struct OpenReply {
    pub(crate) reply: Reply,
    body: BoxStream<'static, Result<Bytes, String>>,
    parser: Parser,
    values: usize,
    timeout: Duration,
}

impl Client {
    /// Settles on a model, and makes sure that the server takes the key and serves that model.
    pub(crate) async fn connect(transport: Arc<dyn Transport>, server: Server) -> anyhow::Result<Self> {
        let root = server.root.to_string();
        let mut client =
            Self { transport, server, model: String::new(), listing: Value::Null, sent: Arc::default() };
        let models = client.admitted(&Request::get(MODELS)).await?;
        let listed = items(&models.json["data"]);
        let first = listed.first().and_then(|model| model["id"].as_str()).map(str::to_owned);
        client.model = client.server.model.clone().or(first).with_context(|| {
            format!("{root} lists no model, so give --model; {MODELS} gave {}", models.summary())
        })?;
        client.listing = listed.iter().find(|model| model["id"] == client.model).cloned().unwrap_or_default();

        let mut refusal = None;
        for (path, fields) in [
            (CHAT, json!({"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1})),
            (COMPLETIONS, json!({"prompt": "Hello", "max_tokens": 1})),
            (EMBEDDINGS, json!({"input": "Hello"})),
        ] {
            let reply = client.admitted(&client.request(path, fields)).await?;
            if reply.is_ok() && reply.json.is_object() && reply.late_error().is_none() {
                return Ok(client);
            }
            refusal.get_or_insert(reply.summary());
        }
        bail!("{root} does not serve the model `{}`: {}", client.model, refusal.unwrap_or_default())
    }

    async fn admitted(&self, request: &Request) -> anyhow::Result<Reply> {
        let root = &self.server.root;
        let reply = self.patiently(request).await.map_err(|cause| anyhow!("cannot reach {root}: {cause}"))?;
        let problem = if self.server.key.is_some() { "refuses the key" } else { "needs a key; give --key" };
        // A key may be allowed to generate and yet not to list the models.
        let refused = reply.status == 401 || reply.status == 403 && request.path != MODELS;
        ensure!(!refused, "{root} {problem}: {}", reply.summary());
        Ok(reply)
    }

    /// A request for the model. The user's `--model` wins over one that `fields` names.
    pub(crate) fn request(&self, path: &str, fields: Value) -> Request {
        let extra = if path == CHAT { self.server.extra.clone().into() } else { Value::Null };
        let request = Request::post(path, json!({"model": self.model})).with(extra).with(fields);
        match &self.server.model {
            Some(model) => request.with(json!({"model": model})),
            None => request,
        }
    }

    pub(crate) fn requests_sent(&self) -> usize {
        self.sent.load(Relaxed)
    }

    pub(crate) async fn open(&self, request: &Request) -> Result<OpenReply, String> {
        let key = match request.key {
            Key::Own => self.server.key.clone(),
            Key::Other => self.server.other_key.clone(),
            Key::Wrong => Some(Key::WRONG.to_owned()),
            Key::Absent => None,
        };
        let call = Call { path: request.path.clone(), key, body: request.body() };
        self.sent.fetch_add(1, Relaxed);
        let sent = Instant::now();
        let timeout = self.server.timeout;
        let response =
            timeout_at(sent + timeout, self.transport.send(call)).await.map_err(|_| late(timeout))??;
        let reply = Reply::new(response.status, response.headers, sent);
        Ok(OpenReply { reply, body: response.body, parser: Parser::default(), values: 0, timeout })
    }

    pub(crate) async fn send(&self, request: &Request) -> Result<Reply, String> {
        let mut open = self.open(request).await?;
        while request.hang_up_after.is_none_or(|pieces| open.reply.pieces.len() < pieces)
            && open.read().await?
        {}
        let mut reply = open.close();
        if !reply.is_ok() {
            reply.body = self.scrub(&reply.text()).into_bytes();
            reply.json = serde_json::from_slice(&reply.body).unwrap_or_default();
        }
        Ok(reply)
    }

    /// Waits out a rate limit.
    pub(crate) async fn patiently(&self, request: &Request) -> Result<Reply, String> {
        let mut reply = self.send(request).await?;
        for _ in 0..RATE_LIMIT_RETRIES {
            let wait = reply.header("retry-after").parse().unwrap_or(1);
            if reply.status != 429 || wait > MAX_RETRY_SECONDS {
                break;
            }
            sleep(Duration::from_secs(wait)).await;
            reply = self.send(request).await?;
        }
        Ok(reply)
    }

    /// Some servers repeat the key in an error.
    pub(crate) fn scrub(&self, text: &str) -> String {
        let keys = self.server.key.iter().chain(&self.server.other_key);
        keys.filter(|key| key.len() >= MIN_SECRET_BYTES)
            .fold(text.into(), |text, key| text.replace(key, "[key]"))
    }

    pub(crate) fn curl(&self, request: &Request) -> String {
        request.curl(&self.server.root.to_string(), self.server.key.is_some())
    }
}

impl OpenReply {
    /// Reads what comes next, and tells whether the reply goes on.
    pub(crate) async fn read(&mut self) -> Result<bool, String> {
        let reply = &mut self.reply;
        let next = timeout_at(reply.sent + self.timeout, self.body.next()).await;
        reply.ended = Instant::now();
        let Some(bytes) = next.map_err(|_| late(self.timeout))? else { return Ok(false) };
        let bytes = bytes.map_err(|cause| format!("the reply broke off: {cause}"))?;
        self.values += bytes.iter().filter(|byte| b",[{".contains(byte)).count();
        reply.body.extend_from_slice(&bytes);
        if reply.body.len() > MAX_REPLY_BYTES
            || self.values > MAX_REPLY_VALUES
            || reply.events.len() > MAX_EVENTS
        {
            let limits = format!("{MAX_REPLY_VALUES} JSON values or {MAX_EVENTS} events");
            return Err(format!("the reply is over {} MiB, {limits}", MAX_REPLY_BYTES >> 20));
        }
        let mut events = Vec::new();
        if reply.body.first() != Some(&b'{') {
            self.parser.push(&bytes, &mut events);
        }
        for event in events {
            if reply.add(&event.json) {
                reply.pieces.push((event.at, reply.first().content.len()));
            }
            reply.events.push(event);
        }
        Ok(true)
    }

    fn close(mut self) -> Reply {
        let json = serde_json::from_str(&self.reply.text()).unwrap_or_default();
        self.reply.add(&json);
        Reply { json, ..self.reply }
    }
}

fn late(timeout: Duration) -> String {
    format!("no whole reply within {} s", timeout.as_secs_f64())
}
