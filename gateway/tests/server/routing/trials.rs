//! A backend on trial: as a shadow, and as a canary.

use roundhouse_testkit::*;
use serde_json::json;

use crate::engines::{Engine, Fault, Kind};
use crate::fleet::*;

/// TGI is the old backend, and vLLM, with `model`, the new.
fn swap(model: Model, trial: &str) -> (Server, Engine, Engine) {
    let fleet = Fleet::new();
    let (old, new) = (fleet.engine(Kind::Tgi), Fleet::of(model).engine(Kind::Vllm));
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
