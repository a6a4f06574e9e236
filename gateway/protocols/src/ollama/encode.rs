//! Events into Ollama's replies: one object, or a line for each piece.

use std::time::Duration;

use roundhouse_api::{Error, Event, FinishReason};
use serde::Serialize;
use serde_json::{Value, json};

use crate::ApiFamily;
use crate::fields::{Field, Fields};
use crate::openai::token_entries;
use crate::reply::{Block, BlockKind, ChoiceOutput, Encoder, ReplyMetadata, StreamEncoder, merged};
use crate::response::Response;
use crate::stencil::Stencil;

/// Writes a reply of `/api/chat` or `/api/generate`, whole or streamed.
pub(super) struct Writer {
    is_chat: bool,
    streams: bool,
    unloads: bool,
    /// What has not been sent. A call is sent whole, since its arguments are an object here.
    output: ChoiceOutput,
    calls: usize,
    /// A line of the answer, with its time and its text left out.
    text_line: Option<Stencil<2>>,
}

impl Writer {
    pub(super) fn new(is_chat: bool, fields: &mut Fields) -> Result<Self, Error> {
        let is_zero = |field: Field| {
            field.value.as_f64() == Some(0.0) || ["0", "0s", "0m"].iter().any(|zero| field.value == *zero)
        };
        let streams = fields.get("stream", Field::boolean)?.unwrap_or(true);
        let unloads = fields.take("keep_alive").is_some_and(is_zero);
        Ok(Self { is_chat, streams, unloads, output: ChoiceOutput::default(), calls: 0, text_line: None })
    }

    pub(super) fn encoder(mut self) -> Encoder {
        if self.streams {
            return Encoder::Stream(Box::new(self));
        }
        Encoder::json(move |metadata, whole| {
            self.last(metadata, &whole.choices.into_iter().next().unwrap_or_default())
        })
    }

    /// The answer to a request with no prompt. Models here are always loaded.
    pub(super) fn loaded(mut self) -> Encoder {
        let ending = json!({"done": true, "done_reason": if self.unloads { "unload" } else { "load" }});
        Encoder::Immediate(Box::new(move |metadata| {
            Response::json(&merged(self.line(metadata, &ChoiceOutput::default()), ending))
        }))
    }

    fn line(&mut self, metadata: &ReplyMetadata, output: &ChoiceOutput) -> Value {
        let mut text = output.all(&BlockKind::Text);
        let thinking = output.all(&BlockKind::Reasoning);
        let mut calls = Vec::new();
        for (id, name, arguments) in output.calls() {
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
        let line = json!({"model": metadata.model, "created_at": now()});
        let mut line = merged(line, if self.is_chat { json!({"message": words}) } else { words });
        if !output.logprobs.is_empty() {
            line["logprobs"] = json!(token_entries(&output.logprobs));
        }
        merged(line, json!({"done": false}))
    }

    fn text_line(&mut self, metadata: &ReplyMetadata, text: &str) -> String {
        let stencil = self.text_line.take().unwrap_or_else(|| {
            Stencil::new(|hole| {
                let blocks = vec![Block { kind: BlockKind::Text, text: hole.into() }];
                let mut line = self.line(metadata, &ChoiceOutput { blocks, ..ChoiceOutput::default() });
                line["created_at"] = hole.into();
                format!("{line}\n")
            })
        });
        self.text_line.insert(stencil).fill([now().into(), text.into()])
    }

    fn last(&mut self, metadata: &ReplyMetadata, output: &ChoiceOutput) -> Value {
        let total = metadata.began.elapsed();
        let first_token = metadata.first_token.unwrap_or(total);
        let done_reason = match output.reason.unwrap_or(FinishReason::Stop) {
            FinishReason::Length => "length",
            FinishReason::ContentFilter => "content_filter",
            FinishReason::Stop | FinishReason::StopString(_) | FinishReason::ToolCalls => "stop",
        };
        let ending = json!({
            "done": true, "done_reason": done_reason,
            "total_duration": nanoseconds(total), "load_duration": 0,
            "prompt_eval_count": metadata.usage.prompt_tokens, "prompt_eval_duration": nanoseconds(metadata.engine_time(first_token)),
            "eval_count": metadata.usage.output_tokens, "eval_duration": nanoseconds(total.saturating_sub(first_token)),
        });
        merged(self.line(metadata, output), ending)
    }
}

fn now() -> String {
    jiff::Timestamp::now().to_string()
}

/// Clients divide by these.
fn nanoseconds(time: Duration) -> u64 {
    (time.as_nanos() as u64).max(1)
}

impl StreamEncoder for Writer {
    fn headers(&self, _: &ReplyMetadata) -> Response {
        Response::empty("application/x-ndjson")
    }

    fn event(&mut self, metadata: &ReplyMetadata, event: Event) -> String {
        let is_done = event == Event::Done;
        self.output.add(event);
        self.output.drop_cut_call();
        let is_calling = |output: &ChoiceOutput| {
            output.blocks.last().is_some_and(|last| matches!(last.kind, BlockKind::Call { .. }))
        };
        let open = (is_calling(&self.output) && !is_done).then(|| self.output.blocks.pop()).flatten();
        let rest = ChoiceOutput {
            blocks: Vec::from_iter(open),
            reason: self.output.reason,
            ..ChoiceOutput::default()
        };
        let due = std::mem::replace(&mut self.output, rest);
        if let ([Block { kind: BlockKind::Text, text }], [], false) =
            (&due.blocks[..], &due.logprobs[..], is_done)
        {
            return self.text_line(metadata, text);
        }
        let has_news = !due.blocks.is_empty() || !due.logprobs.is_empty();
        let news = has_news.then(|| self.line(metadata, &due));
        let last = is_done
            .then(|| self.last(metadata, &ChoiceOutput { reason: due.reason, ..ChoiceOutput::default() }));
        news.into_iter().chain(last).map(|line| format!("{line}\n")).collect()
    }

    fn failure(&mut self, _: &ReplyMetadata, error: &Error) -> String {
        format!("{}\n", ApiFamily::Ollama.body(error))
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
    pub(super) fn new(metadata: &ReplyMetadata, embeddings: Vec<Vec<f32>>) -> Self {
        let model = metadata.model.clone();
        let total_duration = nanoseconds(metadata.began.elapsed());
        Self {
            model,
            embeddings,
            total_duration,
            load_duration: 0,
            prompt_eval_count: metadata.usage.prompt_tokens,
        }
    }
}
