//! The ledger, and its reports.

use super::*;
use crate::startup::assert_fails;

const TENANTS: &str = "tenants.a.keys = [{ key = 'key-a', name = 'web' }]\ntenants.b.keys = ['key-b']";

#[test]
fn a_client_that_leaves_after_forty_tokens_has_one_cancelled_record() {
    let site = Site::new(TENANTS);
    let server = site.serve();
    drop(server.stalled("key-a", 40));
    eventually("it is written", || {
        site.rows("usage --requests").iter().any(|record| record["outcome"] == "cancelled")
    });
    assert_eq!((site.rows("usage --requests").len(), site.totals()), (1, [1, 10, 40]));
}

#[test]
fn a_record_has_all_but_the_text_and_a_callers_words_stay_text() {
    let site = Site::new(TENANTS);
    let (server, user) = (site.serve(), "=1+1,\"a\"\n\u{1b}[2J");
    let reply = server.ask("key-a", 3, json!({"user": user}));
    let mut record = server.admin("/admin/requests").json()["data"][0].take();
    let [time, first, all] = ["time", "first_token_ms", "duration_ms"]
        .map(|name| record.as_object_mut().unwrap().remove(name).unwrap());
    assert!(time.as_str().unwrap().ends_with('Z') && first.as_u64().unwrap() <= all.as_u64().unwrap());
    let expected = json!({
        "request_id": reply.header("x-request-id"), "tenant": "a", "key": "web", "end_user": user, "model": "m",
        "backend": "old", "prompt_tokens": 10, "cached_tokens": 0, "output_tokens": 3, "cost": 0.016, "outcome": "done",
        "backend_cost": 0.0, "status": 200, "error_code": null, "client_request_id": null,
    });
    assert_eq!(record, expected);
    assert!(site.run("usage --requests --csv").contains(",web,\"'=1+1,\"\"a\"\"\n"));
    let table = site.run("usage --requests");
    assert!(table.lines().count() == 2 && !table.contains('\u{1b}'), "{table}");
}

#[test]
fn usage_is_grouped_as_asked_and_a_tenant_sees_only_its_own() {
    let site = Site::new(TENANTS);
    let server = site.serve();
    for (key, model, output) in [("key-a", "m", 5), ("key-a", "other", 7), ("key-b", "m", 100)] {
        server.ask(key, output, json!({"model": model})).ok();
    }
    let table = "tenant  requests  prompt_tokens  cached_tokens  output_tokens  cost  refused  backend_cost\n\
                 a              2             20              0             12  0.02        0          0.00\n\
                 b              1             10              0            100  0.21        0          0.00";
    assert_eq!(server.admin("/admin/usage?format=table").text.trim_end(), table);
    assert_eq!(site.run("usage"), table);
    assert_eq!(site.run("usage --store sqlite://roundhouse.db --format TABLE"), table);
    assert_eq!(
        site.run("usage --by Model,key --tenant a --csv"),
        "model,key,key_name,requests,prompt_tokens,cached_tokens,output_tokens,cost,refused,backend_cost\nm,web,,1,10,0,5,0.02,0,0.00\nother,web,,1,10,0,7,0.00,0,0.00"
    );
    let day = site.rows("usage --by day").remove(0)["day"].as_str().unwrap().to_owned();
    for period in [format!("--from {day} --to {day}"), format!("--month {}", &day[..7])] {
        assert_eq!(site.run(&format!("usage {period}")), table);
    }
    assert!(site.rows("usage --month 2020-02").is_empty());

    let own = |query: &str| server.with("key-b", "GET", &format!("/v1/usage{query}"), Value::Null);
    let mut of_b = site.rows("usage --tenant b");
    of_b[0].as_object_mut().unwrap().remove("backend_cost");
    assert_eq!(own("").json()["data"], json!(of_b));
    own("?tenant=a").error(403, "only its own");
    server.get("/v1/usage").error(401, "no key");
    for (query, cause) in [
        ("?by=user", "tenant, key, model, day"),
        ("?from=2026-02-30", "not a date"),
        ("?from=2026-02-02&to=2026-02-01", "from 2026-02-02 on"),
        ("?from=0001-01-01&to=9999-12-29", "3660 days"),
        ("?month=2026-01&to=2026-01-02", "cannot go with"),
        ("?group=day", "unknown field `group`"),
        ("?format=xml", "json, csv or table"),
    ] {
        own(query).error(400, cause);
    }
    assert_fails(&mut site.command("usage --month May"), "such as 2026-01");
}
