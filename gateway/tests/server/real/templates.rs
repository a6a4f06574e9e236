//! An agent's conversation, on real chat templates.

use serde_json::{Value, json};

use super::shared;
use crate::apis::*;

const XML: &str =
    "<tool_call>\n<function=signal>\n<parameter=track>\n4\n</parameter>\n</function>\n</tool_call>";
const HARMONY: &str = "<|channel|>analysis<|message|>Why<|end|><|start|>assistant<|channel|>commentary \
    to=functions.signal <|constrain|>json<|message|>{\"track\": 4}";

/// Each with its reasoning as it writes that, and a call.
const FAMILIES: [(&str, &str, &str); 11] = [
    ("HuggingFaceTB-SmolLM3-3B", "<think>Why</think>", CALL),
    ("Qwen-Qwen2.5-7B-Instruct", "", CALL),
    ("Qwen-Qwen3-0.6B", "<think>\nWhy\n</think>\n\n", CALL),
    ("Qwen3-Coder", "", XML),
    ("Qwen3.5-4B", "Why\n</think>\n\n", XML),
    ("google-gemma-2-2b-it", "", CALL),
    ("google-gemma-4-31B-it", "", "<|tool_call>call:signal{track:4}<tool_call|>"),
    ("meta-llama-Llama-3.1-8B-Instruct", "", r#"{"name": "signal", "parameters": {"track": 4}}"#),
    ("microsoft-Phi-3.5-mini-instruct", "", CALL),
    (
        "mistralai-Mistral-Nemo-Instruct-2407",
        "",
        r#"[TOOL_CALLS][{"name": "signal", "arguments": {"track": 4}}]"#,
    ),
    ("openai-gpt-oss-120b", "", HARMONY),
];

#[test]
#[ignore = "needs ../shared"]
fn each_familys_calls_are_read_and_nothing_that_an_agent_sends_is_lost() {
    for (name, thought, call) in FAMILIES {
        let model =
            Scripted::with(&[&[thought, call].concat()], &shared(&format!("templates/{name}.jinja")), "");
        let chat = |messages: &[Value]| {
            let reply = model.server.chat(json!({"messages": messages, "tools": tools(), "max_tokens": 500}));
            assert_eq!(reply.status, 200, "{name}: {}", reply.text);
            reply
        };
        let said = |role, content| json!({"role": role, "content": content});
        let mut messages = vec![said("system", "zq-system"), said("user", "zq-user")];
        let reply = chat(&messages);
        assert_eq!(
            (calls(&reply), reply.choice(0).0),
            (json!([["signal", {"track": 4}]]), String::new()),
            "{name}"
        );
        assert_eq!(
            reasoning(&reply).trim(),
            if [thought, call].concat().contains("Why") { "Why" } else { "" },
            "{name}"
        );

        let call = |id, arguments| json!({"id": id, "function": {"name": "lamp", "arguments": arguments}});
        let result = |id| json!({"role": "tool", "tool_call_id": id, "content": format!("zq-result-{id}")});
        let turn = json!({"role": "assistant", "tool_calls": [call("a", "{\"track\": \"zq-a\"}"), call("b", "{zq-b")]});
        messages.extend([turn, result("a"), result("b")]);
        chat(&messages);
        let before = model.prompt();
        messages.push(said("system", "zq-late"));
        chat(&messages);
        let after = model.prompt();
        for word in
            ["signal", "zq-system", "zq-user", "zq-a", "zq-b", "zq-result-a", "zq-result-b", "zq-late"]
        {
            assert!(after.contains(word), "{name} lacks {word}: {after}");
        }
        assert!(after.find("zq-late") > after.find("zq-result-b"), "{name}: {after}");
        // These two themselves write the earlier turns otherwise once the user speaks again.
        let is_stable = after.starts_with(&before[..before.find("zq-result-b").unwrap()]);
        assert!(is_stable || name.contains("Nemo") || name.contains("Qwen3.5"), "{name}: {before}\n{after}");
    }
}
