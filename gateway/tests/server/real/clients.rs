//! The APIs' official Python clients.

use std::process::Command;

use roundhouse_testkit::*;

use super::processes::Process;
use super::{SMOL, given, serve};

fn run(script: &str, url: String) {
    let script = format!("{}/tests/server/real/{script}", env!("CARGO_MANIFEST_DIR"));
    let output = Command::new(given("OPENAI_PYTHON")).args([script, url]).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

/// `more` goes into the entry of the model that generates.
fn run_all_over(generator: &str, embedder: &str, more: &str) {
    let config = tempfile::NamedTempFile::new().unwrap();
    let backends = format!(
        "backends = {{ m = {{ {generator} }}, e = {{ {embedder} }} }}
        store = 'memory'\nadmin_key = 'admin'\nanonymous_tenant = 'a'\ntenants.a = {{ keys = ['unused'], default_model = 'm' }}"
    );
    std::fs::write(
        &config,
        format!("{backends}\nmodels.e.backends = ['e']\n[models.m]\nbackends = ['m']\n{more}"),
    )
    .unwrap();
    let mut server = serve(&["--config", config.path().to_str().unwrap()]);
    server.key = Some("unused");
    eventually("the engines answer", || server.metric("backend_engines", "") == 2.0);
    run("clients.py", format!("http://{}", server.address));
}

#[test]
#[ignore = "needs SmolLM2, and OPENAI_PYTHON: a Python with the clients"]
fn openais_client_gets_known_answers() {
    let server = serve(&[SMOL]);
    run("openai_client.py", format!("http://{}/v1", server.address));
}

#[test]
#[ignore = "needs SmolLM2, all-MiniLM-L6-v2 and OPENAI_PYTHON"]
fn all_work_over_the_native_engine() {
    let native = |model| format!("driver = 'native', model = '{model}', threads = 1");
    run_all_over(&native(SMOL), &native("sentence-transformers/all-MiniLM-L6-v2"), "");
}

#[test]
#[ignore = "needs LLAMA_SERVER, TINY_GGUF and OPENAI_PYTHON"]
fn all_work_over_llama_cpp() {
    let generator = Process::llama_server("TINY_GGUF", 1);
    let embedder = Process::llama_server_with("TINY_GGUF", 1, &["--embeddings", "--pooling", "mean"]);
    let tokenizer = format!("tokenizer = {:?}", given("TINY_GGUF").with_extension(""));
    run_all_over(&generator.settings, &embedder.settings, &tokenizer);
}
