//! What the toy refuses, and the prompts that it makes of the rest.

use serde_json::Value;

use super::model::{VOCABULARY, instance, tokenize};
use super::{Answer, MODEL};
use crate::wire::{items, text};

const RANGES: [(&str, f64, f64); 7] = [
    ("temperature", 0.0, 2.0),
    ("top_p", 0.0, 1.0),
    ("presence_penalty", -2.0, 2.0),
    ("frequency_penalty", -2.0, 2.0),
    ("n", 1.0, 128.0),
    ("top_logprobs", 0.0, 20.0),
    ("max_tokens", 0.0, 1e9),
];

pub fn require(holds: bool, field: &str) -> Result<(), Answer> {
    if holds { Ok(()) } else { Err(Answer::error(400, &format!("`{field}` is not valid"))) }
}

fn is_token(id: &Value) -> bool {
    id.as_u64().is_some_and(|id| id < VOCABULARY)
}

pub fn validate(body: &Value) -> Result<(), Answer> {
    require(body.is_object(), "body")?;
    if ![MODEL, "tgi"].contains(&body["model"].as_str().unwrap_or(MODEL)) {
        return Err(Answer::error(404, "no such model"));
    }
    for (name, low, high) in RANGES {
        require(
            body[name].is_null() || body[name].as_f64().is_some_and(|value| (low..=high).contains(&value)),
            name,
        )?;
    }
    let mut biased = body["logit_bias"].as_object().into_iter().flatten();
    require(biased.all(|(id, _)| is_token(&id.parse().unwrap_or_default())), "logit_bias")?;
    require(items(&body["stop_token_ids"]).iter().all(is_token), "stop_token_ids")
}

pub fn chat_prompt(body: &Value) -> Result<Vec<String>, Answer> {
    require(!items(&body["messages"]).is_empty(), "messages")?;
    let mut prompt =
        Vec::from_iter(items(&body["tools"]).iter().map(|tool| tool["function"]["name"].to_string()));
    for message in items(&body["messages"]) {
        let (role, content) = (text(&message["role"]), &message["content"]);
        require(["system", "developer", "user", "assistant", "tool"].contains(&role), "role")?;
        require(!content.is_number(), "content")?;
        let parts = items(content).iter().map(|part| part["text"].as_str().unwrap_or("<an image>"));
        prompt.extend(["<start>", role, "\n"].map(String::from));
        prompt.extend(tokenize(&Vec::from_iter(parts.chain(content.as_str())).join("\n")));
        prompt.extend(items(&message["tool_calls"]).iter().map(|call| call["function"].to_string()));
    }
    prompt.extend(["<start>", "assistant", "\n"].map(String::from));
    Ok(prompt)
}

/// A text, a list of ids, or a list of either.
pub fn raw_prompts(body: &Value, field: &str) -> Result<Vec<Vec<String>>, Answer> {
    let given = &body[field];
    let prompts =
        if given.is_string() || given[0].is_number() { std::slice::from_ref(given) } else { items(given) };
    require(!prompts.is_empty() && prompts.iter().flat_map(items).all(is_token), field)?;
    let tokens = |prompt: &Value| match prompt.as_str() {
        Some(prompt) => tokenize(&format!("{}{prompt}", text(&body["suffix"]))),
        None => items(prompt).iter().map(|id| format!("t{id}")).collect(),
    };
    Ok(prompts.iter().map(tokens).collect())
}

/// The text that a constraint demands, if there is one.
pub fn script(body: &Value) -> Result<Option<String>, Answer> {
    let format = &body["response_format"];
    let schema = &format["json_schema"]["schema"];
    Ok(match text(&format["type"]) {
        "json_schema" => {
            Some(instance(schema, schema).ok_or(Answer::error(400, "a bad `json_schema`"))?.to_string())
        }
        "json_object" => Some(r#"{"hello": 1}"#.into()),
        "regex" => Some("042".into()),
        _ => body["guided_choice"][0].as_str().map(String::from),
    })
}

/// The name and arguments of each call: left to itself, the toy calls every tool.
pub fn calls(body: &Value) -> Result<Vec<(String, String)>, Answer> {
    let named = &body["tool_choice"]["function"]["name"];
    let functions = items(&body["tools"]).iter().map(|tool| &tool["function"]);
    let mut functions =
        Vec::from_iter(functions.filter(|function| named.is_null() || function["name"] == *named));
    require(named.is_null() || !functions.is_empty(), "tool_choice")?;
    if body["tool_choice"] == "none" || body["max_tokens"] == 1 {
        functions.clear();
    } else if body["parallel_tool_calls"] == false {
        functions.truncate(1);
    }
    let arguments = |schema: &Value| instance(schema, schema).unwrap_or_default().to_string();
    Ok(functions
        .iter()
        .map(|function| (text(&function["name"]).into(), arguments(&function["parameters"])))
        .collect())
}
