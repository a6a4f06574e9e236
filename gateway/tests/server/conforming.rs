//! The `conformance` tool, run over the gateway.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use roundhouse_testkit::*;
use serde_json::{Value, json};

use crate::engines::Kind;
use crate::fleet::*;

/// Its exit code and what it printed. `URL` stands for the server's.
pub fn conformance(server: &Server, arguments: &[&str]) -> (u8, String) {
    let arguments = arguments.iter().map(|word| word.replace("URL", &format!("http://{}", server.address)));
    let (mut out, mut errors) = (Vec::new(), Vec::new());
    let code = conformance::run(arguments, &mut out, &mut errors);
    (code, String::from_utf8([out, errors].concat()).unwrap())
}

/// What went wrong, if any check failed or too few could be decided.
pub fn failures(server: &Server, model: &str, arguments: &[&str]) -> Option<String> {
    let (code, said) = conformance(server, &[&["test", "URL", "--model", model], arguments].concat());
    let passed = said.lines().filter(|line| line.contains(" passed ")).count();
    let news = said
        .lines()
        .filter(|line| ![" passed ", " unsupported ", " skipped "].iter().any(|word| line.contains(word)));
    println!("{model}: {}", said.lines().last().unwrap_or_default());
    (code != 0 || passed < 100)
        .then(|| format!("{model}: {passed} passed\n{:.4000}", Vec::from_iter(news).join("\n")))
}

#[test]
#[ignore = "takes minutes"]
fn no_check_fails_over_any_drivers_stand_in() {
    // Random weights, but only for plain text: engines that take no ids could not carry broken UTF-8.
    let mut model = Model::random();
    model.weights.config["max_position_embeddings"] = json!(1024);
    model.favour_plain_text();
    let (server, _engines) = Fleet::of(model).of_every_kind("images = false", "");
    let models = Vec::from_iter(Kind::ALL.map(Kind::driver).into_iter().chain(["m"]));
    let run = |models: &[&str]| {
        Vec::from_iter(models.iter().filter_map(|model| failures(&server, model, &["--context", "1024"])))
    };
    let (first, second) = models.split_at(models.len() / 2);
    let failures = std::thread::scope(|scope| {
        let other = scope.spawn(|| run(first));
        [run(second), other.join().unwrap()].concat()
    });
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn only_the_model_that_is_named_is_tested() {
    let fleet = Fleet::new();
    let old = fleet.engine(Kind::Vllm);
    let server = fleet.serve(&[
        NATIVE,
        &backend("old", Kind::Vllm, &old, ""),
        "models.tgi = { backends = ['old'], tokenizer = 'tiny' }",
        "models.trial.backends = ['local']",
    ]);
    server.chat(json!({"model": "tgi"})).ok();
    let before = old.requests().len();
    let (_, said) = conformance(&server, &["test", "URL", "--model", "trial", "--skip", "cancel,context"]);
    assert_eq!(old.requests().len(), before, "{:?}", old.requests().last());
    let result = |check| said.lines().find(|line| line.contains(check)).unwrap();
    assert!(
        result("tgi.root").contains(" passed ") && result("tgi.default_model").contains(" skipped "),
        "{said}"
    );
}

#[test]
fn a_tenants_captured_requests_are_a_workload_and_stay_within_their_limit() {
    let mut server = Fleet::new().serve(&[
        NATIVE,
        "models.m.backends = ['local']",
        "tenants.a = { keys = ['secret-a'], default_model = 'm', capture = { file = 'a.jsonl', share = 1, max_bytes = 600 } }",
        "tenants.b.keys = ['secret-b']",
    ]);
    let file = server.folder.path().join("a.jsonl");
    server.key = Some("secret-b");
    server.chat(json!({})).ok();
    server.key = Some("secret-a");
    server.chat(json!({"temperature": 9})).error(400, "temperature");
    server.request("POST", "/v1/completions", &[], "\u{feff}{\r\n\"prompt\": \"A\\n\"\r\n}").ok();
    (0..5).for_each(|_| drop(server.chat(json!({"stream": true})).ok()));
    eventually("the file is full", || server.log().contains("reached `max_bytes`"));

    let text = fs::read_to_string(&file).unwrap();
    let lines = Vec::from_iter(text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()));
    assert_eq!(
        (&lines[0]["url"], &lines[0]["body"]),
        (&json!("/v1/completions"), &json!({"prompt": "A\n", "model": "m"}))
    );
    assert_eq!((lines.len(), &lines[2]["body"]["messages"]), (3, &says("Hi")));
    assert!(
        text.len() <= 600
            && !text.contains("secret")
            && fs::metadata(&file).unwrap().permissions().mode() & 0o77 == 0
    );
    for command in [&["diff", "URL", "URL"][..], &["bench", "URL"]] {
        let (code, said) = conformance(
            &server,
            &[command, &["--key", "secret-b", "--workload", file.to_str().unwrap()]].concat(),
        );
        assert_eq!(code, 0, "{said}");
    }
}

#[test]
fn the_tools_own_requests_are_not_captured() {
    let mut server = Fleet::new().serve(&[
        NATIVE,
        "models.m.backends = ['local']",
        "tenants.a = { keys = ['secret-a'], capture = { file = 'a.jsonl', share = 1 } }",
    ]);
    let (code, said) = conformance(&server, &["bench", "URL", "--key", "secret-a", "--requests", "2"]);
    assert_eq!(code, 0, "{said}");
    server.key = Some("secret-a");
    server.chat(json!({"user": "last"})).ok();
    let captured = || fs::read_to_string(server.folder.path().join("a.jsonl")).unwrap();
    eventually("the last request is written", || captured().contains("last"));
    assert_eq!(captured().lines().count(), 1);
}
