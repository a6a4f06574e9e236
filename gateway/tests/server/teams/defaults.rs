//! What a tenant cannot do to the others, or get for nothing, although no limit has been set for it.

use std::io::{Read, Write};
use std::sync::mpsc;

use super::*;
use crate::operating::changes::Successor;
use crate::startup::assert_fails;

const TENANTS: &str = "tenants = { a.keys = ['key-a'], b.keys = ['key-b'] }";

/// Sends the head of an upload, which asks the gateway to say when it wants the body.
fn begin_upload(server: &Server, key: &str, bytes: usize) -> TcpStream {
    server.send(&format!(
        "POST /v1/completions HTTP/1.1\r\nhost: x\r\nx-api-key: {key}\r\nexpect: 100-continue\r\n\
         content-length: {bytes}\r\n\r\n"
    ))
}

fn assert_is_wanted(upload: &mut TcpStream) {
    let mut status = [0; 12];
    upload.read_exact(&mut status).unwrap();
    assert_eq!(&status, b"HTTP/1.1 100");
}

#[test]
fn a_tenants_unfinished_uploads_take_bounded_room_and_delay_no_other_tenant() {
    const LARGEST: usize = 16 << 20;
    let server = Site::new(TENANTS).serve();
    let mut taken = [(); 4].map(|()| begin_upload(&server, "key-a", LARGEST));
    taken.iter_mut().for_each(assert_is_wanted);
    let mut waiting = begin_upload(&server, "key-a", LARGEST);

    server.ask("key-b", 1, json!({})).ok();
    assert_is_wanted(&mut begin_upload(&server, "key-b", LARGEST));
    waiting.set_nonblocking(true).unwrap();
    assert_eq!(waiting.read(&mut [0]).unwrap_err().kind(), std::io::ErrorKind::WouldBlock);
    waiting.set_nonblocking(false).unwrap();
    drop(taken);
    assert_is_wanted(&mut waiting);
}

#[test]
fn a_prompt_that_an_engine_has_is_charged_although_its_caller_leaves() {
    let site = Site::new("tenants.a = { keys = ['key-a'], tokens_per_day = 100 }");
    site.edit("driver =", "max_concurrent = 1\ndriver =");
    let server = site.serve();
    let reading = server.stream("key-a", engine::body(0, Ending::Stalls));
    eventually("the engine has the first", || server.gauge("backend_in_flight") == 1.0);
    let waiting = server.stream("key-a", engine::body(0, Ending::Stalls));
    eventually("the second waits", || server.gauge("backend_waiting") == 1.0);
    drop(waiting);
    eventually("the second has left", || server.gauge("backend_waiting") == 0.0);
    drop(reading);
    eventually("both are recorded", || site.totals() == [2, engine::PROMPT_TOKENS, 0]);
    assert_eq!(server.rest("key-a"), 100 - engine::PROMPT_TOKENS);
}

#[test]
fn a_client_that_never_reads_loses_its_slot_although_the_sockets_buffer_has_room() {
    let (hung_up, engine_is_free) = mpsc::channel();
    // Far more than a client's buffer holds, and far less than the gateway's own. Then it goes on slowly.
    const LONG_TOKENS: usize = 400;
    let url = Fake::listen(move |head, _, socket| {
        socket.write_all(b"HTTP/1.1 200 OK\r\nconnection: close\r\n\r\n")?;
        if head.starts_with("GET") {
            let facts =
                json!({"default_generation_settings": {"n_ctx": 4096}, "data": [{"meta": {"n_vocab": 270}}]});
            return socket.write_all(facts.to_string().as_bytes());
        }
        for total in 1..=LONG_TOKENS {
            socket.write_all(&token(&"x".repeat(1000), 1, total))?;
        }
        let is_cut = (1..=200).any(|more| {
            std::thread::sleep(std::time::Duration::from_millis(100));
            socket.write_all(&token("x", 1, LONG_TOKENS + more)).is_err()
        });
        hung_up.send(is_cut).unwrap();
        Ok(())
    });
    let config = format!(
        "write_timeout_seconds = 1\nbackends.old = {{ driver = 'llamacpp', url = '{url}' }}
        models.m = {{ backends = ['old'], tokenizer = 'tiny' }}"
    );
    let server = Server::with_config(&Model::random(), &config);
    let _client = server.open(json!({"stream": true, "max_tokens": 1000}));
    assert!(engine_is_free.recv().unwrap());
}

#[test]
fn a_key_that_could_be_guessed_is_refused_where_other_machines_can_try_it() {
    const STRONG: &str = "5f1c9a7e03b8d246";
    let site = Site::new(&format!("tenants.a.keys = ['{STRONG}']"));
    let serve = || site.command("serve --config roundhouse.toml --listen 0.0.0.0:0");
    assert_fails(&mut serve(), "`admin_key` could be guessed");
    site.edit("admin_key = 'admin'", &format!("admin_key = 'admin-{STRONG}'"));
    site.edit(&format!("['{STRONG}']"), "['xxxxxxxxxxxxxxxxxxxx']");
    assert_fails(&mut serve(), "a key of the tenant `a` could be guessed");
    // Anybody may call as the anonymous tenant, so its keys are only placeholders.
    site.edit("admin_key", "anonymous_tenant = 'a'\nlisten = '0.0.0.0:0'\nadmin_key");
    site.run("check --config roundhouse.toml --offline");
}

#[test]
fn each_key_of_a_list_opens_the_admin_api_until_it_is_taken_out() {
    let site = Site::new(TENANTS);
    site.edit("admin_key = 'admin'", "admin_key = ['admin', 'earlier']");
    let server = site.serve();
    server.with("earlier", "GET", "/admin/tenants", Value::Null).ok();
    site.edit("['admin', 'earlier']", "['admin']");
    server.reload();
    server.with("earlier", "GET", "/admin/tenants", Value::Null).error(401, "admin key");
}

#[test]
fn a_config_is_not_reloaded_while_its_writer_has_it_open() {
    let site = Site::new("audit_log = 'audit.jsonl'");
    let path = site.folder.path().join("roundhouse.toml");
    let first_part = std::fs::read_to_string(&path).unwrap() + "\n[tenants.a]\nkeys = ['key-a']\n";
    std::fs::write(&path, format!("{first_part}tokens_per_day = 100\n")).unwrap();
    let server = Server::spawn(site.command("serve --config roundhouse.toml"), tempfile::tempdir().unwrap());

    let mut file = std::fs::File::create(&path).unwrap();
    file.write_all(first_part.as_bytes()).unwrap();
    // Longer than a closed file takes to be reloaded.
    std::thread::sleep(std::time::Duration::from_secs(3));
    file.write_all(b"tokens_per_day = 200\n").unwrap();
    drop(file);
    eventually("it is reloaded", || server.log().contains("action=\"reload\""));
    let audited: Value =
        serde_json::from_slice(&std::fs::read(path.with_file_name("audit.jsonl")).unwrap()).unwrap();
    assert_eq!(audited["subject"], "changed tenants.a.tokens_per_day");
}

#[test]
fn a_schema_is_refused_by_the_cost_of_all_its_patterns_before_any_is_compiled() {
    let server = Site::new(TENANTS).serve();
    let property = |index| (format!("p{index}"), json!({"pattern": format!(r"^\p{{L}}{{1,100}}x{index}$")}));
    let schema = json!({"properties": Value::from_iter((0..300).map(property))});
    let format = json!({"type": "json_schema", "json_schema": {"name": "s", "schema": schema}});
    let body = json!({"model": "m", "messages": says("hi"), "response_format": format});
    server.with("key-a", "POST", "/v1/chat/completions", body).error(400, "limit of 64 MiB");
}

#[test]
fn a_tenants_large_open_requests_hold_bounded_memory() {
    let site = Site::new(&format!("max_tenant_bytes = 1_500_000\n{TENANTS}"));
    let server = site.serve();
    let schema = json!({"type": "string", "pattern": r"^\p{L}{50}$"});
    let format =
        json!({"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}});
    let large = merged(engine::body(1, Ending::Stalls), format);
    let mut first = server.stream("key-a", large.clone());
    eventually("the engine has it", || server.gauge("backend_in_flight") == 1.0);
    server.with("key-a", "POST", "/v1/completions", large.clone()).error(429, "`max_tenant_bytes`");
    assert_eq!(server.admin("/admin/usage").json()["data"][0]["refused"], 1);
    server.ask("key-a", 1, json!({})).ok();
    assert_eq!(server.stream("key-b", large).read(1), 1);
    assert_eq!(first.read(1), 1);
}

#[test]
fn an_engine_without_cache_salts_shows_no_tenant_what_another_has_sent() {
    let (report, uses_cache) = mpsc::channel();
    let url = Fake::listen(move |head, body, socket| {
        socket.write_all(b"HTTP/1.1 200 OK\r\nconnection: close\r\n\r\n")?;
        if head.starts_with("GET") {
            let facts =
                json!({"default_generation_settings": {"n_ctx": 4096}, "data": [{"meta": {"n_vocab": 270}}]});
            return socket.write_all(facts.to_string().as_bytes());
        }
        report.send(serde_json::from_slice::<Value>(body)?["cache_prompt"] == true).unwrap();
        write!(socket, "data: {}\n\n", json!({"tokens": [], "prompt_progress": {"cache": 99}}))?;
        socket.write_all(&[token("x", 1, 1), finished("eos", 1)].concat())
    });
    let site = Site::new(TENANTS);
    site.edit(&site.engine.url, &url);
    let server = site.serve();
    for (key, cached) in [("key-a", 0), ("key-a", 99), ("key-b", 0), ("key-a", 99)] {
        let reply = server.ask(key, 1, json!({"prompt": vec![9; 100]})).ok();
        assert_eq!((reply.usage()[1], uses_cache.recv().unwrap()), (cached, cached > 0), "{key}");
    }
}

#[test]
fn the_two_processes_of_an_upgrade_spend_one_budget() {
    let site = Site::new("tenants.a = { keys = ['key-a'], tokens_per_day = 1000 }");
    site.edit("driver =", "max_concurrent = 1\ndriver =");
    let mut server = site.serve();
    let blocking = server.stalled("key-a", 90);
    let mut late = server.stream("key-a", engine::body(9000, Ending::Stops));
    eventually("it waits in the old process", || server.gauge("backend_waiting") == 1.0);
    server.signal("-USR2");
    eventually("the old process has stopped listening", || server.log().contains("stopping"));
    let log = server.log();
    let _successor = Successor(log.split_once("taken over pid=").unwrap().1.lines().next().unwrap().into());

    let in_new = server.rest("key-a");
    drop(blocking);
    let in_old = engine::PROMPT_TOKENS + u64::from(late.read(9000));
    assert!(in_new == 450 && (400..=450).contains(&in_old), "{in_new} and {in_old}");
    assert!(server.process.wait().unwrap().success());
}
