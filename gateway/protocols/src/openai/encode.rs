//! Events into OpenAI's replies.

use roundhouse_api::{Error, Event, FinishReason, Signature, TokenLogprobs, Usage};
use serde::Serialize;
use serde_json::{Value, json};

use super::logprobs::{columns, token_entries};
use crate::reply::{BlockKind, ChoiceOutput, Encoder, ReplyMetadata, StreamEncoder, merged};
use crate::response::Response;
use crate::{ApiFamily, signature};

/// Which of OpenAI's two generation routes a reply is for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Api {
    Chat,
    Completions,
}

/// Writes a chat or completion reply in the form that its request asked for.
#[derive(Clone, Copy)]
pub(super) struct Writer {
    pub(super) api: Api,
    pub(super) logprobs: bool,
    pub(super) client: ClientKind,
}

/// Whether the client was written for TGI, and so expects its variant of OpenAI's replies.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum ClientKind {
    Other,
    /// It asked for the model `tgi`.
    OfTgi,
    /// TGI's own package, which takes `[DONE]` for JSON.
    TextGeneration,
}

/// The body of a reply or of a chunk. It is written for every token, so it is a struct and no `Value`.
#[derive(Serialize)]
struct Envelope<'a> {
    id: String,
    object: &'static str,
    created: u64,
    model: &'a str,
    system_fingerprint: &'static str,
    choices: &'a [Choice],
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Option<Counts>>,
}

#[derive(Serialize)]
struct Choice {
    index: usize,
    #[serde(flatten)]
    content: Content,
    logprobs: Value,
    finish_reason: Option<&'static str>,
}

/// A choice's text, under the key that its kind of reply uses.
#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Content {
    Message(Value),
    Delta(Value),
    Text(Value),
}

/// The `usage` object of a reply.
#[derive(Serialize)]
struct Counts {
    prompt_tokens: usize,
    completion_tokens: usize,
    total_tokens: usize,
    prompt_tokens_details: Detail,
    completion_tokens_details: Detail,
}

/// One entry in the details of `usage`.
#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
enum Detail {
    CachedTokens(usize),
    ReasoningTokens(usize),
}

impl Writer {
    /// TGI's clients want every field in every delta, and OpenAI's would join the roles.
    fn repeats_fields(&self, metadata: &ReplyMetadata) -> bool {
        self.client == ClientKind::TextGeneration
            || self.client == ClientKind::OfTgi && metadata.model != "tgi"
    }

    pub(super) fn whole(self) -> Encoder {
        Encoder::whole(move |metadata, whole| {
            let choice = |(index, output): (usize, &ChoiceOutput)| {
                let content = match self.api {
                    Api::Chat => Content::Message(message(output)),
                    Api::Completions => Content::Text(output.all(&BlockKind::Text).into()),
                };
                self.choice(index, content, self.logprobs.then_some(&output.logprobs[..]), output.reason)
            };
            let choices = Vec::from_iter(whole.choices.iter().enumerate().map(choice));
            Ok(Response::json(&self.envelope(
                metadata,
                "chat.completion",
                &choices,
                Some(Some(metadata.usage)),
            )))
        })
    }

    pub(super) fn stream(self, include_usage: bool) -> Encoder {
        Encoder::Stream(Box::new(Chunks { writer: self, include_usage, calls: Vec::new() }))
    }

    fn envelope<'a>(
        &self,
        metadata: &'a ReplyMetadata,
        chat_object: &'static str,
        choices: &'a [Choice],
        usage: Option<Option<Usage>>,
    ) -> Envelope<'a> {
        let (prefix, object) =
            if self.api == Api::Chat { ("chatcmpl-", chat_object) } else { ("cmpl-", "text_completion") };
        Envelope {
            id: [prefix, &metadata.id].concat(),
            object,
            created: metadata.created,
            model: &metadata.model,
            system_fingerprint: concat!("roundhouse-", env!("CARGO_PKG_VERSION")),
            choices,
            usage: usage.map(|usage| usage.map(counts)),
        }
    }

    fn choice(
        &self,
        index: usize,
        content: Content,
        logprobs: Option<&[TokenLogprobs]>,
        reason: Option<FinishReason>,
    ) -> Choice {
        let logprobs = logprobs.map_or(Value::Null, |tokens| match self.api {
            Api::Chat => Value::from_iter([("content", token_entries(tokens)), ("refusal", Value::Null)]),
            Api::Completions => columns(tokens),
        });
        let finish_reason = reason.map(|reason| match reason {
            FinishReason::Stop | FinishReason::StopString(_) => "stop",
            FinishReason::ToolCalls => "tool_calls",
            FinishReason::Length => "length",
            FinishReason::ContentFilter => "content_filter",
        });
        Choice { index, content, logprobs, finish_reason }
    }
}

fn message(output: &ChoiceOutput) -> Value {
    let text = output.all(&BlockKind::Text);
    let reasoning = output.all(&BlockKind::Reasoning);
    let calls = Vec::from_iter(output.calls().map(|(id, name, arguments)| call(id, name, arguments)));
    let content = (!text.is_empty() || calls.is_empty()).then_some(text);
    let mut message = json!({"role": "assistant", "content": content, "refusal": null, "annotations": []});
    if !reasoning.is_empty() {
        message["reasoning_content"] = reasoning.into();
    }
    if !calls.is_empty() {
        message["tool_calls"] = calls.into();
    }
    message
}

fn call(id: &str, name: &str, arguments: &str) -> Value {
    let mut call = json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}});
    if let Some((_, Signature { extra_content: Some(extra_content), .. })) = signature::split(id) {
        call["extra_content"] = extra_content;
    }
    call
}

fn counts(usage: Usage) -> Counts {
    Counts {
        prompt_tokens: usage.prompt_tokens,
        completion_tokens: usage.output_tokens,
        total_tokens: usage.prompt_tokens + usage.output_tokens,
        prompt_tokens_details: Detail::CachedTokens(usage.cached_tokens),
        completion_tokens_details: Detail::ReasoningTokens(usage.reasoning_tokens),
    }
}

/// Writes a reply as a stream of chunks.
struct Chunks {
    writer: Writer,
    include_usage: bool,
    /// The ids of each choice's calls. Empty until the choices have opened.
    calls: Vec<Vec<String>>,
}

impl Chunks {
    fn frame(&self, metadata: &ReplyMetadata, choices: &[Choice], usage: Option<Usage>) -> String {
        let chunk = self.writer.envelope(
            metadata,
            "chat.completion.chunk",
            choices,
            self.include_usage.then_some(usage),
        );
        ["data: ", &serde_json::to_string(&chunk).unwrap_or_default(), "\n\n"].concat()
    }

    fn piece(
        &self,
        metadata: &ReplyMetadata,
        index: usize,
        mut delta: Value,
        logprobs: &[TokenLogprobs],
        reason: Option<FinishReason>,
    ) -> String {
        let content = match self.writer.api {
            Api::Completions => Content::Text(delta.get_mut("content").map_or(json!(""), Value::take)),
            Api::Chat if self.writer.repeats_fields(metadata) => {
                Content::Delta(merged(json!({"role": "assistant", "content": "", "tool_calls": null}), delta))
            }
            Api::Chat => Content::Delta(delta),
        };
        let logprobs = Some(logprobs).filter(|tokens| !tokens.is_empty());
        self.frame(metadata, &[self.writer.choice(index, content, logprobs, reason)], None)
    }
}

impl StreamEncoder for Chunks {
    fn event(&mut self, metadata: &ReplyMetadata, event: Event) -> String {
        let index = event.choice().unwrap_or(0);
        let earlier = self.calls.get(index).map_or(&[][..], Vec::as_slice);
        let (delta, logprobs, reason) = match event {
            Event::Text { text, logprobs, .. } if !text.is_empty() || !logprobs.is_empty() => {
                (json!({"content": text}), logprobs, None)
            }
            Event::Reasoning { text, .. } if !text.is_empty() => {
                (json!({"content": "", "reasoning_content": text}), vec![], None)
            }
            Event::Call { id, name, .. } => (
                json!({"tool_calls": [merged(json!({"index": earlier.len()}), call(&id, &name, ""))]}),
                vec![],
                None,
            ),
            Event::Arguments { text, .. } => {
                let mut piece =
                    json!({"index": earlier.len().saturating_sub(1), "function": {"arguments": text}});
                if self.writer.repeats_fields(metadata) {
                    piece = merged(piece, json!({"id": earlier.last(), "type": "function"}));
                }
                (json!({"tool_calls": [piece]}), vec![], None)
            }
            Event::Finished { reason, .. } => (json!({}), vec![], Some(reason)),
            Event::Done if self.writer.client == ClientKind::TextGeneration => return String::new(),
            Event::Done if self.include_usage => {
                return self.frame(metadata, &[], Some(metadata.usage)) + "data: [DONE]\n\n";
            }
            Event::Done => return "data: [DONE]\n\n".into(),
            _ => return String::new(),
        };
        // All choices open together and in order: OpenAI's client fails on one that opens early.
        let unopened =
            if self.calls.is_empty() && self.writer.api == Api::Chat { metadata.choices } else { 0 };
        let opening =
            |index| self.piece(metadata, index, json!({"role": "assistant", "content": ""}), &[], None);
        let text = (0..unopened).map(opening).collect::<String>();
        self.calls.resize(metadata.choices, Vec::new());
        let opened = &delta["tool_calls"][0];
        if let Some(id) = opened["id"].as_str()
            && opened["function"]["name"].is_string()
        {
            self.calls[index].push(id.to_owned());
        }
        text + &self.piece(metadata, index, delta, &logprobs, reason)
    }

    /// There is no `[DONE]` after it.
    fn failure(&mut self, _: &ReplyMetadata, error: &Error) -> String {
        format!("data: {}\n\n", ApiFamily::OpenAi.body(error))
    }
}
