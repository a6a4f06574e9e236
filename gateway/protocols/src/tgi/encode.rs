//! Events into TGI's replies, which are made of tokens.

use roundhouse_api::{Error, Event, FinishReason, TokenLogprobs};
use serde_json::{Value, json};

use crate::ApiFamily;
use crate::reply::{ChoiceOutput, Encoder, ReplyMetadata, StreamEncoder, merged};
use crate::response::Response;
use crate::stencil::Stencil;

/// Writes a reply of TGI's `/generate`, with the details that its request asked for.
pub(super) struct Writer {
    pub(super) is_list: bool,
    /// Of the prompt.
    pub(super) characters: usize,
    /// What goes before the generated text.
    pub(super) prompt: String,
    pub(super) stops: Vec<String>,
    pub(super) seed: Option<u64>,
    pub(super) details: bool,
    pub(super) has_prefill: bool,
    pub(super) has_top: bool,
}

impl Writer {
    pub(super) fn whole(self) -> Encoder {
        Encoder::whole(move |metadata, mut whole| {
            let likelihood = |output: &ChoiceOutput| {
                output.tokens.iter().filter_map(|(token, _)| token.logprob).sum::<f32>()
                    / output.tokens.len().max(1) as f32
            };
            whole.choices.sort_by(|a, b| likelihood(b).total_cmp(&likelihood(a)));
            let text = |output: &ChoiceOutput| {
                self.text(output.tokens.iter().map(|(_, text)| &**text).collect(), output.reason)
            };
            let mut sequences =
                whole.choices.iter().map(|output| (text(output), self.details(metadata, output)));
            let (text, mut details) = sequences.next().unwrap_or_default();
            if metadata.choices > 1 {
                details["best_of_sequences"] = sequences
                    .map(|(text, details)| merged(json!({"generated_text": text}), details))
                    .collect();
            }

            let total = metadata.began.elapsed();
            let generated = details["generated_tokens"].as_u64().unwrap_or(0);
            let inference = metadata.engine_time(total);
            let reply = if self.details {
                json!({"generated_text": text, "details": details})
            } else {
                json!({"generated_text": text})
            };
            let response = self.marked(Response::json(&if self.is_list { json!([reply]) } else { reply }));
            let times = [
                ("x-total-time", total),
                ("x-validation-time", metadata.delays.preparing),
                ("x-queue-time", metadata.delays.queueing),
                ("x-inference-time", inference),
                ("x-time-per-token", inference.div_f64(generated.max(1) as f64)),
            ];
            let response = times
                .into_iter()
                .fold(response, |response, (name, time)| response.with(name, time.as_millis().to_string()));
            Ok(response
                .with("x-compute-time", total.as_secs_f64().to_string())
                .with("x-prompt-tokens", metadata.usage.prompt_tokens.to_string())
                .with("x-generated-tokens", generated.to_string()))
        })
    }

    pub(super) fn stream(self) -> Encoder {
        Encoder::Stream(Box::new(Stream {
            writer: self,
            text: String::new(),
            sent: 0,
            last: None,
            stencil: Stencil::new(|hole| {
                frame(
                    hole.into(),
                    json!({"token": {"id": hole, "text": hole, "logprob": hole, "special": false}}),
                )
            }),
            reason: None,
        }))
    }

    fn marked(&self, response: Response) -> Response {
        response
            .with("x-compute-type", "roundhouse")
            .with("x-compute-characters", self.characters.to_string())
    }

    /// Here a stop string is part of the text.
    fn text(&self, generated: String, reason: Option<FinishReason>) -> String {
        let stop =
            if let Some(FinishReason::StopString(which)) = reason { self.stops.get(which) } else { None };
        let end = stop.and_then(|stop| Some(generated.find(stop)? + stop.len())).unwrap_or(generated.len());
        [&self.prompt, &generated[..end]].concat()
    }

    fn summary(&self, generated: usize, reason: Option<FinishReason>) -> Value {
        let reason = match reason {
            Some(FinishReason::StopString(_)) => "stop_sequence",
            Some(FinishReason::Length) => "length",
            // TGI's clients take no other reason.
            Some(FinishReason::Stop | FinishReason::ToolCalls | FinishReason::ContentFilter) | None => {
                "eos_token"
            }
        };
        json!({"finish_reason": reason, "generated_tokens": generated, "seed": self.seed})
    }

    fn details(&self, metadata: &ReplyMetadata, output: &ChoiceOutput) -> Value {
        let prompt =
            output.logprobs.iter().take(if self.has_prefill { metadata.usage.prompt_tokens } else { 0 });
        let prefill = prompt.map(|token| json!({"id": token.id, "text": String::from_utf8_lossy(&token.bytes), "logprob": token.logprob}));
        let tokens = Value::from_iter(output.tokens.iter().map(|(token, text)| chosen(token, text)));
        let generated =
            if metadata.choices == 1 { metadata.usage.output_tokens } else { output.tokens.len() };
        let mut details = merged(
            self.summary(generated, output.reason),
            json!({"prefill": Value::from_iter(prefill), "tokens": tokens}),
        );
        if self.has_top {
            details["top_tokens"] = output.tokens.iter().map(|(token, _)| alternatives(token)).collect();
        }
        details
    }
}

fn token(id: Option<u32>, text: &str, logprob: Option<f32>, is_special: bool) -> Value {
    json!({"id": id.unwrap_or(0), "text": text, "logprob": logprob, "special": is_special})
}

fn chosen(chosen: &TokenLogprobs, text: &str) -> Value {
    let spelled = String::from_utf8_lossy(&chosen.bytes);
    token(chosen.id, if chosen.is_special { &spelled } else { text }, chosen.logprob, chosen.is_special)
}

fn alternatives(chosen: &TokenLogprobs) -> Value {
    chosen
        .top
        .iter()
        .map(|other| {
            token(other.id, &String::from_utf8_lossy(&other.bytes), Some(other.logprob), other.is_special)
        })
        .collect()
}

/// Writes a reply of TGI's `/generate_stream`, one token to an event.
struct Stream {
    writer: Writer,
    text: String,
    sent: usize,
    /// The last token's event waits for the reason and the counts.
    last: Option<Value>,
    reason: Option<FinishReason>,
    /// An ordinary token's event, but for its index, id, text and logprob.
    stencil: Stencil<4>,
}

fn frame(index: Value, event: Value) -> String {
    format!("data: {}\n\n", merged(json!({"index": index, "generated_text": null, "details": null}), event))
}

impl Stream {
    fn frame(&mut self, event: Value) -> String {
        self.sent += 1;
        frame(self.sent.into(), event)
    }
}

impl StreamEncoder for Stream {
    fn headers(&self, _: &ReplyMetadata) -> Response {
        self.writer.marked(Response::empty("text/event-stream"))
    }

    fn event(&mut self, metadata: &ReplyMetadata, event: Event) -> String {
        match event {
            Event::Token { token, text, is_last: false, .. }
                if !token.is_special && !self.writer.has_top && self.last.is_none() =>
            {
                self.text += &text;
                self.sent += 1;
                self.stencil.fill([
                    self.sent.into(),
                    token.id.unwrap_or(0).into(),
                    text.into(),
                    token.logprob.into(),
                ])
            }
            Event::Token { token, text, is_last, .. } => {
                let mut event = json!({"token": chosen(&token, &text)});
                if self.writer.has_top {
                    event["top_tokens"] = alternatives(&token);
                }
                self.text += &text;
                let due = [self.last.replace(event), self.last.take_if(|_| !is_last)];
                due.into_iter().flatten().map(|event| self.frame(event)).collect()
            }
            Event::Finished { reason, .. } => {
                self.reason = Some(reason);
                String::new()
            }
            Event::Done => {
                // Some engines do not show the end token, and the last event must have one.
                let last = self.last.take().unwrap_or_else(|| json!({"token": token(None, "", None, true)}));
                let summary = self.writer.summary(metadata.usage.output_tokens, self.reason);
                let details = self
                    .writer
                    .details
                    .then(|| merged(summary, json!({"input_length": metadata.usage.prompt_tokens})));
                let text = self.writer.text(std::mem::take(&mut self.text), self.reason);
                self.frame(merged(last, json!({"generated_text": text, "details": details})))
            }
            _ => String::new(),
        }
    }

    fn failure(&mut self, _: &ReplyMetadata, error: &Error) -> String {
        format!("data: {}\n\n", ApiFamily::Tgi.body(error))
    }
}
