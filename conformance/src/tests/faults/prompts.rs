//! In what reaches the prompt, and in characters.

use serde_json::{Value, json};

use super::*;
use crate::tests::hop::Hop;
use crate::tests::proxy::Quirk;
use crate::wire::text;

fn blank(content: &mut Value) {
    if content.is_string() {
        *content = json!("");
    }
}

fn parts<'a>(hop: &'a mut Hop, role: &str, change: fn(&mut Vec<Value>)) -> &'a mut Hop {
    hop.content(role, |content| content.as_array_mut().map(change).unwrap_or_default())
}

fn typed(hop: &mut Hop, change: fn(&str) -> String) -> &mut Hop {
    hop.content("user", |content| {
        *content = content.as_str().map_or(content.clone(), |text| change(text).into())
    })
}

pub const FAULTS: Faults = &[
    ("roles.system", |h| h.when(|body| body["messages"][0]["role"] == "system").content("system", blank)),
    ("roles.developer", |h| h.messages(|all| all.retain(|one| one["role"] != "developer"))),
    ("roles.assistant", |h| h.content("assistant", blank)),
    ("roles.earlier_user", |h| {
        h.when(|body| body["messages"][2]["role"] == "user").messages(|all| blank(&mut all[0]["content"]))
    }),
    ("roles.late_system", |h| {
        h.when(|body| body["messages"][0]["role"] == "user")
            .messages(|all| all.retain(|one| one["role"] != "system"))
    }),
    ("roles.one_part", |h| {
        parts(h, "user", |parts| parts.extend((parts.len() == 1).then(|| json!({"text": ""}))))
    }),
    ("roles.user_parts", |h| parts(h.mentions("Use metres"), "user", |parts| parts.truncate(1))),
    ("roles.system_parts", |h| parts(h, "system", |parts| parts.truncate(1))),
    ("roles.assistant_parts", |h| parts(h, "assistant", |parts| drop(parts.remove(0)))),
    ("roles.plain_parts", |h| {
        h.content("user", |content| {
            if content[1]["text"].is_string() {
                *content = content.to_string().into()
            }
        })
    }),
    ("roles.part_order", |h| parts(h, "user", |parts| parts.reverse())),
    ("roles.empty", |h| h.mentions("\"content\":\"\"}").refuse(400)),
    ("roles.image", |h| parts(h, "user", |parts| parts.retain(|part| part["type"] == "text"))),
    ("roles.control_tokens", |h| typed(h, |text| text.replace("<|im_start|>", "§"))),
    ("roles.call_content", |h| {
        h.content("assistant", |content| {
            if content.is_null() {
                *content = json!("None")
            }
        })
    }),
    ("roles.tool_result", |h| h.when(|body| body["messages"][3].is_null()).content("tool", blank)),
    ("roles.two_calls", |h| {
        h.when(|body| body["messages"][3]["role"] == "tool").messages(|all| all.truncate(3))
    }),
    ("roles.bad_arguments", |h| h.mentions("\"arguments\":\"\"").refuse(500)),
    ("reasoning.separate", |h| {
        h.mentions("Think")
            .whole()
            .reword(CONTENT, |text| format!("<think>{text}"))
            .remove("/choices/0/message/reasoning")
    }),
    ("reasoning.streamed", |h| {
        h.streamed().edit("/choices/0/delta", |delta| delta["reasoning_content"] = delta["reasoning"].take())
    }),
    ("reasoning.history", |h| {
        h.mentions("reasoning_content")
            .content("assistant", |content| *content = json!("Seven times thirteen. No"))
    }),
    ("unicode.prompt", |h| typed(h.mentions("Hello🚂"), |text| text.replace(|c: char| !c.is_ascii(), ""))),
    ("unicode.escapes", |h| typed(h.mentions("\\ude82"), |text| text.replace('🚂', "\u{fffd}\u{fffd}"))),
    ("unicode.nul", |h| typed(h, |text| text.split('\0').next().unwrap().into())),
    ("unicode.lone_surrogate", |h| h.mentions("\\ud83d\"").refuse(500)),
    ("unicode.echo", |h| h.has("echo").reword(TEXT, |text| text.replace('🚂', "\u{fffd}"))),
    ("unicode.bytes", |h| {
        h.list(ENTRIES, |all| {
            all.iter_mut().for_each(|entry| entry["bytes"] = json!(text(&entry["token"]).as_bytes()))
        })
    }),
    ("unicode.streamed", |h| {
        h.is("response_format", Value::Null)
            .reword(DELTA, |text| text.replace('🚂', "\u{fffd}\u{fffd}\u{fffd}"))
    }),
    ("unicode.cut", |h| h.is("max_tokens", 3).quirk(Quirk::BrokenUtf8)),
    ("unicode.stop", |h| h.when(|body| !text(&body["stop"][0]).is_ascii()).ignore("stop")),
];
