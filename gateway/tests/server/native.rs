//! What only the native engine does itself: grammars, typical sampling, speculation and the cache on disk.

use roundhouse_testkit::*;
use serde_json::{Value, json};

fn schema(schema: Value) -> Value {
    json!({"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}, "max_tokens": 400})
}

fn object(properties: Value) -> Value {
    let names = Vec::from_iter(properties.as_object().unwrap().keys());
    json!({"type": "object", "properties": properties, "required": names, "additionalProperties": false})
}

#[test]
fn a_random_model_keeps_to_each_kind_of_grammar() {
    let server = Server::native(&Model::random(), "", "speculate = 4");
    let mut colours =
        object(json!({"colour": {"$ref": "#/$defs/outer"}, "note": {"type": "string", "maxLength": 9}}));
    colours["$defs"] = json!({"outer": {"$ref": "#/$defs/inner"}, "inner": {"enum": ["red", "green"]}});
    let says = |fields: Value| {
        let reply =
            server.chat(merged(fields, json!({"temperature": 2, "seed": 1, "n": 8, "max_tokens": 400})));
        (0..8)
            .map(move |index| reply.choice(index))
            .map(|(text, reason)| (reason == "stop").then_some(text).unwrap())
    };
    let seen =
        says(schema(colours)).map(|text| serde_json::from_str::<Value>(&text).unwrap()["colour"].to_string());
    assert_eq!(
        std::collections::BTreeSet::from_iter(seen),
        ["\"green\"", "\"red\""].map(String::from).into()
    );
    assert!(
        says(json!({"guided_choice": ["an old gate", "é"]})).all(|text| text == "an old gate" || text == "é")
    );
    assert!(
        says(json!({"guided_regex": "[1-9][0-9]{2,4}"}))
            .all(|text| (100..100_000).contains(&text.parse().unwrap()))
    );

    let closes = json!({"response_format": {"type": "json_object"}, "logit_bias": {"125": 100}});
    let reply = server.complete(closes);
    assert_eq!((reply.choice(0), reply.usage()[2]), (("{}".into(), "stop".into()), 2));
    server.chat(json!({"guided_regex": "a{20}", "max_tokens": 3})).assert_says("aaa", "length");
    server.chat(json!({"guided_choice": [""]})).assert_says("", "stop");
}

#[test]
fn a_schema_that_cannot_be_enforced_is_refused_by_its_parameter() {
    let server = Server::of(&Model::random());
    for (unfit, cause) in [
        (json!({"type": "integer", "minimum": 2, "maximum": 1}), "Unsatisfiable"),
        (json!({"allOf": vec![json!({}); 3000]}), "entries"),
    ] {
        let error = server.chat(merged(schema(unfit), json!({"stream": true}))).error(400, cause);
        assert_eq!(error["param"], "response_format");
    }
    assert_eq!(
        server.chat(json!({"guided_regex": r"a\bb"})).error(400, "cannot be enforced")["param"],
        "guided_regex"
    );
}

#[test]
fn logprobs_under_a_grammar_of_one_token_are_the_models_own() {
    let server = Server::of(&Model::random());
    let first = |fields| {
        let reply = server.chat(merged(fields, json!({"logprobs": true, "top_logprobs": 5})));
        reply.pieces(0)[0]["logprobs"]["content"][0].take()
    };
    let (bound, free) = (first(json!({"guided_choice": ["x"]})), first(json!({"logit_bias": {"120": 100}})));
    assert_eq!(bound, free);
    let all = Vec::from_iter(bound["top_logprobs"].as_array().unwrap().iter().chain([&bound]));
    assert!(all.len() == 6 && all.iter().all(|entry| entry["logprob"].as_f64().unwrap() < 0.0), "{bound}");
}

#[test]
fn a_model_that_wants_only_whitespace_still_closes_its_object() {
    let server = Server::of(&Model::random());
    for bias in [json!({"10": 100}), json!({"10": 100, "32": 50})] {
        let fields = merged(schema(object(json!({"a": {"type": "null"}}))), json!({"logit_bias": bias}));
        let (text, reason) = server.chat(fields).choice(0);
        assert!(reason == "stop" && text.starts_with("{\n") && text.len() < 180, "{text:?}");
    }
}

#[test]
fn deep_unions_compile_while_another_stream_runs() {
    let server = Server::of(&Model::random());
    let nested = |other: Value| {
        (0..30)
            .fold(json!({"type": "null"}), |inner, _| json!({"oneOf": [object(json!({"a": inner})), other]}))
    };
    let stream = server.open(json!({"stream": true, "logit_bias": {"97": 100}}));
    let mut lines = std::io::BufRead::lines(std::io::BufReader::new(stream)).map(Result::unwrap);
    assert!(lines.any(|line| line.starts_with("data:")));
    let sound = merged(schema(nested(json!({"const": true}))), json!({"logit_bias": {"116": 100}}));
    server.chat(sound).assert_says("true", "stop");
    let overlapping = merged(schema(nested(json!({"type": "object"}))), json!({"logit_bias": {"125": 100}}));
    server.chat(overlapping).assert_says("{}", "stop");
    assert!(lines.any(|line| line.contains("\"length\"")));
}

#[test]
fn the_narrowest_typical_p_leaves_one_token_that_is_not_the_likeliest() {
    let server = Server::of(&Model::random());
    let says = |parameters: Value| {
        let body = json!({"inputs": "A", "parameters": merged(parameters, json!({"max_new_tokens": 6}))});
        server.request("POST", "/generate", &[], body.to_string()).ok().json()["generated_text"].take()
    };
    let [one, other] = [1, 2].map(|seed| says(json!({"typical_p": 1e-9, "seed": seed})));
    assert_eq!(one, other);
    assert_ne!(one, says(json!({})));
    assert_ne!(says(json!({"typical_p": 0.9, "seed": 1})), says(json!({"typical_p": 0.9, "seed": 2})));
}

#[test]
fn speculation_changes_no_reply_and_shows_in_the_metrics() {
    let model = Model::random();
    let (plain, drafting) =
        (Server::native(&model, "", "speculate = 0"), Server::native(&model, "", "max_running = 1"));
    for fields in [
        json!({"guided_regex": "(abc[de]){30}", "temperature": 1, "seed": 3}),
        json!({"logit_bias": {"97": 30, "98": 28}, "temperature": 1, "seed": 3, "stop": "bab"}),
    ] {
        let fields = merged(fields, json!({"max_tokens": 150, "logprobs": true}));
        let [one, other] = [&plain, &drafting].map(|server| server.chat(fields.clone()).pieces(0));
        assert_eq!(one, other);
    }
    let counts = |server: &Server| {
        ["drafted", "confirmed"].map(|what| server.metric(&format!("backend_{what}_tokens_total"), ""))
    };
    let [drafted, confirmed] = counts(&drafting);
    assert!(
        counts(&plain) == [0.0; 2] && confirmed > 20.0 && drafted > confirmed,
        "{confirmed} of {drafted}"
    );
}

#[test]
fn a_keyword_that_no_grammar_has_is_checked_in_the_finished_reply() {
    let server = Server::of(&Model::random());
    let ask = |part| server.chat(merged(schema(part), json!({"max_tokens": 200})));
    ask(json!({"type": "string", "pattern": "^(?!b)a{3}$"})).assert_says("\"aaa\"", "stop");
    let twice =
        json!({"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2, "uniqueItems": true});
    assert_eq!(ask(twice).error(502, "does not fit")["code"], "invalid_output");
}

#[test]
fn schemas_as_other_languages_write_them_are_served() {
    let server = Server::of(&Model::random());
    for part in [
        json!({"type": "string", "pattern": r"^[\d-.]{2}\Z"}),
        json!({"type": "array", "items": [{"const": 1}], "additionalItems": false}),
        json!({"type": "integer", "minimum": i64::MIN, "maximum": u64::MAX, "enum": [7]}),
        json!({"type": "number", "exclusiveMinimum": 0, "maximum": f64::MAX, "enum": [0.5]}),
    ] {
        let reply = server.chat(merged(schema(part.clone()), json!({"max_tokens": 200})));
        assert!(reply.status == 200 && reply.choice(0).1 == "stop", "{part}: {}", reply.text);
    }
}

#[test]
fn a_prompt_is_still_cached_after_the_process_is_killed_and_for_another_that_shares_the_folder() {
    let cache = tempfile::tempdir().unwrap();
    let start = || Server::native(&Model::random(), "", &format!("kv_cache_dir = {:?}", cache.path()));
    let fields = json!({"prompt": vec![65; 100], "max_tokens": 4, "ignore_eos": true});
    let [killed, beside] = [start(), start()];
    let cold = killed.complete(fields.clone());
    eventually("the blocks are saved", || {
        let files = cache.path().join("roundhouse-kv").read_dir().unwrap().flatten();
        let is_block = |file: &std::fs::DirEntry| {
            file.file_name() != "partial" && file.metadata().is_ok_and(|metadata| metadata.len() > 100)
        };
        files.filter(is_block).count() == 6
    });
    killed.signal("-KILL");
    for server in [beside, start()] {
        let again = server.complete(fields.clone());
        assert_eq!((again.usage(), again.choice(0)), ([100, 96, 4], cold.choice(0)));
    }
}
