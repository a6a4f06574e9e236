//! The flags and variables of TGI's launcher.

use std::process::Command;

use roundhouse_testkit::*;
use serde_json::json;
use tempfile::TempDir;

fn launcher(flags: &str, variables: &[(&str, &str)]) -> (Command, TempDir) {
    let folder = tempfile::tempdir().unwrap();
    Model::random().write(&folder.path().join("tiny"));
    let mut command = roundhouse(&folder);
    command.arg("serve").args(flags.split_whitespace()).envs(variables.iter().copied());
    (command, folder)
}

#[test]
fn each_setting_is_honoured_or_reported_and_a_flag_wins_over_its_variable() {
    let (command, folder) = launcher(
        "--max-input-length 20 --max-best-of 3 --num-shard 2 --api-key secret --max-batch-size 2 \
         --max-batch-prefill-tokens 32768 --speculate 2",
        &[
            ("MODEL_ID", "tiny"),
            ("MAX_BEST_OF", "9"),
            ("MAX_TOTAL_TOKENS", "30"),
            ("ATTENTION", "paged"),
            ("NGROK", "false"),
            ("SPECULATE", "99"),
        ],
    );
    let mut server = Server::spawn(command, folder);
    assert_eq!(server.post("/generate", json!({"inputs": "A"})).status, 401);
    server.key = Some("secret");
    let info = server.get("/info").json();
    assert_eq!(
        json!(
            ["model_id", "max_input_tokens", "max_total_tokens", "max_best_of", "max_concurrent_requests"]
                .map(|key| &info[key])
        ),
        json!(["tiny", 20, 30, 3, 128])
    );
    assert_eq!(
        server.complete(json!({"model": "tgi", "max_tokens": 99, "ignore_eos": true})).usage(),
        [2, 0, 28]
    );
    let log = server.log();
    assert!(
        log.contains("--num-shard has no effect")
            && log.contains("ATTENTION has no effect")
            && !log.contains("secret"),
        "{log}"
    );
}

#[test]
fn what_would_change_results_or_open_the_server_is_refused() {
    for (flags, variables, cause) in [
        ("--model-id tiny", &[("HOSTNAME", "pod-1")][..], "0.0.0.0:3000 can be reached from other machines"),
        ("--model-id tiny -p 80", &[], "pass --api-key or --no-auth"),
        ("--model-id tiny --rope-factor 2", &[], "--rope-factor is refused"),
        ("--model-id tiny", &[("TOKENIZER_CONFIG_PATH", "a")], "TOKENIZER_CONFIG_PATH is refused"),
        ("--model-id tiny", &[("QUANTIZE", "awq")], "QUANTIZE"),
        ("--model-id tiny", &[("PORT", "http")], "PORT"),
        ("--model-id tiny --revision a", &[], "a folder"),
        ("--model-id tiny --cors-allow-origin *", &[], "needs tenants"),
        ("tiny --model-id tiny", &[], "cannot be used with"),
        ("", &[], "MODEL_ID"),
    ] {
        let (mut command, _folder) = launcher(flags, variables);
        let output = command.output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && said.contains(cause), "{flags}: {said}");
    }
}

#[test]
fn the_variables_mean_nothing_to_an_ordinary_command_line() {
    let (command, folder) =
        launcher("tiny --name m", &[("MODEL_ID", "a"), ("API_KEY", "a"), ("ROPE_FACTOR", "2")]);
    Server::spawn(command, folder).chat(json!({})).ok();
}
