//! Weights, affinity, retries and ejection, over several engines.

use std::collections::BTreeMap;

use roundhouse_testkit::*;
use serde_json::json;

use crate::engines::{Engine, Fault, Kind};
use crate::fleet::*;

const NAMES: [&str; 4] = ["a", "b", "c", "d"];

fn four(settings: &str, entry: &str) -> (Server, [Engine; 4]) {
    let fleet = Fleet::new();
    let engines = NAMES.map(|_| fleet.engine(Kind::Vllm));
    let lines = Vec::from_iter(
        NAMES.iter().zip(&engines).map(|(name, engine)| backend(name, Kind::Vllm, engine, settings)),
    );
    (fleet.serve(&[&lines.join("\n"), &format!("models.m = {{ tokenizer = 'tiny', {entry} }}")]), engines)
}

#[test]
fn conversations_return_to_their_engine_and_a_popular_system_prompt_is_spread() {
    let (server, _engines) = four("", "backends = ['a', 'b', 'c', 'd']");
    let system = json!({"role": "system", "content": "Be brief. ".repeat(40)});
    let mut talks = Vec::from_iter((0..20).map(|number| (number, vec![system.clone()], Vec::new())));
    let mut rng = fastrand::Rng::with_seed(1);
    for turn in 0..3 {
        rng.shuffle(&mut talks);
        for (number, messages, served_by) in &mut talks {
            messages.push(json!({"role": "user", "content": format!("{number} {turn}")}));
            served_by.push(server.chat(json!({"messages": messages, "max_tokens": 1})).ok().backend());
            messages.push(json!({"role": "assistant", "content": "b"}));
        }
    }
    let mut homes = BTreeMap::<&String, usize>::new();
    for (_, _, served_by) in &talks {
        assert!(served_by.iter().all(|backend| *backend == served_by[0]), "{served_by:?}");
        *homes.entry(&served_by[0]).or_default() += 1;
    }
    assert!(homes.len() == 4 && homes.values().all(|count| *count <= 7), "{homes:?}");
}

#[test]
fn backends_get_requests_by_weight() {
    let (server, engines) =
        four("", "backends = ['a', 'b'], fallbacks = ['c'], weights = { a = 3 }, balance = 'Round_Robin'");
    (0..16).for_each(|_| drop(server.chat(json!({"max_tokens": 1})).ok()));
    assert_eq!(engines.map(|engine| engine.requests().len()), [12, 4, 0, 0]);
}

#[test]
fn an_engines_other_clients_count_as_its_load() {
    let fleet = Fleet::new();
    let (busy, idle) = (fleet.engine(Kind::Vllm), fleet.engine(Kind::Vllm));
    let gateway = |backends: &str| {
        let model = format!("models.m = {{ backends = {backends}, balance = 'least-load' }}");
        fleet.serve(&[
            &backend("busy", Kind::Vllm, &busy, ""),
            &backend("idle", Kind::Vllm, &idle, ""),
            &model,
        ])
    };
    let replica = gateway("['busy']");
    busy.fail(Some(Fault::StallAfter(1)));
    let _held = replica.open(json!({"ignore_eos": false, "prompt": "\n"}));
    eventually("the engine has the job", || busy.open() == 1);
    let server = gateway("['busy', 'idle']");
    assert_eq!([(); 3].map(|()| server.chat(json!({})).backend()), ["idle"; 3]);
}

#[test]
fn one_budget_covers_backends_and_fallbacks_and_an_engine_that_is_not_there_costs_none_of_it() {
    let (server, engines) =
        four("probe_seconds = 600", "backends = ['a', 'b'], fallbacks = ['c', 'd'], retries = 2");
    let attempts = || Vec::from_iter(engines.iter().map(|engine| engine.requests().len()));
    engines.iter().for_each(|engine| engine.fail(Some(Fault::Status(503, String::new()))));
    server.chat(json!({})).error(429, "503");
    assert_eq!(attempts(), [1, 1, 1, 0]);
    engines.iter().for_each(|engine| engine.fail(Some(Fault::BadRequest)));
    server.chat(json!({})).error(400, "400");
    assert_eq!(attempts().iter().sum::<usize>(), 4);

    let [a, b, c, d] = engines;
    drop((a, b, c));
    d.fail(None);
    assert_eq!(server.chat(json!({})).ok().backend(), "d");
}

#[test]
fn an_engine_that_answers_probes_and_fails_requests_is_ejected() {
    let (server, [a, ..]) = &four("probe_seconds = 600", "backends = ['a', 'b'], balance = 'round-robin'");
    a.fail(Some(Fault::Html));
    assert!((0..10).all(|_| server.chat(json!({})).ok().backend() == "b"));
    assert_eq!((a.requests().len(), server.metric("backend_engines", "\"a\"")), (3, 0.0));
    assert_eq!(server.metric("attempts_total", "failed"), 3.0);
}

#[test]
fn by_default_a_request_reaches_the_last_fallback_but_breaks_no_more_than_three_engines() {
    let (server, engines) = four("probe_seconds = 600", "backends = ['a', 'b', 'c'], fallbacks = ['d']");
    engines[..3].iter().for_each(|engine| engine.fail(Some(Fault::Overloaded)));
    assert_eq!(server.chat(json!({})).ok().backend(), "d");
    engines[..3].iter().for_each(|engine| engine.fail(Some(Fault::Html)));
    server.chat(json!({})).error(502, "the engine");
    assert_eq!(engines[3].requests().len(), 1);
}
