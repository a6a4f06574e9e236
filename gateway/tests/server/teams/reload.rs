use super::*;

const BEFORE: &str = "tenants.a = { keys = ['key-a'], max_concurrent = 1 }\ntenants.b.keys = ['key-b']";

/// B12
#[test]
fn a_reload_changes_keys_limits_and_prices_and_leaves_open_streams_running() {
    let site = Site::new(BEFORE);
    let server = site.serve();
    let (open, removed) = (server.stalled("key-a", 5), server.stalled("key-b", 5));
    site.configure("tenants.a = { keys = ['key-new'], max_concurrent = 2, models = ['m'] }");
    site.edit("output = 2000", "output = 5000");
    server.reload();
    assert!(!server.log().contains("restart"), "{}", server.log());

    for key in ["key-a", "key-b"] {
        server.ask(key, 1, json!({})).error(401, "not accepted");
    }
    server.ask("key-new", 1, json!({"model": "other"})).error(404, "you may use: m");
    let second = server.stalled("key-new", 5);
    server.ask("key-new", 1, json!({})).error(429, "2 requests at once");
    assert_eq!(server.gauge("requests_in_flight"), 3.0);
    drop((open, removed, second));
    eventually("they have ended", || server.gauge("requests_in_flight") == 0.0);
    // Each at the price that it began with.
    assert_eq!(server.admin("/admin/usage?tenant=a").json()["data"][0]["cost"], 0.055);
}

#[test]
fn a_reload_with_any_fault_changes_nothing() {
    let site = Site::new(BEFORE);
    let server = site.serve();
    for (top, cause) in [
        ("tenants.a.keys = ['key-new']\ntenants.b.wieght = 2", "line 3: unknown field `wieght`"),
        ("", "removing the last"),
        (
            "tenants.a = { keys = ['key-new'], models = ['new'] }\n[models.new]\nbackends = ['old']\ntokenizer = 'tiny'",
            "the model `new`, which takes a restart",
        ),
    ] {
        site.configure(top);
        server.reload();
        assert!(
            server.log().lines().any(|line| line.contains("nothing was reloaded") && line.contains(cause)),
            "{}",
            server.log()
        );
        assert_eq!(["key-a", "key-new", ""].map(|key| server.ask(key, 1, json!({})).status), [200, 401, 401]);
    }
    assert_eq!(server.gauge("reloads_total{outcome=\"failed\"}"), 3.0);
}

#[test]
fn a_reload_names_what_it_could_not_change() {
    let site = Site::new(BEFORE);
    let server = site.serve();
    site.configure("max_body_bytes = 10\ntenants.a.keys = ['key-new']");
    site.edit("models.other", "models.renamed");
    site.edit("driver =", "api_key = 'new'\ndriver =");
    server.reload();
    server.ask("key-new", 1, json!({"model": "other"})).ok();
    for key in ["max_body_bytes", "models", "backends"] {
        assert!(server.log().contains(&format!("the change to `{key}` takes a restart")), "{}", server.log());
    }
}
