//! `diff` tells a real difference from rounding, and names its cause.

use serde_json::{Value, json};

use super::hop::{Fault, Hop};
use super::proxy::Quirk;
use super::toy::Toy;
use super::{Proxy, Ran, run, run_with};
use crate::wire::{items, text};

const QUESTION: &str =
    r#"{"messages": [{"role": "user", "content": "Why?"}], "temperature": 0, "max_tokens": 9}"#;

fn causes(ran: &Ran) -> Vec<&str> {
    let mut causes = Vec::from_iter(items(&ran.json["causes"]).iter().map(|cause| text(&cause["name"])));
    causes.dedup();
    causes
}

fn against(new: Proxy) -> Ran {
    run("diff OLD NEW --long-prompt 350 --max-tokens 24 --html ./page.html", &[Proxy::correct(), new])
}

fn other_weights(fault: Fault) -> Proxy {
    let mut toy = Toy::default();
    toy.weights = 1;
    Proxy { toy: toy.into(), ..Proxy::new(fault) }
}

fn shorten(hop: &mut Hop) -> &mut Hop {
    hop.content("user", |content| {
        if text(content).len() > 900 {
            *content = text(content)[..900].into()
        }
    })
}

#[test]
fn a_server_is_the_same_as_itself() {
    let ran = against(Proxy::correct());
    assert_eq!(
        (ran.code, &ran.json["verdict"], &ran.json["config"]),
        (0, &json!("same"), &json!([])),
        "{}",
        ran.out
    );
    // The toy has too few words for a `top_k` of 40 to show.
    assert!(
        text(&ran.json["notes"][0]).starts_with("These defaults could not be compared: top_k"),
        "{}",
        ran.out
    );
    assert!(ran.out.ends_with("Verdict: same\n"));
}

#[test]
fn each_change_is_named_as_the_cause() {
    let changes: [(Fault, &str); 8] = [
        (
            |h| h.messages(|all| all.insert(0, json!({"role": "system", "content": "Be kind."}))),
            "another template",
        ),
        (|h| h.messages(|all| all[0]["role"] = json!("developer")), "another template"),
        (|h| h.assume("frequency_penalty", 1.0), "other defaults"),
        (|h| h.mentions("json_object").ignore("response_format"), "another grammar"),
        (shorten, "a cut prompt"),
        (
            |h| h.raw().request(|body| body["prompt"] = format!("^{}", text(&body["prompt"])).into()),
            "other tokenizing",
        ),
        (|h| h.has("tools").refuse(400), "a refusal"),
        (
            |h| h.came("/choices/0/finish_reason", "tool_calls").put("/choices/0/finish_reason", "stop"),
            "other handling of the output",
        ),
    ];
    for (fault, cause) in changes {
        let ran = against(Proxy::new(fault));
        assert_eq!((ran.code, causes(&ran)), (1, vec![cause]), "{}", ran.out);
        assert!(ran.file("page.html").contains(cause));
        assert!(
            ran.out.contains("    [models.\"toy\"]\n") && items(&ran.json["config"]).len() > 1,
            "{}",
            ran.out
        );
    }
    let ran = against(other_weights(|h| h));
    assert_eq!((ran.code, causes(&ran)), (1, vec!["other weights"]), "{}", ran.out);
}

#[test]
fn causes_are_found_without_logprobs() {
    let blind: Fault = |h| h.has("logprobs").refuse(400);
    let penalised = Proxy::new(|h| h.assume("presence_penalty", 1.0));
    for (new, cause) in [(other_weights(blind), "other weights"), (penalised, "other defaults")] {
        let ran = run("diff OLD NEW --max-tokens 24", &[Proxy::new(blind), new]);
        assert_eq!(causes(&ran), [cause], "{}", ran.out);
    }
}

#[test]
fn a_default_that_greedy_text_hides_is_found_with_its_value() {
    let changes: [(Fault, &str); 3] = [
        (|h| h.assume("temperature", 0.7), "`temperature` is 1 on the old server, and 0.7 on the new"),
        (|h| h.assume("top_p", 0.8), "`top_p` is 1 on the old server, and 0.8 on the new"),
        (
            |h| h.chat().assume("max_tokens", 100),
            "`max_tokens` is not seen on the old server, and 100 on the new",
        ),
    ];
    for (fault, evidence) in changes {
        let ran = against(Proxy::new(fault));
        assert_eq!(
            ran.json["causes"][0],
            json!({"name": "other defaults", "evidence": evidence}),
            "{}",
            ran.out
        );
        // It cannot matter to requests that set their own.
        assert_eq!(
            run_with("diff OLD NEW --workload FILE", &[Proxy::correct(), Proxy::new(fault)], QUESTION).code,
            0
        );
    }
}

#[test]
fn a_default_that_a_stricter_one_hides_is_found_and_written_as_config() {
    let old = Proxy::new(|h| {
        h.request(|body| {
            let hidden = json!({"temperature": 0.8, "top_p": 0.95, "top_k": 10, "min_p": 0.2});
            for (name, value) in hidden.as_object().unwrap() {
                if body[name].is_null() {
                    body[name] = value.clone();
                }
            }
        })
    });
    let ran = run("diff OLD NEW --requests 1", &[old, Proxy::correct()]);
    let lines = ["temperature = 0.8", "top_p = 0.95", "top_k = 10", "min_p = 0.2"];
    assert_eq!(items(&ran.json["config"])[1..], lines.map(|line| format!("defaults.{line}")), "{}", ran.out);
    assert!(ran.out.contains("default    top_p: 0.95 → 1\n"), "{}", ran.out);
}

#[test]
fn the_search_for_defaults_can_be_left_out_and_the_requests_are_counted() {
    let servers = [Proxy::correct(), Proxy::new(|h| h.assume("temperature", 0.7))];
    let ran = run("diff OLD NEW --requests 3 --skip-defaults", &servers);
    assert_eq!((ran.code, &ran.json["old"]["requests_sent"]), (0, &json!(5)), "{}", ran.out);
    assert!(ran.out.contains("could not be compared: temperature, top_p"), "{}", ran.out);
}

#[test]
fn a_prompt_that_one_refuses_and_the_other_cuts_is_a_cut_prompt() {
    let ran = run("diff OLD NEW --max-tokens 4", &[Proxy::correct(), Proxy::new(shorten)]);
    assert!(
        causes(&ran) == ["a cut prompt"] && ran.out.contains("status: 400 (prompt is too long"),
        "{}",
        ran.out
    );
}

#[test]
fn texts_that_part_at_a_near_tie_are_rounding() {
    // The new server takes the runner-up, which is 0.6 behind.
    let servers = || {
        [
            Proxy::correct(),
            Proxy::new(|h| h.mentions("Why?").set("temperature", 2).set("top_k", 2).set("seed", 1)),
        ]
    };
    for (tolerance, result, code) in [(0.7, "rounding", 0), (0.5, "different", 1)] {
        let ran =
            run_with(&format!("diff OLD NEW --workload FILE --tolerance {tolerance}"), &servers(), QUESTION);
        assert_eq!((text(&ran.json["requests"][0]["result"]), ran.code), (result, code), "{}", ran.out);
    }
}

#[test]
fn what_the_old_server_does_not_repeat_is_not_held_against_the_new() {
    let servers = || {
        [
            Proxy::new(|h| h.mentions("Why?").only(|h| h.previous.raw != h.asked.raw).set("temperature", 2)),
            Proxy::correct(),
        ]
    };
    let mostly_steady =
        [QUESTION.into(), QUESTION.replace("Why", "How"), QUESTION.replace("Why", "Who")].join("\n");
    for (file, verdict, code) in [(&*mostly_steady, "same", 0), (QUESTION, "inconclusive", 2)] {
        let ran = run_with("diff OLD NEW --workload FILE", &servers(), file);
        assert_eq!(
            (text(&ran.json["requests"][0]["result"]), text(&ran.json["verdict"]), ran.code),
            ("unstable", verdict, code)
        );
    }
}

#[test]
fn tool_calls_and_embeddings_are_compared_by_value() {
    const ARGUMENTS: &str = "/choices/0/message/tool_calls/0/function/arguments";
    assert_eq!(against(Proxy::new(|h| h.reword(ARGUMENTS, |json| json.replace(':', ": ")))).code, 0);
    assert!(against(Proxy::new(|h| h.put(ARGUMENTS, "{}"))).out.contains("tool calls: "));
    let line = r#"{"custom_id": "mine", "url": "/v1/embeddings", "body": {"input": ["a", "b"]}}"#;
    for (new, cause) in [(Proxy::correct(), Value::Null), (other_weights(|h| h), json!("other weights"))] {
        let request =
            &run_with("diff OLD NEW --workload FILE", &[Proxy::correct(), new], line).json["requests"][0];
        assert_eq!((&request["name"], &request["cause"]), (&json!("mine"), &cause));
    }
}

#[test]
fn a_server_that_dies_is_exit_2_and_a_request_that_hangs_is_a_difference() {
    assert_eq!(against(Proxy::new(|h| h.has("tools").quirk(Quirk::Dies))).code, 2);
    assert!(
        against(Proxy::new(|h| h.has("tools").quirk(Quirk::Hangs))).out.contains("200 → 0 (no whole reply")
    );
}
