//! Sends a span to the OpenTelemetry Collector, so that the export is judged by a receiver that is not ours.
//!
//! conda-forge has the Collector only inside `otel-tui`, which shows what it receives on a terminal.

use std::net::TcpStream;
use std::process::{Child, Command, Stdio};

use roundhouse_testkit::{Fake, Server, eventually, kill};
use serde_json::json;
use tempfile::TempDir;

use super::given;
use super::processes::free_port;

/// `otel-tui` on a terminal that `script` provides, and records in a file.
struct Collector {
    script: Child,
    address: String,
    folder: TempDir,
}

impl Collector {
    fn start() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let port = free_port();
        let command = format!(
            "echo $$ > pid; stty cols 250 rows 80; \
             exec \"$OTEL_TUI\" --host 127.0.0.1 --http {port} --grpc 0 --disable-internal-metrics"
        );
        let script = Command::new("script")
            .args(["--quiet", "--flush", "--command", &command, "screen"])
            .current_dir(&folder)
            .env("OTEL_TUI", given("OTEL_TUI"))
            .env("SHELL", "/bin/sh")
            .env("TERM", "xterm")
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .spawn()
            .unwrap();
        let collector = Self { script, address: format!("127.0.0.1:{port}"), folder };
        eventually("the collector listens", || TcpStream::connect(&collector.address).is_ok());
        collector
    }

    fn read(&self, file: &str) -> String {
        let bytes = std::fs::read(self.folder.path().join(file)).unwrap_or_default();
        String::from_utf8_lossy(&bytes).into_owned()
    }
}

impl Drop for Collector {
    fn drop(&mut self) {
        // The Collector outlives its terminal, since it takes a hangup as an order to reload.
        kill("-9", self.read("pid").trim());
        let _ = self.script.kill();
        let _ = self.script.wait();
    }
}

#[test]
#[ignore = "needs OTEL_TUI: the path of otel-tui"]
fn the_opentelemetry_collector_accepts_a_span_and_shows_it_in_the_callers_trace() {
    let trace = "0af7651916cd43dd8448eb211c80319c";
    let collector = Collector::start();
    let engine = Fake::agreeable();
    let config = format!("traces = {{ endpoint = 'http://{}', service_name = 'edge7' }}", collector.address);
    let server = Server::over(&engine, &config, "");

    let parent = format!("00-{trace}-b7ad6b7169203331-01");
    let body = json!({"prompt": "a", "max_tokens": 2, "temperature": 0.5});
    server.request("POST", "/v1/completions", &[("traceparent", &parent)], body.to_string()).ok();

    eventually("the collector shows the span", || {
        let screen = collector.read("screen");
        [trace, "edge7", "text_completion"].iter().all(|text| screen.contains(text))
    });
    assert!(!server.log().contains("spans are being lost"));
}
