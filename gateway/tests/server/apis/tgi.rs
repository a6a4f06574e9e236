//! TGI's own routes.

use serde_json::json;

use super::*;
use crate::fleet::{SAYING, SAYING_TOKENS};

fn generate(server: &Server, path: &str, parameters: Value) -> Reply {
    server.post(path, json!({"inputs": "A\n", "parameters": parameters}))
}

#[test]
fn each_route_has_its_own_wrapping_and_the_headers_count_exactly() {
    let server = Server::of(&Fleet::new().model);
    let (bare, full) = (json!({"generated_text": SAYING}), json!({"generated_text": format!("A\n{SAYING}")}));
    for (path, full_text, expected) in [
        ("/", None, json!([full])),
        ("/invocations", None, json!([full])),
        ("/", Some(false), json!([bare])),
        ("/generate", None, bare.clone()),
        ("/generate", Some(true), full.clone()),
    ] {
        let reply = generate(&server, path, json!({"return_full_text": full_text}));
        assert_eq!(reply.json(), expected);
        let number = |name: &str| reply.header(&format!("x-{name}")).expect(name).parse::<u64>().unwrap();
        assert_eq!(
            ["prompt-tokens", "generated-tokens", "compute-characters"].map(number),
            [3, SAYING_TOKENS, 2]
        );
        assert!(
            number("total-time")
                >= number("queue-time") + number("inference-time") + number("validation-time")
        );
    }
    let events =
        server.post("/", json!({"inputs": "A\n", "parameters": {"details": true}, "stream": true})).objects();
    let (last, rest) = events.split_last().unwrap();
    assert_eq!(
        (joined(rest, "/token/text"), joined(rest, "/generated_text")),
        (SAYING.into(), String::new())
    );
    assert_eq!(
        json!([last["index"], last["token"]["special"], last["generated_text"]]),
        json!([SAYING_TOKENS, true, full["generated_text"]])
    );
    assert_eq!(
        last["details"],
        json!({"finish_reason": "eos_token", "generated_tokens": SAYING_TOKENS, "seed": null, "input_length": 3})
    );

    let metrics = server.get("/metrics").text;
    for line in
        ["tgi_request_count 6", "tgi_request_success 6", "tgi_queue_size 0", "tgi_request_duration_count 6"]
    {
        assert!(metrics.lines().any(|has| has == line), "{line}");
    }
}

#[test]
fn a_tgi_request_is_greedy_unless_a_parameter_asks_for_sampling() {
    let fake = Fake::agreeable();
    let server = Server::over(&fake, "", "defaults = { temperature = 0.7, top_k = 5 }");
    for (parameters, temperature) in [
        (json!({}), 0.0),
        (json!({"temperature": 1, "repetition_penalty": 1.2}), 0.0),
        (json!({"do_sample": false, "temperature": 0.5}), 0.5),
        (json!({"top_p": 0.5}), 1.0),
        (json!({"typical_p": 0.5}), 1.0),
        (json!(null), 1.0),
    ] {
        generate(&server, "/generate", parameters).ok();
        assert_eq!(fake.last_job()["temperature"].as_f64(), Some(temperature));
        assert!(temperature == 0.0 || fake.last_job()["top_k"] == 0);
    }
}

#[test]
fn finish_reasons_have_each_apis_words_on_every_engine() {
    let (server, _engines) = Fleet::new().of_every_kind("", "");
    for model in Kind::ALL.map(Kind::driver).into_iter().chain(["m"]) {
        for (stop, most, own, openai) in [
            ("x", 30, [SAYING, "eos_token"], [SAYING, "stop"]),
            (" ef", 30, ["bcd🚂 ef", "stop_sequence"], ["bcd🚂", "stop"]),
            ("x", 2, ["bc", "length"], ["bc", "length"]),
        ] {
            let parameters =
                json!({"stop": [stop], "max_new_tokens": most, "details": true, "adapter_id": model});
            let reply = generate(&server, "/generate", parameters).json();
            assert_eq!(
                json!([reply["generated_text"], reply["details"]["finish_reason"]]),
                json!(own),
                "{model}: {reply}"
            );
            server
                .complete(json!({"model": model, "prompt": "A\n", "stop": stop, "max_tokens": most}))
                .assert_says(openai[0], openai[1]);
        }
    }
}

#[test]
fn details_list_the_prompt_alternatives_and_other_sequences_or_the_request_is_refused() {
    let server = Server::of(&Model::random());
    let parameters = json!({"decoder_input_details": true, "top_n_tokens": 2, "max_new_tokens": 3});
    let details = generate(&server, "/generate", parameters.clone()).json()["details"].take();
    let prefill = details["prefill"].as_array().unwrap();
    let listed =
        Value::from_iter(prefill.iter().map(|token| json!([token["id"], token["logprob"].is_number()])));
    assert_eq!(listed, json!([[BOS, false], [65, true], [10, true]]));
    assert_eq!(
        (&details["top_tokens"][2][0]["id"], &details["top_tokens"][2][2]),
        (&details["tokens"][2]["id"], &json!(null))
    );
    let best = generate(
        &server,
        "/generate",
        json!({"best_of": 2, "do_sample": true, "details": true, "max_new_tokens": 3}),
    );
    assert_eq!(best.json()["details"]["best_of_sequences"].as_array().unwrap().len(), 1);
    let cut = generate(&server, "/generate", merged(parameters.clone(), json!({"truncate": 1}))).json();
    assert_eq!(cut["details"]["prefill"].as_array().unwrap().last().unwrap()["id"], 10);

    let refused = generate(&Server::over(&Fake::agreeable(), "", ""), "/generate", parameters);
    assert!(refused.status == 422 && refused.text.contains("decoder_input_details"), "{refused:?}");
}

#[test]
fn errors_have_tgis_statuses_and_types() {
    let fake = Fake::llama_server(Script::Stall(vec![token("a", 97, 1)]));
    let server = Server::over(
        &fake,
        "tgi = { max_stop_sequences = 1, max_concurrent_requests = 1 }",
        "max_input_tokens = 5",
    );
    let told = |reply: Reply| (reply.status, reply.json()["error_type"].as_str().unwrap().to_owned());
    for parameters in [
        json!({"temperature": 0}),
        json!({"top_p": 1}),
        json!({"max_new_tokens": 0}),
        json!({"stop": ["a", "b"]}),
        json!({"best_of": 2}),
        json!({"best_of": 3, "do_sample": true}),
        json!({"top_n_tokens": 6}),
        json!({"watermark": true}),
    ] {
        let reply = generate(&server, "/generate", parameters);
        assert!(reply.text.contains("Input validation error: `"), "{}", reply.text);
        assert_eq!(told(reply), (422, "validation".into()));
    }
    assert!(
        server.post("/generate", json!({"inputs": "abcdefg"})).text.contains("less than 5 tokens. Given: 8")
    );
    let open = server.open(json!({}));
    eventually("it runs", || fake.open_jobs() == 1);
    assert_eq!(told(generate(&server, "/generate", json!({}))), (429, "overloaded".into()));
    drop(open);
    eventually("it has ended", || server.metric("requests_in_flight", "") == 0.0);
    fake.play(Script::Status(500, "{}".into()));
    assert_eq!(told(generate(&server, "/generate", json!({}))), (424, "generation".into()));
}

#[test]
fn only_the_text_generation_package_gets_no_done() {
    let fleet = Fleet::new();
    let engine = fleet.engine(Kind::Vllm);
    let server = fleet.serve(&[&backend("a", Kind::Vllm, &engine, ""), "models.m.backends = ['a']"]);
    let spelled =
        json!({"repetition_penalty": null, "logit_bias": null, "top_logprobs": null, "tool_choice": null});
    for (model, more, is_done) in [("tgi", &spelled, false), ("tgi", &json!({}), true), ("m", &spelled, true)]
    {
        let text = server.chat(merged(json!({"model": model, "stream": true}), more.clone())).ok().text;
        assert_eq!(text.ends_with("data: [DONE]\n\n"), is_done, "{text}");
        assert_eq!(text.matches("\"role\"").count() > 1, model == "tgi", "{text}");
    }
}

#[test]
fn the_default_model_answers_to_tgi_and_to_no_name_within_the_keys_access() {
    let fleet = Fleet::new();
    let engine = fleet.engine(Kind::Vllm);
    let mut server = fleet.serve(&[
        &backend("a", Kind::Vllm, &engine, ""),
        "models = { m.backends = ['a'], other.backends = ['a'], tuned = { backends = ['a'], adapter = 'adapter' } }",
        "tenants = { a = { keys = ['a'], models = ['other', 'tuned'] }, b.keys = ['b'] }",
    ]);
    server.key = Some("a");
    for model in [json!("tgi"), json!(null)] {
        assert_eq!(server.chat(json!({"model": model})).json()["model"], "other");
    }
    assert_eq!(server.get("/info").json()["model_id"], "other");
    generate(&server, "/generate", json!({"adapter_id": "tuned"})).ok();
    assert_eq!(engine.requests().pop().unwrap().body["model"], Engine::ADAPTER);
    server.key = Some("b");
    server.chat(json!({"model": null})).error(400, "`default_model`");
}
