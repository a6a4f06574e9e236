//! Every check passes on a correct server, and fails on a fault of its own.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::toy::Toy;
use super::{Proxy, Ran, faults, run};
use crate::wire::{items, text};

fn test(server: Proxy, only: &str) -> Ran {
    run(&format!("test OLD --model toy --other-key second-secret --only {only}"), &[server])
}

fn with_status(ran: &Ran, status: &str) -> BTreeSet<String> {
    let checks = items(&ran.json["checks"]).iter().filter(|check| check["status"] == status);
    checks.map(|check| text(&check["id"]).to_owned()).collect()
}

#[test]
fn a_correct_server_passes_every_check() {
    let ran = test(Proxy::correct(), "*");
    let others = Vec::from_iter(ran.out.lines().filter(|line| !line.contains(" passed  ")));
    assert_eq!(with_status(&ran, "passed").len(), crate::checks::all().count(), "{others:#?} {}", ran.errors);
    assert_eq!(ran.code, 0);
}

#[test]
fn no_check_depends_on_what_the_model_says() {
    for weights in 1..=2 {
        let mut toy = Toy::default();
        toy.weights = weights;
        let ran = test(Proxy { toy: toy.into(), ..Proxy::correct() }, "* --skip cancel");
        assert_eq!((with_status(&ran, "failed"), ran.code), (BTreeSet::new(), 0));
    }
}

/// A fault must trip its own check, and no two checks of a group may trip on each other's.
#[test]
fn each_check_is_tripped_by_a_fault_of_its_own() {
    let faults = faults::all();
    let ids = BTreeSet::from_iter(crate::checks::all().map(|(id, _)| id));
    assert_eq!(BTreeSet::from_iter(faults.iter().map(|(id, _)| id.to_string())), ids);
    let tripped = BTreeMap::from_iter(faults.into_iter().map(|(id, fault)| {
        let group = id.split('.').next().unwrap();
        (id, with_status(&test(Proxy::new(fault), group), "failed"))
    }));
    let missed = Vec::from_iter(tripped.iter().filter(|(id, failed)| !failed.contains(**id)));
    let pairs = tripped.iter().flat_map(|(id, failed)| failed.iter().map(move |other| (*id, other.as_str())));
    let twins = Vec::from_iter(pairs.filter(|(id, other)| id < other && tripped[other].contains(*id)));
    assert!(missed.is_empty() && twins.is_empty(), "missed: {missed:?}\ntwins: {twins:?}");
}

#[test]
fn a_clean_refusal_is_unsupported_and_any_other_is_a_failure() {
    let clean = test(Proxy::new(|h| h.has("tools").refuse(400).put("/error/param", "tools")), "tools");
    assert_eq!(
        (with_status(&clean, "unsupported").len(), clean.code),
        (items(&clean.json["checks"]).len(), 0)
    );
    for server in [Proxy::new(|h| h.has("tools").refuse(400)), Proxy::new(|h| h.has("tools").refuse(500))] {
        assert_eq!(test(server, "tools.required").code, 1);
    }
}

#[test]
fn a_text_that_parts_at_a_near_tie_is_skipped_not_failed() {
    // The stream takes the runner-up, which is 0.6 behind.
    let server = || Proxy::new(|h| h.streamed().set("temperature", 2).set("top_k", 2).set("seed", 1));
    for (tolerance, status) in [(0.7, "skipped"), (0.5, "failed")] {
        let ran = test(server(), &format!("parity.chat_text --tolerance {tolerance}"));
        assert_eq!(ran.json["checks"][0]["status"], status, "{}", ran.out);
    }
}

#[test]
fn no_reply_however_damaged_ends_a_run() {
    fn damage(value: &mut Value) {
        let odd = [
            json!(null),
            json!(u64::MAX),
            json!(-1),
            json!(""),
            json!("é"),
            json!([]),
            json!({}),
            json!([[]]),
        ];
        match value {
            _ if fastrand::u8(..) < 6 => *value = fastrand::choice(odd).unwrap(),
            Value::Array(items) => items.iter_mut().for_each(damage),
            Value::Object(fields) => fields.values_mut().for_each(damage),
            _ => {}
        }
    }
    for seed in 0..2 {
        fastrand::seed(seed);
        let server = || {
            Proxy::new(|h| {
                h.only(|h| !h.previous.path.is_empty() && h.previous.path != "/v1/models").edit("", damage)
            })
        };
        assert_eq!(test(server(), "* --skip cancel").code, 1);
        assert!(run("diff OLD OLD --model toy --max-tokens 8", &[server()]).json["verdict"].is_string());
        assert!(run("bench OLD --requests 20 --output-tokens 4", &[server()]).json["servers"].is_array());
    }
}
