//! `llm-comply`, an outside suite that checks replies against each API's published schema.

use std::process::Command;

use roundhouse_testkit::*;
use serde_json::{Value, json};

use super::schema::{assert_fit, translate_nullable};
use super::{SMOL, given, serve};
use crate::apis::responses::respond;
use crate::apis::{Scripted, TURN, schema};

/// SmolLM2 takes no images, and a request may leave out its model.
const NOT_OFFERED: [&str; 5] =
    ["image-input", "chat-image-input", "anth-image-input", "error-handling", "chat-error-handling"];

#[test]
#[ignore = "needs SmolLM2, and OPENAI_PYTHON with llm-comply"]
fn llm_comply_fails_only_what_is_not_offered() {
    let config = tempfile::NamedTempFile::new().unwrap();
    // The suite sets no temperature, and wants each reply to end by itself.
    let model = "models.m = { backends = ['a'], defaults = { temperature = 0 } }";
    std::fs::write(&config, format!("backends.a = {{ driver = 'native', model = '{SMOL}' }}\n{model}"))
        .unwrap();
    let server = serve(&["--config", config.path().to_str().unwrap()]);
    eventually("the model has loaded", || server.get("/health").status == 200);
    let url = format!("http://{}/v1", server.address);
    for format in ["openai-chat", "open-responses", "anthropic"] {
        let mut suite = Command::new(given("OPENAI_PYTHON").with_file_name("llm-comply"));
        let output =
            suite.args(["--format", format, "-u", &url, "-k", "none", "-m", "m", "--json"]).output().unwrap();
        let report: Value = serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
        let results = report["results"].as_array().unwrap().iter();
        let offered = results.filter(|result| !NOT_OFFERED.contains(&result["id"].as_str().unwrap()));
        let (passed, others): (Vec<_>, Vec<_>) = offered.partition(|result| result["status"] == "passed");
        println!("{format}: {} passed", passed.len());
        assert!(
            passed.len() >= 6 && others.iter().all(|result| result["status"] == "skipped"),
            "{others:#?}"
        );
    }
}

/// One of the API descriptions that the suite brings.
fn specification(file: &str) -> Value {
    let script = "import sys, importlib.resources as r; print((r.files('llm_comply.specs') / sys.argv[1]).read_text())";
    let output =
        Command::new(given("OPENAI_PYTHON")).args(["-X", "utf8", "-c", script, file]).output().unwrap();
    let mut specification = serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
    translate_nullable(&mut specification);
    specification
}

/// The suite itself checks no event of Anthropic's, and no stream with a call or with reasoning.
#[test]
#[ignore = "needs OPENAI_PYTHON with llm-comply"]
fn reasoning_and_calls_match_the_schemas_of_messages_and_open_responses() {
    let Scripted { server, .. } = &Scripted::new(&[TURN]);
    let anthropic = specification("anthropic.json");
    let message = |fields| {
        let tools = json!([{"name": "signal", "input_schema": schema()}]);
        let body = json!({"messages": says("Hi"), "max_tokens": 500, "tools": tools, "thinking": {"type": "adaptive"}});
        server.post("/v1/messages", merged(body, fields)).objects()
    };
    assert_fit(&anthropic, "Message", message(json!({})));
    assert_fit(&anthropic, "MessageStreamEvent", message(json!({"stream": true})));
    assert_fit(&anthropic, "ErrorResponse", message(json!({"max_tokens": 0})));

    let mut open = specification("openresponses.json");
    let schemas = &mut open["components"]["schemas"];
    let events = schemas.as_object().unwrap().keys().filter(|name| name.ends_with("StreamingEvent"));
    let events = Value::from_iter(events.map(|name| json!({"$ref": format!("#/components/schemas/{name}")})));
    schemas["Event"] = json!({"anyOf": events});
    let cut = json!({"max_output_tokens": 20, "reasoning": {"effort": "low"}, "text": {}});
    for fields in [json!({}), cut] {
        assert_fit(&open, "ResponseResource", respond(server, fields.clone()).ok().objects());
        let mut events = respond(server, merged(fields, json!({"stream": true}))).ok().objects();
        // These have OpenAI's names, which its clients know.
        events.retain(|event| !event["type"].as_str().unwrap().starts_with("response.reasoning_text"));
        assert_fit(&open, "Event", events);
    }
}
