//! The example driver in C, compiled and served.

use std::fs;
use std::path::PathBuf;

use roundhouse_testkit::*;
use serde_json::json;
use tempfile::TempDir;

use crate::fleet::*;
use crate::startup::assert_fails;

fn parrot(folder: &TempDir, flags: &[&str]) -> PathBuf {
    let library = folder.path().join("parrot.so");
    compile(
        "backends/plugin/example/parrot.c",
        &[flags, &["-Wextra", "-Wno-sign-compare", "-Ibackends/plugin/include"]].concat(),
        &library,
    );
    library
}

#[test]
fn a_driver_in_c_streams_is_cancelled_fails_and_is_continued() {
    let folder = tempfile::tempdir().unwrap();
    let library = parrot(&folder, &[]);
    let backend = |name, options| {
        format!("backends.{name} = {{ driver = 'plugin', library = {library:?}, options = {{ {options} }} }}")
    };
    let server = Fleet::new().serve(&[
        &backend("plain", ""),
        &backend("slow", "delay_ms = 600_000"),
        &backend("hoarse", "fail_after = '3'"),
        "models.m = { backends = ['plain'], tokenizer = 'tiny' }",
        "models.slow = { backends = ['slow'], tokenizer = 'tiny' }",
        "models.hoarse = { backends = ['hoarse'], tokenizer = 'tiny' }",
        "models.saved = { backends = ['hoarse'], fallbacks = ['plain'], same_model = ['plain'], tokenizer = 'tiny' }",
    ]);
    let say = |model, fields| {
        server.complete(merged(streamed(model, json!({"prompt": b"abc", "max_tokens": 8})), fields))
    };
    let reply = say("m", json!({"n": 6, "logprobs": 1}));
    assert_eq!((reply.choice(5), reply.usage()), (("abcabcab".into(), "length".into()), [3, 0, 48]));
    assert_eq!(reply.pieces(0)[1]["logprobs"]["top_logprobs"], json!([{"b": 0.0}]));
    say("m", json!({"stop": "ca"})).assert_says("ab", "stop");
    server.chat(json!({"max_tokens": 30})).assert_says("user\nHi", "stop");
    assert_eq!(say("m", json!({"logit_bias": {"1": 1}})).error(400, "not supported")["param"], "logit_bias");
    assert!(say("hoarse", json!({})).late_error().contains("lost its voice"));
    say("saved", json!({})).assert_says("abcabcab", "length");

    let calls = || {
        let threads = fs::read_dir(format!("/proc/{}/task", server.process.id())).unwrap();
        threads
            .filter(|thread| {
                fs::read_to_string(thread.as_ref().unwrap().path().join("comm"))
                    .is_ok_and(|name| name == "plugin\n")
            })
            .count()
    };
    let client = server.open(json!({"model": "slow", "ignore_eos": false, "n": 3}));
    eventually("the driver has the jobs", || calls() >= 3);
    drop(client);
    eventually("its calls have returned", || calls() == 0);
}

#[test]
fn a_library_that_cannot_be_served_is_one_clear_message() {
    let folder = tempfile::tempdir().unwrap();
    Model::random().write(&folder.path().join("tiny"));
    let fails = |settings: &str, cause| {
        let config = format!(
            "backends.a = {{ driver = 'plugin', {settings} }}\nmodels.m = {{ backends = ['a'], tokenizer = 'tiny' }}"
        );
        fs::write(folder.path().join("r.toml"), config).unwrap();
        assert_fails(
            roundhouse(&folder).args(["serve", "--config", "r.toml", "--listen", "127.0.0.1:0"]),
            cause,
        );
    };
    fails("library = 'parrot.so'", "cannot load");
    parrot(&folder, &[]);
    fails("library = 'parrot.so', options.colour = 1", "there is no option colour");
    parrot(&folder, &["-Droundhouse_driver=other"]);
    fails("library = 'parrot.so'", "does not export `roundhouse_driver`");

    let header = include_str!("../../../backends/plugin/include/roundhouse_plugin.h");
    fs::write(
        folder.path().join("roundhouse_plugin.h"),
        header.replace("RH_ABI_VERSION 1", "RH_ABI_VERSION 7"),
    )
    .unwrap();
    parrot(&folder, &["-I", folder.path().to_str().unwrap()]);
    fails("library = 'parrot.so'", "version 7 of the plugin ABI, and this Roundhouse has version 1");
}
