//! Reloads, upgrades and stops, under open streams.

use std::io::BufReader;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Barrier};

use roundhouse_testkit::*;
use serde_json::json;

use crate::connections::read_until;

const STREAMS: usize = 500;

/// The process that an upgrade started.
pub struct Successor(pub String);

impl Successor {
    fn signal(&self, name: &str) {
        kill(name, &self.0);
    }
}

impl Drop for Successor {
    fn drop(&mut self) {
        self.signal("-KILL");
    }
}

#[test]
fn no_stream_is_dropped_by_a_reload_an_upgrade_or_a_stop() {
    rlimit::increase_nofile_limit(8192).unwrap();
    let barrier = Arc::new(Barrier::new(2 * STREAMS + 1));
    let fake = Fake::llama_server(Script::Paused(token("a", 1, 1), barrier.clone(), finished("eos", 1)));
    let mut server = Server::over(&fake, "", "");
    let open = || {
        let streams = (0..STREAMS).map(|_| BufReader::new(server.open(json!({"stream": true}))));
        Vec::from_iter(streams.map(|mut stream| (read_until(&mut stream, "data:"), stream).1))
    };
    let (mut streams, file) = (open(), server.folder.path().join("roundhouse.toml"));
    let config = std::fs::read_to_string(&file).unwrap();

    std::fs::write(&file, "broken").unwrap();
    server.signal("-USR2");
    eventually("both have failed", || {
        ["nothing was reloaded", "nothing was upgraded"].iter().all(|line| server.log().contains(line))
    });
    std::fs::write(
        &file,
        config.replace("driver", "probe_seconds = 9\ndriver") + "\n[models.new]\nbackends = ['old']",
    )
    .unwrap();
    eventually("the change is noticed", || server.get("/v1/models/new").status == 200);

    let is_over = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(SeqCst) {
                server.get("/health").ok();
            }
        });
        server.signal("-USR2");
        eventually("the upgrade has ended", || {
            server.log().contains("taken over") || server.log().matches("nothing was upgraded").count() > 1
        });
        is_over.store(true, SeqCst);
    });
    let log = server.log();
    let successor =
        Successor(log.split_once("taken over pid=").expect(&log).1.lines().next().unwrap().into());
    eventually("the old process has stopped listening", || server.log().contains("stopping"));
    assert_eq!(server.metric("requests_in_flight", ""), 0.0);
    streams.extend(open());
    successor.signal("-TERM");
    eventually("both are stopping", || server.log().matches("stopping").count() == 2);

    barrier.wait();
    streams.iter_mut().for_each(|stream| read_until(stream, "[DONE]"));
    assert!(server.process.wait().unwrap().success());
}

#[test]
fn a_server_that_is_stopping_is_alive_and_not_ready() {
    let fake = Fake::llama_server(Script::Stall(vec![]));
    let mut server = Server::over(&fake, "metrics_listen = '127.0.0.1:0'", "");
    let _open = server.open(json!({}));
    eventually("it runs", || fake.open_jobs() == 1);
    server.address = server.log().split("http://").nth(1).unwrap().split('/').next().unwrap().to_owned();
    server.get("/health/ready").ok();
    server.signal("-TERM");
    eventually("it is not ready", || server.get("/health/ready").status == 503);
    server.get("/health/live").ok();
}
