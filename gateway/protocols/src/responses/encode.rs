//! Events into a response, or into the stream that builds one.

use std::time::UNIX_EPOCH;

use roundhouse_api::{Error, Event, FinishReason};
use serde_json::{Value, json};

use super::echo::Echo;
use super::tool_set::ToolSet;
use crate::ApiFamily;
use crate::openai::token_entries;
use crate::reply::{
    Block, BlockKind, ChoiceOutput, Encoder, ReplyMetadata, StreamEncoder, merged, named_event,
};
use crate::stencil::Stencil;

/// Open Responses requires this after the last event. OpenAI does not send it, but its clients know it.
const DONE: &str = "data: [DONE]\n\n";

/// Writes a reply of the Responses API, whole or streamed.
pub(super) struct Writer {
    echo: Echo,
    tool_set: ToolSet,
    output: ChoiceOutput,
    /// The events that have been sent, and the logprobs in them.
    sent: usize,
    scored: usize,
    /// For the open item, with its text and its number left out.
    delta: Option<Stencil<2>>,
}

impl Writer {
    pub(super) fn new(echo: Echo, tool_set: ToolSet) -> Self {
        Self { echo, tool_set, output: ChoiceOutput::default(), sent: 0, scored: 0, delta: None }
    }

    pub(super) fn whole(self) -> Encoder {
        Encoder::json(move |metadata, whole| {
            Self { output: whole.choices.into_iter().next().unwrap_or_default(), ..self }.ended(metadata)
        })
    }

    pub(super) fn stream(self) -> Encoder {
        Encoder::Stream(Box::new(self))
    }

    fn response(&self, metadata: &ReplyMetadata, status: &str) -> Value {
        let output = Value::from_iter((0..self.output.blocks.len()).map(|index| self.item(metadata, index)));
        let usage = metadata.usage;
        let usage = json!({
            "input_tokens": usage.prompt_tokens, "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.output_tokens, "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.output_tokens,
        });
        let completed_at =
            (status == "completed").then(|| UNIX_EPOCH.elapsed().unwrap_or_default().as_secs());
        let response = json!({
            "id": format!("resp_{}", metadata.id), "object": "response", "created_at": metadata.created,
            "completed_at": completed_at, "status": status, "model": metadata.model, "output": output, "error": null,
            "incomplete_details": null, "usage": usage,
        });
        merged(response, self.echo.fields(metadata))
    }

    fn ended(&self, metadata: &ReplyMetadata) -> Value {
        let cut = self.cut().map(|reason| json!({"reason": reason}));
        let response = self.response(metadata, if cut.is_some() { "incomplete" } else { "completed" });
        merged(response, json!({"incomplete_details": cut}))
    }

    fn cut(&self) -> Option<&'static str> {
        match self.output.reason? {
            FinishReason::Length => Some("max_output_tokens"),
            FinishReason::ContentFilter => Some("content_filter"),
            FinishReason::Stop | FinishReason::StopString(_) | FinishReason::ToolCalls => None,
        }
    }

    /// A block as an item that is done.
    fn item(&self, metadata: &ReplyMetadata, index: usize) -> Value {
        let (blocks, Block { kind, text }) = (&self.output.blocks, &self.output.blocks[index]);
        let is_cut = index + 1 == blocks.len() && (self.cut().is_some() || self.output.reason.is_none());
        let (prefix, item) = match kind {
            BlockKind::Reasoning => {
                ("rs", json!({"type": "reasoning", "summary": [], "content": [part(kind, text)]}))
            }
            BlockKind::Text => {
                let is_first = blocks[..index].iter().all(|block| block.kind != BlockKind::Text);
                let logprobs = token_entries(if is_first { &self.output.logprobs } else { &[] });
                (
                    "msg",
                    json!({"type": "message", "role": "assistant", "content": [merged(part(kind, text), json!({"logprobs": logprobs}))]}),
                )
            }
            BlockKind::Call { id, name } => {
                let origin = self.tool_set.origins.get(name);
                let mut call = json!({"call_id": id, "name": origin.map_or(name, |origin| &origin.name)});
                origin
                    .and_then(|origin| origin.namespace.as_deref())
                    .into_iter()
                    .for_each(|space| call["namespace"] = space.into());
                if origin.is_some_and(|origin| origin.is_custom) {
                    let arguments = serde_json::from_str::<Value>(text).unwrap_or_default();
                    (
                        "ctc",
                        merged(
                            call,
                            json!({"type": "custom_tool_call", "input": arguments["input"].as_str().unwrap_or(text)}),
                        ),
                    )
                } else {
                    ("fc", merged(call, json!({"type": "function_call", "arguments": text})))
                }
            }
        };
        let status = if is_cut { "incomplete" } else { "completed" };
        merged(json!({"id": format!("{prefix}_{}_{index}", metadata.id), "status": status}), item)
    }

    fn opening(&self, metadata: &ReplyMetadata, index: usize) -> Vec<Value> {
        let mut item = self.item(metadata, index);
        let kind = &self.output.blocks[index].kind;
        item["status"] = "in_progress".into();
        item.get_mut("content").into_iter().for_each(|content| *content = json!([]));
        let added =
            json!({"type": "response.content_part.added", "content_index": 0, "part": part(kind, "")});
        let added = item.get("content").map(|_| about(&item, index, added));
        [json!({"type": "response.output_item.added", "output_index": index, "item": item})]
            .into_iter()
            .chain(added)
            .collect()
    }

    /// The event for the last block's text from `start` on, and for the logprobs that have not been sent.
    fn delta(&mut self, metadata: &ReplyMetadata, start: usize) -> Option<String> {
        let index = self.output.blocks.len() - 1;
        let Block { kind, text } = &self.output.blocks[index];
        let (prefix, name) = match kind {
            _ if start == text.len() => return None,
            BlockKind::Reasoning => ("rs", "response.reasoning_text.delta"),
            BlockKind::Text => ("msg", "response.output_text.delta"),
            // Its text is known only once its JSON is whole.
            BlockKind::Call { name, .. }
                if self.tool_set.origins.get(name).is_some_and(|origin| origin.is_custom) =>
            {
                return None;
            }
            BlockKind::Call { .. } => ("fc", "response.function_call_arguments.delta"),
        };
        let mut logprobs = &[][..];
        if *kind == BlockKind::Text {
            logprobs =
                &self.output.logprobs[std::mem::replace(&mut self.scored, self.output.logprobs.len())..];
        }
        let write = |text: &str, number: Value| {
            let details = match kind {
                BlockKind::Reasoning => json!({"content_index": 0}),
                BlockKind::Text => json!({"content_index": 0, "logprobs": token_entries(logprobs)}),
                BlockKind::Call { .. } => json!({}),
            };
            let item_id = format!("{prefix}_{}_{index}", metadata.id);
            let place =
                json!({"item_id": item_id, "output_index": index, "delta": text, "sequence_number": number});
            named_event(&merged(merged(json!({"type": name}), details), place))
        };
        let number = Value::from(self.sent);
        self.sent += 1;
        if !logprobs.is_empty() {
            return Some(write(&text[start..], number));
        }
        let stencil = self.delta.get_or_insert_with(|| Stencil::new(|hole| write(hole, hole.into())));
        Some(stencil.fill([text[start..].into(), number]))
    }

    fn closing(&self, metadata: &ReplyMetadata, index: usize) -> Vec<Value> {
        let item = self.item(metadata, index);
        let part = &item["content"][0];
        let part_done = json!({"type": "response.content_part.done", "content_index": 0, "part": part});
        let events = match item["type"].as_str().unwrap_or_default() {
            "reasoning" => vec![
                json!({"type": "response.reasoning_text.done", "content_index": 0, "text": part["text"]}),
                part_done,
            ],
            "message" => vec![
                json!({"type": "response.output_text.done", "content_index": 0, "text": part["text"], "logprobs": part["logprobs"]}),
                part_done,
            ],
            "function_call" => vec![
                json!({"type": "response.function_call_arguments.done", "name": item["name"], "arguments": item["arguments"]}),
            ],
            _ => vec![
                json!({"type": "response.custom_tool_call_input.delta", "delta": item["input"]}),
                json!({"type": "response.custom_tool_call_input.done", "input": item["input"]}),
            ],
        };
        let done = json!({"type": "response.output_item.done", "output_index": index, "item": item});
        events.into_iter().map(|event| about(&item, index, event)).chain([done]).collect()
    }

    /// Numbers the events, and opens the response before the first.
    fn write(&mut self, metadata: &ReplyMetadata, events: Vec<Value>) -> String {
        let mut all = Vec::new();
        if self.sent == 0 {
            for kind in ["response.created", "response.in_progress"] {
                let response = merged(self.response(metadata, "in_progress"), json!({"output": []}));
                all.push(json!({"type": kind, "response": response}));
            }
        }
        all.extend(events);
        let mut text = String::new();
        for event in all {
            text += &named_event(&merged(event, json!({"sequence_number": self.sent})));
            self.sent += 1;
        }
        text
    }
}

fn part(kind: &BlockKind, text: &str) -> Value {
    match kind {
        BlockKind::Reasoning => json!({"type": "reasoning_text", "text": text}),
        _ => json!({"type": "output_text", "text": text, "annotations": [], "logprobs": []}),
    }
}

fn about(item: &Value, index: usize, event: Value) -> Value {
    merged(event, json!({"item_id": item["id"], "output_index": index}))
}

impl StreamEncoder for Writer {
    fn event(&mut self, metadata: &ReplyMetadata, event: Event) -> String {
        let mut events = Vec::new();
        let before = self.output.blocks.len();
        let is_done = event == Event::Done;
        let grown = self.output.add(event);
        let after = self.output.blocks.len();
        if before > 0 && (after > before || is_done) {
            events.extend(self.closing(metadata, before - 1));
        }
        if after > before {
            events.extend(self.opening(metadata, before));
            self.delta = None;
        }
        if is_done {
            let kind = if self.cut().is_some() { "response.incomplete" } else { "response.completed" };
            events.push(json!({"type": kind, "response": self.ended(metadata)}));
        }
        let written = self.write(metadata, events);
        match grown.and_then(|start| self.delta(metadata, start)) {
            Some(delta) => written + &delta,
            None if is_done => written + DONE,
            None => written,
        }
    }

    fn failure(&mut self, metadata: &ReplyMetadata, error: &Error) -> String {
        let told = ApiFamily::OpenAi.body(error)["error"].take();
        let code = if told["type"] == "server_error" { &told["type"] } else { &told["code"] };
        let failed = merged(
            self.response(metadata, "failed"),
            json!({"error": {"code": code, "message": told["message"]}}),
        );
        self.write(
            metadata,
            vec![
                // OpenAI describes its fields beside the type, and Open Responses inside `error`.
                merged(told.clone(), json!({"type": "error", "error": told})),
                json!({"type": "response.failed", "response": failed}),
            ],
        ) + DONE
    }
}
