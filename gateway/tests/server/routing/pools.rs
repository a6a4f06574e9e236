//! One host name for many engines.

use std::fs;
use std::net::TcpListener;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use roundhouse_testkit::*;
use serde_json::json;
use tempfile::TempDir;

use crate::engines::{Engine, Fault, Kind};
use crate::fleet::*;

/// Ends the load however the test ends.
struct Load<'a>(&'a AtomicBool);

impl Drop for Load<'_> {
    fn drop(&mut self) {
        self.0.store(false, SeqCst);
    }
}

/// Host names resolve to the lines of the file `addresses` in `folder`.
fn serve_with_resolver(config: &str, folder: TempDir) -> Server {
    let resolver = folder.path().join("resolver.so");
    fs::write(folder.path().join("r.toml"), config).unwrap();
    compile("gateway/tests/server/routing/resolver.c", &[], &resolver);
    let mut command = roundhouse(&folder);
    command.env("LD_PRELOAD", resolver).args(["serve", "--config", "r.toml"]);
    Server::spawn(command, folder)
}

#[test]
fn a_pool_of_many_engines_leaves_a_retry_for_the_fallback() {
    let fleet = Fleet::new();
    let folder = tempfile::tempdir().unwrap();
    let port = TcpListener::bind("127.0.9.1:0").unwrap().local_addr().unwrap().port();
    let start =
        |number| Engine::start_at(Kind::Vllm, fleet.folder.path(), ([127, 0, 9, number], port).into());
    let pool = [1, 2, 3, 4].map(start);
    let spare = fleet.engine(Kind::Vllm);
    fs::write(folder.path().join("addresses"), "127.0.9.1\n127.0.9.2\n127.0.9.3\n127.0.9.4\n").unwrap();
    let config = format!(
        "backends.pool = {{ driver = 'vllm', url = 'http://engines.test:{port}' }}\n{}
        models.m = {{ backends = ['pool'], fallbacks = ['spare'], tokenizer = {:?} }}",
        backend("spare", Kind::Vllm, &spare, ""),
        fleet.folder.path()
    );
    let server = serve_with_resolver(&config, folder);
    for fault in [Fault::Overloaded, Fault::Html] {
        pool.iter().for_each(|engine| engine.fail(Some(fault.clone())));
        assert_eq!(server.chat(json!({})).ok().backend(), "spare");
    }
}

#[test]
fn a_pool_grows_from_two_engines_to_six_and_shrinks_back_under_load_and_no_request_fails() {
    let (fleet, folder) = (Fleet::new(), tempfile::tempdir().unwrap());
    let (port, here) =
        (TcpListener::bind("127.0.8.1:0").unwrap().local_addr().unwrap().port(), folder.path().to_owned());
    let start =
        |number: u8| Engine::start_at(Kind::Vllm, fleet.folder.path(), ([127, 0, 8, number], port).into());
    let publish = |count: u8| {
        fs::write(
            here.join("next"),
            (1..=count).map(|number| format!("127.0.8.{number}\n")).collect::<String>(),
        )
        .unwrap();
        fs::rename(here.join("next"), here.join("addresses")).unwrap();
    };
    let config = format!(
        "backends.pool = {{ driver = 'vllm', url = 'http://engines.test:{port}', max_concurrent = 2, probe_seconds = 1 }}
        models.m = {{ backends = ['pool'], tokenizer = {:?} }}",
        fleet.folder.path()
    );
    let server = serve_with_resolver(&config, folder);
    server.chat(json!({})).error(503, "no address");

    let mut engines = vec![start(1), start(2)];
    let has =
        |count: f64| eventually("the pool has its size", || server.metric("backend_engines", "") == count);
    publish(2);
    has(2.0);
    let is_loaded = AtomicBool::new(true);
    std::thread::scope(|scope| {
        let _load = Load(&is_loaded);
        for _ in 0..6 {
            scope.spawn(|| {
                while is_loaded.load(SeqCst) {
                    server.chat(streamed("m", json!({}))).assert_says(SAYING, "stop");
                }
            });
        }
        // Addresses come before their engines listen.
        publish(6);
        eventually("the addresses are known", || server.log().contains("addresses=6"));
        engines.extend((3..=6).map(start));
        has(6.0);
        eventually("all six serve", || engines.iter().all(|engine| engine.requests().len() > 2));

        // One dies while it is still listed, and three finish their requests after they are taken off.
        engines.pop();
        has(5.0);
        publish(2);
        has(2.0);
        eventually("they have drained", || engines[2..].iter().all(|engine| engine.open() == 0));
        engines.truncate(2);
        // A name server that fails takes no engine away.
        publish(0);
        let (probes, requests) = (engines[0].probes(), engines[0].requests().len());
        eventually("they go on", || {
            engines[0].probes() > probes + 8 && engines[0].requests().len() > requests + 2
        });
    });
    assert!(engines[0].requests()[0].head.contains("host: engines.test"));
}
