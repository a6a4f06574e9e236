//! Events into OpenAI's replies.

use std::collections::BTreeMap;

use roundhouse_api::{Error, Event, FinishReason, Signature, TokenLogprobs, Usage};
use serde::Serialize;
use serde_json::{Value, json};

use super::logprobs::{Entry, columns, token_entries};
use crate::reply::{BlockKind, ChoiceOutput, Encoder, ReplyMetadata, StreamEncoder, merged};
use crate::response::Response;
use crate::stencil::Stencil;
use crate::{ApiFamily, signature};

const DONE: &str = "data: [DONE]\n\n";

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
    choices: &'a [Choice<'a>],
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Option<Counts>>,
}

#[derive(Serialize)]
struct Choice<'a> {
    index: usize,
    #[serde(flatten)]
    content: Content,
    logprobs: Option<Logprobs<'a>>,
    finish_reason: Option<&'static str>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Logprobs<'a> {
    Chat { content: Vec<Entry<'a>>, refusal: () },
    Completion(Value),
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
            let choices = whole.choices.iter().enumerate().map(|(index, output)| {
                let content = match self.api {
                    Api::Chat => Content::Message(message(output)),
                    Api::Completions => Content::Text(output.all(&BlockKind::Text).into()),
                };
                self.choice(index, content, self.logprobs.then_some(&output.logprobs[..]), output.reason)
            });
            let choices = Vec::from_iter(choices);
            Ok(Response::json(&self.envelope(
                metadata,
                "chat.completion",
                &choices,
                Some(Some(metadata.usage)),
            )))
        })
    }

    pub(super) fn stream(self, include_usage: bool) -> Encoder {
        Encoder::Stream(Box::new(Chunks {
            writer: self,
            include_usage,
            calls: Vec::new(),
            stencils: BTreeMap::new(),
        }))
    }

    fn envelope<'a>(
        &self,
        metadata: &'a ReplyMetadata,
        chat_object: &'static str,
        choices: &'a [Choice<'a>],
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

    fn choice<'a>(
        &self,
        index: usize,
        content: Content,
        logprobs: Option<&'a [TokenLogprobs]>,
        reason: Option<FinishReason>,
    ) -> Choice<'a> {
        let logprobs = logprobs.map(|tokens| match self.api {
            Api::Chat => Logprobs::Chat { content: token_entries(tokens), refusal: () },
            Api::Completions => Logprobs::Completion(columns(tokens)),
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
    /// By choice and kind. A choice's is dropped when it opens another call.
    stencils: BTreeMap<(usize, TextKind), Stencil<1>>,
}

/// What a chunk's text is a part of.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum TextKind {
    Content,
    Reasoning,
    Arguments,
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

    /// A chunk that has nothing but a text.
    fn text_piece(&mut self, metadata: &ReplyMetadata, index: usize, kind: TextKind, text: String) -> String {
        if !self.stencils.contains_key(&(index, kind)) {
            let write =
                |text: &str| self.piece(metadata, index, self.delta(metadata, index, kind, text), &[], None);
            let stencil = Stencil::new(write);
            self.stencils.insert((index, kind), stencil);
        }
        self.stencils[&(index, kind)].fill([text.into()])
    }

    fn delta(&self, metadata: &ReplyMetadata, index: usize, kind: TextKind, text: &str) -> Value {
        match kind {
            TextKind::Content => json!({"content": text}),
            TextKind::Reasoning => json!({"content": "", "reasoning_content": text}),
            TextKind::Arguments => {
                let calls = &self.calls[index];
                let mut piece = json!({"index": calls.len().saturating_sub(1)});
                if self.writer.repeats_fields(metadata) {
                    piece = merged(piece, json!({"id": calls.last(), "type": "function"}));
                }
                json!({"tool_calls": [merged(piece, json!({"function": {"arguments": text}}))]})
            }
        }
    }

    /// All choices open together and in order: OpenAI's client fails on one that opens early.
    fn open_choices(&mut self, metadata: &ReplyMetadata) -> String {
        self.calls.resize(metadata.choices, Vec::new());
        let opening =
            |index| self.piece(metadata, index, json!({"role": "assistant", "content": ""}), &[], None);
        if self.writer.api == Api::Chat {
            (0..metadata.choices).map(opening).collect()
        } else {
            String::new()
        }
    }
}

impl StreamEncoder for Chunks {
    fn event(&mut self, metadata: &ReplyMetadata, event: Event) -> String {
        let is_silent = match &event {
            Event::Text { text, logprobs, .. } => text.is_empty() && logprobs.is_empty(),
            Event::Reasoning { text, .. } => text.is_empty(),
            Event::Call { .. } | Event::Arguments { .. } | Event::Finished { .. } => false,
            Event::Done => self.writer.client == ClientKind::TextGeneration,
            _ => true,
        };
        if is_silent {
            return String::new();
        }
        let opening = (self.calls.is_empty() && event != Event::Done).then(|| self.open_choices(metadata));
        let chunk = match event {
            Event::Text { choice, text, logprobs, .. } if logprobs.is_empty() => {
                self.text_piece(metadata, choice, TextKind::Content, text)
            }
            Event::Text { choice, text, logprobs, .. } => {
                self.piece(metadata, choice, json!({"content": text}), &logprobs, None)
            }
            // A completion has no place for reasoning or calls.
            Event::Reasoning { choice, .. } | Event::Arguments { choice, .. }
                if self.writer.api == Api::Completions =>
            {
                self.text_piece(metadata, choice, TextKind::Content, String::new())
            }
            Event::Reasoning { choice, text, .. } => {
                self.text_piece(metadata, choice, TextKind::Reasoning, text)
            }
            Event::Arguments { choice, text } => self.text_piece(metadata, choice, TextKind::Arguments, text),
            Event::Call { choice, id, name, .. } => {
                let opened = merged(json!({"index": self.calls[choice].len()}), call(&id, &name, ""));
                self.calls[choice].push(id);
                self.stencils.remove(&(choice, TextKind::Arguments));
                self.piece(metadata, choice, json!({"tool_calls": [opened]}), &[], None)
            }
            Event::Finished { choice, reason } => self.piece(metadata, choice, json!({}), &[], Some(reason)),
            _ if self.include_usage => self.frame(metadata, &[], Some(metadata.usage)) + DONE,
            _ => DONE.into(),
        };
        match opening {
            Some(opening) => opening + &chunk,
            None => chunk,
        }
    }

    /// There is no `[DONE]` after it.
    fn failure(&mut self, _: &ReplyMetadata, error: &Error) -> String {
        format!("data: {}\n\n", ApiFamily::OpenAi.body(error))
    }
}
