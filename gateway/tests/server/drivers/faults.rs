//! What goes wrong between the gateway and an engine, on every driver.

use roundhouse_testkit::*;
use serde_json::json;

use crate::engines::{Engine, Fault, Kind};
use crate::fleet::*;

/// Each kind in a thread of its own, since several of these wait for timeouts.
fn each(engines: &[(Kind, Engine)], check: impl Fn(Kind, &Engine) + Sync) {
    std::thread::scope(|scope| {
        for (kind, engine) in engines {
            let thread = std::thread::Builder::new().name(kind.driver().into());
            thread.spawn_scoped(scope, || check(*kind, engine)).unwrap();
        }
    });
}

/// Its model at the lowest level, and at the highest.
fn models(kind: Kind) -> Vec<String> {
    let bare = (kind != Kind::Triton).then(|| format!("bare-{}", kind.driver()));
    [kind.driver().to_owned()].into_iter().chain(bare).collect()
}

#[test]
fn a_client_that_hangs_up_cancels_its_request_wherever_it_is() {
    let (server, engines) = Fleet::new().of_every_kind("max_concurrent = 1", "");
    for (kind, engine) in &engines {
        let waiting = || server.metric("backend_waiting", &format!("\"{}\"", kind.driver()));
        for (fault, stream) in
            [(Fault::Silent, true), (Fault::StallAfter(2), true), (Fault::StallAfter(2), false)]
        {
            engine.fail(Some(fault));
            let open = || {
                server.open(
                    json!({"model": kind.driver(), "prompt": "\n", "stream": stream, "ignore_eos": false}),
                )
            };
            let (before, running) = (engine.requests().len(), open());
            eventually("the engine has the job", || engine.open() == 1);
            let queued = open();
            eventually("the second waits", || waiting() == 1.0);
            drop(queued);
            eventually("it has left the queue", || waiting() == 0.0);
            drop(running);
            eventually("the job is cancelled", || engine.open() == 0);
            assert_eq!(engine.requests().len(), before + 1, "{kind:?}");
        }
    }
    assert_eq!(server.metric("backend_in_flight", ""), 0.0);
}

#[test]
fn a_stream_that_breaks_off_with_nowhere_to_go_on_ends_in_an_error() {
    let (server, engines) = Fleet::new().of_every_kind("next_token_timeout_seconds = 2", "");
    each(&engines, |kind, engine| {
        for model in models(kind) {
            for fault in [Fault::CloseAfter(2), Fault::ErrorAfter(2), Fault::StallAfter(2)] {
                engine.fail(Some(fault.clone()));
                let (before, reply) = (engine.requests().len(), server.chat(streamed(&model, json!({}))));
                reply.assert_says("bc", "");
                assert_eq!(
                    reply.late_error().contains("said nothing for 2 s"),
                    matches!(fault, Fault::StallAfter(_)),
                    "{model}"
                );
                assert_eq!(engine.requests().len(), before + 1, "{model} {fault:?}");
            }
        }
    });
}

#[test]
fn an_engine_that_talks_nonsense_or_not_at_all_gives_a_502_or_a_504() {
    let (server, engines) = Fleet::new().of_every_kind("first_token_timeout_seconds = 1", "");
    each(&engines, |kind, engine| {
        let nonsense = ["data: {\"a\": 1}\n\n", "data: [DONE]\n\n", "{\n\"a\": 1\n}", ""]
            .map(|body| Fault::Status(200, body.into()));
        for fault in
            nonsense.into_iter().chain([Fault::Garbage, Fault::Html, Fault::EndlessLine, Fault::Silent])
        {
            engine.fail(Some(fault.clone()));
            let reply = server.chat(streamed(kind.driver(), json!({})));
            // On a busy machine the timeout may come first.
            reply.error(
                if matches!(fault, Fault::Silent) { 504 } else { reply.status.clamp(502, 504) },
                "the engine",
            );
            assert_ne!(reply.status, 503);
            eventually("the connection is closed", || engine.open() == 0);
        }
    });
}

#[test]
fn two_retries_are_three_attempts_and_neither_an_overload_nor_a_400_is_held_against_an_engine() {
    let (server, engines) = Fleet::new().of_every_kind("", "retries = 2");
    each(&engines, |kind, engine| {
        let attempts = |model: &str, fault: Fault, statuses: &[u16]| {
            engine.fail(Some(fault.clone()));
            let (before, reply) = (engine.requests().len(), server.chat(streamed(model, json!({}))));
            assert!(statuses.contains(&reply.status), "{model} {fault:?}: {}", reply.text);
            engine.requests().len() - before
        };
        for model in models(kind) {
            // Triton reports a caller's mistake as its own failure, and two engines only ever queue.
            for _ in (0..3).filter(|_| kind != Kind::Triton) {
                assert_eq!(attempts(&model, Fault::BadRequest, &[400]), 1, "{model}");
            }
            if !matches!(kind, Kind::LlamaCpp | Kind::Lmdeploy) {
                assert_eq!(attempts(&model, Fault::Overloaded, &[429]), 3, "{model}");
            }
        }
        assert!(!server.log().contains(&format!("out of rotation backend=\"{}\"", kind.driver())));
        assert_eq!(attempts(kind.driver(), Fault::Status(503, String::new()), &[429, 503]), 3);
    });
}

#[test]
fn an_engine_leaves_after_several_failed_probes_is_still_tried_if_alone_and_returns() {
    let (server, engines) = Fleet::new().of_every_kind("probe_seconds = 1", "");
    let count = |name| server.metric(name, "") - 1.0;
    engines.iter().for_each(|(_, engine)| engine.set_healthy(false));
    eventually("all are out", || count("backend_engines") == 0.0 && count("backend_up") == 0.0);
    for (kind, engine) in &engines {
        server.chat(streamed(kind.driver(), json!({}))).assert_says(SAYING, "stop");
        engine.set_healthy(true);
    }
    eventually("all are back", || count("backend_engines") == engines.len() as f64);
}

#[test]
fn a_listed_field_is_forwarded_and_cannot_replace_ours() {
    let (server, engines) = Fleet::new()
        .of_every_kind("", "forward_fields = ['novel', 'num_predict', 'max_new_tokens', 'n_predict']");
    for (kind, engine) in &engines {
        engine.fail(Some(Fault::Status(400, String::new())));
        let fields = json!({"model": kind.driver(), "novel": "kept", "other": "lost", "num_predict": 77, "max_new_tokens": 77, "n_predict": 77});
        assert_eq!(server.chat(fields).header("x-roundhouse-ignored"), Some("other"));
        let sent = engine.requests().pop().unwrap().body.to_string().replace('\\', "");
        assert!(
            sent.contains("\"novel\":\"kept\"") && !sent.contains("lost") && sent.contains("\":8,"),
            "{sent}"
        );
    }
}

#[test]
fn no_secret_reaches_a_reply_the_metrics_or_the_log() {
    let fleet = Fleet::new();
    let engines = Vec::from(Kind::ALL.map(|kind| (kind, fleet.engine(kind))));
    let lines = engines.iter().map(|(kind, engine)| {
        let (name, secrets) =
            (kind.driver(), "api_key = 'canary-key', headers = { x-team = 'canary-header' }");
        let backend = backend(name, *kind, engine, secrets)
            .replace(&engine.url, &format!("{}/v1?sig=canary-query", engine.url));
        format!("{backend}\nmodels.{name} = {{ backends = ['{name}'], tokenizer = 'tiny', retries = 0 }}")
    });
    let mut server = fleet.serve(&[
        "admin_key = 'admin'\ntenants.a.keys = ['canary-client']",
        &Vec::from_iter(lines).join("\n"),
    ]);
    server.key = Some("canary-client");
    let mut shown = String::new();
    for (kind, engine) in engines {
        let ask = || format!("{:?}", server.chat(json!({"model": kind.driver()})));
        assert!(ask().contains("status: 200"), "{kind:?}");
        let seen = engine.requests().pop().unwrap();
        assert!(seen.path.ends_with("?sig=canary-query") && !seen.head.contains("canary-client"), "{seen:?}");
        assert!(
            seen.head.contains("Bearer canary-key") && seen.head.contains("x-team: canary-header"),
            "{seen:?}"
        );
        for status in [400, 401, 404, 500] {
            engine.fail(Some(Fault::Status(
                status,
                json!({"error": {"message": format!("{seen:?}")}}).to_string(),
            )));
            shown += &ask();
        }
        drop(engine);
        shown += &ask();
    }
    server.key = Some("admin");
    shown += &(server.get("/metrics").ok().text + &server.log());
    assert!(
        shown.contains("sig=***") && !shown.contains("canary-") && !shown.contains("127.0.0.1"),
        "{shown}"
    );
}
