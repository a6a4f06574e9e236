//! Every route, by every role, for one's own things and for another's.

use std::collections::BTreeSet;

use jsonwebtoken::Algorithm;

use super::oidc::{Issuer, Signer};
use super::*;

/// For each call, the status that each of these gets. The things of the table are those of `ann`, a member of the
/// tenant `a`. Her colleague and the admin of `b` try for what is not theirs.
const CALLERS: [&str; 8] = ["nobody", "key", "guest", "ann", "colleague", "other admin", "admin", "operator"];

/// The route, as the server's table spells it; its path and body here; and the statuses.
#[rustfmt::skip]
const ADMIN: &[(&str, &str, &str, [u16; 8])] = &[
    ("GET me",                   "me",                        "",                                 [401, 401, 200, 200, 200, 200, 200, 200]),
    ("DELETE session",           "session",                   "",                                 [401, 401, 200, 200, 200, 200, 200, 200]),
    ("GET access",               "access?tenant=a",           "",                                 [401, 401, 403, 200, 200, 403, 200, 200]),
    ("GET expiry",               "expiry?expires=1d",         "",                                 [401, 401, 403, 200, 200, 200, 200, 200]),
    ("GET keys",                 "keys?tenant=a",             "",                                 [401, 401, 403, 200, 200, 403, 200, 200]),
    ("POST keys",                "keys",                      r#"{"tenant":"a"}"#,                [401, 401, 403, 201, 201, 403, 201, 201]),
    ("POST keys",                "keys",                      r#"{"tenant":"a","owner":"ann"}"#,  [401, 401, 403, 403, 403, 403, 201, 201]),
    ("PATCH keys/*",             "keys/KEY",                  r#"{"name":"x"}"#,                  [401, 401, 403, 403, 403, 404, 200, 200]),
    ("DELETE keys/*",            "keys/KEY",                  "",                                 [401, 401, 403, 200, 404, 404, 200, 200]),
    ("DELETE keys",              "keys?tenant=a&owner=gone",  "",                                 [401, 401, 403, 403, 403, 403, 200, 200]),
    ("GET usage",                "usage?tenant=a&by=key",     "",                                 [401, 401, 403, 200, 200, 403, 200, 200]),
    ("GET requests",             "requests?tenant=a",         "",                                 [401, 401, 403, 200, 200, 403, 200, 200]),
    ("GET requests/*",           "requests/REQUEST",          "",                                 [401, 401, 403, 200, 404, 404, 200, 200]),
    ("GET requests/*",           "requests/her-own-id",       "",                                 [401, 401, 403, 200, 404, 404, 200, 200]),
    ("GET audit",                "audit?tenant=a",            "",                                 [401, 401, 403, 403, 403, 403, 200, 200]),
    ("GET tenants",              "tenants",                   "",                                 [401, 401, 403, 403, 403, 200, 200, 200]),
    ("GET tenants/*",            "tenants/a",                 "",                                 [401, 401, 403, 403, 403, 403, 200, 200]),
    ("POST tenants",             "tenants",                   r#"{"name":"c"}"#,                  [401, 401, 403, 403, 403, 403, 403, 201]),
    ("PATCH tenants/*",          "tenants/a",                 r#"{"weight":2}"#,                  [401, 401, 403, 403, 403, 403, 403, 200]),
    ("POST tenants/*/suspend",   "tenants/a/suspend",         "",                                 [401, 401, 403, 403, 403, 403, 403, 200]),
    ("DELETE tenants/*/suspend", "tenants/a/suspend",         "",                                 [401, 401, 403, 403, 403, 403, 403, 200]),
    ("GET metrics",              "metrics",                   "",                                 [401, 401, 403, 403, 403, 403, 403, 200]),
    ("GET models",               "models",                    "",                                 [401, 401, 403, 403, 403, 403, 403, 200]),
    ("GET backends",             "backends",                  "",                                 [401, 401, 403, 403, 403, 403, 403, 200]),
    ("POST backends/*/drain",    "backends/old/drain",        "",                                 [401, 401, 403, 403, 403, 403, 403, 200]),
    ("DELETE backends/*/drain",  "backends/old/drain",        "",                                 [401, 401, 403, 403, 403, 403, 403, 200]),
    ("POST backends/*/chat",     "backends/old/chat",         CHAT,                               [401, 401, 403, 403, 403, 403, 403, 200]),
    ("GET running",              "running?tenant=a",          "",                                 [401, 401, 403, 403, 403, 403, 403, 200]),
    ("DELETE running",           "running?tenant=a",          "",                                 [401, 401, 403, 403, 403, 403, 403, 200]),
    ("DELETE running/*",         "running/REQUEST",           "",                                 [401, 401, 403, 403, 403, 403, 403, 404]),
    ("DELETE tenants/*",         "tenants/a",                 "",                                 [401, 401, 403, 403, 403, 403, 403, 200]),
];
const CHAT: &str = r#"{"model":"m","messages":[{"role":"user","content":"Hi"}],"max_tokens":1}"#;

/// The other routes, by what opens them.
const PUBLIC: &str = "/health /health/ready /health/live /ping /ui/ways-in /ui/sign-in /ui/callback";
const FOR_THE_ADMIN_KEY: &str = "/metrics";
const FOR_A_TENANT: &str = "/v1/chat/completions /v1/completions /v1/responses /v1/embeddings /v1/rerank /v2/rerank \
    /v1/messages /v1/messages/count_tokens /tokenize /detokenize /invocations /generate /generate_stream /chat_tokenize \
    /api/chat /api/generate /api/embed /api/embeddings /api/show /v1/models /v1/models/ /info /api/tags /api/ps \
    /api/version /v1/usage";
/// Strings in those files that start like a path, and are only parts of one.
const PARTS: &str = "/admin/ /v1 /v1/v1/ /v1{path} /models/";

struct Company {
    _site: Site,
    server: Server,
    issuer: Issuer,
    signer: Signer,
}

impl Company {
    fn start() -> Self {
        let signer = Signer::new("k", Algorithm::ES256);
        let issuer = Issuer::start(json!([signer.public()]));
        let site = Site::new(&format!(
            "oidc = {{ issuer = '{}', audience = 'llm', client_id = 'ui', tenant_claim = 'groups', operator_role = 'ops' }}
            tenants.b.keys = ['key-b']",
            issuer.url
        ));
        let server = site.serve();
        let a =
            json!({"name": "a", "per_key": {"tokens_per_day": 500}, "per_member": {"tokens_per_day": 1000}});
        assert_eq!(server.with("admin", "POST", "/admin/tenants", a).status, 201);
        Self { _site: site, server, issuer, signer }
    }

    fn token(&self, person: &str, groups: &[&str]) -> String {
        let claims = json!({"sub": format!("id of {person}"), "email": format!("{person}@example.com"), "groups": groups});
        self.issuer.token(&self.signer, claims)
    }

    /// Returns the key's id and its secret.
    fn own_key(&self, token: &str, settings: Value) -> [String; 2] {
        let made = self.server.with(token, "POST", "/admin/keys", settings);
        ["id", "key"].map(|field| made.json()[field].as_str().expect(&made.text).to_owned())
    }

    fn credentials(&self, key: &str) -> [String; 8] {
        CALLERS.map(|caller| match caller {
            "nobody" => String::new(),
            "key" => key.into(),
            "guest" => self.token(caller, &["staff"]),
            "ann" | "colleague" => self.token(caller, &["a"]),
            "other admin" => self.token(caller, &["b:admin"]),
            "admin" => self.token(caller, &["a:admin"]),
            _ => self.token(caller, &["ops"]),
        })
    }
}

/// The string literals of each line of a source file that is no comment.
fn literals(source: &'static str) -> impl Iterator<Item = Vec<&'static str>> {
    let code = source.lines().filter(|line| !line.trim_start().starts_with("//"));
    code.map(|line| line.split('"').skip(1).step_by(2).collect())
}

#[test]
fn no_route_is_missing_from_the_tables() {
    let source = include_str!("../../../server/src/admin/routes.rs");
    let table = source.split_once("const ROUTES").unwrap().1.split_once("];").unwrap().0;
    let served = literals(table).filter(|words| !words.is_empty()).map(|words| words[..2].join(" "));
    assert_eq!(BTreeSet::from_iter(served), ADMIN.iter().map(|row| row.0.to_owned()).collect());

    let sources =
        [include_str!("../../../server/src/routes.rs"), include_str!("../../../protocols/src/routes.rs")];
    let served = sources.into_iter().flat_map(literals).flatten().filter(|text| text.starts_with('/'));
    let listed = [PUBLIC, FOR_THE_ADMIN_KEY, FOR_A_TENANT, PARTS].into_iter().flat_map(str::split_whitespace);
    assert_eq!(BTreeSet::from_iter(served), listed.collect());
}

#[test]
fn each_admin_route_answers_each_role_as_the_table_says() {
    let company = Company::start();
    let server = &company.server;
    let [id, key] = company.own_key(&company.token("ann", &["a"]), json!({}));
    let body = engine::body(3, Ending::Stops).to_string();
    let reply = server
        .request("POST", "/v1/completions", &[("x-api-key", &key), ("x-request-id", "her-own-id")], body)
        .ok();
    let request = reply.header("x-request-id").unwrap();
    let [_, unrevoked] = company.own_key(&company.token("ann", &["a"]), json!({}));
    let credentials = company.credentials(&unrevoked);
    for (route, path, body, statuses) in ADMIN {
        let path = format!("/admin/{}", path.replace("KEY", &id).replace("REQUEST", request));
        for ((caller, credential), status) in CALLERS.iter().zip(&credentials).zip(statuses) {
            let method = route.split(' ').next().unwrap();
            let reply =
                server.request(method, &path, &[("authorization", &format!("Bearer {credential}"))], *body);
            assert_eq!(reply.status, *status, "{caller}: {method} {path}: {}", reply.text);
            let shows_her_things = reply.text.contains(&id) || reply.text.contains("ann@");
            if ["nobody", "key", "guest", "colleague", "other admin"].contains(caller) {
                assert!(!shows_her_things, "{caller}: {method} {path}: {}", reply.text);
            } else if *status == 200
                && ["GET keys", "GET usage", "GET requests", "GET requests/*", "GET audit"].contains(route)
            {
                assert!(shows_her_things, "{caller}: {method} {path}: {}", reply.text);
            }
            assert!(*caller == "operator" || !reply.text.contains("backend_cost"), "{caller}: {path}");
        }
    }
}

#[test]
fn each_other_route_is_open_only_to_those_whom_the_table_names() {
    let company = Company::start();
    let credentials = company.credentials("key-b");
    let callers = CALLERS.into_iter().zip(credentials).chain([("admin key", "admin".to_owned())]);
    for (caller, credential) in callers {
        let is_in_a_tenant = !["nobody", "guest", "operator", "admin key"].contains(&caller);
        for (paths, is_open) in
            [(PUBLIC, true), (FOR_THE_ADMIN_KEY, caller == "admin key"), (FOR_A_TENANT, is_in_a_tenant)]
        {
            for path in paths.split_whitespace().chain((paths == FOR_A_TENANT).then_some("/")) {
                let status = company.server.with(&credential, "POST", path, json!({})).status;
                assert_eq!(![401, 403].contains(&status), is_open, "{caller}: {path}: {status}");
            }
        }
    }
}

#[test]
fn a_member_has_one_budget_over_all_keys_and_sees_no_colleagues_usage_through_any() {
    let company = Company::start();
    let server = &company.server;
    let [ann, bo] = ["ann", "bo"].map(|person| company.token(person, &["a"]));
    server.with(&ann, "POST", "/admin/keys", json!({"tokens_per_day": 501})).error(400, "`per_key`");
    let [[_, small], [_, first], [_, second]] = [json!({"tokens_per_day": 100}), json!({}), json!({})]
        .map(|settings| company.own_key(&ann, settings));
    assert_eq!([&small, &first, &second, &ann].map(|key| server.rest(key)), [100, 500, 400, 0]);
    server.ask(&second, 1, json!({})).error(429, "for this key's owner");
    let [_, of_bo] = company.own_key(&bo, json!({}));
    server.ask(&of_bo, 5, json!({})).ok();

    let left = |token: &str| {
        server.with(token, "GET", "/admin/access", Value::Null).json()["budgets"][0]["left"].take()
    };
    assert_eq!([left(&ann), left(&bo)], [0.0, 985.0]);
    let [_, of_team] = server.new_key(json!({"tenant": "a"}));
    let seen_by_team = server.with(&of_team, "GET", "/v1/usage?by=owner,key", Value::Null).ok();
    assert!(seen_by_team.json()["data"].as_array().unwrap().len() == 1 && !seen_by_team.text.contains('@'));
    for credential in [&of_bo, &bo] {
        let rows = server.with(credential, "GET", "/v1/usage?by=owner", Value::Null).json()["data"].take();
        assert_eq!(
            (rows.as_array().unwrap().len(), &rows[0]["owner"], &rows[0]["output_tokens"]),
            (1, &json!("bo@example.com"), &json!(5))
        );
    }
    // A member's budget is not the team's.
    assert_eq!(server.admin("/admin/tenants/a").json()["refusal"], Value::Null);
}

#[test]
fn somebody_in_several_tenants_names_one_and_loses_all_keys_together() {
    let company = Company::start();
    let server = &company.server;
    let ann = company.token("ann", &["a", "b", "b:admin"]);
    let tenants = server.with(&ann, "GET", "/admin/me", Value::Null).json()["tenants"].take();
    assert_eq!(tenants, json!([{"name": "a", "role": "member"}, {"name": "b", "role": "admin"}]));
    server.with(&ann, "POST", "/admin/keys", json!({})).error(400, "which of your tenants you mean: a, b");
    server.with(&ann, "GET", "/admin/audit?tenant=a", Value::Null).error(403, "that tenant's admins");
    let keys = ["a", "a", "b"].map(|tenant| company.own_key(&ann, json!({"tenant": tenant, "owner": "me"})));
    let [_, of_the_team] = company.own_key(&ann, json!({"tenant": "b"}));

    let revoke = |by: &str| {
        server.with(by, "DELETE", "/admin/keys?owner=Ann@Example.com", Value::Null).ok().json()["data"].take()
    };
    assert_eq!(revoke(&company.token("lead", &["b:admin"])).as_array().unwrap().len(), 1);
    server.ask(&keys[0][1], 1, json!({})).ok();
    assert_eq!(revoke("admin").as_array().unwrap().len(), 2);
    for [_, key] in keys {
        server.ask(&key, 1, json!({})).error(401, "revoked");
    }
    server.ask(&of_the_team, 1, json!({})).ok();
    let lines = server.list("/admin/audit?action=revoke_keys");
    assert_eq!([&lines[0]["actor"], &lines[1]["actor"]], ["admin_key", "lead@example.com (id of lead)"]);
}

#[test]
fn a_members_keys_and_changes_are_bounded() {
    let company = Company::start();
    let ann = company.token("ann", &["a"]);
    let mut statuses =
        Vec::from_iter((0..130).map(|_| company.server.with(&ann, "POST", "/admin/keys", json!({})).status));
    assert_eq!(statuses.iter().filter(|status| **status == 201).count(), 50);
    statuses.sort();
    statuses.dedup();
    assert_eq!(statuses, [201, 409, 429]);
}
