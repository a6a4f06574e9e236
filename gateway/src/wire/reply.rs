//! What all encoders share. A whole reply is a fold of the same events as a streamed one.

use std::sync::Arc;
use std::time::{Duration, Instant};

use async_stream::stream;
use futures::StreamExt;
use roundhouse_api::{
    Delays, Error, ErrorKind, Event, Events, FinishReason, TokenLogprobs, Tokenized, Usage,
};
use serde_json::Value;

use crate::routing::Route;
use crate::server::{Body, Response};

/// A reply with more numbers than this is written off the threads that serve streams.
const MANY_NUMBERS: usize = 32 << 10;

pub(super) enum Encoder {
    Whole(Box<Folded>),
    Stream(Box<dyn Frames>),
    /// It needs only the model's name.
    Alone(Box<dyn FnOnce(&Head) -> Response + Send>),
}

type Folded = dyn FnOnce(&Head, Whole) -> Result<Response, Error> + Send;

pub(super) trait Frames: Send {
    /// The response, but for its body.
    fn headers(&self, _head: &Head) -> Response {
        Response::empty("text/event-stream")
    }

    /// The text for an event, if it has any. `head` has counted it.
    fn event(&mut self, head: &Head, event: Event) -> String;

    /// Takes the place of `Done`.
    fn failure(&mut self, head: &Head, error: &Error) -> String;
}

/// What is known of a reply, beside its choices.
pub(super) struct Head {
    pub(super) id: String,
    pub(super) model: String,
    /// In seconds since 1970.
    pub(super) created: u64,
    pub(super) route: Arc<Route>,
    pub(super) choices: usize,
    pub(super) usage: Usage,
    pub(super) delays: Delays,
    pub(super) began: Instant,
    /// From `began`.
    pub(super) first_token: Option<Duration>,
}

#[derive(Default)]
pub(super) struct Whole {
    pub(super) choices: Vec<Said>,
    pub(super) vectors: Vec<Vec<f32>>,
    pub(super) tokenized: Tokenized,
}

/// One choice, so far.
#[derive(Clone, Default)]
pub(super) struct Said {
    pub(super) blocks: Vec<Block>,
    pub(super) logprobs: Vec<TokenLogprobs>,
    /// If they were itemised, each with its text.
    pub(super) tokens: Vec<(TokenLogprobs, String)>,
    pub(super) reason: Option<FinishReason>,
}

#[derive(Clone)]
pub(super) struct Block {
    pub(super) kind: Kind,
    /// For a call, its arguments.
    pub(super) text: String,
}

#[derive(Clone, PartialEq)]
pub(super) enum Kind {
    Reasoning,
    Text,
    Call { id: String, name: String },
}

impl Head {
    pub(super) fn new(
        id: String,
        model: String,
        created: u64,
        began: Instant,
        route: Arc<Route>,
        choices: usize,
    ) -> Self {
        Self {
            id,
            model,
            created,
            route,
            choices,
            began,
            usage: Usage::default(),
            delays: Delays::default(),
            first_token: None,
        }
    }

    async fn next(&mut self, events: &mut Events) -> Result<Event, Error> {
        let event = events
            .next()
            .await
            .unwrap_or_else(|| Err(Error::new(ErrorKind::Internal, "the reply broke off")))?;
        self.usage.count(&event);
        if self.usage.output_tokens > 0 {
            self.first_token.get_or_insert_with(|| self.began.elapsed());
        }
        Ok(event)
    }

    /// Of `time` since the request came, what the engine took.
    pub(super) fn engine_time(&self, time: Duration) -> Duration {
        time.saturating_sub(self.delays.preparing + self.delays.queueing)
    }
}

impl Said {
    /// If the last block is new or has grown, returns where its new text starts.
    pub(super) fn add(&mut self, event: Event) -> Option<usize> {
        let (kind, text) = match event {
            Event::Text { text, logprobs, .. } => {
                self.logprobs.extend(logprobs);
                (Kind::Text, text)
            }
            Event::Reasoning { text, .. } => (Kind::Reasoning, text),
            Event::Arguments { text, .. } => {
                // Text may have come between, from an engine that parses calls itself.
                let place = self.blocks.iter().rposition(|block| matches!(block.kind, Kind::Call { .. }))?;
                let start = self.blocks[place].text.len();
                self.blocks[place].text += &text;
                return (place + 1 == self.blocks.len()).then_some(start);
            }
            Event::Call { id, name, .. } => {
                self.blocks.push(Block { kind: Kind::Call { id, name }, text: String::new() });
                return Some(0);
            }
            Event::Token { token, text, .. } => {
                self.tokens.push((*token, text));
                return None;
            }
            Event::Finished { reason, .. } => {
                self.reason = Some(reason);
                return None;
            }
            _ => return None,
        };
        match self.blocks.last_mut().filter(|last| last.kind == kind) {
            _ if text.is_empty() => None,
            Some(last) => {
                last.text += &text;
                Some(last.text.len() - text.len())
            }
            None => {
                self.blocks.push(Block { kind, text });
                Some(0)
            }
        }
    }

    pub(super) fn all(&self, kind: &Kind) -> String {
        self.blocks.iter().filter(|block| block.kind == *kind).map(|block| &*block.text).collect()
    }

    /// Each with its id, its name and its arguments.
    pub(super) fn calls(&self) -> impl Iterator<Item = (&str, &str, &str)> {
        self.blocks.iter().filter_map(|block| match &block.kind {
            Kind::Call { id, name } => Some((&**id, &**name, &*block.text)),
            _ => None,
        })
    }
}

impl Encoder {
    pub(super) fn whole(
        encode: impl FnOnce(&Head, Whole) -> Result<Response, Error> + Send + 'static,
    ) -> Self {
        Self::Whole(Box::new(encode))
    }

    /// For a reply that is one JSON value.
    pub(super) fn json(encode: impl FnOnce(&Head, Whole) -> Value + Send + 'static) -> Self {
        Self::whole(|head, whole| Ok(Response::json(&encode(head, whole))))
    }

    pub(super) async fn encode(self, mut head: Head, mut events: Events) -> Result<Response, Error> {
        let mut frames = match self {
            Self::Alone(answer) => return Ok(answer(&head)),
            Self::Stream(frames) => frames,
            Self::Whole(encode) => {
                let whole = fold(&mut head, events).await?;
                let numbers = whole.vectors.iter().map(Vec::len).sum::<usize>() + whole.tokenized.ids.len();
                let encode = move || encode(&head, whole);
                return if numbers > MANY_NUMBERS { tokio::task::block_in_place(encode) } else { encode() };
            }
        };
        let response = frames.headers(&head);
        let body = stream! {
            let last = loop {
                match head.next(&mut events).await {
                    Ok(Event::Done) => break frames.event(&head, Event::Done),
                    Ok(event) => match frames.event(&head, event) {
                        text if text.is_empty() => {}
                        text => yield text,
                    },
                    Err(error) => break frames.failure(&head, &error),
                }
            };
            // What the request held is free before the client can know that it has ended.
            drop(events);
            yield last;
        };
        Ok(Response { body: Body::Events(Box::pin(body)), ..response })
    }
}

async fn fold(head: &mut Head, mut events: Events) -> Result<Whole, Error> {
    let mut whole = Whole { choices: vec![Said::default(); head.choices], ..Whole::default() };
    loop {
        match head.next(&mut events).await? {
            Event::Done => return Ok(whole),
            Event::Vectors(vectors) => whole.vectors = vectors,
            Event::Tokenized(tokenized) => whole.tokenized = *tokenized,
            event => drop(event.choice().map(|choice| whole.choices[choice].add(event))),
        }
    }
}

/// A server-sent event that is named by its `type`.
pub(super) fn named_event(event: &Value) -> String {
    format!("event: {}\ndata: {event}\n\n", event["type"].as_str().unwrap_or_default())
}

/// `base`, with the fields of `more`.
pub(super) fn merged(mut base: Value, more: Value) -> Value {
    if let (Value::Object(base), Value::Object(more)) = (&mut base, more) {
        base.extend(more);
    }
    base
}
