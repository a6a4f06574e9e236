//! A conversation as agents send it, into one that a template takes without losing any of it.
//!
//! Each message is changed where it stands, so that earlier turns render as they did and stay cached.

use std::collections::HashMap;

use roundhouse_api::{Conversation, Message, Role, ToolCall};
use serde_json::{Value, json};

use super::TemplateCapabilities;
use crate::preprocess::syntax::CallFormat;

impl TemplateCapabilities {
    pub(crate) fn fit(&self, conversation: &Conversation, format: CallFormat) -> Conversation {
        let mut chat = conversation.clone();
        let is_plain = format == CallFormat::Plain;
        let flattens = !self.shows_calls || (is_plain && chat.may_call());
        if chat.may_call() && (is_plain || !self.shows_tools) {
            describe_tools(&mut chat, format);
        }
        for function in chat.tools.iter_mut().filter_map(|tool| tool.get_mut("function")?.as_object_mut()) {
            if self.needs_descriptions {
                function.retain(|_, value| !value.is_null());
                function.entry("description").or_insert(json!(""));
                function.entry("parameters").or_insert(json!({"type": "object", "properties": {}}));
            }
            if format == CallFormat::Harmony {
                function.get_mut("parameters").into_iter().for_each(stringify_defaults);
            }
        }
        let mut messages = std::mem::take(&mut chat.messages);
        if flattens {
            messages = flatten(messages, format, self.shows_results && !conversation.may_call());
        } else if self.takes_one_call {
            messages = one_call_each(messages);
        }
        if !flattens && self.drops_words_beside_calls && !self.alternates {
            messages = messages.into_iter().flat_map(words_first).collect();
        }
        for message in &mut messages {
            let ids = message.tool_calls.iter_mut().map(|call| &mut call.id).chain(&mut message.tool_call_id);
            ids.filter(|id| self.needs_short_ids && id.len() != 9)
                .for_each(|id| *id = blake3::hash(id.as_bytes()).to_hex()[..9].into());
            // Such a template goes through the arguments, which a model may have got wrong.
            let is_malformed = |call: &&mut ToolCall| !arguments(call).is_object();
            if format == CallFormat::QwenXml {
                for call in message.tool_calls.iter_mut().filter(is_malformed) {
                    call.arguments = json!({"arguments": call.arguments}).to_string();
                }
            }
        }
        Conversation { messages: self.arrange(messages), ..chat }
    }

    fn arrange(&self, messages: Vec<Message>) -> Vec<Message> {
        let mut arranged = Vec::<Message>::new();
        let mut is_opening = true;
        let mut takes_next = false;
        for mut message in messages {
            let is_system = matches!(message.role, Role::System | Role::Developer);
            is_opening &= is_system;
            let is_moved = is_system && (self.drops_system || (self.drops_late_system && !is_opening));
            if is_moved {
                message.role = Role::User;
            }
            let repeats = |last: &Message| {
                last.role == message.role && message.role != Role::Tool && last.tool_calls.is_empty()
            };
            match arranged.last_mut() {
                Some(last)
                    if (is_opening && self.drops_late_system)
                        || (repeats(last) && (self.alternates || takes_next)) =>
                {
                    join(&mut last.content, &message.content);
                    last.tool_calls = message.tool_calls;
                }
                Some(last) if self.alternates && last.role == Role::Tool && message.role == Role::User => {
                    arranged.extend([Message::new(Role::Assistant, ""), message])
                }
                _ => arranged.push(message),
            }
            takes_next = is_moved && self.drops_system;
        }
        arranged
    }
}

fn join(text: &mut String, more: &str) {
    text.extend([if text.is_empty() || more.is_empty() { "" } else { "\n\n" }, more]);
}

/// gpt-oss's template takes the default of a parameter with alternatives for a string.
fn stringify_defaults(parameters: &mut Value) {
    let properties = parameters.get_mut("properties").and_then(Value::as_object_mut);
    for property in properties.into_iter().flat_map(|properties| properties.values_mut()) {
        let has_alternatives = property.get("enum").or(property.get("oneOf")).is_some();
        if let Some(default) = property.get_mut("default").filter(|it| has_alternatives && !it.is_string()) {
            *default = default.to_string().into();
        }
    }
}

/// What is said beside calls becomes a turn of its own.
fn words_first(mut message: Message) -> impl Iterator<Item = Message> {
    let has_both = !message.tool_calls.is_empty() && !message.content.is_empty();
    let words = has_both.then(|| Message::new(Role::Assistant, std::mem::take(&mut message.content)));
    words.into_iter().chain([message])
}

fn arguments(call: &ToolCall) -> Value {
    let text = if call.arguments.trim().is_empty() { "{}" } else { &call.arguments };
    serde_json::from_str(text).unwrap_or_else(|_| text.into())
}

fn format_call(name: &str, arguments: &str, format: CallFormat) -> String {
    let closing = match format {
        CallFormat::Mistral => "}]",
        CallFormat::Llama3 => "}",
        other => other.closing().unwrap_or_default(),
    };
    format!("{}{} {arguments}{closing}", format.opening(), format.head(name))
}

/// Lists the tools in the system message, for a model that may never have been trained for them.
fn describe_tools(chat: &mut Conversation, format: CallFormat) {
    let list =
        Vec::from_iter(std::mem::take(&mut chat.tools).iter().map(|tool| tool["function"].to_string()))
            .join("\n");
    let example = format_call("TOOL_NAME", r#"{"ARGUMENT_NAME": VALUE}"#, format);
    let description = format!(
        "You can use these tools, each given with a JSON Schema of its arguments:\n{list}\n\nTo use one, write:\n{example}\n\
         Its result will be sent to you. Once you have the results that you need, or if no tool is needed, answer the \
         user in plain words."
    );
    match chat.messages.first_mut().filter(|first| matches!(first.role, Role::System | Role::Developer)) {
        Some(system) => join(&mut system.content, &description),
        None => chat.messages.insert(0, Message::new(Role::System, description)),
    }
}

/// Calls become the assistant's text, and their results, unless they are to be kept, the user's.
fn flatten(messages: Vec<Message>, format: CallFormat, keeps_results: bool) -> Vec<Message> {
    let mut flat = Vec::<Message>::new();
    let mut follows_result = false;
    for mut message in messages {
        for call in std::mem::take(&mut message.tool_calls) {
            join(&mut message.content, &format_call(&call.name, &arguments(&call).to_string(), format));
        }
        let is_result = message.role == Role::Tool && !keeps_results;
        if is_result {
            message =
                Message::new(Role::User, format!("<tool_response>\n{}\n</tool_response>", message.content));
        }
        match flat.last_mut() {
            Some(results) if is_result && follows_result => join(&mut results.content, &message.content),
            _ => flat.push(message),
        }
        follows_result = is_result;
    }
    flat
}

/// A turn with several calls becomes a turn for each, followed by its result.
fn one_call_each(messages: Vec<Message>) -> Vec<Message> {
    let mut turns = Vec::new();
    let mut messages = messages.into_iter().peekable();
    while let Some(mut message) = messages.next() {
        if message.tool_calls.len() < 2 {
            turns.push(message);
            continue;
        }
        let calls = std::mem::take(&mut message.tool_calls);
        let places = HashMap::<_, _>::from_iter(
            calls.iter().enumerate().map(|(place, call)| (call.id.clone(), place)),
        );
        let mut groups = Vec::from_iter(calls.into_iter().map(|call| {
            let said = std::mem::replace(&mut message, Message::new(Role::Assistant, ""));
            vec![Message { tool_calls: vec![call], ..said }]
        }));
        let results = std::iter::from_fn(|| messages.next_if(|next| next.role == Role::Tool));
        for (order, result) in results.enumerate() {
            // Without ids that tell the calls apart, results are in their order.
            let place = match result.tool_call_id.as_ref().and_then(|id| places.get(id)) {
                Some(place) if places.len() == groups.len() => *place,
                _ => order.min(groups.len() - 1),
            };
            groups[place].push(result);
        }
        turns.extend(groups.into_iter().flatten());
    }
    turns
}
