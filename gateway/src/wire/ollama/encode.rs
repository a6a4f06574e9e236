//! Events into Ollama's replies: one object, or a line for each piece.

use std::time::Duration;

use roundhouse_api::{Error, Event, FinishReason};
use serde::Serialize;
use serde_json::{Value, json};

use crate::server::Response;
use crate::wire::Family;
use crate::wire::fields::{Field, Fields};
use crate::wire::openai::token_entries;
use crate::wire::reply::{Encoder, Frames, Head, Kind, Said, merged};

pub(super) struct Writer {
    is_chat: bool,
    streams: bool,
    unloads: bool,
    /// What has not been sent. A call is sent whole, since its arguments are an object here.
    said: Said,
    calls: usize,
}

impl Writer {
    pub(super) fn new(is_chat: bool, fields: &mut Fields) -> Result<Self, Error> {
        let is_zero = |field: Field| {
            field.value.as_f64() == Some(0.0) || ["0", "0s", "0m"].iter().any(|zero| field.value == *zero)
        };
        let (streams, unloads) = (
            fields.get("stream", Field::boolean)?.unwrap_or(true),
            fields.take("keep_alive").is_some_and(is_zero),
        );
        Ok(Self { is_chat, streams, unloads, said: Said::default(), calls: 0 })
    }

    pub(super) fn encoder(mut self) -> Encoder {
        if self.streams {
            return Encoder::Stream(Box::new(self));
        }
        Encoder::json(move |head, whole| {
            self.last(head, &whole.choices.into_iter().next().unwrap_or_default())
        })
    }

    /// The answer to a request with no prompt. Models here are always loaded.
    pub(super) fn loaded(mut self) -> Encoder {
        let ending = json!({"done": true, "done_reason": if self.unloads { "unload" } else { "load" }});
        Encoder::Alone(Box::new(move |head| {
            Response::json(&merged(self.line(head, &Said::default()), ending))
        }))
    }

    fn line(&mut self, head: &Head, said: &Said) -> Value {
        let (mut text, thinking, mut calls) = (said.all(&Kind::Text), said.all(&Kind::Reasoning), Vec::new());
        for (id, name, arguments) in said.calls() {
            match serde_json::from_str(arguments) {
                Ok(Value::Object(arguments)) => {
                    calls.push(json!({"id": id, "function": {"index": self.calls, "name": name, "arguments": arguments}}));
                    self.calls += 1;
                }
                _ => text += &format!("{name}({arguments})"),
            }
        }
        let mut words = if self.is_chat {
            json!({"role": "assistant", "content": text})
        } else {
            json!({"response": text})
        };
        if !thinking.is_empty() {
            words["thinking"] = thinking.into();
        }
        if !calls.is_empty() {
            words["tool_calls"] = calls.into();
        }
        let line = json!({"model": head.model, "created_at": jiff::Timestamp::now().to_string()});
        let mut line = merged(line, if self.is_chat { json!({"message": words}) } else { words });
        if !said.logprobs.is_empty() {
            line["logprobs"] = token_entries(&said.logprobs);
        }
        merged(line, json!({"done": false}))
    }

    fn last(&mut self, head: &Head, said: &Said) -> Value {
        let total = head.began.elapsed();
        let first_token = head.first_token.unwrap_or(total);
        let ending = json!({
            "done": true, "done_reason": if said.reason == Some(FinishReason::Length) { "length" } else { "stop" },
            "total_duration": nanoseconds(total), "load_duration": 0,
            "prompt_eval_count": head.usage.prompt_tokens, "prompt_eval_duration": nanoseconds(head.engine_time(first_token)),
            "eval_count": head.usage.output_tokens, "eval_duration": nanoseconds(total.saturating_sub(first_token)),
        });
        merged(self.line(head, said), ending)
    }
}

/// Clients divide by these.
fn nanoseconds(time: Duration) -> u64 {
    (time.as_nanos() as u64).max(1)
}

impl Frames for Writer {
    fn headers(&self, _: &Head) -> Response {
        Response::empty("application/x-ndjson")
    }

    fn event(&mut self, head: &Head, event: Event) -> String {
        let is_done = event == Event::Done;
        self.said.add(event);
        let is_calling =
            |said: &Said| said.blocks.last().is_some_and(|last| matches!(last.kind, Kind::Call { .. }));
        let open = (is_calling(&self.said) && !is_done).then(|| self.said.blocks.pop()).flatten();
        let rest = Said { blocks: Vec::from_iter(open), reason: self.said.reason, ..Said::default() };
        let due = std::mem::replace(&mut self.said, rest);
        let has_news = !due.blocks.is_empty() || !due.logprobs.is_empty();
        let news = has_news.then(|| self.line(head, &due));
        let last = is_done.then(|| self.last(head, &Said { reason: due.reason, ..Said::default() }));
        news.into_iter().chain(last).map(|line| format!("{line}\n")).collect()
    }

    fn failure(&mut self, _: &Head, error: &Error) -> String {
        format!("{}\n", Family::Ollama.body(error))
    }
}

/// Not a `Value`, which would write each number in double precision.
#[derive(Serialize)]
pub(super) struct Embeddings {
    model: String,
    embeddings: Vec<Vec<f32>>,
    total_duration: u64,
    load_duration: u64,
    prompt_eval_count: usize,
}

impl Embeddings {
    pub(super) fn new(head: &Head, embeddings: Vec<Vec<f32>>) -> Self {
        let (model, total_duration) = (head.model.clone(), nanoseconds(head.began.elapsed()));
        Self {
            model,
            embeddings,
            total_duration,
            load_duration: 0,
            prompt_eval_count: head.usage.prompt_tokens,
        }
    }
}
