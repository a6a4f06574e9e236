//! A conversation as agents send it, into one that a template takes without losing any of it.
//!
//! Each message is changed where it stands, so that earlier turns render as they did and stay cached.

use std::collections::HashMap;
use std::sync::Arc;

use roundhouse_api::{Conversation, Image, Message, Role, ToolCall};
use serde_json::{Value, json};

use super::HistoryRules;
use crate::format::{ArgumentStyle, CallSyntax};

/// How tools and calls reach a model where its template does not show them.
#[derive(Clone, Copy)]
pub(crate) struct ToolPrompt<'a> {
    pub(crate) syntax: &'a CallSyntax,
    /// Whatever the template knows of tools is not to be used.
    pub(crate) is_plain: bool,
}

impl HistoryRules {
    pub(crate) fn fit(&self, conversation: &Conversation, prompt: ToolPrompt) -> Conversation {
        let mut chat = conversation.clone();
        let is_plain = prompt.is_plain && chat.may_call();
        if chat.may_call() && (is_plain || !self.shows_tools) {
            describe_tools(&mut chat, prompt.syntax);
        }
        let changes_tools = self.needs_descriptions || self.needs_text_defaults;
        let tools = if changes_tools { Arc::make_mut(&mut chat.tools) } else { &mut [] };
        for function in tools.iter_mut().filter_map(|tool| tool.get_mut("function")?.as_object_mut()) {
            if self.needs_descriptions {
                function.retain(|_, value| !value.is_null());
                function.entry("description").or_insert(json!(""));
                function.entry("parameters").or_insert(json!({"type": "object", "properties": {}}));
            }
            if self.needs_text_defaults {
                function.get_mut("parameters").into_iter().for_each(stringify_defaults);
            }
        }
        let mut messages = std::mem::take(&mut chat.messages);
        if is_plain || !self.shows_calls {
            messages.iter_mut().for_each(|message| write_calls(message, prompt.syntax));
        } else {
            if self.takes_one_call {
                messages = one_call_each(messages);
            }
            if self.drops_words_beside_calls && !self.alternates {
                messages = messages.into_iter().flat_map(words_first).collect();
            }
            self.fit_calls(&mut messages);
        }
        let messages = self.write_results(messages, is_plain || !self.shows_results);
        Conversation { messages: self.arrange(messages), ..chat }
    }

    /// Gives calls and results the ids, names and arguments that the template needs.
    fn fit_calls(&self, messages: &mut [Message]) {
        let mut calls = HashMap::<String, (String, String)>::new();
        let mut place = 0;
        for message in messages {
            for call in &mut message.tool_calls {
                let id = self.other_id(&call.id, &call.name, place).unwrap_or_else(|| call.id.clone());
                calls.insert(std::mem::replace(&mut call.id, id.clone()), (id, call.name.clone()));
                place += 1;
                if self.needs_object_arguments && !arguments(call).is_object() {
                    call.arguments = json!({"arguments": call.arguments}).to_string();
                }
            }
            if message.role != Role::Tool {
                continue;
            }
            let given = message.tool_call_id.as_deref().unwrap_or_default();
            let (id, name) = match calls.get(given) {
                Some((id, name)) => (Some(id.clone()), name.clone()),
                None => (self.other_id(given, "unknown", place), "unknown".into()),
            };
            message.tool_call_id = id.or(message.tool_call_id.take());
            if self.needs_result_names {
                message.name.get_or_insert(name);
            }
        }
    }

    /// Results that the template would not show become the user's text. With `all`, every result does.
    fn write_results(&self, messages: Vec<Message>, all: bool) -> Vec<Message> {
        let mut written = Vec::<Message>::new();
        // The turn that is put after a stray result would repeat the assistant's role.
        let refuses_strays = self.drops_stray_results || self.needs_turn_after_results;
        let mut follows_call = false;
        let mut follows_result = false;
        for mut message in messages {
            if message.role != Role::Tool {
                follows_call = !message.tool_calls.is_empty();
            }
            let is_hidden = message.role == Role::Tool && (all || (refuses_strays && !follows_call));
            if is_hidden {
                message = Message::new(
                    Role::User,
                    format!("<tool_response>\n{}\n</tool_response>", message.content),
                );
            }
            match written.last_mut() {
                Some(results) if is_hidden && follows_result => join(&mut results.content, &message.content),
                _ => written.push(message),
            }
            follows_result = is_hidden;
        }
        written
    }

    fn arrange(&self, messages: Vec<Message>) -> Vec<Message> {
        let mut arranged = Vec::<Message>::new();
        let mut is_opening = true;
        let mut takes_next = false;
        for mut message in messages {
            let is_system = matches!(message.role, Role::System | Role::Developer);
            let was_opening = is_opening;
            is_opening &= is_system;
            let is_moved = is_system && (self.drops_system || (self.drops_late_system && !is_opening));
            if is_moved {
                message.role = Role::User;
            }
            let is_first_turn = was_opening && !takes_next;
            if self.needs_user_first && message.role == Role::Assistant && is_first_turn {
                arranged.push(Message::new(Role::User, ""));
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
                    let start = last.content.len() - message.content.len();
                    last.images.extend(
                        message.images.into_iter().map(|image| Image { at: start + image.at, ..image }),
                    );
                    last.tool_calls = message.tool_calls;
                }
                Some(last)
                    if self.needs_turn_after_results
                        && (last.role == Role::Tool || !last.tool_calls.is_empty())
                        && message.role == Role::User =>
                {
                    arranged.extend([Message::new(Role::Assistant, ""), message])
                }
                _ => arranged.push(message),
            }
            takes_next = is_moved && self.drops_system;
        }
        if self.refuses_empty_turns {
            let is_empty = |message: &&mut Message| {
                message.role == Role::Assistant && message.content.is_empty() && message.tool_calls.is_empty()
            };
            arranged.iter_mut().filter(is_empty).for_each(|message| message.content = " ".into());
        }
        arranged
    }
}

fn join(text: &mut String, more: &str) {
    text.extend([if text.is_empty() || more.is_empty() { "" } else { "\n\n" }, more]);
}

/// Some templates take the default of a parameter with alternatives for a string.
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

/// Lists the tools in the system message, for a model that may never have been trained for them.
fn describe_tools(chat: &mut Conversation, syntax: &CallSyntax) {
    let list =
        Vec::from_iter(std::mem::take(&mut chat.tools).iter().map(|tool| tool["function"].to_string()))
            .join("\n");
    let arguments = match &syntax.arguments {
        ArgumentStyle::Json => r#"{"ARGUMENT_NAME": VALUE}"#.into(),
        style => style.write(&json!({"ARGUMENT_NAME": "VALUE"})),
    };
    let example = syntax.write_calls([("TOOL_NAME", arguments)]);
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

/// A message's calls become its text.
fn write_calls(message: &mut Message, syntax: &CallSyntax) {
    let calls = std::mem::take(&mut message.tool_calls);
    if !calls.is_empty() {
        let written = calls.iter().map(|call| (&call.name[..], syntax.arguments.write(&arguments(call))));
        join(&mut message.content, &syntax.write_calls(written));
    }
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
