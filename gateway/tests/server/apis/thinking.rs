//! Reasoning: how each API switches it and sets its effort, and what it is kept apart from.

use serde_json::json;

use super::formats::TAGGED;
use super::*;

/// Sends `effort` through each API, and returns the prompts that the engine got.
fn prompts_for(model: &Scripted, effort: &str) -> Vec<String> {
    let messages = says("Hi");
    let thinking = json!({"type": if effort == "none" { "disabled" } else { "adaptive" }});
    let think = if effort == "none" { json!(false) } else { json!(effort) };
    let requests = [
        ("/v1/chat/completions", json!({"messages": messages, "reasoning_effort": effort})),
        ("/v1/responses", json!({"input": "Hi", "reasoning": {"effort": effort}})),
        (
            "/v1/messages",
            json!({"messages": messages, "max_tokens": 9, "thinking": thinking, "output_config": {"effort": effort}}),
        ),
        ("/api/chat", json!({"messages": messages, "think": think})),
    ];
    let prompt = |(path, body)| {
        model.server.post(path, merged(body, json!({"model": "m"}))).ok();
        model.prompt()
    };
    requests.into_iter().map(prompt).collect()
}

#[track_caller]
fn assert_prompts_end(model: &Scripted, effort: &str, end: &str) {
    let prompts = prompts_for(model, effort);
    assert!(prompts.iter().all(|prompt| prompt.ends_with(end)), "{effort}: {prompts:?}");
}

#[test]
fn each_api_switches_thinking_by_whatever_variable_the_template_reads() {
    for condition in
        ["thinking", "enable_thinking is not false", "reasoning_effort | default('none') != 'none'"]
    {
        let template = format!("{TAGGED}<muse>{{% if not ({condition}) %}}</muse>{{% endif %}}");
        let model = Scripted::with(&["ok"], &template, "");
        assert_prompts_end(&model, "high", "assistant\n<muse>");
        assert_prompts_end(&model, "none", "assistant\n<muse></muse>");
    }
}

#[test]
fn an_effort_becomes_the_nearest_that_the_template_takes() {
    let efforts = "{% set effort = reasoning_effort | default('medium') %}\
        {% if effort not in ['low', 'medium', 'xhigh'] %}{{ raise_exception('no such effort') }}{% endif %}({{ effort }})";
    let model = Scripted::with(&["ok"], &[TAGGED, efforts].concat(), "");
    for (asked, taken) in
        [("minimal", "(low)"), ("medium", "(medium)"), ("high", "(xhigh)"), ("max", "(xhigh)")]
    {
        assert_prompts_end(&model, asked, taken);
    }
}

#[test]
fn an_effort_is_served_and_named_as_ignored_where_a_model_reasons_without_efforts() {
    for template in [TEMPLATE, TAGGED] {
        let model = Scripted::with(&["ok"], template, "");
        assert_prompts_end(&model, "medium", "assistant\n");
        let reply = model.server.chat(json!({"reasoning_effort": "medium"}));
        assert_eq!(reply.header("x-roundhouse-ignored"), Some("reasoning_effort"));
    }
}

#[test]
fn stop_strings_end_the_answer_and_not_the_reasoning() {
    let thought = "One.\nTwo <b>.\n</muse>\n\nYes <b>.\nNo.";
    let opening = Scripted::with(&[&["\n<muse>\n", thought].concat()], TAGGED, "");
    let opened = Scripted::with(&[thought], &[TAGGED, "<muse>"].concat(), "");
    for (stop, answer) in [(".", "Yes <b>"), ("\n", "Yes <b>."), ("<", "Yes "), ("Y", "")] {
        for (model, stream) in [(&opening, false), (&opened, true)] {
            let reply = model.server.chat(json!({"stop": stop, "max_tokens": 99, "stream": stream}));
            reply.assert_says(answer, "stop");
            assert_eq!(reasoning(&reply), "One.\nTwo <b>.");
        }
    }
    for (said, stop) in [("\nYes", "\n"), ("\n", "\n"), ("<m", "<")] {
        opening.fake.play(saying(&[said]));
        opening.server.chat(json!({"stop": stop})).assert_says("", "stop");
    }
}

#[test]
fn an_engine_is_not_sent_stop_strings_once_its_model_is_known_to_reason() {
    let (server, engine) =
        relaying("", &[json!({"reasoning_content": "One.\n"}), json!({"content": "\n\nYes\nNo"})]);
    server.chat(json!({})).ok();
    server.chat(json!({"stop": "\n"})).assert_says("Yes", "stop");
    assert_eq!(engine.requests().pop().unwrap().body["stop"], json!(null));
    relay(&engine, &[json!({"content": "<think>One.</think>Yes. No."})]);
    server.chat(json!({"stop": "."})).assert_says("Yes", "stop");
}

#[test]
fn at_chat_level_reasoning_is_separated_by_the_markers_that_the_template_shows() {
    let fleet = Fleet::new();
    let files = tempfile::tempdir().unwrap();
    fleet.model.write(files.path());
    std::fs::write(files.path().join("chat_template.jinja"), TAGGED).unwrap();
    let engine = fleet.engine(Kind::OpenAi);
    relay(&engine, &[json!({"content": "<muse>One.</muse>Yes. No."})]);
    let model = format!("models.m = {{ backends = ['a'], tokenizer = {:?} }}", files.path());
    let reply = fleet.serve(&[&backend("a", Kind::OpenAi, &engine, ""), &model]).chat(json!({"stop": "."}));
    reply.assert_says("Yes", "stop");
    assert_eq!((reasoning(&reply), &engine.requests()[0].body["stop"]), ("One.".into(), &json!(null)));
}
