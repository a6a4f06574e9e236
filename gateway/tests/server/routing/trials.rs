//! A backend on trial: as a shadow, and as a canary.

use roundhouse_testkit::*;
use serde_json::{Value, json};

use crate::engines::{Engine, Fault, Kind};
use crate::fleet::*;

/// TGI is the old backend, and vLLM, with `model`, the new.
fn swap(model: Model, trial: &str) -> (Server, Engine, Engine) {
    swap_between(Fleet::new().model, model, trial)
}

fn swap_between(old_model: Model, new_model: Model, trial: &str) -> (Server, Engine, Engine) {
    let fleet = Fleet::of(old_model);
    let (old, new) = (fleet.engine(Kind::Tgi), Fleet::of(new_model).engine(Kind::Vllm));
    let server = fleet.serve(&[
        &backend("old", Kind::Tgi, &old, "max_concurrent = 2"),
        &backend("new", Kind::Vllm, &new, "max_concurrent = 1"),
        &format!("models.m = {{ backends = ['old'], tokenizer = 'tiny', {trial} }}"),
    ]);
    (server, old, new)
}

#[test]
fn a_shadow_is_compared_and_charged_to_nobody() {
    let (server, _old, new) =
        swap(Model::saying(&[10, 98, 99, 120]), "shadow = { backend = 'new', share = 1 }");
    for (fields, fault, outcome) in [
        (json!({"max_tokens": 2}), None, "same"),
        (json!({"max_tokens": 3}), None, "different_text"),
        (json!({"max_tokens": 3, "temperature": 1}), None, "sampled"),
        (json!({"max_tokens": 2}), Some(Fault::Html), "failed"),
    ] {
        new.fail(fault);
        assert_eq!(server.chat(fields).ok().backend(), "old");
        eventually(outcome, || server.metric("shadow_requests_total", outcome) == 1.0);
    }
    assert_eq!(
        ["\"prompt\"", "\"output\""].map(|kind| server.metric("tokens_total", kind)),
        [4.0 * 22.0, 10.0]
    );
}

#[test]
fn a_shadow_that_hangs_delays_nobody_and_is_the_first_to_go_under_load() {
    let (server, old, new) = swap(Fleet::new().model, "shadow = { backend = 'new', share = 1 }");
    let dropped =
        |count| eventually("it is dropped", || server.metric("shadow_requests_total", "dropped") == count);
    new.fail(Some(Fault::Silent));
    server.chat(streamed("m", json!({}))).assert_says(SAYING, "stop");
    eventually("the shadow has the job", || new.open() == 1);

    old.fail(Some(Fault::StallAfter(1)));
    let open = || server.open(json!({"prompt": "\n", "ignore_eos": false}));
    let _running = [open(), open()];
    dropped(2.0);
    assert_eq!(new.open(), 1);
    let _queued = open();
    dropped(3.0);
    eventually("the shadow's job is cancelled", || new.open() == 0);
}

#[test]
fn a_canary_keeps_its_conversations_and_is_withdrawn_when_it_fails() {
    let (server, _old, new) =
        swap(Fleet::new().model, "retries = 0, canary = { backend = 'new', weight = 0.3 }");
    let side = |conversation: usize, turns: usize| {
        let messages = Vec::from_iter(
            (0..turns).map(|turn| json!({"role": "user", "content": format!("{conversation} {turn}")})),
        );
        server.chat(json!({"messages": messages, "max_tokens": 1})).ok().backend()
    };
    let tried = Vec::from_iter((0..60).filter(|conversation| side(*conversation, 1) == "new"));
    assert!((10..27).contains(&tried.len()), "{tried:?}");
    assert!((0..20).all(|conversation| (side(conversation, 3) == "new") == tried.contains(&conversation)));
    assert_eq!(server.metric("canary_withdrawn", ""), 0.0);

    new.fail(Some(Fault::Status(400, json!({"error": "maximum context length"}).to_string())));
    assert_eq!(side(tried[0], 1), "old");
    new.fail(Some(Fault::Status(500, String::new())));
    assert_eq!([(); 2].map(|()| side(tried[0], 1)), ["old"; 2]);
    new.fail(None);
    assert_eq!((side(tried[0], 1), server.metric("canary_withdrawn", "")), ("old".into(), 1.0));
    assert!(server.log().contains("the canary is withdrawn"));

    let file = server.folder.path().join("roundhouse.toml");
    let config = std::fs::read_to_string(&file).unwrap();
    std::fs::write(&file, config.replace("max_concurrent = 2", "max_concurrent = 3")).unwrap();
    eventually("it is reloaded", || server.log().contains("reloaded the config"));
    assert_eq!(side(tried[0], 1), "old");
}

/// The model's `shadow` or `canary`, as the admin API shows it.
fn trial(server: &Server, kind: &str) -> Value {
    server.get("/admin/models").ok().json()["data"][0][kind].take()
}

fn reload(server: &Server, from: &str, to: &str) {
    let reloads = server.metric("reloads_total", "done");
    let file = server.folder.path().join("roundhouse.toml");
    let config = std::fs::read_to_string(&file).unwrap();
    assert!(config.contains(from), "{config}");
    std::fs::write(&file, config.replace(from, to)).unwrap();
    eventually("it is reloaded", || server.metric("reloads_total", "done") > reloads);
}

/// Says "bc", and then "d" or "x", whichever has the larger weight.
fn torn(d: f32, x: f32) -> Model {
    let mut model = Model::saying(&[10, 98, 99, 100]);
    let (shape, head) = model.weights.tensors.get_mut("lm_head.weight").unwrap();
    head[100 * shape[1] + 2] = d;
    head[120 * shape[1] + 2] = x;
    model
}

#[test]
fn texts_that_part_at_a_near_tie_on_both_engines_are_rounding_and_other_differences_are_listed() {
    let nearly = 1.0 - 1.0 / 256.0;
    for (old, new, outcome) in [
        (torn(1.0, nearly), torn(nearly, 1.0), "rounding"),
        (torn(1.0, nearly), torn(0.5, 1.0), "different_text"),
        (torn(1.0, 0.5), torn(nearly, 1.0), "different_text"),
    ] {
        let (server, _old, _new) = swap_between(old, new, "shadow = { backend = 'new', share = 1 }");
        let reply = server.chat(json!({"max_tokens": 3}));
        reply.assert_says("bcd", "length");
        eventually("it is compared", || trial(&server, "shadow")["outcomes"] != json!({}));
        let shadow = trial(&server, "shadow");
        assert_eq!((&shadow["outcomes"], &shadow["unchecked"]), (&json!({outcome: 1}), &json!(0)));
        let listed = json!([{"id": reply.header("x-request-id"), "outcome": outcome, "unchecked": false}]);
        assert_eq!(shadow["differences"], if outcome == "rounding" { json!([]) } else { listed });
        assert_eq!(server.metric("attempts_total", ""), 2.0);
    }
}

#[test]
fn each_trial_counts_from_its_own_start() {
    let (server, _old, new) = swap(Fleet::new().model, "shadow = { backend = 'new', share = 1 }");
    let mirror = |count: u64| {
        server.chat(json!({})).ok();
        eventually("it is compared", || trial(&server, "shadow")["outcomes"] == json!({"same": count}));
    };
    mirror(1);
    reload(&server, "models.m =", "models.other.backends = ['old']\nmodels.m =");
    mirror(2);
    reload(&server, "max_concurrent = 1", "max_concurrent = 5");
    mirror(1);

    reload(&server, "shadow = { backend = 'new', share = 1 }", "canary = { backend = 'new', weight = 1 }");
    let counts = || {
        let results = trial(&server, "canary")["results"].take();
        [0, 1].map(|row| ["done", "failed", "refused"].map(|key| results[row][key].as_u64().unwrap()))
    };
    let body = json!({"model": "m", "messages": says("Hi"), "max_tokens": 1});
    server.post("/admin/backends/new/chat", body).ok();
    assert_eq!(counts(), [[0, 0, 0], [0, 0, 0]]);
    assert_eq!(trial(&server, "canary")["results"][1]["median_time_to_first_token_seconds"], Value::Null);
    assert_eq!(server.chat(json!({})).ok().backend(), "new");
    new.fail(Some(Fault::BadRequest));
    assert_eq!(server.chat(json!({})).ok().backend(), "old");
    server.post("/admin/backends/new/drain", json!({})).ok();
    assert_eq!(server.chat(json!({})).ok().backend(), "old");
    assert_eq!(counts(), [[1, 0, 2], [2, 0, 0]]);
    assert_eq!(trial(&server, "canary")["results"][0]["unserved_in_a_row"], 2);
}

#[test]
fn a_reply_of_the_canary_is_not_compared_with_the_shadow() {
    let both = "shadow = { backend = 'new', share = 1 }, canary = { backend = 'new', weight = 1 }";
    let (server, _old, _new) = swap(Fleet::new().model, both);
    assert_eq!(server.chat(json!({})).ok().backend(), "new");
    reload(&server, "weight = 1", "weight = 0.000001");
    assert_eq!(server.chat(json!({"temperature": 1})).ok().backend(), "old");
    eventually("it is compared", || server.metric("shadow_requests_total", "sampled") == 1.0);
    assert_eq!(server.metric("shadow_requests_total", ""), 1.0);
}
