//! What all encoders share. A whole reply is a fold of the same events as a streamed one.

use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant, UNIX_EPOCH};

use futures::{StreamExt, stream};
use roundhouse_api::{
    Delays, Error, ErrorKind, Event, FinishReason, MeteredEvent, MeteredEvents, Request, RequestKind,
    TokenLogprobs, Tokenized, Usage,
};
use serde::de::IgnoredAny;
use serde_json::Value;

use crate::response::{Body, Response};
use crate::{ServedModel, signature};

/// A reply with more numbers than this is written off the threads that serve streams.
const MANY_NUMBERS: usize = 32 << 10;
/// A piece of a streamed body takes no more events once it has this size.
const PIECE_BYTES: usize = 64 << 10;

/// Turns one request's events into its response. The request's decoder chooses it.
pub enum Encoder {
    Whole(Box<WholeEncoder>),
    Stream(Box<dyn StreamEncoder>),
    /// Answers from what is known of the model, without a backend.
    Immediate(Box<dyn FnOnce(&ReplyMetadata) -> Response + Send>),
}

/// Writes a reply that is not streamed, once all its events have come.
type WholeEncoder = dyn FnOnce(&ReplyMetadata, FoldedReply) -> Result<Response, Error> + Send;

/// Writes each event of a streamed reply in the framing of one API.
pub trait StreamEncoder: Send {
    /// The response, but for its body.
    fn headers(&self, _head: &ReplyMetadata) -> Response {
        Response::empty("text/event-stream")
    }

    /// The text for an event, if it has any. `metadata` has counted it.
    fn event(&mut self, metadata: &ReplyMetadata, event: Event) -> String;

    /// Takes the place of `Done`.
    fn failure(&mut self, metadata: &ReplyMetadata, error: &Error) -> String;
}

/// What is known of a reply, beside its choices.
pub struct ReplyMetadata {
    pub id: String,
    pub model: String,
    /// In seconds since 1970.
    pub(crate) created: u64,
    pub(crate) served_model: Arc<dyn ServedModel>,
    pub(crate) choices: usize,
    pub(crate) usage: Usage,
    pub delays: Delays,
    pub(crate) began: Instant,
    /// The time from `began` to the first token.
    pub(crate) first_token: Option<Duration>,
}

/// All the events of a reply that is not streamed, put together.
#[derive(Default)]
pub struct FoldedReply {
    pub(crate) choices: Vec<ChoiceOutput>,
    pub(crate) vectors: Vec<Vec<f32>>,
    pub(crate) tokenized: Tokenized,
}

/// What one choice has generated so far.
#[derive(Clone, Default)]
pub(crate) struct ChoiceOutput {
    pub(crate) blocks: Vec<Block>,
    pub(crate) logprobs: Vec<TokenLogprobs>,
    /// Each token with its text, if the request set `token_events`.
    pub(crate) tokens: Vec<(TokenLogprobs, String)>,
    pub(crate) reason: Option<FinishReason>,
}

/// A run of reasoning, a run of text, or one tool call.
#[derive(Clone)]
pub(crate) struct Block {
    pub(crate) kind: BlockKind,
    /// For a call, its arguments.
    pub(crate) text: String,
}

/// What one run of a choice's output is: reasoning, text or a tool call.
#[derive(Clone, PartialEq)]
pub(crate) enum BlockKind {
    Reasoning,
    Text,
    Call { id: String, name: String },
}

impl ReplyMetadata {
    /// `began` is when the request's body had been read.
    pub fn new(request: &Request, served_model: Arc<dyn ServedModel>, began: Instant) -> Self {
        Self {
            id: request.id.clone(),
            model: request.model.clone(),
            created: UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
            served_model,
            choices: if request.kind == RequestKind::Generate {
                request.prompts.len() * request.n
            } else {
                0
            },
            usage: Usage::default(),
            delays: Delays::default(),
            began,
            first_token: None,
        }
    }

    /// Takes note of the next item of a reply's events, and returns its event.
    fn count(&mut self, next: Option<Result<MeteredEvent, Error>>) -> Result<Event, Error> {
        let Some(metered) = next else {
            return Err(Error::new(ErrorKind::Internal, "the reply broke off"));
        };
        let MeteredEvent { mut event, usage } = metered?;
        if let Event::Call { id, signature: Some(signature), .. } = &mut event {
            signature::append(id, signature);
        }
        self.usage = usage;
        if usage.output_tokens > 0 {
            self.first_token.get_or_insert_with(|| self.began.elapsed());
        }
        Ok(event)
    }

    /// Of `time` since the request came, what the engine took.
    pub(crate) fn engine_time(&self, time: Duration) -> Duration {
        time.saturating_sub(self.delays.preparing + self.delays.queueing)
    }
}

impl ChoiceOutput {
    /// If the last block is new or has grown, returns where its new text starts.
    pub(crate) fn add(&mut self, event: Event) -> Option<usize> {
        let (kind, text) = match event {
            Event::Text { text, logprobs, .. } => {
                self.logprobs.extend(logprobs);
                (BlockKind::Text, text)
            }
            Event::Reasoning { text, .. } => (BlockKind::Reasoning, text),
            Event::Arguments { text, .. } => {
                // Text may have come between, from an engine that parses calls itself.
                let place =
                    self.blocks.iter().rposition(|block| matches!(block.kind, BlockKind::Call { .. }))?;
                let start = self.blocks[place].text.len();
                self.blocks[place].text += &text;
                return (place + 1 == self.blocks.len()).then_some(start);
            }
            Event::Call { id, name, .. } => {
                self.blocks.push(Block { kind: BlockKind::Call { id, name }, text: String::new() });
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

    /// Removes a last call whose arguments were cut off, since a client would try to run it.
    pub(crate) fn drop_cut_call(&mut self) {
        if !matches!(self.reason, Some(FinishReason::Length | FinishReason::ContentFilter)) {
            return;
        }
        let last = self.blocks.iter().rposition(|block| matches!(block.kind, BlockKind::Call { .. }));
        if let Some(place) = last
            && serde_json::from_str::<IgnoredAny>(&self.blocks[place].text).is_err()
        {
            self.blocks.remove(place);
        }
    }

    pub(crate) fn all(&self, kind: &BlockKind) -> String {
        self.blocks.iter().filter(|block| block.kind == *kind).map(|block| &*block.text).collect()
    }

    /// Each with its id, its name and its arguments.
    pub(crate) fn calls(&self) -> impl Iterator<Item = (&str, &str, &str)> {
        self.blocks.iter().filter_map(|block| match &block.kind {
            BlockKind::Call { id, name } => Some((&**id, &**name, &*block.text)),
            _ => None,
        })
    }
}

impl Encoder {
    pub(crate) fn whole(
        encode: impl FnOnce(&ReplyMetadata, FoldedReply) -> Result<Response, Error> + Send + 'static,
    ) -> Self {
        Self::Whole(Box::new(encode))
    }

    /// For a reply that is one JSON value.
    pub(crate) fn json(encode: impl FnOnce(&ReplyMetadata, FoldedReply) -> Value + Send + 'static) -> Self {
        Self::whole(|metadata, whole| Ok(Response::json(&encode(metadata, whole))))
    }

    pub async fn encode(self, mut metadata: ReplyMetadata, events: MeteredEvents) -> Result<Response, Error> {
        let mut frames = match self {
            Self::Immediate(answer) => return Ok(answer(&metadata)),
            Self::Stream(frames) => frames,
            Self::Whole(encode) => {
                let whole = fold(&mut metadata, events).await?;
                let numbers = whole.vectors.iter().map(Vec::len).sum::<usize>() + whole.tokenized.ids.len();
                let encode = move || encode(&metadata, whole);
                return if numbers > MANY_NUMBERS { tokio::task::block_in_place(encode) } else { encode() };
            }
        };
        let response = frames.headers(&metadata);
        let mut events = Some(events);
        // All the events that are ready make one piece of the body, and so one write.
        let body = stream::poll_fn(move |context| {
            let mut piece = String::new();
            while piece.len() < PIECE_BYTES
                && let Some(Poll::Ready(next)) = events.as_mut().map(|events| events.poll_next_unpin(context))
            {
                let next = metadata.count(next);
                // What the request held is free before the client can know that it has ended.
                if matches!(next, Ok(Event::Done) | Err(_)) {
                    events = None;
                }
                let text = match next {
                    Ok(event) => frames.event(&metadata, event),
                    Err(error) => frames.failure(&metadata, &error),
                };
                if piece.is_empty() { piece = text } else { piece += &text }
            }
            match events {
                _ if !piece.is_empty() => Poll::Ready(Some(piece)),
                Some(_) => Poll::Pending,
                None => Poll::Ready(None),
            }
        });
        Ok(Response { body: Body::Events(Box::pin(body)), ..response })
    }
}

async fn fold(metadata: &mut ReplyMetadata, mut events: MeteredEvents) -> Result<FoldedReply, Error> {
    let mut whole =
        FoldedReply { choices: vec![ChoiceOutput::default(); metadata.choices], ..FoldedReply::default() };
    loop {
        match metadata.count(events.next().await)? {
            Event::Done => {
                whole.choices.iter_mut().for_each(ChoiceOutput::drop_cut_call);
                return Ok(whole);
            }
            Event::Vectors(vectors) => whole.vectors = vectors,
            Event::Tokenized(tokenized) => whole.tokenized = *tokenized,
            event => {
                if let Some(choice) = event.choice() {
                    whole.choices[choice].add(event);
                }
            }
        }
    }
}

/// A server-sent event that is named by its `type`.
pub(crate) fn named_event(event: &Value) -> String {
    format!("event: {}\ndata: {event}\n\n", event["type"].as_str().unwrap_or_default())
}

/// `base`, with the fields of `more`.
pub(crate) fn merged(mut base: Value, more: Value) -> Value {
    if let (Value::Object(base), Value::Object(more)) = (&mut base, more) {
        base.extend(more);
    }
    base
}
