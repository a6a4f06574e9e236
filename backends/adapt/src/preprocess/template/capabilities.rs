//! What a chat template can take, and how its model writes calls. Both are found by trying it.

use roundhouse_api::{Conversation, Message, Role, ToolCall};
use serde_json::json;

use super::Template;
use crate::preprocess::escaper::SpecialTokenEscaper;
use crate::preprocess::syntax::{CallFormat, ReasoningMarkers};

/// What a chat template can render, and how its model writes calls and reasoning.
#[derive(Clone, Copy, Default)]
pub(crate) struct TemplateCapabilities {
    /// `None` if it writes calls in no way that is known here.
    pub(crate) format: Option<CallFormat>,
    pub(crate) thought: Option<ReasoningMarkers>,
    pub(super) shows_tools: bool,
    pub(super) shows_calls: bool,
    pub(super) shows_results: bool,
    pub(super) needs_descriptions: bool,
    pub(super) needs_short_ids: bool,
    pub(super) takes_one_call: bool,
    pub(super) drops_words_beside_calls: bool,
    pub(super) drops_system: bool,
    pub(super) drops_late_system: bool,
    /// The user and the assistant must take turns.
    pub(super) alternates: bool,
}

impl TemplateCapabilities {
    pub(super) fn of(template: &Template) -> anyhow::Result<Self> {
        let source = &template.source;
        let (escaper, said) =
            (SpecialTokenEscaper::new(vec![])?, |role, text: &str| Message::new(role, text));
        let tool =
            json!({"name": "zqt", "description": "d", "parameters": {"type": "object", "properties": {}}});
        let render = |messages: &[Message], offered: Option<serde_json::Value>| {
            // A model may have another template for requests with tools, and only that one shows calls.
            let has_calls = messages.iter().any(|message| !message.tool_calls.is_empty());
            let tool = if has_calls { Some(tool.clone()) } else { offered };
            let tools =
                Vec::from_iter(tool.map(|function| json!({"type": "function", "function": function})));
            template
                .render(
                    &Conversation { messages: messages.into(), tools, ..Conversation::default() },
                    &escaper,
                )
                .ok()
        };
        let shows =
            |messages: &[Message], word: &str| render(messages, None).is_some_and(|text| text.contains(word));
        let user = said(Role::User, "a");
        let assistant = said(Role::Assistant, "zqa");
        let system = said(Role::System, "zqs");
        let calling = |ids: &[&str]| {
            let call = |id: &&str| ToolCall {
                signature: None,
                id: (*id).into(),
                name: format!("zq{id}"),
                arguments: r#"{"k": 1}"#.into(),
            };
            let result = |id: &&str| Message { tool_call_id: Some((*id).into()), ..said(Role::Tool, "zqr") };
            let turn = Message { tool_calls: ids.iter().map(call).collect(), ..said(Role::Assistant, "") };
            Vec::from_iter([user.clone(), turn].into_iter().chain(ids.iter().map(result)))
        };

        let called = render(&calling(&["111111111"]), None).unwrap_or_default();
        let shows_calls = called.contains("zq111111111");
        let signs = [
            ("<function=zq1", CallFormat::QwenXml),
            ("to=functions.zq1", CallFormat::Harmony),
            ("[TOOL_CALLS]", CallFormat::Mistral),
            (r#"111", "parameters""#, CallFormat::Llama3),
            ("<tool_call>\n{", CallFormat::Hermes),
            ("<tool_call>{", CallFormat::Hermes),
        ];
        let format = signs
            .into_iter()
            .find(|(sign, _)| shows_calls && called.contains(sign))
            .map(|(_, format)| format);
        let alone = std::slice::from_ref(&user);
        let shows_tools = render(alone, Some(tool.clone())).is_some_and(|text| text.contains("zqt"));
        let mut talking = calling(&["111111111"]);
        talking[1].content = "zqw".into();
        Ok(Self {
            format,
            thought: ReasoningMarkers::TAGGED
                .into_iter()
                .find(|thought| source.contains(thought.close) || source.contains(thought.open)),
            shows_tools,
            shows_calls,
            shows_results: called.contains("zqr"),
            needs_descriptions: shows_tools && render(alone, Some(json!({"name": "zqt"}))).is_none(),
            needs_short_ids: shows_calls && !shows(&calling(&["call_1"]), "zqcall_1"),
            takes_one_call: shows_calls && !shows(&calling(&["111111111", "222222222"]), "zq222222222"),
            drops_words_beside_calls: render(&talking, None).is_some_and(|text| !text.contains("zqw")),
            drops_system: render(alone, None).is_some()
                && render(&[system.clone(), user.clone()], None).is_none(),
            // One that moves it to the top would spoil the cached prefix.
            drops_late_system: shows(&[user.clone(), assistant.clone(), user.clone()], "zqa")
                && render(&[user.clone(), assistant, system, user.clone()], None)
                    .is_none_or(|text| text.find("zqs") < text.find("zqa")),
            alternates: render(alone, None).is_some()
                && render(&[user.clone(), user.clone()], None).is_none(),
        })
    }
}
