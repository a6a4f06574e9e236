//! `serve URL`, engines that start late, and what `check` says of an engine.

use std::fs;
use std::net::TcpListener;

use roundhouse_testkit::*;
use serde_json::{Value, json};

use crate::engines::Engine;
use crate::engines::Kind::{self, *};
use crate::fleet::*;
use crate::startup::assert_fails;

fn serve(arguments: &[&str]) -> Server {
    let folder = tempfile::tempdir().unwrap();
    let mut command = roundhouse(&folder);
    command.arg("serve").args(arguments);
    Server::spawn(command, folder)
}

#[test]
fn every_engine_is_recognised_and_its_models_are_served() {
    let fleet = Fleet::new();
    for kind in Kind::ALL {
        let engine = fleet.engine(kind);
        let server = serve(&[&format!("{}/v1/", engine.url)]);
        let names = Value::from_iter(
            server.get("/v1/models").json()["data"].as_array().unwrap().iter().map(|it| it["id"].clone()),
        );
        let expected = match kind {
            Vllm | Nim | Sglang | Lmdeploy | Dynamo => json!(["adapter", "served"]),
            Ollama => json!(["served", "served:latest"]),
            _ => json!(["served"]),
        };
        assert_eq!(names, expected, "{kind:?}");
        let reply = server.complete(json!({"model": "served", "prompt": "\n", "max_tokens": 30}));
        reply.assert_says(SAYING, "stop");
        assert!(reply.backend().starts_with(kind.driver()), "{kind:?}");

        let tokenizer = fleet.folder.path().to_str().unwrap();
        let server =
            serve(&[&engine.url, "--name", "m", "--engine-model", "served", "--tokenizer", tokenizer]);
        server.chat(streamed("m", json!({}))).assert_says(SAYING, "stop");
        assert_eq!(engine.requests().pop().unwrap().body["messages"].is_null(), kind != OpenAi);
    }
}

#[test]
fn an_engine_that_is_down_at_the_start_is_waited_for_while_others_serve() {
    let fleet = Fleet::new();
    // An address of its own, so that no other test takes the port meanwhile.
    let address = TcpListener::bind("127.0.9.1:0").unwrap().local_addr().unwrap();
    let late = format!("backends.late = {{ driver = 'vllm', url = 'http://{address}' }}");
    let configured =
        fleet.serve(&[NATIVE, &late, "models = { m.backends = ['local'], late.backends = ['late'] }"]);
    configured.chat(json!({})).ok();
    configured.chat(json!({"model": "late"})).error(503, "does not answer");

    let folder = tempfile::tempdir().unwrap();
    let (log, mut command) = (folder.path().join("log"), roundhouse(&folder));
    command.args(["serve", &format!("http://{address}")]);
    let waiting = std::thread::spawn(|| Server::spawn(command, folder));
    eventually("it says that it waits", || {
        fs::read_to_string(&log).is_ok_and(|log| log.contains("waiting for the engine"))
    });
    let _engine = Engine::start_at(Vllm, fleet.folder.path(), address);
    waiting.join().unwrap().chat(json!({"model": "served"})).ok();
    eventually("the engine serves", || configured.chat(json!({"model": "late"})).status == 200);
}

#[test]
fn a_url_that_cannot_be_served_is_one_clear_message() {
    let (fleet, folder) = (Fleet::new(), tempfile::tempdir().unwrap());
    let fails = |arguments: &[&str], cause| {
        assert_fails(roundhouse(&folder).args(["serve", "--listen", "127.0.0.1:0"]).args(arguments), cause)
    };
    let answering = |status: u16| {
        Fake::listen(move |_, _, socket| {
            std::io::Write::write_all(
                socket,
                format!("HTTP/1.1 {status} -\r\nconnection: close\r\n\r\n<html>").as_bytes(),
            )
        })
    };
    fails(&[&answering(200)], "no engine that Roundhouse knows");
    fails(&[&answering(401)], "ROUNDHOUSE_ENGINE_KEY");
    fails(&["ftp://127.0.0.1"], "http://");
    let dynamo = fleet.engine(Dynamo);
    fails(&[&dynamo.url, "--name", "m"], "among served, adapter");
    fails(&[&dynamo.url, "--engine-model", "other"], "it has served, adapter");
    fails(&[&dynamo.url, "--driver", "vlm"], "vllm");
    fails(&[&dynamo.url, "--threads", "2"], "not for a URL");
    fails(&["owner/name", "--tokenizer", "a"], "for a URL");
}

#[test]
fn check_warns_where_an_engines_template_or_defaults_are_not_ours() {
    let (fleet, folder) = (Fleet::new(), tempfile::tempdir().unwrap());
    fs::write(folder.path().join("other.jinja"), "{{ bos_token }}Be brief. {{ messages[0].content }}")
        .unwrap();
    let check = |kind, entry: &str| {
        let engine = fleet.engine(kind);
        let model =
            format!("models.m = {{ backends = ['a'], tokenizer = {:?}, {entry} }}", fleet.folder.path());
        fs::write(folder.path().join("r.toml"), backend("a", kind, &engine, "") + "\n" + &model).unwrap();
        let output = roundhouse(&folder).args(["check", "--config", "r.toml"]).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    };
    for (kind, theirs) in
        [(LlamaCpp, "top_k 40, not 0"), (Ollama, "temperature 0.8, not 1"), (Vllm, "top_k 20, not 0")]
    {
        let said = check(kind, "");
        assert!(said.contains(theirs) && !said.contains("template"), "{said}");
    }
    for kind in [Vllm, Sglang, Trtllm, LlamaCpp, Ollama, Tgi, Lmdeploy, Dynamo, Nim] {
        let said = check(kind, "chat_template = 'other.jinja'");
        assert!(
            said.contains("another chat template") && said.contains("Be brief. Hello"),
            "{kind:?}: {said}"
        );
    }
    assert!(!check(Sglang, "defaults = 'model'").contains("warning"));
}
