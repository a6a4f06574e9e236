//! The binary as `--no-default-features` builds it.

#![cfg(not(feature = "native"))]

use roundhouse_testkit::{Fake, Server, roundhouse};
use serde_json::json;

#[test]
fn what_needs_the_engine_is_refused_with_the_reason() {
    let folder = tempfile::tempdir().unwrap();
    let config = "backends.a = { driver = 'native', model = 'tiny' }\nmodels.m.backends = ['a']";
    std::fs::write(folder.path().join("config"), config).unwrap();
    for arguments in [&["check", "--config", "config"][..], &["serve", "./tiny"]] {
        let output = roundhouse(&folder).args(arguments).output().unwrap();
        let error = String::from_utf8(output.stderr).unwrap();
        assert!(!output.status.success() && error.contains("the `native` feature"), "{error}");
    }
}

#[test]
fn a_remote_engine_is_served() {
    let engine = Fake::agreeable();
    Server::over(&engine, "", "").chat(json!({"max_tokens": 2})).ok();
}
