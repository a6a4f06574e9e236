//! The requests that are sent when the user has none: one for each way in which engines are known to differ.

use serde_json::{Value, json};

use crate::probe::user;
use crate::wire::{CHAT, COMPLETIONS};
use crate::workload::Item;

pub(super) fn items(long_prompt: usize) -> Vec<Item> {
    let turn = |role: &str, content: &str| json!({"role": role, "content": content});
    let asking = |content: &str| json!({"messages": [user(content)]});
    let city = json!({"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]});
    let tool = json!({"type": "function", "function": {"name": "weather", "description": "Today's weather.", "parameters": city}});
    let parts = ["Name three rivers.", "Be brief."].map(|text| json!({"type": "text", "text": text}));
    let words = "The night train ran on past the old mill and the sea.".split(' ').cycle().take(long_prompt);
    let long = format!("{}\nWhat ran past the mill?", Vec::from_iter(words).join(" "));
    let bodies: [(&str, Value); 14] = [
        ("question", asking("Why do trains run on rails?")),
        ("short answer", asking("Say yes, and nothing else.")),
        ("code", asking("Write a Python function that reverses a list.")),
        ("repetition", asking("Say this again: go, go, go, go, go, go, go, go")),
        ("Unicode", asking("Übersetze: 鉄道 🚂 поезд")),
        (
            "system message",
            json!({"messages": [turn("system", "Answer as a ship's captain."), user("Where are we?")]}),
        ),
        (
            "several turns",
            json!({"messages": [user("I am Ada."), turn("assistant", "Hello, Ada."), user("Who am I?")]}),
        ),
        ("content parts", json!({"messages": [user(parts)]})),
        ("stop string", json!({"messages": [user("Count from 1 to 20.")], "stop": ["7", "\n\n"]})),
        ("tools", json!({"messages": [user("What is the weather in Oslo?")], "tools": [tool]})),
        (
            "JSON",
            json!({"messages": [user("Describe a train in JSON.")], "response_format": {"type": "json_object"}}),
        ),
        ("completion", json!({"prompt": "Once upon a time, a train", "max_tokens": 32})),
        ("code completion", json!({"prompt": "def fibonacci(n):\n", "max_tokens": 32})),
        ("long prompt", json!({"messages": [user(long)], "max_tokens": 8})),
    ];
    let path = |body: &Value| if body["prompt"].is_null() { CHAT } else { COMPLETIONS };
    bodies.map(|(name, body)| Item { name: name.to_owned(), path: path(&body), body }).into()
}
