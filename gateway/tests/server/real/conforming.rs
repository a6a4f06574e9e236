//! `conformance test` over the gateway, on real weights and real engines.

use super::in_front_of;
use super::processes::Process;
use crate::conforming::failures;

/// A check that fills a window would take minutes on a real model, and the stand-ins have it.
fn assert_conforms(backends: &[(&str, &str)], model: &str) {
    let failures = failures(&in_front_of(backends, ""), model, &[]);
    assert!(failures.is_none(), "{}", failures.unwrap_or_default());
}

#[test]
#[ignore = "needs SmolLM2"]
fn no_check_fails_over_the_native_engine() {
    assert_conforms(&[], "native");
}

#[test]
#[ignore = "needs SmolLM2, LLAMA_SERVER and SMOL_GGUF"]
fn no_check_fails_over_llama_cpp() {
    assert_conforms(&[("m", &Process::llama_server(2).settings)], "m");
}

#[test]
#[ignore = "needs SmolLM2, OLLAMA and SMOL_GGUF"]
fn no_check_fails_over_ollama() {
    assert_conforms(&[("m", &Process::ollama().settings)], "m");
}
