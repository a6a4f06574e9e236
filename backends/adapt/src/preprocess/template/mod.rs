//! Chat templates, rendered as transformers renders them. A template is also the best description of its model
//! that there is, so `probe` tries it to learn how the model writes, and what conversations it can be given.

mod fit;
mod jinja;
mod probe;
#[cfg(test)]
mod tests;
mod tojson;

use regex::Regex;
use roundhouse_api::{Cause, Conversation, Error, Image, Message, PromptEnd, Role};
use serde_json::{Map, Value, json};

pub(crate) use self::fit::ToolPrompt;
use self::jinja::Jinja;
pub(crate) use self::probe::{CallFinding, Findings, HistoryRules, ReasoningHistory};
use crate::preprocess::escaper::SpecialTokenEscaper;

/// The variables that hold the tokenizer's special tokens.
pub(crate) const SPECIAL_TOKENS: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];
/// What `chat_template_kwargs` may not replace, beside the special tokens.
const RESERVED: [&str; 5] = ["messages", "tools", "chat_template", "raise_exception", "strftime_now"];
/// Marks the end of a message that is to be continued. It is a Unicode noncharacter.
const END_OF_MESSAGE: char = '\u{fdd1}';

/// A compiled chat template, and what has been learnt about it.
pub(crate) struct Template {
    jinja: Jinja,
    /// The strings that the template removes from messages, which could join the halves of a control token.
    deleted: Vec<String>,
    knows_developer: bool,
    pub(crate) findings: Findings,
    pub(crate) source: String,
}

impl Template {
    pub(crate) fn compile(source: &str, special_tokens: Map<String, Value>) -> anyhow::Result<Self> {
        let jinja = Jinja::compile(source, special_tokens)?;
        let deletion = Regex::new(r#"replace\(\s*['"]([^'"]+)['"]\s*,\s*(?:''|"")"#)?;
        Ok(Self {
            deleted: deletion.captures_iter(source).map(|found| found[1].replace("\\n", "\n")).collect(),
            knows_developer: source.contains("'developer'") || source.contains("\"developer\""),
            findings: Findings::of(&jinja, source),
            source: source.into(),
            jinja,
        })
    }

    pub(crate) fn render(
        &self,
        conversation: &Conversation,
        escaper: &SpecialTokenEscaper,
    ) -> Result<String, Error> {
        let Conversation { messages, tools, template_variables, prompt_end, .. } = conversation;
        let is_reserved =
            |name: &&String| RESERVED.iter().chain(&SPECIAL_TOKENS).any(|reserved| reserved == name);
        if let Some(name) = template_variables.keys().find(is_reserved) {
            return Err(Error::invalid("chat_template_kwargs", format!("cannot replace `{name}`")));
        }
        let mut messages = Vec::from_iter(messages.iter().map(|message| self.message(message)));
        if let (PromptEnd::WithinLastMessage, Some(Value::String(content))) =
            (prompt_end, messages.last_mut().map(|last| &mut last["content"]))
        {
            content.extend([END_OF_MESSAGE, ' ']);
        }
        for (value, message) in messages.iter_mut().zip(&conversation.messages) {
            if let (Value::String(text), false) = (&value["content"], message.images.is_empty()) {
                value["content"] = content_parts(text, &message.images);
            }
            self.findings.history.shape_content(value);
        }
        let mut variables = json!({
            "tools": (!tools.is_empty()).then_some(tools),
            "documents": null,
            "add_generation_prompt": *prompt_end == PromptEnd::NewTurn,
        });
        variables["messages"] = messages.into();
        template_variables.iter().for_each(|(name, value)| variables[name] = value.clone());
        let mut text = self.render_variables(variables, escaper).map_err(|cause| {
            Error::invalid("messages", format!("cannot be rendered by the model's chat template: {cause}"))
                .caused_by(Cause::Template)
        })?;
        if *prompt_end == PromptEnd::WithinLastMessage {
            let hidden = "the model's chat template does not show the last message";
            let end = text
                .rfind(END_OF_MESSAGE)
                .ok_or_else(|| Error::unsupported("continue_final_message", hidden))?;
            // A template that trims messages would have trimmed this one too.
            let is_trimmed = !text[end..].starts_with(&format!("{END_OF_MESSAGE} "));
            text.truncate(if is_trimmed { text[..end].trim_end().len() } else { end });
        }
        Ok(text)
    }

    /// No string among the `variables` can spell a control token. The error is its cause.
    pub(crate) fn render_variables(
        &self,
        mut variables: Value,
        escaper: &SpecialTokenEscaper,
    ) -> Result<String, String> {
        escaper.protect(&mut variables, &self.deleted);
        self.jinja.render(variables)
    }

    fn message(&self, message: &Message) -> Value {
        let rules = &self.findings.history;
        let role = if message.role == Role::Developer && !self.knows_developer {
            Role::System
        } else {
            message.role
        };
        let mut value = json!({"role": role, "content": message.content});
        let optional = [
            ("name", &message.name),
            ("tool_call_id", &message.tool_call_id),
            ("reasoning_content", &message.reasoning),
        ];
        for (key, text) in optional {
            if let Some(text) = text {
                value[key] = text.as_str().into();
            }
        }
        if rules.needs_reasoning && role == Role::Assistant && message.reasoning.is_none() {
            value["reasoning_content"] = "".into();
        }
        let has_words_and_calls = !message.content.is_empty() && !message.tool_calls.is_empty();
        if let (Some(key), Some(reasoning)) = (rules.reasoning_key, &message.reasoning)
            && !(has_words_and_calls && rules.refuses_reasoning_beside_words)
        {
            value[key] = reasoning.as_str().into();
        }
        if !message.tool_calls.is_empty() {
            let calls = message.tool_calls.iter().map(|call| {
                let text = if call.arguments.trim().is_empty() { "{}" } else { &call.arguments };
                // Most templates expect an object, and encode it themselves.
                let parsed = if rules.needs_text_arguments { None } else { serde_json::from_str(text).ok() };
                let arguments = parsed.unwrap_or_else(|| Value::from(text));
                json!({"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}})
            });
            value["tool_calls"] = calls.collect();
        }
        value
    }
}

/// A text with images in it, as the list of parts that transformers gives a template.
fn content_parts(text: &str, images: &[Image]) -> Value {
    let text_part = |text: &str| (!text.is_empty()).then(|| json!({"type": "text", "text": text}));
    let mut parts = Vec::new();
    let mut start = 0;
    for image in images {
        parts.extend(text_part(&text[start..image.at]));
        parts.push(json!({"type": "image"}));
        start = image.at;
    }
    parts.extend(text_part(&text[start..]));
    parts.into()
}
