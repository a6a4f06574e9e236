//! Checks a description against the template that it came from. One that cannot parse back what the template
//! writes would turn the model's calls into text, or into other calls, and must not be used.

use serde_json::{Value, json};

use super::calls::written_calls;
use super::{KEYS, Prober, TOOLS};
use crate::format::parse::{CompiledFormat, ParseEvent, Parser, ToolSchema};
use crate::format::{CallSyntax, OutputSyntax, ReplyFormat, ReplyStart};

pub(super) fn holds(prober: &Prober, format: &ReplyFormat, syntax: &CallSyntax) -> bool {
    let hard = json!({
        "zqflag": true,
        KEYS[0]: "It's \"é\",\n  <b> & C:\\new {1}",
        KEYS[1]: "12",
        "zqlist": [1.5, {"zqtext": "a", "zqflag": false}],
        "zqnumber": -7,
    });
    let mut arguments = vec![hard, json!({})];
    arguments.truncate(if syntax.separator.is_some() { 2 } else { 1 });
    let Some(text) = written_calls(prober, &arguments) else { return false };

    let item = json!({"type": ["number", "object"], "properties": {"zqtext": {"type": "string"}, "zqflag": {"type": "boolean"}}});
    let parameters = json!({"properties": {
        "zqflag": {"type": "boolean"},
        KEYS[0]: {"type": "string"},
        KEYS[1]: {"type": "string"},
        "zqlist": {"type": "array", "items": item},
        "zqnumber": {"type": "integer"},
    }});
    let tools = TOOLS.map(|name| ToolSchema { name: name.into(), parameters: parameters.clone() });
    let format = CompiledFormat::new(ReplyFormat { calls: vec![syntax.clone()], ..format.clone() });
    let mut parser =
        Parser::new(&OutputSyntax { format: format.into(), start: ReplyStart::Free }, tools.into());
    parser.push(&text);
    parser.end(true);

    let mut calls = Vec::<(String, String)>::new();
    while let Some(event) = parser.next() {
        match (event, calls.last_mut()) {
            (ParseEvent::Call(name), _) => calls.push((name, String::new())),
            (ParseEvent::Arguments(json), Some((_, arguments))) => *arguments += &json,
            (ParseEvent::Content(_) | ParseEvent::Reasoning(_), _) => return false,
            _ => {}
        }
    }
    let parsed = calls.iter().map(|(name, json)| (&name[..], serde_json::from_str::<Value>(json).ok()));
    parsed.eq(TOOLS.into_iter().zip(arguments.into_iter().map(Some)))
}
