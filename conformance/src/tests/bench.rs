//! `bench` against a server of known timing: 300 ms to the first token, 100 ms to each next, two at a time.

use serde_json::{Value, json};
use tokio::sync::Semaphore;

use super::proxy::Quirk;
use super::{Proxy, Ran, run, run_with};
use crate::wire::{items, text};

fn bench(flags: &str, server: &Proxy) -> Ran {
    run(
        &format!("bench OLD --seed 1 --prompt-tokens 10 --output-tokens 8 {flags}"),
        std::slice::from_ref(server),
    )
}

#[track_caller]
fn assert_near(ran: &Ran, figures: &[(&str, f64)]) {
    for (pointer, expected) in figures {
        let came = ran.json["servers"][0]["runs"][0].pointer(pointer).and_then(Value::as_f64);
        assert!(
            came.is_some_and(|came| (came - expected).abs() <= expected / 100.0),
            "{pointer}: {came:?}, not {expected}"
        );
    }
}

#[test]
fn figures_match_the_known_timing() {
    let ran = bench("--concurrency 2 --requests 20", &Proxy::correct());
    assert_near(
        &ran,
        &[
            ("/ttft_ms/p50", 300.0),
            ("/itl_ms/p99", 100.0),
            ("/tpot_ms/mean", 100.0),
            ("/e2e_ms/p90", 1000.0),
            ("/requests_per_second", 2.0),
            ("/output_tokens_per_second", 16.0),
            ("/prompt_tokens_per_second", 32.0),
        ],
    );
    assert_eq!(ran.code, 0);
}

#[test]
fn goodput_counts_only_requests_within_the_limits() {
    // All but the first two wait a second for a slot.
    let ran = bench("--concurrency 4 --requests 20 --max-ttft 500", &Proxy::correct());
    assert_near(&ran, &[("/ttft_ms/p50", 1300.0), ("/good_percent", 10.0), ("/goodput", 0.2)]);
    assert_eq!(ran.code, 1);
    for (limit, good) in [("--max-tpot 99", 0.0), ("--max-tpot 102", 100.0), ("--max-e2e 990", 0.0)] {
        assert_near(
            &bench(&format!("--concurrency 1 --requests 2 {limit}"), &Proxy::correct()),
            &[("/good_percent", good)],
        );
    }
}

#[test]
fn arrivals_do_not_wait_for_a_slow_server() {
    // Forty requests arrive in 0.4 s and take 20 s, so the last has waited nearly all of that.
    assert_near(&bench("--rate 100 --requests 40", &Proxy::correct()), &[("/e2e_ms/max", 19_650.0)]);
}

#[test]
fn arrivals_are_poisson() {
    // With one slot that is half in use, queueing theory (M/D/1) gives a mean wait of half a service time.
    let server = Proxy { slots: Semaphore::new(1).into(), ..Proxy::correct() };
    let ran =
        run("bench OLD --seed 1 --prompt-tokens 1 --output-tokens 1 --rate 1.667 --requests 4000", &[server]);
    assert_near(&ran, &[("/requests_per_second", 1.667)]);
    let wait = ran.json["servers"][0]["runs"][0]["ttft_ms"]["mean"].as_f64().unwrap() - 300.0;
    assert!((130.0..170.0).contains(&wait), "{wait}");
}

#[test]
fn every_kind_of_error_is_counted() {
    let server = Proxy::new(|h| match text(&h.asked.json["prompt"]) {
        "limited" => h.refuse(429),
        "cut" => h.objects(|all| all.truncate(2)),
        "late" => h.objects(|all| all[1] = json!({"error": {"message": "first-secret"}})),
        "silent" => h.quirk(Quirk::Hangs),
        _ => h,
    });
    let lines = ["good", "limited", "limited", "cut", "late", "silent"]
        .map(|prompt| json!({"prompt": prompt}).to_string());
    let ran = run_with("bench OLD --workload FILE", &[server], &lines.join("\n"));
    let run = &ran.json["servers"][0]["runs"][0];
    assert_eq!(
        (&run["requests"], &run["failed"], &run["errors"]["status 429"]["count"]),
        (&json!(6), &json!(5), &json!(2))
    );
    assert!(
        run["errors"].as_object().unwrap().len() == 4 && ran.code == 1 && !ran.out.contains("first-secret"),
        "{}",
        ran.out
    );
}

#[test]
fn an_event_of_several_tokens_does_not_slow_the_time_per_token() {
    let server = Proxy::new(|h| h.streamed().is("max_tokens", 8).put("/usage/completion_tokens", 15));
    assert_near(
        &bench("--concurrency 1 --requests 2", &server),
        &[("/itl_ms/p50", 100.0), ("/tpot_ms/p50", 50.0)],
    );
}

#[test]
fn conversations_share_their_opening_and_carry_their_replies() {
    let server = Proxy::correct();
    bench("--concurrency 1 --requests 5 --turns 3 --shared-prefix 20", &server);
    let history = server.history.lock().unwrap();
    let sent = Vec::from_iter(
        history.requests.iter().filter(|body| body["max_tokens"] == 8).map(|body| items(&body["messages"])),
    );
    assert_eq!(Vec::from_iter(sent.iter().map(|messages| messages.len())), [1, 3, 5, 1, 3]);
    assert!(sent[2][..3] == *sent[1] && text(&sent[1][1]["content"]).split_whitespace().count() == 8);
    let [a, b] = [0, 3].map(|place| Vec::from_iter(text(&sent[place][0]["content"]).split(' ')));
    assert!(a.len() == 30 && a[..20] == b[..20] && a[20..] != b[20..]);
}

#[test]
fn a_sweep_finds_each_servers_highest_rate() {
    let servers = [2, 8].map(|slots| Proxy { slots: Semaphore::new(slots).into(), ..Proxy::correct() });
    let flags =
        "--seed 1 --prompt-tokens 1 --output-tokens 1 --max-ttft 1500 --step-seconds 20 --html ./page.html";
    let ran = run(&format!("bench OLD NEW --sweep {flags}"), &servers);
    for (server, capacity) in items(&ran.json["servers"]).iter().zip([2.0 / 0.3, 8.0 / 0.3]) {
        let rate = server["highest_rate"].as_f64().unwrap();
        assert!(0.7 * capacity < rate && rate < 1.1 * capacity, "{rate} of {capacity}");
        let next = items(&server["runs"]).iter().find(|run| run["rate"].as_f64() > Some(rate)).unwrap();
        assert!(next["met"] == false && next["rate"].as_f64() <= Some(1.05 * rate));
    }
    assert_eq!((ran.code, ran.file("page.html").matches("<polyline").count()), (0, 14));
    let hopeless = bench("--sweep --max-ttft 10", &Proxy::correct());
    assert!(hopeless.code == 1 && hopeless.json["servers"][0]["highest_rate"].is_null());
}
