//! Qwen's XML calls, into JSON. A value has no quotes there, so the tool's schema says what it is.

use serde_json::Value;

use super::{Found, HEAD_BYTES, ParseEvent, Parser, State, find};
use crate::preprocess::syntax::END_TAG;

const PARAMETER: &str = "<parameter=";
const VALUE_ENDS: [&str; 2] = ["\n</parameter>", "</parameter>"];

/// The XML call that is being converted to JSON.
#[derive(Clone, Debug)]
pub(super) struct Call {
    tool: Option<usize>,
    parameters: usize,
    value: Option<Pending>,
}

/// The value of a parameter whose end has not come yet.
#[derive(Clone, Debug)]
struct Pending {
    is_begun: bool,
    /// The types that the schema allows. Empty if it does not say.
    types: Vec<String>,
    /// A string is sent as it comes. Anything else waits here.
    text: String,
}

impl Call {
    pub(super) fn new(tool: Option<usize>) -> Self {
        Self { tool, parameters: 0, value: None }
    }

    /// The rest of the JSON. `rest` ends a value that is open.
    pub(super) fn close(self, rest: &str) -> String {
        let value = self.value.map(|value| value.close(rest)).unwrap_or_default();
        value + if self.parameters == 0 { "{}" } else { "}" }
    }
}

impl Pending {
    fn is_string(&self) -> bool {
        self.types == ["string"]
    }

    fn add(&mut self, text: &str) -> String {
        if self.is_string() {
            let quoted = Value::from(text).to_string();
            return quoted[1..quoted.len() - 1].to_owned();
        }
        self.text += text;
        String::new()
    }

    fn close(mut self, rest: &str) -> String {
        let sent = self.add(rest);
        if self.is_string() {
            return sent + "\"";
        }
        // The template prints earlier calls' values as Python does, and the model follows it.
        let spelled = match self.text.trim() {
            "True" => "true",
            "False" => "false",
            "None" => "null",
            other => other,
        };
        let allows = |name: &str| self.types.iter().any(|allowed| allowed == name);
        let fits = |value: &Value| match value {
            _ if !allows("string") => true,
            Value::Null => allows("null"),
            Value::Bool(_) => allows("boolean"),
            Value::Number(_) => allows("number") || allows("integer"),
            Value::String(_) => false,
            Value::Array(_) => allows("array"),
            Value::Object(_) => allows("object"),
        };
        match serde_json::from_str(spelled).is_ok_and(|value| fits(&value)) {
            true => spelled.to_owned(),
            false => Value::from(self.text).to_string(),
        }
    }
}

/// The types that `schema` allows, as far as `depth` references and alternatives reach.
fn types(schema: &Value, root: &Value, depth: usize) -> Vec<String> {
    let named = schema["type"].as_array().map_or(std::slice::from_ref(&schema["type"]), Vec::as_slice);
    let mut found = Vec::from_iter(named.iter().filter_map(Value::as_str).map(str::to_owned));
    if found.is_empty() && (schema["const"].is_string() || schema["enum"][0].is_string()) {
        found.push("string".into());
    } else if found.is_empty() && depth > 0 {
        let target = schema["$ref"].as_str().and_then(|target| root.pointer(target.strip_prefix('#')?));
        let branches = ["anyOf", "oneOf", "allOf"].into_iter().filter_map(|key| schema[key].as_array());
        found.extend(
            branches.flatten().chain(target).take(16).flat_map(|inner| types(inner, root, depth - 1)),
        );
    }
    found.dedup();
    found
}

impl Parser {
    pub(super) fn parameters(&mut self, mut call: Call) -> bool {
        if let Some(value) = call.value.take() {
            return self.value(call, value);
        }
        let found = find(&self.held, &[PARAMETER, "</function>", END_TAG]);
        self.take(found.place(self.held.len()).0);
        match found {
            Found::Whole(_, PARAMETER) => {}
            Found::Whole(_, mark) => {
                self.take(mark.len());
                self.ready.extend([ParseEvent::Arguments(call.close("")), ParseEvent::CallEnd]);
                return self.go(State::Lead { skips_blanks: true });
            }
            _ => return self.wait(State::Xml(call)),
        }
        let Some(end) = self.held.bytes().take(HEAD_BYTES).position(|byte| byte == b'>') else {
            if self.held.len() < HEAD_BYTES {
                return self.wait(State::Xml(call));
            }
            self.take(PARAMETER.len());
            return self.go(State::Xml(call));
        };
        let key = self.take(end + 1)[PARAMETER.len()..end].to_owned();
        let schema = call.tool.map_or(&Value::Null, |tool| &self.tools[tool].parameters);
        let types = types(&schema["properties"][&key], schema, 3);
        let value = Pending { is_begun: false, types, text: String::new() };
        let before = if call.parameters == 0 { "{" } else { ", " };
        let quote = if value.is_string() { "\"" } else { "" };
        self.give(ParseEvent::Arguments, format!("{before}{}: {quote}", Value::from(key)));
        self.go(State::Xml(Call { parameters: call.parameters + 1, value: Some(value), ..call }))
    }

    fn value(&mut self, call: Call, mut value: Pending) -> bool {
        if !value.is_begun && !self.held.is_empty() {
            self.take(self.held.starts_with('\n').into());
            value.is_begun = true;
        }
        let (at, mark) = find(&self.held, &VALUE_ENDS).place(self.held.len());
        let text = self.take(at);
        let Some(mark) = mark else {
            self.give(ParseEvent::Arguments, value.add(&text));
            return self.wait(State::Xml(Call { value: Some(value), ..call }));
        };
        self.take(mark.len());
        self.give(ParseEvent::Arguments, value.close(&text));
        self.go(State::Xml(call))
    }
}
