//! Events into a message, or into the stream that builds one.

use roundhouse_api::{Error, Event, FinishReason, Usage};
use serde_json::{Value, json};

use crate::ApiFamily;
use crate::reply::{
    Block, BlockKind, ChoiceOutput, Encoder, ReplyMetadata, StreamEncoder, merged, named_event,
};
use crate::response::Response;
use crate::stencil::Stencil;

pub(super) fn whole(stops: Vec<String>) -> Encoder {
    Encoder::whole(move |metadata, whole| {
        let output = whole.choices.into_iter().next().unwrap_or_default();
        let content = output.blocks.iter().map(|Block { kind, text }| {
            match (kind, serde_json::from_str::<Value>(text)) {
                (BlockKind::Call { .. }, Ok(input @ Value::Object(_))) => {
                    merged(block(kind, ""), json!({"input": input}))
                }
                // The tool will refuse it, and the model can then try again.
                (BlockKind::Call { .. }, _) => {
                    merged(block(kind, ""), json!({"input": {"INVALID_JSON": text}}))
                }
                _ => block(kind, text),
            }
        });
        let message = merged(message(metadata, content.collect()), ending(output.reason, &stops));
        Ok(Response::json(&message).with("request-id", &metadata.id))
    })
}

pub(super) fn stream(stops: Vec<String>) -> Encoder {
    Encoder::Stream(Box::new(Stream { stops, output: ChoiceOutput::default(), is_open: false, delta: None }))
}

fn message(metadata: &ReplyMetadata, content: Vec<Value>) -> Value {
    json!({
        "id": format!("msg_{}", metadata.id), "type": "message", "role": "assistant", "model": metadata.model, "content": content,
        "stop_reason": null, "stop_sequence": null, "stop_details": null, "container": null, "diagnostics": null,
        "usage": usage(metadata.usage),
    })
}

fn block(kind: &BlockKind, text: &str) -> Value {
    match kind {
        BlockKind::Reasoning => json!({"type": "thinking", "thinking": text, "signature": ""}),
        BlockKind::Text => json!({"type": "text", "text": text, "citations": []}),
        BlockKind::Call { id, name } => {
            json!({"type": "tool_use", "id": id, "name": name, "input": {}, "caller": {"type": "direct"}})
        }
    }
}

fn delta(kind: &BlockKind, index: usize, text: &str) -> String {
    let delta = match kind {
        BlockKind::Reasoning => json!({"type": "thinking_delta", "thinking": text}),
        BlockKind::Text => json!({"type": "text_delta", "text": text}),
        BlockKind::Call { .. } => json!({"type": "input_json_delta", "partial_json": text}),
    };
    named_event(&json!({"type": "content_block_delta", "index": index, "delta": delta}))
}

fn ending(reason: Option<FinishReason>, stops: &[String]) -> Value {
    let (reason, stop) = match reason.unwrap_or(FinishReason::Stop) {
        FinishReason::Stop => ("end_turn", None),
        FinishReason::StopString(which) => ("stop_sequence", stops.get(which)),
        FinishReason::ToolCalls => ("tool_use", None),
        FinishReason::Length => ("max_tokens", None),
        FinishReason::ContentFilter => ("refusal", None),
    };
    let details =
        (reason == "refusal").then(|| json!({"type": "refusal", "category": null, "explanation": null}));
    json!({"stop_reason": reason, "stop_sequence": stop, "stop_details": details, "container": null})
}

/// Here the cached tokens are not among the input's.
fn usage(usage: Usage) -> Value {
    json!({
        "input_tokens": usage.prompt_tokens.saturating_sub(usage.cached_tokens), "output_tokens": usage.output_tokens,
        "cache_read_input_tokens": usage.cached_tokens, "cache_creation_input_tokens": 0,
        "cache_creation": {"ephemeral_5m_input_tokens": 0, "ephemeral_1h_input_tokens": 0},
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        "server_tool_use": null, "service_tier": "standard", "inference_geo": null,
    })
}

/// Writes a reply as the server-sent events of the Messages API.
struct Stream {
    stops: Vec<String>,
    output: ChoiceOutput,
    is_open: bool,
    /// For the open block.
    delta: Option<Stencil<1>>,
}

impl StreamEncoder for Stream {
    fn headers(&self, metadata: &ReplyMetadata) -> Response {
        Response::empty("text/event-stream").with("request-id", &metadata.id)
    }

    fn event(&mut self, metadata: &ReplyMetadata, event: Event) -> String {
        let mut events = String::new();
        let before = self.output.blocks.len();
        let is_done = event == Event::Done;
        if !std::mem::replace(&mut self.is_open, true) {
            events += &named_event(&json!({"type": "message_start", "message": message(metadata, vec![])}));
        }
        let grown = self.output.add(event).zip(self.output.blocks.last());
        let is_new = self.output.blocks.len() > before;
        if before > 0 && (is_new || is_done) {
            events += &named_event(&json!({"type": "content_block_stop", "index": before - 1}));
        }
        if let Some((start, Block { kind, text })) = grown {
            let index = self.output.blocks.len() - 1;
            if is_new {
                let opening =
                    json!({"type": "content_block_start", "index": index, "content_block": block(kind, "")});
                events += &named_event(&opening);
                self.delta = None;
            }
            let stencil = self.delta.get_or_insert_with(|| Stencil::new(|text| delta(kind, index, text)));
            events += &stencil.fill([text[start..].into()]);
        }
        if is_done {
            let ending = ending(self.output.reason, &self.stops);
            events += &named_event(
                &json!({"type": "message_delta", "delta": ending, "usage": usage(metadata.usage)}),
            );
            events += &named_event(&json!({"type": "message_stop"}));
        }
        events
    }

    fn failure(&mut self, _: &ReplyMetadata, error: &Error) -> String {
        named_event(&ApiFamily::Anthropic.body(error))
    }
}
