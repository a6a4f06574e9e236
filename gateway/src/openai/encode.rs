//! Events into OpenAI's replies. A whole reply is a fold of the same events as a streamed one.

use std::fmt::Write;

use async_stream::stream;
use futures::StreamExt;
use futures::stream::BoxStream;
use roundhouse_api::{Error, ErrorKind, Event, Events, FinishReason, TokenLogprobs, Usage};
use serde_json::{Map, Value, json};

use super::Api;
use super::error::error_body;

/// What every object of one reply repeats.
pub(super) struct Encoder {
    pub(super) api: Api,
    pub(super) id: String,
    pub(super) created: u64,
    pub(super) model: String,
    pub(super) choices: usize,
    pub(super) logprobs: bool,
}

/// A choice, or a piece of one.
#[derive(Clone, Default)]
struct Part {
    text: String,
    reasoning: String,
    logprobs: Vec<TokenLogprobs>,
    reason: Option<FinishReason>,
}

async fn next(events: &mut Events) -> Result<Event, Error> {
    events.next().await.unwrap_or_else(|| Err(Error::new(ErrorKind::Internal, "the reply broke off")))
}

impl Encoder {
    pub(super) async fn whole(self, mut events: Events) -> Result<Value, Error> {
        let (mut parts, mut usage) = (vec![Part::default(); self.choices], Usage::default());
        loop {
            let event = next(&mut events).await?;
            usage.count(&event);
            match event {
                Event::Prefilled { .. } | Event::Counted(_) => {}
                Event::Reasoning { choice, text } => parts[choice].reasoning += &text,
                Event::Text { choice, text, logprobs, .. } => {
                    parts[choice].text += &text;
                    parts[choice].logprobs.extend(logprobs);
                }
                Event::Finished { choice, reason } => parts[choice].reason = Some(reason),
                Event::Done => break,
            }
        }
        let choices = parts.iter().enumerate().map(|(index, part)| match self.api {
            Api::Chat => self.choice(
                index,
                part,
                "message",
                json!({"role": "assistant", "content": part.text, "refusal": null}),
            ),
            Api::Completions => self.choice(index, part, "text", json!(part.text)),
        });
        Ok(self.envelope("chat.completion", choices.collect(), Some(usage_json(usage))))
    }

    /// A failure ends the stream with an error event, and no `[DONE]`.
    pub(super) fn stream(self, mut events: Events, include_usage: bool) -> BoxStream<'static, String> {
        let (mut opened, mut usage) = (self.api != Api::Chat, Usage::default());
        Box::pin(stream! {
            let frame = |choices: Vec<Value>, usage: Value| {
                format!("data: {}\n\n", self.envelope("chat.completion.chunk", choices, include_usage.then_some(usage)))
            };
            let ending = loop {
                let (index, part) = match next(&mut events).await.inspect(|event| usage.count(event)) {
                    Ok(Event::Text { choice, text, logprobs, .. }) if !text.is_empty() || !logprobs.is_empty() => {
                        (choice, Part { text, logprobs, ..Part::default() })
                    }
                    Ok(Event::Reasoning { choice, text }) => (choice, Part { reasoning: text, ..Part::default() }),
                    Ok(Event::Finished { choice, reason }) => (choice, Part { reason: Some(reason), ..Part::default() }),
                    Ok(Event::Text { .. } | Event::Prefilled { .. } | Event::Counted(_)) => continue,
                    Ok(Event::Done) if include_usage => break frame(vec![], usage_json(usage)) + "data: [DONE]\n\n",
                    Ok(Event::Done) => break "data: [DONE]\n\n".to_owned(),
                    Err(error) => break format!("data: {}\n\n", error_body(&error)),
                };
                // All choices open together and in order: OpenAI's client fails on one that opens early.
                if !std::mem::replace(&mut opened, true) {
                    for index in 0..self.choices {
                        let role = json!({"role": "assistant", "content": ""});
                        yield frame(vec![self.choice(index, &Part::default(), "delta", role)], Value::Null);
                    }
                }
                let choice = match self.api {
                    Api::Chat if part.reason.is_some() => self.choice(index, &part, "delta", json!({})),
                    Api::Chat => self.choice(index, &part, "delta", json!({"content": part.text})),
                    Api::Completions => self.choice(index, &part, "text", json!(part.text)),
                };
                yield frame(vec![choice], Value::Null);
            };
            // What the request held is free before the client can know that it has ended.
            drop(events);
            yield ending;
        })
    }

    fn envelope(&self, chat_object: &str, choices: Vec<Value>, usage: Option<Value>) -> Value {
        let (prefix, object) =
            if self.api == Api::Chat { ("chatcmpl", chat_object) } else { ("cmpl", "text_completion") };
        let mut envelope = json!({"id": format!("{prefix}-{}", self.id), "object": object, "created": self.created, "model": self.model});
        envelope["choices"] = choices.into();
        usage.into_iter().for_each(|usage| envelope["usage"] = usage);
        envelope
    }

    fn choice(&self, index: usize, part: &Part, key: &str, content: Value) -> Value {
        let mut choice = json!({"index": index, key: content, "logprobs": null});
        if !part.reasoning.is_empty() && self.api == Api::Chat {
            choice[key]["reasoning_content"] = part.reasoning.as_str().into();
        }
        // A streamed piece has logprobs only for its own tokens; a whole choice always has the object.
        if !part.logprobs.is_empty() || (self.logprobs && key != "delta") {
            choice["logprobs"] = if self.api == Api::Chat {
                chat_logprobs(&part.logprobs)
            } else {
                text_logprobs(&part.logprobs)
            };
        }
        choice["finish_reason"] = json!(part.reason.map(|reason| match reason {
            FinishReason::Stop => "stop",
            FinishReason::Length => "length",
            FinishReason::ContentFilter => "content_filter",
        }));
        choice
    }
}

fn usage_json(usage: Usage) -> Value {
    json!({
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.prompt_tokens + usage.output_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    })
}

fn chat_logprobs(tokens: &[TokenLogprobs]) -> Value {
    let entry = |bytes: &[u8], logprob: Option<f32>| json!({"token": spelling(bytes), "logprob": logprob, "bytes": bytes});
    let content = tokens.iter().map(|token| {
        let mut chosen = entry(&token.bytes, token.logprob);
        chosen["top_logprobs"] =
            token.top.iter().map(|other| entry(&other.bytes, Some(other.logprob))).collect();
        chosen
    });
    Value::from_iter([("content", content.collect()), ("refusal", Value::Null)])
}

fn text_logprobs(tokens: &[TokenLogprobs]) -> Value {
    // Here the alternatives include the chosen token. Of two that are spelled alike, the likelier stands.
    let top = |token: &TokenLogprobs| {
        let mut top = Map::new();
        for (bytes, logprob) in token
            .top
            .iter()
            .map(|other| (&other.bytes, other.logprob))
            .chain([(&token.bytes, token.logprob?)])
        {
            top.entry(spelling(bytes)).or_insert(json!(logprob));
        }
        Some(top)
    };
    let column = |cell: &dyn Fn(&TokenLogprobs) -> Value| tokens.iter().map(cell).collect::<Value>();
    Value::from_iter([
        ("tokens", column(&|token| spelling(&token.bytes).into())),
        ("token_logprobs", column(&|token| token.logprob.into())),
        ("top_logprobs", column(&|token| top(token).into())),
        ("text_offset", column(&|token| token.offset.into())),
    ])
}

/// A token that is not whole characters is written as OpenAI writes it: `bytes:\xf0\x9f`.
fn spelling(bytes: &[u8]) -> String {
    let escape = |mut text: String, byte: &u8| {
        let _ = write!(text, "\\x{byte:02x}");
        text
    };
    str::from_utf8(bytes).map_or_else(|_| bytes.iter().fold("bytes:".to_owned(), escape), str::to_owned)
}
