//! `conformance test` over the gateway, on real weights and on real engines.

use std::sync::mpsc;
use std::time::Duration;

use roundhouse_testkit::*;

use super::processes::Process;
use super::{SMOL, given, serve};
use crate::conforming::failures;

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
#[ignore = "needs OLLAMA and TINY_GGUF"]
fn no_check_fails_over_ollama() {
    // Ollama 0.24 itself can hang when a client leaves. Its stand-in has these checks.
    assert_engine_conforms(Process::ollama("TINY_GGUF"), &["--skip", "cancel"]);
}
