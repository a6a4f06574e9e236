//! Checks that a reload changes the tenants' rules without harming open requests.

use super::*;

const BEFORE: &str = "tenants.a = { keys = ['key-a'], max_concurrent = 1 }\ntenants.b.keys = ['key-b']";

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
            "tenants.a.keys = ['key-new']\n[models.new]\nbackends = ['old']\ntokenizer = './absent'",
            "model `new`",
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
fn a_reload_changes_models_and_backends_and_names_what_it_cannot() {
    let site = Site::new(BEFORE);
    let server = site.serve();
    let _open = server.stalled("key-a", 5);
    site.configure("h2c = true\nmax_body_bytes = 1000\ntenants.a.keys = ['key-new']");
    site.edit("models.other", "models.renamed");
    server.reload();
    assert!(server.log().contains("the change to `h2c` takes a restart"), "{}", server.log());
    server.ask("key-new", 1, json!({"model": "other"})).error(404, "m, renamed");
    server.ask("key-new", 1, json!({"user": "a".repeat(1000)})).error(413, "1000 bytes");
    // The backend is the one that it was, and so still knows of its stream.
    assert_eq!(server.gauge("backend_in_flight"), 1.0);

    let other = Engine::start();
    site.edit(&site.engine.url, &other.url);
    server.reload();
    server.ask("key-new", 3, json!({"model": "renamed"})).ok();
    assert_eq!((other.tokens_sent(), server.gauge("requests_in_flight")), (3, 1.0));
}

#[test]
fn a_request_that_waits_is_served_although_a_reload_has_regrouped_the_backends() {
    let site = Site::new("tenants.a.keys = ['key-a']");
    site.edit("driver =", "max_concurrent = 1\ndriver =");
    let server = site.serve();
    let (open, mut waiting) =
        (server.stalled("key-a", 1), server.stream("key-a", engine::body(2, Ending::Stops)));
    eventually("it waits", || server.gauge("backend_waiting") == 1.0);
    let first = format!("[backends.first]\ndriver = 'llamacpp'\nurl = '{}'\n[backends.old]", site.engine.url);
    site.edit("[backends.old]", &first);
    server.reload();
    drop(open);
    assert_eq!(waiting.read(2), 2);
}
