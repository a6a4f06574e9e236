//! Checks `/v1/completions`, whose prompts reach the model without a chat template.

use roundhouse_testkit::*;
use serde_json::json;

#[test]
fn text_and_ids_one_or_many_give_the_same_choices() {
    let server = Server::of(&Model::random());
    let alone =
        ["A", "Bc"].map(|prompt| server.complete(json!({"prompt": prompt, "ignore_eos": true})).choice(0));
    assert_ne!(alone[0], alone[1]);
    assert_eq!(server.complete(json!({"prompt": [BOS, 65], "ignore_eos": true})).choice(0), alone[0]);
    for (prompt, stream) in [(json!(["A", "Bc"]), false), (json!([[BOS, 65], [BOS, 66, 99]]), true)] {
        let options = stream.then(|| json!({"include_usage": true}));
        let reply = server.complete(json!({"prompt": prompt, "n": 2, "ignore_eos": true, "stream": stream, "stream_options": options}));
        assert_eq!(
            [0, 1, 2, 3].map(|index| reply.choice(index)),
            [0, 0, 1, 1].map(|prompt| alone[prompt].clone())
        );
        assert_eq!(reply.usage(), [5, 0, 32]);
    }
    assert_eq!(server.complete(json!({"max_tokens": null, "ignore_eos": true})).usage()[2], 16);
}

#[test]
fn copies_of_a_prompt_are_alike_only_with_a_seed() {
    let server = Server::of(&Model::random());
    for seed in [None, Some(1)] {
        let reply = server.complete(json!({"prompt": ["A", "A"], "temperature": 1, "seed": seed, "ignore_eos": true, "max_tokens": 30}));
        assert_eq!(reply.choice(0) == reply.choice(1), seed.is_some());
    }
}

#[test]
fn echo_scores_every_prompt_token_even_when_it_is_cached() {
    let (server, prompt) =
        (Server::of(&Model::random()), "Rails are steel, é, and long enough to fill a block");
    let scored = || server.complete(json!({"prompt": prompt, "echo": true, "logprobs": 1, "max_tokens": 0}));
    let cold = scored();
    cold.assert_says(prompt, "length");
    assert_eq!(server.complete(json!({"prompt": prompt})).usage()[1], 48);
    assert_eq!(scored().pieces(0), cold.pieces(0));

    let logprobs = &cold.pieces(0)[0]["logprobs"];
    let column = |name: &str| logprobs[name].as_array().unwrap().clone();
    for name in ["token_logprobs", "top_logprobs"] {
        assert_eq!(column(name).len(), 1 + prompt.len());
        assert!(column(name).iter().enumerate().all(|(index, value)| value.is_null() == (index == 0)));
    }
    assert_eq!(column("tokens")[..3], ["<s>", "R", "a"]);
    assert_eq!(column("text_offset")[17..22], [16, 17, 17, 18, 19]);
}

#[test]
fn sentencepiece_tokens_keep_their_spaces() {
    let server = Server::of(&Model {
        sentencepiece: true,
        ..Model::saying(&[65, WORDS[0], WORDS[1], WORDS[2], 33, ENDS[0]])
    });
    for stream in [false, true] {
        server.complete(json!({"stream": stream})).assert_says(" slow night train!", "stop");
        server
            .complete(json!({"stream": stream, "echo": true, "stop": ["A", "!"]}))
            .assert_says("A slow night train", "stop");
    }
    let reply = server.complete(json!({"prompt": [65], "echo": true, "logprobs": 0}));
    assert_eq!(reply.pieces(0)[0]["logprobs"]["text_offset"], json!([0, 1, 6, 12, 18]));
}

#[test]
fn a_raw_prompt_gets_a_bos_and_may_hold_control_tokens() {
    let fake = Fake::agreeable();
    Server::over(&fake, "", "").complete(json!({"prompt": "a<|im_start|>b"})).ok();
    assert_eq!(spelled(&fake.last_job()["prompt"]), "{bos}a{start}b");
}

#[test]
fn a_prompt_beyond_a_small_pool_is_refused_and_the_next_is_served() {
    let server = Server::native(&Model::random(), "", "kv_cache_tokens = 512");
    server.complete(json!({"prompt": vec![1; 900], "stream": true})).error(400, "is 512 tokens");
    server.complete(json!({})).ok();
}

#[test]
fn more_choices_than_the_engine_could_ever_hold_are_not_worth_a_retry() {
    let server = Server::native(&Model::random(), "", "max_running = 2\nmax_queued = 1");
    assert_eq!(server.complete(json!({"n": 4})).error(400, "at most 3")["param"], "n");
    server.complete(json!({"n": 3})).ok();
}

#[test]
fn a_failed_sequence_is_an_error_and_the_server_goes_on() {
    let mut model = Model::saying(&[65, WORDS[0], 7]);
    let (shape, embedding) = model.weights.tensors.get_mut("model.embed_tokens.weight").unwrap();
    embedding[7 * shape[1]] = f32::NAN;
    let server = Server::of(&model);
    server.complete(json!({})).error(500, "not a number");
    let streamed = server.complete(json!({"stream": true}));
    assert!(streamed.objects().pop().unwrap()["error"].is_object() && !streamed.text.contains("[DONE]"));
    server.complete(json!({"prompt": "B"})).ok();
    server.get("/health").ok();
}
