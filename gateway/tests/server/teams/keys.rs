//! Who a caller is.

use super::*;
use crate::startup::assert_fails;

const TENANTS: &str = "tenants.a = { keys = ['key-a'], default_model = 'other' }\ntenants.b = {}";

#[test]
fn a_key_from_the_command_line_works_at_once_and_is_stored_only_as_a_digest() {
    let site = Site::new(TENANTS);
    let server = site.serve();
    let key = site.run("keys create --tenant b --name nightly --expires 30d --requests-per-minute 5");
    assert_eq!(server.ask(&key, 1, json!({})).ok().header("x-ratelimit-limit-requests"), Some("5"));
    server.request("GET", "/v1/models", &[("x-api-key", &key)], "").ok();

    let listed = site.rows("keys list --tenant b").remove(0);
    assert!(
        listed["name"] == "nightly" && listed["expires"].as_str() > listed["created"].as_str(),
        "{listed}"
    );
    let used = server.admin("/admin/usage?by=key").json();
    assert_eq!([&used["data"][0]["key"], &used["data"][0]["key_name"]], [&listed["id"], &listed["name"]]);
    let mut kept = [site.run("keys list"), server.log()].concat();
    for file in std::fs::read_dir(&site.folder).unwrap() {
        kept += &String::from_utf8_lossy(&std::fs::read(file.unwrap().path()).unwrap_or_default());
    }
    assert!(kept.contains("nightly") && !kept.contains(&key[3..]));

    assert_fails(&mut site.command("keys create --tenant c"), "no tenant `c`");
    assert_fails(&mut site.command("keys create --tenant a --expires soon"), "such as 90d");
    assert_fails(&mut site.command("keys revoke key_0"), "no stored key");
    assert_fails(&mut site.command("keys list --store sqlite://typo.db"), "does not exist");
    assert_fails(&mut site.command("keys list --config none.toml"), "cannot read none.toml");
}

#[test]
fn a_key_in_constant_use_on_one_replica_is_revoked_on_another() {
    revocation_reaches_every_replica(&Site::new(TENANTS));
}

pub(super) fn revocation_reaches_every_replica(site: &Site) {
    let (one, other) = (site.serve(), site.serve());
    for by_command in [false, true] {
        let made = one.with("admin", "POST", "/admin/keys", json!({"tenant": "a", "name": "app"}));
        assert_eq!((made.status, made.header("cache-control")), (201, Some("no-store")));
        let [id, key] = ["id", "key"].map(|field| made.json()[field].as_str().unwrap().to_owned());
        other.ask(&key, 1, json!({})).ok();
        if by_command {
            site.run(&format!("keys revoke {id}"));
        } else {
            assert!(
                one.with("admin", "DELETE", &format!("/admin/keys/{id}"), Value::Null).json()["revoked"]
                    .is_string()
            );
            one.ask(&key, 1, json!({})).error(401, "revoked");
        }
        eventually("the other replica refuses it", || other.ask(&key, 1, json!({})).status != 200);
        other.ask(&key, 1, json!({})).error(401, "revoked");
    }
}

#[test]
fn the_admin_api_takes_only_the_admin_key_and_no_foreign_origin() {
    let site = Site::new(&format!("cors_origins = ['*']\nanonymous_tenant = 'b'\n{TENANTS}"));
    let server = site.serve();
    for (method, path) in [
        ("GET", "/admin/keys"),
        ("POST", "/admin/keys"),
        ("DELETE", "/admin/keys/key_0"),
        ("GET", "/admin/usage"),
        ("GET", "/admin/requests"),
        ("GET", "/admin/new"),
    ] {
        for key in ["", "key-a"] {
            server.with(key, method, path, json!({"tenant": "a"})).error(401, "admin key");
        }
        server
            .request(method, path, &[("x-api-key", "admin"), ("origin", "https://app.example")], "{}")
            .error(403, "origin");
    }
    for (body, cause) in [
        (json!({}), "`tenant`"),
        (json!({"tenant": "c"}), "must name a tenant"),
        (json!({"tenant": "a", "expiry": "1d"}), "unknown field `expiry`"),
        (json!({"tenant": "a", "name": "a\nb"}), "one line"),
        (json!({"tenant": "a", "max_concurrent": 0}), "nonzero"),
    ] {
        server.with("admin", "POST", "/admin/keys", body).error(400, cause);
    }
    server.admin("/admin/keys/key_0").error(405, "DELETE");
    assert_eq!(server.admin("/admin/keys").json()["data"], json!([]));
}

#[test]
fn without_an_admin_key_the_admin_api_is_only_on_a_local_server_without_tenants() {
    let fake = Fake::agreeable();
    let local = Server::over(&fake, "", "");
    local.complete(json!({})).ok();
    assert_eq!(local.get("/admin/usage").json()["data"][0]["tenant"], "anonymous");
    local.request("GET", "/admin/usage", &[("origin", "https://app.example")], "").error(403, "origin");

    let keyed = Server::over(&fake, "tenants.a.keys = ['key-a']", "");
    keyed.get("/admin/usage").error(401, "no key");
    keyed.with("key-a", "GET", "/admin/usage", Value::Null).error(404, "no route");
}

#[test]
fn callers_without_a_key_are_metered_as_the_anonymous_tenant_and_a_wrong_key_is_not() {
    let site =
        Site::new("anonymous_tenant = 'old'\ntenants.old.tokens_per_day = 30\ntenants.a.keys = ['key-a']");
    let server = site.serve();
    server.ask("key-b", 1, json!({})).error(401, "not accepted");
    server.request("GET", "/v1/models", &[("authorization", "key-a")], "").error(401, "not accepted");
    server.request("GET", "/v1/usage", &[], "").error(401, "no key");
    server
        .request("POST", "/v1/completions", &[("origin", "https://app.example")], "{}")
        .error(403, "without a key");
    assert_eq!((server.rest(""), server.rest("")), (30, 0));
    server.ask("key-a", 1, json!({})).ok();
}

#[test]
fn a_request_that_names_no_model_gets_its_tenants_default() {
    let site = Site::new(&format!("{TENANTS}\nanonymous_tenant = 'b'"));
    let server = site.serve();
    assert_eq!(server.ask("key-a", 1, json!({"model": null})).json()["model"], "other");
    assert_eq!(server.ask("key-a", 1, json!({})).json()["model"], "m");
    assert_eq!(server.ask("", 1, json!({"model": null})).error(400, "is required")["param"], "model");
}

#[test]
fn a_fallback_is_no_way_to_a_model_that_the_tenant_may_not_use() {
    let small = Fake::llama_server(Script::Status(503, "{}".into()));
    let answer = json!({"choices": [{"delta": {"content": "ok"}, "finish_reason": "stop"}]});
    let large = Fake::llama_server(Script::Status(200, format!("data: {answer}\n\ndata: [DONE]\n\n")));
    let top = format!(
        "tenants.a = {{ keys = ['key-a'], models = ['m'] }}\ntenants.b.keys = ['key-b']
        [models.large]\nbackends = ['large']\ntokenizer = 'tiny'\n{}",
        large.backend("large")
    );
    let server = Server::over(&small, &top, "fallbacks = ['large']");
    let chat =
        |key| server.with(key, "POST", "/v1/chat/completions", json!({"model": "m", "messages": says("Hi")}));
    assert_eq!((chat("key-a").status, large.jobs().len()), (503, 0));
    assert_eq!(chat("key-b").ok().header("x-roundhouse-backend"), Some("large"));
}

#[test]
fn no_secret_reaches_a_reply_a_metric_a_log_or_the_ledger() {
    let fake = Fake::llama_server(Script::Status(
        401,
        json!({"error": {"message": "canary-engine is wrong"}}).to_string(),
    ));
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let hangs_up = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || listener.incoming().for_each(drop));
    let config = format!(
        "admin_key = 'admin'\ntenants.a.keys = ['canary-client']\n{}\napi_key = 'canary-engine'
        [backends.gone]\ndriver = 'llamacpp'\nurl = '{hangs_up}/canary-path'\napi_key = 'canary-gone'
        [models.m]\nbackends = ['old']\ntokenizer = 'tiny'\n[models.gone]\nbackends = ['gone']\ntokenizer = 'tiny'",
        fake.backend("old")
    );
    let server = Server::with_config(&Model::random(), &config);
    let mut seen = String::new();
    for (key, model) in
        [("canary-wrong", "m"), ("rh-canary", "m"), ("canary-client", "m"), ("canary-client", "gone")]
    {
        let reply = server.ask(key, 1, json!({"model": model, "prompt": "canary-prompt"}));
        assert!(reply.status > 400);
        seen += &format!("{reply:?}");
    }
    seen.extend(
        ["/metrics", "/admin/requests", "/admin/usage?by=key"].map(|path| server.admin(path).ok().text),
    );
    seen += &server.log();

    let postgres = hangs_up.replace("http://", "store = 'postgres://me:canary@") + "'\nadmin_key";
    let redis = hangs_up.replace("http://", "limits = 'redis://:canary@") + "'\nadmin_key";
    for (from, to) in [("http://", "http://me:canary@"), ("admin_key", &postgres), ("admin_key", &redis)] {
        std::fs::write(server.folder.path().join("other.toml"), config.replace(from, to)).unwrap();
        let arguments = ["serve", "--config", "other.toml", "--listen", "127.0.0.1:0", "--log", "debug"];
        let output = roundhouse(&server.folder).args(arguments).output().unwrap();
        assert!(!output.status.success());
        seen += &String::from_utf8(output.stderr).unwrap();
    }
    assert!(!seen.contains("canary"), "{seen}");
}

#[test]
fn a_stored_key_shares_cached_prefixes_with_its_own_tenant_alone() {
    let server = Server::native(
        &Model::random(),
        "admin_key = 'admin'\ntenants.a.keys = ['key-a']\ntenants.b = {}",
        "",
    );
    let cached = |key: &str| server.ask(key, 0, json!({"prompt": vec![1; 600], "max_tokens": 1})).usage()[1];
    assert_eq!(cached("key-a"), 0);
    for (tenant, tokens) in [("b", 0), ("a", 592)] {
        let made = server.with("admin", "POST", "/admin/keys", json!({"tenant": tenant})).json();
        assert_eq!(cached(made["key"].as_str().unwrap()), tokens);
    }
}
