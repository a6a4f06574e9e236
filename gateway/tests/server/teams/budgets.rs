//! Checks from outside that a tenant cannot spend more than its budgets.

use super::*;

#[test]
fn twenty_requests_at_once_by_both_apis_share_the_last_thousand_tokens() {
    let site = Site::new("tenants.a = { keys = ['key-a'], tokens_per_day = 1000 }");
    let server = site.serve();
    let charged = at_once(20, |caller| {
        let stream = json!({"stream": true, "stream_options": {"include_usage": true}});
        let fields = merged(json!({"max_tokens": 300}), if caller % 4 < 2 { stream } else { json!({}) });
        let reply = match caller % 2 {
            0 => server.ask("key-a", 999, fields),
            _ => server.with(
                "key-a",
                "POST",
                "/v1/chat/completions",
                merged(json!({"model": "m", "messages": says("Hi")}), fields),
            ),
        };
        if reply.status == 429 {
            return 0;
        }
        let [prompt, _, output] = reply.usage();
        reply.assert_says(&"x".repeat(output as usize), "length");
        prompt + output
    });
    let charged: u64 = charged.iter().sum();
    assert!((950..=1000).contains(&charged), "{charged}");
    assert!(server.stop("-TERM").success());
    let [requests, prompt, output] = site.totals();
    assert_eq!((requests, prompt + output), (20, charged));
}

#[test]
fn a_spent_budget_is_insufficient_quota_or_only_a_warning() {
    let site = Site::new(
        "tenants.a = { keys = ['key-a'], cost_per_day = 0.05 }
        tenants.b = { keys = ['key-b'], tokens_per_month = 20, on_budget_end = 'warn' }",
    );
    let server = site.serve();
    assert_eq!(server.rest("key-a"), 10 + 20);
    let refused = server.ask("key-a", 1, json!({"stream": true}));
    let error = refused.error(429, "the budget of 0.05 (`cost_per_day`) has 0.00 left");
    assert!(error["type"] == "insufficient_quota" && error["code"] == "insufficient_quota");
    assert!((1..=86_400).contains(&refused.header("retry-after").unwrap().parse::<u32>().unwrap()));
    assert_eq!(refused.header("x-should-retry"), Some("false"));

    for warning in [None, Some("tokens_per_month"), Some("tokens_per_month")] {
        let reply = server.ask("key-b", 50, json!({}));
        assert_eq!((reply.usage()[2], reply.header("x-roundhouse-budget-spent")), (50, warning));
    }
    assert_eq!(server.log().matches("`tokens_per_month` has run out").count(), 1);
}

#[test]
fn the_end_of_a_budget_stops_the_engine() {
    let fake = Fake::llama_server(Script::Endless("x".into()));
    let server = Server::over(&fake, "tenants.a = { keys = ['key-a'], tokens_per_day = 500 }", "");
    assert_eq!(server.rest("key-a"), 500);
    eventually("the engine has stopped", || fake.open_jobs() == 0);
}

#[test]
fn spending_survives_a_reload_and_a_restart() {
    for (budget, stop) in [("tokens_per_day = 1000", "-TERM"), ("tokens_per_month = 1000", "-INT")] {
        let site = Site::new(&format!("tenants.a = {{ keys = ['key-a'], {budget} }}"));
        let server = site.serve();
        server.ask("key-a", 790, json!({})).ok();
        server.reload();
        server.ask("key-a", 1, json!({"prompt": vec![9; 200]})).error(429, "has 200 tokens left");
        assert!(server.stop(stop).success());
        assert_eq!(site.serve().rest("key-a"), 200);
    }
}
