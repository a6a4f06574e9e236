//! Chat templates, rendered as transformers renders them.

mod capabilities;
mod fit;
#[cfg(test)]
mod tests;
mod tojson;

use jiff::ZonedDateTime;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Serde, ValueKind};
use minijinja::{AutoEscape, Environment, ErrorKind::InvalidOperation};
use regex::Regex;
use roundhouse_api::{Cause, Conversation, Error, Message, Role};
use serde_json::{Map, Value, json};

pub(crate) use self::capabilities::TemplateCapabilities;
use crate::preprocess::escaper::SpecialTokenEscaper;

/// Instructions that one rendering may take: hundreds for each message of the longest conversation.
const FUEL: u64 = 50_000_000;
/// The variables that hold the tokenizer's special tokens.
pub(crate) const SPECIAL_TOKENS: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];
/// What `chat_template_kwargs` may not replace, beside the special tokens.
const RESERVED: [&str; 5] = ["messages", "tools", "chat_template", "raise_exception", "strftime_now"];

/// A compiled chat template, and what has been learnt about it.
pub(crate) struct Template {
    environment: Environment<'static>,
    special_tokens: Map<String, Value>,
    /// The strings that the template removes from messages, which could join the halves of a control token.
    deleted: Vec<String>,
    knows_developer: bool,
    pub(crate) has_reasoning_effort: bool,
    /// Whether the template reads `enable_thinking`.
    pub(crate) has_thinking_switch: bool,
    /// Whether the template reads a message's reasoning from `thinking`.
    knows_thinking: bool,
    pub(crate) capabilities: TemplateCapabilities,
    pub(crate) source: String,
}

impl Template {
    pub(crate) fn compile(source: &str, special_tokens: Map<String, Value>) -> anyhow::Result<Self> {
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_auto_escape_callback(|_| AutoEscape::None);
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.set_fuel(Some(FUEL));
        environment.set_debug(false);
        // In Python `None` is not iterable, and whatever has a length and items is a sequence.
        environment
            .add_test("iterable", |value: &minijinja::Value| !value.is_none() && value.try_iter().is_ok());
        environment
            .add_test("sequence", |value: &minijinja::Value| value.is_undefined() || value.len().is_some());
        environment.set_formatter(|out, _, value| Ok(out.write_str(&printed(value))?));
        environment.add_filter("string", |value: &minijinja::Value| printed(value));
        environment.add_filter("tojson", tojson::tojson);
        environment.add_function("raise_exception", |message: String| {
            Err::<String, _>(minijinja::Error::new(InvalidOperation, message))
        });
        environment.add_function("strftime_now", |format: &str| strftime(&ZonedDateTime::now(), format));

        // `{% generation %}` only marks text for training. Jinja reads every line ending as a line feed.
        let source =
            Regex::new(r"(\{%[-+]?\s*)generation(\s*[-+]?%\})")?.replace_all(source, "${1}if true${2}");
        let source = Regex::new(r"(\{%[-+]?\s*)endgeneration\b")?
            .replace_all(&source, "${1}endif")
            .replace("\r\n", "\n");
        let deletion = Regex::new(r#"replace\(\s*['"]([^'"]+)['"]\s*,\s*(?:''|"")"#)?;
        let deleted = deletion.captures_iter(&source).map(|found| found[1].replace("\\n", "\n")).collect();
        let knows_developer = source.contains("'developer'") || source.contains("\"developer\"");
        let has_reasoning_effort = source.contains("reasoning_effort");
        let has_thinking_switch = source.contains("enable_thinking");
        let knows_thinking = source.contains("message.thinking");
        environment.add_template_owned("chat", source.clone())?;
        let capabilities = TemplateCapabilities::default();
        let template = Self {
            environment,
            special_tokens,
            deleted,
            knows_developer,
            has_reasoning_effort,
            has_thinking_switch,
            knows_thinking,
            capabilities,
            source,
        };
        Ok(Self { capabilities: TemplateCapabilities::of(&template)?, ..template })
    }

    pub(crate) fn render(
        &self,
        conversation: &Conversation,
        escaper: &SpecialTokenEscaper,
    ) -> Result<String, Error> {
        let Conversation { messages, tools, reasoning_effort, template_variables, .. } = conversation;
        let is_reserved =
            |name: &&String| RESERVED.iter().chain(&SPECIAL_TOKENS).any(|reserved| reserved == name);
        if let Some(name) = template_variables.keys().find(is_reserved) {
            return Err(Error::invalid("chat_template_kwargs", format!("cannot replace `{name}`")));
        }
        let mut variables = json!({
            "messages": messages.iter().map(|message| self.message(message)).collect::<Value>(),
            "tools": (!tools.is_empty()).then_some(tools),
            "documents": null,
            "add_generation_prompt": true,
        });
        match reasoning_effort.as_deref() {
            Some(effort) if self.has_reasoning_effort => variables["reasoning_effort"] = effort.into(),
            Some("none") => variables["enable_thinking"] = false.into(),
            Some(_) => {
                return Err(Error::unsupported(
                    "reasoning_effort",
                    "this model's chat template has no such setting",
                ));
            }
            None => {}
        }
        template_variables.iter().for_each(|(name, value)| variables[name] = value.clone());
        let mut variables = escaper.protect(variables, &self.deleted);
        self.special_tokens.iter().for_each(|(name, token)| variables[name] = token.clone());

        let rendered =
            self.environment.get_template("chat").and_then(|template| template.render(Serde(&variables)));
        rendered.map_err(|error| {
            let cause = error.detail().map_or_else(|| error.kind().to_string(), str::to_owned);
            Error::invalid("messages", format!("cannot be rendered by the model's chat template: {cause}"))
                .caused_by(Cause::Template)
        })
    }

    fn message(&self, message: &Message) -> Value {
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
        // Beside a call, gpt-oss takes the content for reasoning, and refuses to have both.
        if self.knows_thinking
            && let Some(reasoning) = message.reasoning.as_deref()
            && (message.content.is_empty() || message.tool_calls.is_empty())
        {
            value["thinking"] = reasoning.into();
        }
        if !message.tool_calls.is_empty() {
            let calls = message.tool_calls.iter().map(|call| {
                // Templates expect an object, and encode it themselves.
                let text = if call.arguments.trim().is_empty() { "{}" } else { &call.arguments };
                let arguments = serde_json::from_str(text).unwrap_or_else(|_| Value::from(text));
                json!({"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}})
            });
            value["tool_calls"] = calls.collect();
        }
        value
    }
}

fn printed(value: &minijinja::Value) -> String {
    let float =
        (value.kind() == ValueKind::Number && !value.is_integer()).then(|| f64::try_from(value.clone()));
    float.and_then(Result::ok).map_or_else(|| value.to_string(), tojson::python_float)
}

fn strftime(time: &ZonedDateTime, format: &str) -> Result<String, minijinja::Error> {
    jiff::fmt::strtime::format(format, time)
        .map_err(|error| minijinja::Error::new(InvalidOperation, error.to_string()))
}
