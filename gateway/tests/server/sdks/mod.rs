//! Agent SDKs, unchanged, with SmolLM2-1.7B choosing the calls. `.ci/agents` installs and runs them.
//!
//! Each script has one tool, which tells a temperature that it is given and that the model cannot know. It prints the
//! agent's last answer.

use std::path::{Path, PathBuf};
use std::process::Command;

use roundhouse_testkit::*;

use crate::agents::assert_loopback_only;
use crate::real::serve;

const DEGREES: &str = "37";

fn script(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/server/sdks").join(name)
}

/// Serves `model` as "m", and returns once it has loaded.
fn serving(model: &str, flags: &[&str]) -> Server {
    assert_loopback_only();
    let server = serve(&[&[model, "--name", "m"], flags].concat());
    eventually("the model has loaded", || server.get("/health").status == 200);
    server
}

pub fn serving_smollm2() -> Server {
    serving("HuggingFaceTB/SmolLM2-1.7B-Instruct", &["--quantize", "q8_0"])
}

/// Runs a script with the server's URL before `arguments`, and returns what it printed.
fn run(name: &str, server: &Server, arguments: &[&str]) -> String {
    let mut command = Command::new("timeout");
    command.args(["300", if name.ends_with(".py") { "python" } else { "node" }]).arg(script(name));
    let output = command.arg(format!("http://{}", server.address)).args(arguments).output().unwrap();
    assert!(output.status.success(), "{arguments:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn round_trips(name: &str, apis: &[&str]) {
    let server = serving_smollm2();
    for api in apis {
        let answer = run(name, &server, &[api, DEGREES]);
        println!("{name}, {api}: {answer}");
        assert!(answer.contains(DEGREES), "{api}: {answer}");
    }
}

#[test]
#[ignore = "needs SmolLM2-1.7B, a python with openai-agents, and no network but loopback"]
fn the_openai_agents_sdk_completes_a_tool_round_trip() {
    round_trips("openai_agents.py", &["responses", "chat"]);
}

#[test]
#[ignore = "needs SmolLM2-1.7B, a python with pydantic-ai, and no network but loopback"]
fn pydantic_ai_completes_a_tool_round_trip() {
    round_trips("pydantic_agent.py", &["chat", "responses", "messages"]);
}

#[test]
#[ignore = "needs SmolLM2-1.7B, the Vercel AI SDK in NODE_PATH, and no network but loopback"]
fn the_vercel_ai_sdk_completes_a_tool_round_trip() {
    round_trips("vercel_agent.cjs", &["chat", "responses", "messages"]);
}

#[test]
#[ignore = "needs ms-marco-MiniLM-L6-v2, the Vercel AI SDK in NODE_PATH, and no network but loopback"]
fn the_vercel_ai_sdk_reranks_through_its_cohere_provider() {
    let server = serving("cross-encoder/ms-marco-MiniLM-L6-v2", &[]);
    let long = "Paris is the capital of France. ".repeat(200);
    let best =
        run("vercel_rerank.cjs", &server, &["What is the capital of France?", "Trains run on rails.", &long]);
    assert_eq!(best.trim(), "1");
}
