//! Coding agents and LangChain, unchanged, against a scripted model. `.ci/agents` installs and runs them.

use std::process::{Command, Stdio};

use roundhouse_testkit::*;
use serde_json::json;

use crate::apis::Scripted;

const SECRET: &str = "track-4711";

/// Reads the note with whichever tool it is offered, and then tells what that said.
fn model(prompt: &str) -> String {
    let tools = [
        ("exec_command", json!({"cmd": "cat note.txt"})),
        ("Read", json!({"file_path": "note.txt"})),
        ("read_note", json!({})),
    ];
    match tools.into_iter().find(|(name, _)| prompt.contains(&format!("[{name}]"))) {
        _ if prompt.contains(SECRET) => format!("It says {SECRET}."),
        Some((name, arguments)) => {
            format!("<tool_call>\n{}\n</tool_call>", json!({"name": name, "arguments": arguments}))
        }
        None => "A note".into(),
    }
}

/// Whatever its settings, a client must have no way to report home.
pub fn assert_loopback_only() {
    let interfaces = std::fs::read_to_string("/proc/net/dev").unwrap();
    assert_eq!(interfaces.matches(':').count(), 1, "run this with loopback as the only network");
}

/// `URL` stands for the server's.
fn round_trip(program: &str, arguments: &[&str], variables: &[(&str, &str)]) {
    assert_loopback_only();
    let Scripted { server, fake } = Scripted::new(&[""]);
    fake.play(Script::Answers(model));
    let (home, url) = (tempfile::tempdir().unwrap(), format!("http://{}", server.address));
    std::fs::write(home.path().join("note.txt"), SECRET).unwrap();
    let mut command = Command::new("timeout");
    command.args(["120", program]).args(arguments.iter().map(|word| word.replace("URL", &url)));
    command.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).env("HOME", home.path());
    command.envs(variables.iter().map(|(name, value)| (name, value.replace("URL", &url))));
    let output = command.current_dir(&home).stdin(Stdio::null()).output().unwrap();
    let said = String::from_utf8_lossy(&output.stdout);
    assert!(
        output.status.success() && said.contains(&format!("It says {SECRET}.")),
        "{output:?}\n{}",
        server.log()
    );

    // The second turn finds all of the first in the cache.
    let prompts = Vec::from_iter(fake.jobs().iter().map(|job| spelled(&job["prompt"])));
    let second = prompts.iter().find(|prompt| prompt.contains(SECRET)).unwrap();
    assert!(
        prompts
            .iter()
            .any(|first| first != second && second.starts_with(first.trim_end_matches("<think></think>")))
    );
}

#[test]
#[ignore = "needs codex, and no network but loopback"]
fn codex_completes_a_tool_round_trip() {
    let provider = "model_providers.roundhouse={name='Roundhouse',base_url='URL/v1',env_key='KEY'}";
    let settings = ["-c", provider, "-c", "model_provider='roundhouse'", "-m", "m"];
    round_trip(
        "codex",
        &[&["exec", "--skip-git-repo-check"], &settings[..], &["Read the note."]].concat(),
        &[("KEY", "made-up")],
    );
}

#[test]
#[ignore = "needs claude, and no network but loopback"]
fn claude_code_completes_a_tool_round_trip() {
    let variables = [
        ("ANTHROPIC_BASE_URL", "URL"),
        ("ANTHROPIC_API_KEY", "made-up"),
        ("ANTHROPIC_DEFAULT_HAIKU_MODEL", "m"),
    ];
    round_trip("claude", &["--model", "m", "-p", "Read the note."], &variables);
}

#[test]
#[ignore = "needs a python with LangChain, and no network but loopback"]
fn langchain_completes_a_tool_round_trip_through_each_api() {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/server/real/langchain_agent.py");
    for api in ["chat", "responses", "messages", "ollama"] {
        round_trip("python", &[script, "URL", api], &[]);
    }
}
