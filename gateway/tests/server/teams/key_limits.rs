//! The budgets and models of keys and end users, and the aliases of models.

use super::*;
use crate::startup::assert_fails;

#[test]
fn a_key_has_a_budget_and_models_inside_its_tenants() {
    let site = Site::new(
        "tenants.a = { tokens_per_day = 200, keys = [{ key = 'key-a', tokens_per_day = 30 }] }\ntenants.b.models = ['m']",
    );
    let server = site.serve();
    for (settings, cause) in [
        (json!({"tenant": "a", "tokens_per_day": 201}), "above the tenant's"),
        (json!({"tenant": "b", "models": ["other"]}), "not among the tenant's models"),
        (json!({"tenant": "a", "cost_per_day": "1"}), "`cost_per_day` is wrong"),
    ] {
        server.with("admin", "POST", "/admin/keys", settings).error(400, cause);
    }
    let [id, key] = server.new_key(json!({"tenant": "a", "models": ["m"], "cost_per_month": 0.05}));
    assert_eq!(
        server.with(&key, "GET", "/v1/models", Value::Null).json()["data"].as_array().unwrap().len(),
        1
    );
    server.ask(&key, 1, json!({"model": "other"})).error(404, "that you may use: m");
    // Ten tokens of prompt cost 0.01, and twenty of output the rest.
    assert_eq!((server.rest(&key), server.rest("key-a")), (30, 30));
    server.ask(&key, 1, json!({})).error(429, "for this key (`cost_per_month`)");

    server
        .with(
            "admin",
            "PATCH",
            &format!("/admin/keys/{id}"),
            json!({"cost_per_month": null, "tokens_per_day": 100}),
        )
        .ok();
    assert_eq!(server.rest(&key), 70);
    site.run(&format!("keys update {id} --tokens-per-day 200"));
    assert_fails(&mut site.command(&format!("keys update {id} --tokens-per-day 201")), "above the tenant's");
    let mut rest = 0;
    eventually("the server has the change", || {
        rest = server.rest(&key);
        rest > 0
    });
    assert_eq!(rest, 70, "the tenant's budget still holds");
    assert_eq!(site.rows("keys list")[0]["models"], json!(["m"]));
}

#[test]
fn each_end_user_has_the_tenants_default_or_limits_of_their_own() {
    let site = Site::new(
        "[tenants.a]\nkeys = ['key-a', 'key-a2']\nper_end_user = { tokens_per_day = 25, models = ['m'] }
        end_users.vip = { tokens_per_day = 100, models = ['m', 'other'] }\nend_users.slow.requests_per_minute = 1",
    );
    let server = site.serve();
    let ask = |key, user: &str, model: &str| server.ask(key, 200, json!({"user": user, "model": model}));
    for (user, output) in [("ann", 15), ("bo", 15), ("vip", 90), ("slow", 15), ("", 200)] {
        assert_eq!(ask("key-a", user, "m").usage()[2], output, "{user}");
    }
    ask("key-a2", "ann", "m").error(429, "for this end user (`tokens_per_day`)");
    ask("key-a2", "slow", "m").error(429, "for this end user (`requests_per_minute`)");
    ask("key-a", "cy", "other").error(404, "that you may use: m");
    ask("key-a", "vip", "other").error(429, "for this end user");
}

#[test]
fn an_alias_is_its_model_in_access_limits_and_usage() {
    let site = Site::new(
        "tenants = { a = { keys = ['key-a'], models = ['m'] }, b = { keys = ['key-b'], models = ['other'] } }",
    );
    site.edit("[models.m]", "[models.m]\naliases = ['gpt-4o']");
    let server = site.serve();
    assert_eq!(server.ask("key-a", 1, json!({"model": "gpt-4o"})).ok().json()["model"], "m");
    server.with("key-a", "GET", "/v1/models/gpt-4o", Value::Null).ok();
    server.ask("key-b", 1, json!({"model": "gpt-4o"})).error(404, "that you may use: other");
    assert_eq!(server.list("/admin/usage?by=model")[0]["model"], "m");
}

#[test]
fn a_key_that_has_filled_its_tenants_queue_makes_room_and_takes_turns() {
    let site = Site::new("tenants.a = { keys = ['batch', 'colleague'], max_queued = 5 }");
    site.edit("driver = 'llamacpp'", "driver = 'llamacpp'\nmax_concurrent = 1");
    let server = site.serve();
    let running = server.stalled("batch", 1);
    let queued = || server.list("/admin/backends")[0]["queued"].as_u64().unwrap();
    let mut waiting = Vec::from_iter((1..=5).map(|count| {
        let stream = server.stream("batch", engine::body(1, Ending::Stalls));
        eventually("it waits", || queued() == count);
        stream
    }));
    server.ask("batch", 1, json!({})).error(429, "max_queued");
    let mut colleague = server.stream("colleague", engine::body(1, Ending::Stalls));
    assert_eq!(waiting.pop().unwrap().read(1), 0, "the newest of the batch has made room");
    drop(running);
    assert_eq!(waiting.remove(0).read(1), 1);
    // The rest of the batch would hold the slot for ever.
    assert_eq!((colleague.read(1), queued()), (1, 3));
}
