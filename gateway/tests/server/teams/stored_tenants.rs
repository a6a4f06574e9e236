//! Tenants that are made through the admin API and the command line.

use super::*;
use crate::startup::assert_fails;

pub(super) fn a_tenant_is_made_changed_and_removed_on_every_replica(site: &Site) {
    let (one, other) = (site.serve(), site.serve());
    let call = |method, path: &str, body| one.with("admin", method, &format!("/admin/{path}"), body);
    let name = "ads/é 'x'";
    let path = "tenants/ads%2F%C3%A9%20'x'";
    let settings = json!({"name": name, "tokens_per_day": 50, "models": ["m"], "labels": {"centre": "7", "unit": "web"}});
    let made = call("POST", "tenants", settings.clone());
    assert_eq!((made.status, &made.json()["source"]), (201, &json!("store")));
    call("POST", "tenants", settings.clone()).error(409, "already");
    let [_, key] = other.new_key(json!({"tenant": name}));
    other.ask(&key, 1, json!({"model": "other"})).error(404, "that you may use: m");
    assert_eq!((other.rest(&key), other.rest(&key)), (50, 0));

    let changed =
        call("PATCH", path, json!({"tokens_per_day": 80, "models": null, "labels": {"unit": null}}))
            .ok()
            .json();
    assert_eq!([&changed["models"], &changed["labels"]], [&Value::Null, &json!({"centre": "7"})]);
    eventually("the other replica has the change", || {
        other.admin(&format!("/admin/{path}")).json()["tokens_per_day"] == 80
    });
    assert_eq!(other.rest(&key), 30);
    call("PATCH", path, json!({"cost_per_day": -1})).error(400, "`cost_per_day`");
    call("PATCH", path, json!({"name": "new"})).error(400, "cannot be changed");

    call("POST", &format!("{path}/suspend"), Value::Null).ok();
    call("DELETE", path, Value::Null).ok();
    call("DELETE", path, Value::Null).error(404, "no tenant");
    eventually("the other replica has lost it", || other.admin(&format!("/admin/{path}")).status == 404);
    let used = other.list("/admin/usage?by=tenant,label:centre").remove(0);
    assert_eq!(
        [&used["tenant"], &used["label:centre"], &used["output_tokens"]],
        [&json!(name), &json!("7"), &json!(60)]
    );
    assert_eq!(call("POST", "tenants", json!({"name": name})).json()["suspended"], false);
    one.ask(&key, 1, json!({})).error(401, "revoked");

    drop((one, other));
    let lines = site.serve().list("/admin/audit?actor=admin_key");
    let done = Vec::from_iter(lines.iter().rev().filter(|line| line["result"] == "done"));
    let actions = Vec::from_iter(done.iter().map(|line| line["action"].as_str().unwrap()));
    assert_eq!(
        actions,
        ["create_tenant", "create_key", "change_tenant", "suspend", "remove_tenant", "create_tenant"]
    );
    assert!(done.iter().all(|line| line["tenant"] == name) && done[2]["changes"]["tokens_per_day"] == 80);
}

#[test]
fn replicas_on_one_file_share_their_tenants() {
    a_tenant_is_made_changed_and_removed_on_every_replica(&Site::new("tenants.a = {}"));
}

#[test]
fn the_files_tenants_stay_the_files_and_the_api_sets_no_path_or_variable() {
    let site = Site::new("tenants.a.keys = ['key-a']");
    let server = site.serve();
    assert_eq!(server.list("/admin/tenants")[0]["source"], "config");
    for (method, path) in [("POST", "tenants"), ("PATCH", "tenants/a"), ("DELETE", "tenants/a")] {
        server
            .with("admin", method, &format!("/admin/{path}"), json!({"name": "a"}))
            .error(409, "in the config file");
    }
    for (body, cause) in [
        (json!({"name": "b", "capture": {"file": "prompts.jsonl"}}), "only in the config"),
        (json!({"name": "b", "keys": ["canary"]}), "only in the config"),
        (json!({"name": "b", "cache_group": "${HOME}"}), "only in the config"),
        (json!({"name": "b", "models": ["mm"]}), "did you mean `m`?"),
        (json!({"name": " b"}), "`name`"),
        (json!({"name": "b".repeat(129)}), "`name`"),
        (json!({}), "`name` is required"),
        (json!([]), "body"),
    ] {
        server.with("admin", "POST", "/admin/tenants", body).error(400, cause);
    }
    assert_eq!(server.list("/admin/tenants").len(), 1);
    assert!(!server.admin("/admin/audit").text.contains("canary") && !server.log().contains("canary"));
}

#[test]
fn an_open_server_needs_keys_from_its_first_tenant_on_and_never_opens_again() {
    let site = Site::new("");
    let server = site.serve();
    server.ask("", 1, json!({})).ok();
    site.run("tenants create a");
    eventually("keys are needed", || server.ask("", 1, json!({})).status == 401);
    server.ask(&site.run("keys create --tenant a"), 1, json!({})).ok();
    site.run("tenants remove a");
    drop(server);
    site.serve().ask("", 1, json!({})).error(401, "no key");
    assert_fails(
        &mut site.command("serve --config roundhouse.toml --listen 127.0.0.1:0 --no-auth"),
        "contradicts the store",
    );

    let without_admin_key = Server::over(&Fake::agreeable(), "", "");
    without_admin_key.post("/admin/tenants", json!({"name": "a"})).error(409, "set `admin_key` first");
}

#[test]
fn the_command_line_makes_the_same_tenants_and_says_who_did() {
    let site = Site::new("tenants.a = {}");
    site.run("tenants create b --cost-per-month 2.5 --tokens-per-day 5_000 --label centre=007 --set per_key.tokens_per_day=10");
    site.run("tenants update b --tokens-per-day none --set on_budget_end=warn --set end_users.x@y.z.tokens_per_day=1");
    let b = site.rows("tenants list").remove(1);
    let expected = json!({
        "cost_per_month": 2.5, "tokens_per_day": null, "labels": {"centre": "007"}, "per_key": {"tokens_per_day": 10},
        "on_budget_end": "warn", "end_users": {"x@y.z": {"tokens_per_day": 1}},
    });
    assert_eq!(merged(b.clone(), expected), b);
    assert_fails(&mut site.command("tenants update a --set weight=2"), "in the config file");
    assert_fails(&mut site.command("tenants update b --set wieght=2"), "did you mean `weight`?");
    assert_fails(&mut site.command("tenants update b --tokens-per-day 5M"), "must be a number");
    let lines = site.rows("audit --tenant b");
    assert!(lines.len() == 2 && lines[0]["actor"].as_str().unwrap().starts_with("command line"), "{lines:?}");
}

#[test]
fn a_stored_tenants_budget_of_money_gives_no_model_for_free_after_a_reload() {
    let site = Site::new("tenants.a = {}");
    site.run("tenants create b --cost-per-day 1");
    let (server, key) = (site.serve(), site.run("keys create --tenant b"));
    site.edit("price = { input = 0, output = 0 }", "");
    server.reload();
    server.ask(&key, 1, json!({"model": "other"})).error(403, "has no `price`");
    server.ask(&key, 1, json!({})).ok();
}
