//! Checks the rate and concurrency limits of tenants and keys from outside.

use super::*;

#[test]
fn replies_say_how_much_of_the_tightest_rates_is_left() {
    let site = Site::new(
        "tenants.a = { keys = [{ key = 'key-a', requests_per_minute = 2 }], requests_per_minute = 9, tokens_per_minute = 20 }
        tenants.b.keys = ['key-b']",
    );
    let server = site.serve();
    let headers = |reply: &Reply, unit| {
        ["limit", "remaining", "reset"]
            .map(|name| reply.header(&format!("x-ratelimit-{name}-{unit}")).unwrap().to_owned())
    };
    let first = server.ask("key-a", 90, json!({"stream": true}));
    assert_eq!(
        [headers(&first, "requests"), headers(&first, "tokens")],
        [["2", "1", "30s"], ["20", "10", "30s"]]
    );
    first.assert_says(&"x".repeat(90), "stop");

    let refused = server.ask("key-a", 1, json!({}));
    assert_eq!(
        refused.error(429, "20 tokens a minute (`tokens_per_minute`); try again in 2")["code"],
        "rate_limit_exceeded"
    );
    assert!((200..=243).contains(&refused.header("retry-after").unwrap().parse::<u32>().unwrap()));
    let [_, remaining, reset] = headers(&refused, "tokens");
    assert!(remaining == "0" && (reset.starts_with("4m") || reset == "5m0s"), "{reset}");
    assert_eq!(server.ask("key-b", 1, json!({})).header("x-ratelimit-limit-requests"), None);
}

#[test]
fn a_key_that_aborts_fifty_streams_has_its_two_slots_again() {
    let site = Site::new(
        "tenants.a = { keys = ['key-a', 'key-a2'], per_key.max_concurrent = 2, tokens_per_day = 5000 }",
    );
    let server = site.serve();
    for _ in 0..25 {
        let streams = [(); 2].map(|()| server.stalled("key-a", 1));
        server.ask("key-a", 1, json!({})).error(429, "2 requests at once for this key");
        server.ask("key-a2", 1, json!({})).ok();
        drop(streams);
        eventually("nothing is held", || server.gauge("leases") == 0.0);
    }
    assert_eq!(server.rest("key-a"), 5000 - 75 * 11);
}

#[test]
fn without_a_shared_store_each_replica_has_the_whole_rate() {
    let site = Site::new("tenants.a = { keys = ['key-a'], requests_per_minute = 1 }");
    for server in [site.serve(), site.serve()] {
        assert_eq!([(); 2].map(|()| server.ask("key-a", 1, json!({})).status), [200, 429]);
    }
}
