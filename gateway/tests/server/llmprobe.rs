//! `llmprobe`, an outside suite for chat, Responses and Messages, on SmolLM2-1.7B. `.ci/agents` installs and runs it.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use crate::sdks::serving_smollm2;

/// The probe wants Anthropic's cached tokens among `input_tokens`. Anthropic's description says that they are not.
fn is_the_probes_mistake(check: &str, finding: &str) -> bool {
    check.starts_with("✗ messages")
        && finding.starts_with("→ cached_tokens")
        && finding.contains("> prompt_tokens")
}

#[test]
#[ignore = "needs SmolLM2-1.7B, llmprobe, and no network but loopback"]
fn every_required_assertion_holds_where_the_probe_is_right() {
    let server = serving_smollm2();
    let flags = ["--model", "m", "--full", "--no-bench", "--no-save", "--no-color", "--timeout", "300"];
    let mut probe =
        Command::new("llmprobe").arg(&server.address).args(flags).stdout(Stdio::piped()).spawn().unwrap();
    // Its checks of the server are one paragraph. What follows them grades the model, and takes much longer.
    let lines =
        BufReader::new(probe.stdout.take().unwrap()).lines().map(|line| line.unwrap().trim().to_owned());
    let lines =
        lines.inspect(|line| println!("{line}")).skip_while(|line| !line.contains("/v1/models: model list"));
    let lines = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
    probe.kill().unwrap();
    probe.wait().unwrap();

    let checks = Vec::from_iter(lines.chunk_by(|_, next| next.starts_with('→')));
    let failed = checks.iter().filter(|lines| match lines {
        [check, finding] if is_the_probes_mistake(check, finding) => false,
        _ => lines[0].starts_with('✗'),
    });
    let failed = Vec::from_iter(failed);
    assert!(failed.is_empty() && checks.len() > 80, "of {} checks: {failed:#?}", checks.len());
}
