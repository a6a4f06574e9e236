//! Draining, suspending and cancelling, and their audit log.

use super::*;

const TOP: &str = "audit_log = 'audit.jsonl'\ntenants = { a.keys = ['key-a'], b.keys = ['key-b'] }";

/// Calls the admin API.
trait Operator {
    fn order(&self, method: &str, path: &str) -> Reply;
}

impl Operator for Server {
    fn order(&self, method: &str, path: &str) -> Reply {
        self.with("admin", method, &format!("/admin/{path}"), Value::Null)
    }
}

fn audited(site: &Site) -> Vec<String> {
    let text = std::fs::read_to_string(site.folder.path().join("audit.jsonl")).unwrap();
    let lines = text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let lines = lines.inspect(|line| {
        assert!((line["peer"] == "127.0.0.1") == line["id"].is_string() && line["time"].is_string(), "{line}")
    });
    lines
        .map(|line| ["action", "subject", "result"].map(|key| line[key].as_str().unwrap()).join(" "))
        .collect()
}

#[test]
fn a_drained_backend_finishes_its_requests_and_gets_no_more_but_the_operators() {
    let site = Site::new(TOP);
    site.edit(
        "[backends.old]",
        &format!("[backends.spare]\ndriver = 'llamacpp'\nurl = '{}'\n[backends.old]", site.engine.url),
    );
    site.edit("[models.m]", "[models.m]\nfallbacks = ['spare']");
    let server = site.serve();
    let _open = server.stalled("key-a", 1);
    let drained = server.order("POST", "backends/old/drain").json();
    assert_eq!(json!([drained["drained"], drained["in_flight"], drained["capacity"]]), json!([true, 1, 256]));
    site.edit("[backends.old]", "[backends.old]\nprobe_seconds = 9");
    server.reload();
    assert_eq!(server.ask("key-a", 1, json!({})).backend(), "spare");
    server.ask("key-a", 1, json!({"model": "other"})).error(503, "drained");

    let chat = |backend, model| {
        let body = json!({"model": model, "messages": says("Hi"), "max_tokens": 2});
        server.with("admin", "POST", &format!("/admin/backends/{backend}/chat"), body)
    };
    assert_eq!(chat("old", "m").backend(), "old");
    chat("spare", "other").error(400, "uses `spare`");
    server.order("DELETE", "backends/old/drain").ok();
    assert_eq!(server.ask("key-a", 1, json!({})).backend(), "old");
    server.order("POST", "backends/new%0Aline/drain").error(404, "no backend");
    assert_eq!(server.admin("/admin/models").json()["data"][0]["fallbacks"], json!(["spare"]));
    let expected = [
        "drain old done",
        "reload added backends.old.probe_seconds done",
        "try_backend old done",
        "try_backend spare refused",
        "undrain old done",
        "drain new\nline not_found",
    ];
    assert_eq!(audited(&site), expected);
    assert!(server.log().lines().all(|line| line.starts_with("20")), "{}", server.log());
}

#[test]
fn a_suspended_tenant_is_refused_and_no_other() {
    let site = Site::new(TOP);
    let server = site.serve();
    server.with("key-a", "POST", "/admin/tenants/b/suspend", Value::Null).error(401, "admin key");
    server.order("POST", "tenants/a/suspend").ok();
    server.reload();
    server.ask("key-a", 1, json!({})).error(403, "suspended");
    server.ask("key-b", 1, json!({})).ok();
    let tenants = server.admin("/admin/tenants").json()["data"].take();
    assert_eq!(json!([tenants[0]["suspended"], tenants[1]["suspended"]]), json!([true, false]));
    server.order("DELETE", "tenants/a/suspend").ok();
    server.ask("key-a", 1, json!({})).ok();

    let made = server.with("admin", "POST", "/admin/keys", json!({"tenant": "a"})).json();
    let [id, key] = ["id", "key"].map(|name| made[name].as_str().unwrap());
    server.order("DELETE", &format!("keys/{key}")).error(404, "");
    assert_eq!(
        audited(&site),
        ["suspend a done", "unsuspend a done", &format!("create_key {id} done"), "revoke_key  not_found"]
    );
}

#[test]
fn an_order_holds_on_every_replica_and_after_a_restart_until_it_is_undone() {
    orders_hold_everywhere(&Site::new(TOP));
}

pub(super) fn orders_hold_everywhere(site: &Site) {
    let [first, second] = [site.serve(), site.serve()];
    let statuses = |server: &Server| ["key-a", "key-b"].map(|key| server.ask(key, 1, json!({})).status);
    first.order("POST", "tenants/a/suspend").ok();
    first.order("POST", "backends/old/drain").ok();
    eventually("the other replica follows", || statuses(&second) == [403, 503]);
    first.stop("-KILL");
    let restarted = site.serve();
    assert_eq!(statuses(&restarted), [403, 503]);
    second.order("DELETE", "tenants/a/suspend").ok();
    second.order("DELETE", "backends/old/drain").ok();
    eventually("it is undone everywhere", || statuses(&restarted) == [200, 200]);
}

#[test]
fn keys_that_are_made_and_revoked_on_the_command_line_are_audited() {
    let site = Site::new(TOP);
    site.run("keys create --tenant a");
    let id = site.rows("keys list")[0]["id"].as_str().unwrap().to_owned();
    site.run(&format!("keys revoke {id}"));
    assert_eq!(audited(&site), [format!("create_key {id} done"), format!("revoke_key {id} done")]);
}

#[test]
fn a_running_request_is_cancelled_whether_it_streams_or_waits() {
    let site = Site::new(TOP);
    site.edit("driver =", "max_concurrent = 1\ndriver =");
    let server = site.serve();
    let (streaming, waiting) =
        (server.stalled("key-a", 3), server.stream("key-b", engine::body(1, Ending::Stops)));
    eventually("the second waits", || server.gauge("backend_waiting") == 1.0);
    let running = server.order("GET", "running").json()["data"].take();
    let told = |index: usize| json!(["tenant", "backend", "output_tokens"].map(|key| &running[index][key]));
    assert_eq!([told(0), told(1)], [json!(["a", "old", 3]), json!(["b", null, 0])]);

    server.order("DELETE", "running").error(400, "which requests");
    let rest = |stream: Stream| std::io::read_to_string(stream.0).unwrap();
    assert_eq!(server.order("DELETE", "running?tenant=b").json()["data"].as_array().unwrap().len(), 1);
    assert!(rest(waiting).starts_with("HTTP/1.1 403"));
    let id = format!("running/cmpl-{}", running[0]["id"].as_str().unwrap());
    server.order("DELETE", &id).ok();
    let ending = rest(streaming);
    assert!(ending.contains(r#""code":"cancelled""#) && !ending.contains("[DONE]"), "{ending}");
    server.order("DELETE", &id).error(404, "no running request");
    assert_eq!((server.gauge("backend_in_flight"), server.gauge("errors_total")), (0.0, 2.0));
    assert_eq!(server.admin("/admin/requests?tenant=a").json()["data"][0]["outcome"], "cancelled");
    assert_eq!(audited(&site)[..3], ["list_running  done", "cancel  invalid_value", "cancel tenant=b done"]);
}

#[test]
fn the_dashboards_own_origin_may_call_the_admin_api() {
    let server = Site::new(TOP).serve();
    for (origin, status) in [("https://llm.example", 200), ("https://llm.example:8443", 403), ("null", 403)] {
        let headers = [("x-api-key", "admin"), ("host", "llm.example"), ("origin", origin)];
        assert_eq!(server.request("GET", "/admin/backends", &headers, "").status, status);
    }
    assert!(
        server.get("/ui/").ok().header("content-security-policy").unwrap().starts_with("default-src 'none'")
    );
    Server::native(&Model::random(), "tenants.a.keys = ['a']", "").get("/ui").error(401, "no key");
}
