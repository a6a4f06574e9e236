//! Draining, suspending and cancelling, and the audit log of it.

use std::io::BufReader;

use roundhouse_testkit::*;
use serde_json::{Value, json};

use crate::connections::read_until;
use crate::engines::{Fault, Kind};
use crate::fleet::{Fleet, backend};

fn admin(server: &mut Server, method: &str, path: &str) -> Value {
    let key = server.key.replace("admin");
    let reply = server.request(method, path, &[], "");
    server.key = key;
    reply.ok().json()
}

/// Each line's action, subject and result.
fn audited(server: &Server) -> Vec<String> {
    let text = std::fs::read_to_string(server.folder.path().join("audit")).unwrap();
    let lines = text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    lines
        .map(|line| ["action", "subject", "result"].map(|key| line[key].as_str().unwrap()).join(" "))
        .collect()
}

#[test]
fn a_drained_backend_and_a_suspended_tenant_get_no_requests_until_that_is_undone() {
    let fake = Fake::agreeable();
    let top = "admin_key = 'admin'\naudit_log = 'audit'\ntenants.a.keys = ['secret']";
    let mut server = Server::over(&fake, top, "");
    server.key = Some("secret");
    for (path, status, cause) in
        [("/admin/backends/old/drain", 503, "drained"), ("/admin/tenants/a/suspend", 403, "suspended")]
    {
        assert_eq!(server.post(path, json!({})).status, 401);
        assert_eq!(admin(&mut server, "POST", path)[cause], true);
        server.chat(json!({})).error(status, cause);
        admin(&mut server, "DELETE", path);
        server.chat(json!({})).ok();
    }
    assert_eq!(
        audited(&server),
        ["drain old done", "undrain old done", "suspend a done", "unsuspend a done"]
    );
}

#[test]
fn a_request_that_its_engine_never_answers_is_found_by_its_backend_and_cancelled() {
    let fake = Fake::llama_server(Script::Stall(vec![]));
    let mut server = Server::over(&fake, "audit_log = 'audit'", "");
    let mut stuck = BufReader::new(server.open(json!({})));
    eventually("it runs", || fake.open_jobs() == 1);
    assert_eq!(admin(&mut server, "GET", "/admin/running?backend=other")["data"], json!([]));
    assert_eq!(admin(&mut server, "DELETE", "/admin/running?backend=old")["data"][0]["backend"], "old");
    read_until(&mut stuck, "403");
    eventually("the engine's job has ended", || fake.open_jobs() == 0);

    let body = json!({"model": "m", "messages": says("Hi")}).to_string();
    let head = "POST /admin/backends/old/chat HTTP/1.1\r\nhost: localhost\r\n";
    let trial = server.send(&format!("{head}content-length: {}\r\n\r\n{body}", body.len()));
    eventually("it runs", || fake.open_jobs() == 1);
    drop(trial);
    eventually("the call is audited", || audited(&server).contains(&"try_backend old cancelled".into()));
}

#[test]
fn a_cancelled_request_leaves_the_list_and_frees_all_it_holds_although_its_client_does_not_read() {
    let fake = Fake::llama_server(Script::Endless("a".repeat(4096)));
    let mut server = Server::over(&fake, "", "");
    let _unread = server.open(json!({"stream": true}));
    let mut sent = 0.0;
    eventually("the socket's buffers are full", || {
        let before = std::mem::replace(&mut sent, server.metric("backend_tokens_total", "output"));
        sent > 0.0 && sent == before
    });
    assert_eq!(admin(&mut server, "DELETE", "/admin/running?model=m")["data"][0]["model"], "m");
    assert_eq!(admin(&mut server, "GET", "/admin/running")["data"], json!([]));
    eventually("it has ended as cancelled", || server.metric("errors_total", "cancelled") == 1.0);
    eventually("the engine's job has ended", || fake.open_jobs() == 0);
    assert_eq!(server.metric("backend_in_flight", ""), 0.0);
}

#[test]
fn open_requests_keep_their_slots_when_their_backends_entry_changes() {
    let fake = Fake::llama_server(Script::Stall(vec![token("a", 1, 1)]));
    let server = Server::over(&fake, "", "");
    let (first, file) = (server.open(json!({})), server.folder.path().join("roundhouse.toml"));
    eventually("it runs", || fake.open_jobs() == 1);
    let config = std::fs::read_to_string(&file).unwrap();
    std::fs::write(&file, config.replace("driver", "max_concurrent = 1\ndriver")).unwrap();
    eventually("it is reloaded", || server.log().contains("reloaded the config"));
    let _second = server.open(json!({}));
    eventually("the next one waits", || server.metric("backend_waiting", "") == 1.0);
    assert_eq!((server.metric("backend_in_flight", ""), fake.jobs().len()), (1.0, 1));
    drop(first);
    eventually("it gets the slot", || fake.jobs().len() == 2);
}

#[test]
fn an_engines_words_reach_the_caller_and_not_the_log() {
    let fleet = Fleet::new();
    let engine = fleet.engine(Kind::OpenAi);
    let server = fleet.serve(&[&backend("a", Kind::OpenAi, &engine, ""), "models.m.backends = ['a']"]);
    engine.fail(Some(Fault::Status(500, json!({"error": "failed on a private prompt"}).to_string())));
    server.chat(json!({})).error(502, "private prompt");
    let log = server.log();
    assert!(log.contains("answered 500") && !log.contains("private"), "{log}");
}
