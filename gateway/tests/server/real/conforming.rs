//! `conformance test` over the gateway, on real weights and on real engines.

use super::processes::Process;
use super::{SMOL, given, serve};
use crate::conforming::failures;
use crate::support::*;

fn assert_conforms(server: &Server, arguments: &[&str]) {
    eventually("the engine answers", || server.metric("backend_engines", "") == 1.0);
    let failures = failures(server, "m", arguments);
    assert!(failures.is_none(), "{}", failures.unwrap_or_default());
}

fn assert_engine_conforms(engine: Process) {
    let tokenizer = given("TINY_GGUF").with_extension("");
    let config = format!(
        "backends.a = {{ {} }}\nmodels.m = {{ backends = ['a'], tokenizer = {tokenizer:?} }}",
        engine.settings
    );
    assert_conforms(
        &Server::with_config(&Model::random(), &config),
        &["--context", "2048", "--timeout", "60"],
    );
}

#[test]
#[ignore = "needs SmolLM2"]
fn no_check_fails_over_the_native_engine() {
    assert_conforms(&serve(&[SMOL, "--name", "m"]), &[]);
}

#[test]
#[ignore = "needs LLAMA_SERVER and TINY_GGUF"]
fn no_check_fails_over_llama_cpp() {
    assert_engine_conforms(Process::llama_server("TINY_GGUF", 2));
}

#[test]
#[ignore = "needs OLLAMA and TINY_GGUF"]
fn no_check_fails_over_ollama() {
    assert_engine_conforms(Process::ollama("TINY_GGUF"));
}
