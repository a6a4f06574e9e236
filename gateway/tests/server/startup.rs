//! The command line: what it prints, and how it fails.

use std::fs;
use std::net::TcpListener;
use std::process::Command;

use roundhouse_testkit::*;
use serde_json::json;
use tempfile::TempDir;

fn folder_with_model() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    Model::random().write(&folder.path().join("tiny"));
    folder
}

/// The command must fail, and say one thing, which names `cause`.
#[track_caller]
pub fn assert_fails(command: &mut Command, cause: &str) {
    let output = command.args(["--log", "error"]).output().unwrap();
    let said = String::from_utf8(output.stderr).unwrap();
    assert_eq!((output.status.code(), said.lines().count()), (Some(1), 1), "{said}");
    assert!(said.starts_with("error: ") && said.contains(cause), "{said}");
}

#[test]
fn a_folder_is_served_under_its_name_and_the_printed_request_works() {
    let folder = folder_with_model();
    let mut command = roundhouse(&folder);
    command.args(["serve", "./tiny/", "--threads", "1", "--isa", "scalar"]);
    let server = Server::spawn(command, folder);
    assert!(server.greeting.contains(&format!("curl http://{}/v1/chat/completions", server.address)));
    let body = server.greeting.split('\'').nth(3).unwrap();
    assert_eq!(server.request("POST", "/v1/chat/completions", &[], body).ok().json()["model"], "tiny");
    assert!(server.log().contains("isa=scalar"));
}

#[test]
fn a_model_without_a_template_serves_only_plain_prompts() {
    let folder = folder_with_model();
    fs::remove_file(folder.path().join("tiny/tokenizer_config.json")).unwrap();
    let mut command = roundhouse(&folder);
    command.args(["serve", "tiny", "--name", "m"]);
    let server = Server::spawn(command, folder);
    server.chat(json!({})).error(400, "no chat template");
    server.complete(json!({})).ok();
    assert!(server.greeting.contains("/v1/completions"));
}

#[test]
fn each_reason_not_to_start_is_one_clear_message() {
    let folder = folder_with_model();
    let serve =
        |arguments: &[&str], cause| assert_fails(roundhouse(&folder).arg("serve").args(arguments), cause);
    let any_port = |model, cause| serve(&[model, "--listen", "127.0.0.1:0"], cause);
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    serve(&["tiny", "--listen", &taken.local_addr().unwrap().to_string()], "in use");
    serve(&["tiny", "--listen", "0.0.0.0:0"], "--no-auth");
    serve(&["tiny", "--listen", "127.0.0.1:0", "--kv-cache-tokens", "99999999999999"], "MiB are free");
    any_port("./nowhere", "neither a folder nor");
    any_port("tiny/config.json", "is a file");
    any_port("model.gguf", "no file `model.gguf`");
    any_port("owner/name", "HF_HUB_OFFLINE");

    fs::write(folder.path().join("bad.toml"), "\nlisten_on = 1").unwrap();
    serve(&["--config", "bad.toml"], "bad.toml: line 2: unknown field `listen_on`");
    serve(&["--config", "none.toml"], "cannot read none.toml");

    let weights = folder.path().join("tiny/model.safetensors");
    fs::write(&weights, &fs::read(&weights).unwrap()[..40_000]).unwrap();
    any_port("tiny", "truncated");
    fs::write(folder.path().join("tiny/config.json"), r#"{"model_type": "mamba"}"#).unwrap();
    any_port("tiny", "`mamba`");
}

#[test]
fn check_warns_where_tenants_would_share_an_engines_cache() {
    let (folder, fake) = (folder_with_model(), Fake::agreeable());
    for (second, warns) in [("", true), ("cache_group = 'all'", false), ("models = []", false)] {
        let model = "[models.m]\nbackends = ['old']\ntokenizer = 'tiny'";
        let tenants =
            format!("[tenants.a]\nkeys = ['a']\ncache_group = 'all'\n[tenants.b]\nkeys = ['b']\n{second}");
        fs::write(folder.path().join("r.toml"), [&fake.backend("old"), model, &tenants].join("\n")).unwrap();
        let output = roundhouse(&folder).args(["check", "--config", "r.toml"]).output().unwrap();
        let said = String::from_utf8(output.stdout).unwrap();
        assert!(output.status.success() && said.contains("`old`: answers"), "{said}");
        assert_eq!(said.contains("warning: `old` takes no cache salt"), warns);
    }
    let config = fs::read_to_string(folder.path().join("r.toml")).unwrap();
    fs::write(folder.path().join("r.toml"), config.replace(&fake.url, &Fake::listen(|_, _, _| Ok(()))))
        .unwrap();
    assert_fails(roundhouse(&folder).args(["check", "--config", "r.toml"]), "1 of 1 backends");
}

#[test]
fn check_fails_where_serve_would() {
    let folder = folder_with_model();
    fs::write(folder.path().join("bad.jinja"), "{% if").unwrap();
    let check = |backend: &str, model: &str, cause: &str| {
        let config = format!(
            "[backends.a]\ndriver = 'native'\nmodel = 'tiny'\n{backend}\n[models.m]\nbackends = ['a']\n{model}"
        );
        fs::write(folder.path().join("r.toml"), config).unwrap();
        let output = roundhouse(&folder)
            .env("CUDA_VISIBLE_DEVICES", "-1")
            .args(["check", "--config", "r.toml"])
            .output()
            .unwrap();
        let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(said.contains(cause) && output.status.success() == (cause == "will load"), "{said}");
    };
    check("", "", "will load");
    check("device = 'cuda'", "", "NVIDIA");
    check("", "chat_template = 'bad.jinja'", "bad.jinja is not valid");
    fs::remove_file(folder.path().join("tiny/model.safetensors")).unwrap();
    check("", "", "model.safetensors");
}
