//! `conformance test` over the gateway, on real weights and on real engines.

use std::sync::mpsc;
use std::time::Duration;

use roundhouse_testkit::*;

use super::processes::Process;
use super::{SMOL, given, serve};
use crate::conforming::{conformance, failures};

fn assert_conforms(server: &Server, arguments: &[&str]) {
    eventually("the engine answers", || server.metric("backend_engines", "") == 1.0);
    let failures = failures(server, "m", arguments);
    assert!(failures.is_none(), "{}", failures.unwrap_or_default());
}

fn assert_engine_conforms(engine: Process, arguments: &[&str]) {
    let tokenizer = given("TINY_GGUF").with_extension("");
    let config = format!(
        "backends.a = {{ {} }}\nmodels.m = {{ backends = ['a'], tokenizer = {tokenizer:?} }}",
        engine.settings
    );
    let server = Server::with_config(&Model::random(), &config);
    // An engine that hangs is killed, so that the remaining checks fail at once.
    let (running, ended) = mpsc::channel::<()>();
    std::thread::scope(|scope| {
        scope.spawn(move || drop((ended.recv_timeout(Duration::from_secs(300)), engine)));
        let _running = running;
        assert_conforms(&server, &[&["--context", "2048"], arguments].concat());
    });
}

#[test]
#[ignore = "needs SmolLM2"]
fn no_check_fails_over_the_native_engine() {
    assert_conforms(&serve(&[SMOL, "--name", "m"]), &[]);
}

#[test]
#[ignore = "needs LLAMA_SERVER and TINY_GGUF"]
fn no_check_fails_over_llama_cpp() {
    assert_engine_conforms(Process::llama_server("TINY_GGUF", 2), &[]);
}

#[test]
#[ignore = "needs LLAMA_SERVER and TINY_GGUF"]
fn diff_finds_llama_cpps_defaults_and_its_config_removes_them() {
    let llama = Process::llama_server("TINY_GGUF", 1);
    let url = llama.settings.split('\'').find(|value| value.starts_with("http")).unwrap();
    let diff = |lines: &str| {
        let tokenizer = given("TINY_GGUF").with_extension("");
        let model = format!("[models.m]\nbackends = ['a']\ntokenizer = {tokenizer:?}\n{lines}");
        let server =
            Server::with_config(&Model::random(), &format!("backends.a = {{ {} }}\n{model}", llama.settings));
        eventually("the engine answers", || server.metric("backend_engines", "") == 1.0);
        conformance(&server, &["diff", url, "URL", "--key", "k", "--new-key", "", "--long-prompt", "200"])
    };
    let (_, said) = diff("");
    let lines = said.lines().skip_while(|line| !line.contains("[models.")).skip(1);
    let lines = Vec::from_iter(lines.filter_map(|line| line.strip_prefix("    ")));
    let defaults = ["temperature = 0.8", "top_p = 0.95", "top_k = 40", "min_p = 0.05"];
    assert_eq!(lines[..4], defaults.map(|line| format!("defaults.{line}")), "{said}");
    assert!(said.contains("JSON: another grammar"), "{said}");
    let (_, said) = diff(&lines.join("\n"));
    assert!(!said.contains("other defaults") && !said.contains("another template"), "{said}");
}

#[test]
#[ignore = "needs OLLAMA and TINY_GGUF"]
fn no_check_fails_over_ollama() {
    // Ollama 0.24 itself can hang when a client leaves. Its stand-in has these checks.
    assert_engine_conforms(Process::ollama("TINY_GGUF"), &["--skip", "cancel"]);
}
