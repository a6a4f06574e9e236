//! What hosted APIs stream and refuse, on a stand-in that is reached under their names as the gateway's proxy.

use std::io::Write;
use std::sync::{Arc, Mutex};

use roundhouse_testkit::*;
use serde_json::{Value, json};

use crate::apis::{calls, reasoning, tools};

/// A gateway whose model "m" is at some URL, and the stand-in that gets its requests instead.
struct Provider {
    server: Server,
    exchange: Arc<Mutex<Exchange>>,
}

/// The answer to give, and the last request for one.
#[derive(Default)]
struct Exchange {
    status: u16,
    reply: String,
    target: String,
    body: Value,
}

impl Provider {
    fn at(url: &str, settings: &str) -> Self {
        let exchange = Arc::<Mutex<Exchange>>::default();
        let shared = exchange.clone();
        let proxy = Fake::listen(move |head, body, socket| {
            if head.starts_with("GET") {
                return write!(socket, "HTTP/1.1 404 -\r\nconnection: close\r\n\r\n");
            }
            let mut exchange = shared.lock().unwrap();
            exchange.target = head.split(' ').nth(1).unwrap().into();
            exchange.body = serde_json::from_slice(body)?;
            write!(socket, "HTTP/1.1 {} -\r\nconnection: close\r\n\r\n{}", exchange.status, exchange.reply)
        });
        let folder = tempfile::tempdir().unwrap();
        let backend =
            format!("backends.a = {{ driver = 'openai', url = '{url}', model = 'gemini-3', {settings} }}");
        std::fs::write(folder.path().join("config"), backend + "\nmodels.m.backends = ['a']").unwrap();
        let mut command = roundhouse(&folder);
        command.args(["serve", "--config", "config"]).env("HTTP_PROXY", &proxy).env("http_proxy", &proxy);
        command.env_remove("NO_PROXY").env_remove("no_proxy");
        let provider = Self { server: Server::spawn(command, folder), exchange };
        provider.streams(&[json!({"content": "ok"})]);
        provider
    }

    fn unknown(settings: &str) -> Self {
        Self::at("http://provider.invalid", settings)
    }

    fn answers(&self, status: u16, reply: impl ToString) {
        *self.exchange.lock().unwrap() = Exchange { status, reply: reply.to_string(), ..Exchange::default() };
    }

    fn sends(&self, events: &[Value]) {
        self.answers(200, String::from_iter(events.iter().map(|event| format!("data: {event}\n\n"))));
    }

    fn streams(&self, deltas: &[Value]) {
        let events = deltas.iter().map(|delta| json!({"choices": [{"delta": delta}]}));
        self.sends(&Vec::from_iter(events.chain([json!({"choices": [{"finish_reason": "stop"}]})])));
    }

    /// The body that a chat request with `fields` reaches the provider as.
    fn gets(&self, fields: Value) -> Value {
        self.server.chat(fields).ok();
        self.last_body()
    }

    fn last_body(&self) -> Value {
        self.exchange.lock().unwrap().body.clone()
    }
}

fn history() -> Value {
    let call =
        json!({"id": "call_abcdef", "type": "function", "function": {"name": "signal", "arguments": "{}"}});
    json!([
        {"role": "user", "content": "Hi", "name": "ann"},
        {"role": "assistant", "reasoning_content": "Why", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_abcdef", "content": "Set"},
    ])
}

#[test]
fn reasoning_and_content_are_found_in_each_form_that_providers_stream() {
    let provider = Provider::unknown("");
    let text = |text| json!({"type": "text", "text": text});
    for deltas in [
        vec![
            json!({"content": [{"type": "thinking", "thinking": [text("W"), text("h")]}]}),
            json!({"content": [{"type": "thinking", "thinking": "y"}, text("o")]}),
            json!({"content": [{"type": "reference", "reference_ids": [1]}, text("k")]}),
        ],
        vec![
            json!({"content": [{"type": "reasoning", "summary": [{"type": "summary_text", "text": "Why"}]}, text("ok")]}),
        ],
        vec![
            json!({"reasoning_details": [{"type": "reasoning.text", "text": "Why"}]}),
            json!({"content": text("ok")}),
        ],
        vec![json!({"reasoning": "Why", "reasoning_details": [{"text": "Why"}], "content": "ok"})],
        vec![
            json!({"reasoning_text": "Why", "content": "ok", "function_call": {"name": "", "arguments": ""}}),
        ],
    ] {
        provider.streams(&deltas);
        for stream in [false, true] {
            let reply = provider.server.chat(json!({"stream": stream}));
            reply.assert_says("ok", "stop");
            assert_eq!(reasoning(&reply), "Why", "{deltas:?}");
        }
    }
}

#[test]
fn counts_and_endings_are_found_wherever_a_provider_has_them() {
    let provider = Provider::unknown("");
    let usage = json!({"prompt_tokens": 5, "completion_tokens": 3, "prompt_cache_hit_tokens": 4});
    let hidden = json!({"prompt_tokens": 5, "completion_tokens": 1, "total_tokens": 8, "cached_tokens": 4});
    for (last, reason) in [
        (json!({"choices": [{"finish_reason": "STOP"}], "x_groq": {"usage": usage}}), "stop"),
        (json!({"choices": [{"finish_reason": "MAX_TOKENS", "usage": usage}]}), "length"),
        (json!({"choices": [{"finish_reason": "sensitive"}], "usage": hidden}), "content_filter"),
    ] {
        provider.sends(&[
            json!({"id": "", "prompt_filter_results": []}),
            json!({"type": "ping"}),
            json!({"choices": [{"delta": {"content": "o"}, "logprobs": 0}]}),
            json!({"choices": [{"delta": {"content": "k"}, "message": {"content": "ok"}}]}),
            last,
        ]);
        let reply = provider.server.chat(json!({}));
        reply.assert_says("ok", reason);
        assert_eq!(reply.usage(), [5, 4, 3]);
    }
}

#[test]
fn an_event_may_span_several_lines() {
    let provider = Provider::unknown("");
    let event = format!("{:#}", json!({"choices": [{"delta": {"content": "}ok"}, "finish_reason": "stop"}]}));
    for reply in [format!("data: {}\r\n\r\n", event.replace('\n', "\r\ndata: ")), event] {
        provider.answers(200, reply);
        provider.server.chat(json!({})).assert_says("}ok", "stop");
    }
}

#[test]
fn a_surrogate_pair_that_is_split_between_events_is_one_character() {
    let provider = Provider::unknown("");
    let event = |text, finish| {
        format!(r#"data: {{"choices": [{{"delta": {{"content": "{text}"}}, "finish_reason": {finish}}}]}}"#)
    };
    let events = [event(r"a\ud83d", "null"), event(r"\ude82b\ud83dc\ude82", r#""stop""#)];
    provider.answers(200, events.join("\n\n") + "\n\n");
    provider.server.chat(json!({})).assert_says("a🚂b\u{fffd}c\u{fffd}", "stop");
}

#[test]
fn a_calls_signature_makes_the_round_trip_through_every_api() {
    let provider = Provider::unknown("");
    let server = &provider.server;
    let extra = json!({"google": {"thought_signature": "c2ln+/=="}});
    let details = json!([{"type": "reasoning.encrypted", "data": "abc"}]);
    let function = json!({"name": "signal", "arguments": "{}"});
    let call = json!({"id": "call_abcdef", "type": "function", "function": function, "extra_content": extra});
    provider.streams(&[json!({"reasoning_details": details}), json!({"tool_calls": [call]})]);
    let assert_returned = || {
        let messages = &provider.last_body()["messages"];
        assert_eq!(messages[0]["tool_calls"], json!([call]));
        assert_eq!(messages[1]["tool_call_id"], "call_abcdef");
    };
    let answer = |call: &Value| {
        let result = json!({"role": "tool", "tool_call_id": call["id"], "content": "Set"});
        server
            .chat(
                json!({"tools": tools(), "messages": [{"role": "assistant", "tool_calls": [call]}, result]}),
            )
            .ok();
        assert_returned();
    };

    answer(&call);
    for stream in [false, true] {
        let reply = server.chat(json!({"tools": tools(), "stream": stream}));
        assert_eq!(calls(&reply), json!([["signal", {}]]));
        let pieces = reply.pieces(0);
        let given = pieces
            .iter()
            .find_map(|piece| piece.get("delta").or(piece.get("message"))?.pointer("/tool_calls/0"));
        assert_eq!(given.unwrap()["extra_content"], extra);
        // Most clients keep only the fields that OpenAI has.
        answer(&json!({"id": given.unwrap()["id"], "function": function}));
        assert_eq!(provider.last_body()["messages"][0]["reasoning_details"], details);
    }

    let messages = |messages| {
        let tools = json!([{"name": "signal", "input_schema": {}}]);
        server
            .post("/v1/messages", json!({"max_tokens": 9, "tools": tools, "messages": messages}))
            .ok()
            .json()
    };
    let blocks = messages(says("Hi"))["content"].take();
    let result = json!({"type": "tool_result", "tool_use_id": blocks[0]["id"]});
    messages(json!([{"role": "assistant", "content": blocks}, {"role": "user", "content": [result]}]));
    assert_returned();

    let respond = |input| crate::apis::responses::respond(server, json!({"input": input})).ok().json();
    let item = respond(json!("Hi"))["output"][0].take();
    respond(json!([item, {"type": "function_call_output", "call_id": item["call_id"], "output": "Set"}]));
    assert_returned();

    let ollama = |messages| {
        server
            .post("/api/chat", json!({"model": "m", "tools": tools(), "messages": messages, "stream": false}))
            .ok()
            .json()
    };
    let message = ollama(says("Hi"))["message"].take();
    ollama(json!([message, {"role": "tool", "content": "Set"}]));
    assert_returned();
}

#[test]
fn the_operator_can_leave_out_or_rename_the_fields_of_messages() {
    let sent = |settings| Provider::unknown(settings).gets(json!({"messages": history()}));
    let usual = sent("");
    assert_eq!(usual["messages"][1]["reasoning_content"], "Why");
    assert_eq!(usual["messages"][0]["name"], "ann");
    assert_eq!(usual["stream_options"], json!({"include_usage": true}));
    let bare =
        sent("fields = { reasoning_content = false, name = false, stream_options = false }").to_string();
    assert!(["Why", "ann", "stream_options"].iter().all(|word| !bare.contains(word)), "{bare}");
    assert_eq!(sent("fields.reasoning_content = 'thought'")["messages"][1]["thought"], "Why");
}

#[test]
fn openai_gets_nothing_that_its_reasoning_models_refuse_unless_it_is_asked_for() {
    let provider = Provider::at("http://api.openai.com/v1", "");
    let mut sent = provider.gets(json!({"messages": history(), "temperature": null, "stop": "k"}));
    assert!(!sent["messages"].take().to_string().contains("Why"));
    let streamed = json!({"stream": true, "stream_options": {"include_usage": true}});
    assert_eq!(
        sent,
        merged(streamed, json!({"model": "gemini-3", "max_completion_tokens": 8, "messages": null}))
    );
    provider.server.chat(json!({"stop": "k"})).assert_says("o", "stop");
    assert_eq!(provider.gets(json!({"top_p": 0.5, "temperature": 1}))["top_p"], 0.5);

    let overruled = Provider::at("http://ours.openai.azure.com/openai/v1", "fields.stop = true");
    let sent = overruled.gets(json!({"stop": "x"}));
    assert_eq!((&sent["stop"], &sent["max_completion_tokens"]), (&json!(["x"]), &json!(8)));
}

#[test]
fn gemini_gets_its_own_path_no_neutral_penalty_and_a_signature_for_another_models_call() {
    for path in ["", "/v1beta/openai/"] {
        let provider = Provider::at(&format!("http://generativelanguage.googleapis.com{path}"), "");
        let sent = provider.gets(json!({"messages": history(), "presence_penalty": 0}));
        assert!(!sent.to_string().contains("penalty") && sent["top_p"] == 1.0, "{sent}");
        assert!(
            sent["messages"][1]["tool_calls"][0]["extra_content"]["google"]["thought_signature"].is_string()
        );
        assert!(provider.exchange.lock().unwrap().target.ends_with(".com/v1beta/openai/chat/completions"));
    }
}

#[test]
fn mistral_and_groq_get_their_own_names_and_ids() {
    let fields = || json!({"messages": history(), "seed": 7, "temperature": 1});
    let sent = Provider::at("http://api.mistral.ai", "").gets(fields());
    let id = sent["messages"][1]["tool_calls"][0]["id"].as_str().unwrap();
    assert!(
        id.len() == 9 && sent["messages"][2]["tool_call_id"] == id && sent["random_seed"].is_u64(),
        "{sent}"
    );
    assert!(sent.get("stream_options").is_none() && !sent.to_string().contains("Why"));
    let turn = &Provider::at("http://api.groq.com/openai/v1", "").gets(fields())["messages"][1];
    assert_eq!((&turn["reasoning"], turn.get("reasoning_content")), (&json!("Why"), None));
}

#[test]
fn a_providers_own_words_reach_the_caller_in_whichever_shape_they_come() {
    let provider = Provider::unknown("");
    let listed = json!([{"error": {"code": 400, "message": "No penalty", "status": "INVALID_ARGUMENT"}}]);
    let finding = json!({"msg": "Extra inputs", "loc": ["body", "messages", 1]});
    for (status, body, words) in [
        (400, format!("{listed:#}"), "No penalty"),
        (200, format!("{listed:#}"), "No penalty"),
        (
            422,
            json!({"object": "error", "message": {"detail": [finding]}}).to_string(),
            "Extra inputs (at body.messages.1)",
        ),
        (
            400,
            json!({"error": {"message": "Failed", "metadata": {"raw": "No tools"}}}).to_string(),
            "Failed: No tools",
        ),
        (400, json!({"errors": [{"message": "No seed"}]}).to_string(), "No seed"),
        (400, "No images".into(), "No images"),
    ] {
        provider.answers(status, body);
        provider.server.chat(json!({})).error(400, words);
    }
    provider.answers(400, json!([{"error": {"message": "API key not valid. Please pass a valid API key."}}]));
    provider.server.chat(json!({})).error(502, "`api_key`");
}

#[test]
fn a_long_prompt_is_known_by_each_engines_words_for_it() {
    let provider = Provider::unknown("");
    for message in [
        "The sum of prompt length (9000), query length (0) should not exceed max_num_tokens (8192)",
        "Prompt length (9000) exceeds maximum input length (8192).",
        "The input token count (9000) exceeds the maximum number of tokens allowed (8192).",
        "Prompt is too long: 9000 tokens > 8192 maximum",
    ] {
        provider.answers(400, json!({"object": "error", "message": message, "code": 400}));
        assert_eq!(provider.server.chat(json!({})).error(400, message)["code"], "context_length_exceeded");
    }
}

#[test]
fn an_image_in_a_tools_result_follows_the_results_as_the_users() {
    let url = "data:image/png;base64,AAAA";
    let mut messages = history();
    messages[2]["content"] =
        json!([{"type": "text", "text": "Set"}, {"type": "image_url", "image_url": {"url": url}}]);
    let second =
        json!({"role": "tool", "tool_call_id": "b", "content": [{"type": "image_url", "image_url": url}]});
    messages.as_array_mut().unwrap().push(second);
    let sent = &Provider::unknown("").gets(json!({"messages": messages}))["messages"];
    let image = json!({"type": "image_url", "image_url": {"url": url}});
    assert_eq!((&sent[2]["content"], &sent[3]["role"]), (&json!("Set"), &json!("tool")));
    assert_eq!(sent[4], json!({"role": "user", "content": [image, image]}));
    Provider::unknown("images = false").server.chat(json!({"messages": messages})).error(400, "no images");
}

#[test]
fn a_provider_is_sent_only_what_a_grammar_can_enforce_of_a_strict_tool() {
    let provider = Provider::unknown("");
    let sent = |strict| {
        let function =
            json!({"name": "pay", "strict": strict, "parameters": {"items": {"pattern": "^(?!0)[0-9]$"}}});
        let sent = provider.gets(json!({"tools": [{"type": "function", "function": function}]}));
        sent["tools"][0]["function"]["parameters"]["items"]["pattern"].clone()
    };
    assert_eq!([sent(true), sent(false)], ["^[0-9]$", "^(?!0)[0-9]$"]);
}
