//! What a check asks a server with.

mod defaults;
mod greedy;
mod judge;
mod limits;

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use serde_json::{Value, json};

use crate::wire::{CHAT, COMPLETIONS, Client, Reply, Request, excerpt};
use judge::unsupported;

pub(crate) use defaults::{SETTINGS, Setting};
pub(crate) use greedy::{Greedy, TOKENS};
pub(crate) use judge::{count, served, shaped};
pub(crate) use limits::ROOMY;

/// Why a check did not pass.
#[derive(Clone, Debug)]
pub(crate) enum NotPassed {
    /// What came in place of what the check states.
    Failed(String),
    Unsupported(String),
    Skipped(String),
}

impl NotPassed {
    pub(crate) fn reason(&self) -> &str {
        let (Self::Failed(reason) | Self::Unsupported(reason) | Self::Skipped(reason)) = self;
        reason
    }
}

/// The result of a check, or of one of its steps.
pub(crate) type Outcome<T = ()> = Result<T, NotPassed>;

/// Fails the check, saying what came.
macro_rules! assure {
    ($holds:expr, $($came:tt)+) => {{
        let holds: bool = $holds;
        if !holds {
            return Err($crate::probe::NotPassed::Failed(format!($($came)+)));
        }
    }};
}

/// Skips a check that cannot decide, saying why.
macro_rules! need {
    ($holds:expr, $($reason:tt)+) => {{
        let holds: bool = $holds;
        if !holds {
            return Err($crate::probe::NotPassed::Skipped(format!($($reason)+)));
        }
    }};
}
pub(crate) use {assure, need};

pub(crate) fn skip<T>(reason: &str) -> Outcome<T> {
    Err(NotPassed::Skipped(reason.to_owned()))
}

/// What the user has told the checks about the server.
#[derive(Clone)]
pub(crate) struct Options {
    /// The largest lead in logprob that rounding may overturn.
    pub(crate) tolerance: f64,
    /// The model's context window, in tokens.
    pub(crate) context: Option<usize>,
    pub(crate) embedding_model: Option<String>,
}

impl Options {
    /// Two steps of a bfloat16 logit between 16 and 32.
    pub(crate) const TOLERANCE: f64 = 0.25;
}

/// A check's handle on the server. It records requests for the report, and keeps replies that checks share.
pub(crate) struct Probe {
    pub(crate) client: Client,
    pub(crate) options: Options,
    /// The requests of the check that is running.
    pub(crate) trail: RefCell<Vec<Request>>,
    remembered: RefCell<Vec<(Request, Outcome<Rc<Reply>>)>>,
    seeds_work: Cell<Option<bool>>,
}

pub(crate) fn user(content: impl Into<Value>) -> Value {
    json!({"role": "user", "content": content.into()})
}

impl Probe {
    pub(crate) fn new(client: Client, options: Options) -> Self {
        Self {
            client,
            options,
            trail: RefCell::default(),
            remembered: RefCell::default(),
            seeds_work: Cell::default(),
        }
    }

    /// The smallest greedy chat request, with `fields`.
    pub(crate) fn chat(&self, fields: Value) -> Request {
        let plain = json!({"messages": [user("Hello")], "max_tokens": 1, "temperature": 0});
        self.client.request(CHAT, plain).with(fields)
    }

    pub(crate) fn completion(&self, fields: Value) -> Request {
        let plain = json!({"prompt": "Rails are steel", "max_tokens": 1, "temperature": 0});
        self.client.request(COMPLETIONS, plain).with(fields)
    }

    /// Makes `request` the last of those that a failure shows.
    pub(crate) fn blame(&self, request: &Request) {
        let mut trail = self.trail.borrow_mut();
        trail.retain(|earlier| earlier != request);
        trail.push(request.clone());
    }

    /// The reply, whatever its status.
    pub(crate) async fn send(&self, request: &Request) -> Outcome<Rc<Reply>> {
        let reply = self.client.patiently(request).await;
        self.blame(request);
        let reply = reply.map_err(NotPassed::Failed)?;
        need!(reply.status != 429, "the server stayed rate limited: {}", excerpt(&reply.message()));
        Ok(Rc::new(reply))
    }

    /// As [`Self::send`], but checks share one reply to the same request.
    pub(crate) async fn send_once(&self, request: &Request) -> Outcome<Rc<Reply>> {
        self.blame(request);
        if let Some((_, reply)) = self.remembered.borrow().iter().find(|(earlier, _)| earlier == request) {
            return reply.clone();
        }
        let reply = self.send(request).await;
        self.remembered.borrow_mut().push((request.clone(), reply.clone()));
        reply
    }

    /// A served reply. A clean refusal makes the check unsupported, and anything else fails it.
    pub(crate) async fn ok(&self, request: &Request) -> Outcome<Rc<Reply>> {
        served(request, self.send(request).await?)
    }

    /// Sends them all at the same time.
    pub(crate) async fn together(&self, requests: &[Request]) -> Outcome<Vec<Rc<Reply>>> {
        futures::future::try_join_all(requests.iter().map(|request| self.ok(request))).await
    }

    pub(crate) async fn once(&self, request: &Request) -> Outcome<Rc<Reply>> {
        served(request, self.send_once(request).await?)
    }

    /// As [`Self::ok`], where a refusal is the very fault that the check looks for.
    pub(crate) async fn firm(&self, request: &Request) -> Outcome<Rc<Reply>> {
        self.ok(request).await.map_err(|halt| match halt {
            NotPassed::Unsupported(refusal) => NotPassed::Failed(refusal),
            _ => halt,
        })
    }

    /// The first request to a route that a server need not have, or may use for something else.
    pub(crate) async fn offered(&self, request: &Request) -> Outcome<Rc<Reply>> {
        let reply = self.send_once(request).await?;
        if (400..500).contains(&reply.status) {
            return Err(unsupported(&reply));
        }
        served(request, reply)
    }

    /// A reply that must blame the request.
    pub(crate) async fn refused(&self, request: &Request) -> Outcome<Rc<Reply>> {
        self.route(request).await?;
        let reply = self.send_once(request).await?;
        assure!(matches!(reply.status, 400 | 422), "{}", reply.summary());
        Ok(reply)
    }

    /// A served reply, or none if the request is refused, for checks that allow either.
    pub(crate) async fn served_or_refused(&self, request: &Request) -> Outcome<Option<Rc<Reply>>> {
        self.route(request).await?;
        let reply = self.send(request).await?;
        if matches!(reply.status, 400 | 422) { Ok(None) } else { served(request, reply).map(Some) }
    }

    /// A refusal means nothing on a route that refuses everything.
    async fn route(&self, request: &Request) -> Outcome {
        let plain = match request.path.as_str() {
            CHAT => self.chat(json!({})),
            COMPLETIONS => self.completion(json!({})),
            _ => return Ok(()),
        };
        self.once(&plain).await?;
        self.trail.borrow_mut().retain(|earlier| *earlier != plain);
        Ok(())
    }

    pub(crate) async fn prompt_tokens(&self, request: &Request) -> Outcome<u64> {
        count(&*self.once(request).await?, "prompt_tokens")
    }
}
