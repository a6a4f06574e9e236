//! A chat in one form, so that templates and drivers need not know which API it came by.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// The messages and tools of a chat request, before any template is applied.
#[derive(Clone, Debug, Default)]
pub struct Conversation {
    pub messages: Vec<Message>,
    /// Definitions in OpenAI's form, which is the one that chat templates read.
    pub tools: Arc<[Value]>,
    pub tool_choice: ToolChoice,
    /// At most one call in a reply.
    pub single_call: bool,
    /// The start of the assistant's turn, which the reply goes on from.
    pub prefill: String,
    pub prompt_end: PromptEnd,
    pub reasoning_effort: Option<String>,
    /// More variables for the chat template.
    pub template_variables: Map<String, Value>,
}

/// Where the prompt of a conversation ends.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum PromptEnd {
    /// At the start of a new turn of the assistant's.
    #[default]
    NewTurn,
    /// After the last message, with no new turn begun.
    AfterLastMessage,
    /// Before the markers that close the last message, so that the reply continues it.
    WithinLastMessage,
}

impl PromptEnd {
    /// The fields with which vLLM's chat API asks for this. The first is the one to name in an error.
    pub fn fields(self) -> &'static [(&'static str, bool)] {
        match self {
            Self::NewTurn => &[],
            Self::AfterLastMessage => &[("add_generation_prompt", false)],
            Self::WithinLastMessage => &[("continue_final_message", true), ("add_generation_prompt", false)],
        }
    }
}

/// Whether the model may, must or must not call a tool.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum ToolChoice {
    #[default]
    Auto,
    None,
    Required,
    /// One of the tools.
    Named(String),
}

impl Conversation {
    pub fn may_call(&self) -> bool {
        !self.tools.is_empty() && self.tool_choice != ToolChoice::None
    }

    pub fn must_call(&self) -> bool {
        matches!(self.tool_choice, ToolChoice::Required | ToolChoice::Named(_))
    }

    pub fn has_images(&self) -> bool {
        self.messages.iter().any(|message| !message.images.is_empty())
    }

    /// Whether the arguments of this one of the tools are held to its schema.
    pub fn is_enforced(&self, tool: &Value) -> bool {
        match &self.tool_choice {
            ToolChoice::Auto => tool["function"]["strict"] == true,
            ToolChoice::None => false,
            ToolChoice::Required => true,
            ToolChoice::Named(name) => tool["function"]["name"] == **name,
        }
    }

    /// Each text that a template may print, apart from those in [`Self::values`].
    pub fn texts(&self) -> impl Iterator<Item = &str> {
        self.messages.iter().flat_map(Message::texts).chain([&*self.prefill])
    }

    /// The tools and the template's variables.
    pub fn values(&self) -> impl Iterator<Item = &Value> {
        self.tools.iter().chain(self.template_variables.values())
    }

    pub(crate) fn weight(&self) -> usize {
        let images = self.messages.iter().flat_map(|message| &message.images).map(|image| image.url.len());
        // Even an empty string costs a template some work.
        let values = self.values().map(written_bytes);
        let names = self.template_variables.keys().map(String::len);
        self.texts().map(str::len).chain(names).chain(values).chain(images).map(|size| 64 + size).sum()
    }
}

/// About the length of a value's JSON.
fn written_bytes(value: &Value) -> usize {
    4 + match value {
        Value::String(text) => text.len(),
        Value::Array(items) => items.iter().map(written_bytes).sum(),
        Value::Object(members) => members.iter().map(|(key, item)| key.len() + written_bytes(item)).sum(),
        _ => 0,
    }
}

/// Who wrote a message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    System,
    Developer,
    #[default]
    User,
    Assistant,
    Tool,
}

/// One turn of a conversation.
#[derive(Clone, Debug, Default)]
pub struct Message {
    pub role: Role,
    pub content: String,
    pub images: Vec<Image>,
    pub name: Option<String>,
    pub reasoning: Option<String>,
    pub tool_calls: Vec<ToolCall>,
    pub tool_call_id: Option<String>,
}

/// An image in a message, with its place in the message's text.
#[derive(Clone, Debug)]
pub struct Image {
    /// The byte of the message's content that it stands before.
    pub at: usize,
    /// A `data:` URL in base64, or one for the engine to fetch from a host that the operator has listed.
    pub url: String,
    pub detail: Option<&'static str>,
}

impl Message {
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self { role, content: content.into(), ..Self::default() }
    }

    /// Each text that a template may print.
    pub fn texts(&self) -> impl Iterator<Item = &str> {
        let texts = [&self.name, &self.reasoning, &self.tool_call_id].into_iter().flatten();
        let calls = self.tool_calls.iter().flat_map(|call| [&call.id, &call.name, &call.arguments]);
        texts.chain([&self.content]).chain(calls).map(String::as_str)
    }
}

/// A call that the model made in an earlier turn.
#[derive(Clone, Debug, Default)]
pub struct ToolCall {
    pub id: String,
    pub name: String,
    /// As the model wrote them: usually a JSON object.
    pub arguments: String,
    pub signature: Option<Box<Signature>>,
}

/// What a hosted API attaches to a tool call, and wants back with it in the next turn. Only that API can read it.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Signature {
    /// A field of the call, in which Gemini has its `thought_signature`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub extra_content: Option<Value>,
    /// The encrypted entries of a field of the message, as OpenRouter has them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub reasoning_details: Vec<Value>,
}
