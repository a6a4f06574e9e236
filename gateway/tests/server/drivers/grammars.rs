//! Engines that would refuse a grammar, misread it, or ignore it.

use roundhouse_testkit::*;
use serde_json::{Value, json};

use crate::engines::{Fault, Kind};
use crate::fleet::*;

fn of_property(property: Value) -> Value {
    let schema = json!({"type": "object", "properties": {"a": property}, "required": ["a"]});
    json!({"guided_json": schema, "max_tokens": 99})
}

#[test]
fn an_engine_enforces_what_it_can_and_the_reply_is_checked_against_all_of_the_schema() {
    let (server, _engines) = Fleet::of(Model::random()).of_every_kind("", "");
    for model in ["vllm", "sglang", "trtllm", "llamacpp", "ollama", "tgi", "triton", "dynamo"] {
        let ask = |property| server.chat(merged(of_property(property), json!({"model": model})));
        ask(json!({"type": "string", "pattern": "^(?!1)[0-9]{2}$"})).assert_says(r#"{"a":"00"}"#, "stop");
        ask(json!({"type": "string", "pattern": "^(?!0)[0-9]{2}$"})).error(502, "does not fit the schema");
    }
}

#[test]
fn llama_cpp_and_ollama_get_patterns_in_their_own_spelling() {
    let fleet = Fleet::of(Model::random());
    for (kind, field) in [(Kind::LlamaCpp, "json_schema"), (Kind::Ollama, "format")] {
        let engine = fleet.engine(kind);
        let server = fleet.serve(&[
            &backend("a", kind, &engine, ""),
            "models.m = { backends = ['a'], tokenizer = 'tiny' }",
        ]);
        server
            .chat(of_property(json!({"type": "string", "pattern": r"^\d{4}$"})))
            .assert_says(r#"{"a":"0000"}"#, "stop");
        assert_eq!(engine.requests()[0].body[field]["properties"]["a"]["pattern"], "^[0-9]{4}$");
    }
}

#[test]
fn an_engine_that_ignores_grammars_is_named_by_check_and_by_a_refusal_before_the_stream() {
    let fleet = Fleet::new();
    for (kind, advice) in [(Kind::Vllm, "--reasoning-parser"), (Kind::Trtllm, "guided_decoding_backend")] {
        let engine = fleet.engine(kind);
        let server = fleet.serve(&[
            NATIVE,
            &backend("a", kind, &engine, ""),
            "models.m = { backends = ['a'], tokenizer = 'tiny' }",
            "models.spare = { backends = ['a'], fallbacks = ['local'], tokenizer = 'tiny' }",
        ]);
        let check = || {
            let output =
                roundhouse(&server.folder).args(["check", "--config", "roundhouse.toml"]).output().unwrap();
            String::from_utf8(output.stdout).unwrap()
        };
        let said = check();
        assert!(said.contains("at tokens level") && !said.contains(advice), "{said}");

        engine.fail(Some(Fault::IgnoresGrammars));
        assert!(check().contains(advice));
        for (param, form) in [("guided_json", json!({"type": "object"})), ("guided_regex", json!(r"\d+"))] {
            assert_eq!(server.chat(json!({param: form, "stream": true})).error(400, advice)["param"], param);
        }
        assert_eq!(server.chat(json!({"model": "spare", "guided_choice": ["x"]})).ok().backend(), "local");
        server.chat(json!({"max_tokens": 3})).assert_says("bcd", "length");
    }
}
