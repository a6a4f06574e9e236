//! GGUF files, rounding and adapters, as an operator sets them up.

use std::path::Path;

use roundhouse_testkit::gguf_file::GgufFile;
use roundhouse_testkit::reference::{self, differences, expected, write_adapter};
use roundhouse_testkit::*;
use serde_json::{Value, json};

use crate::startup::assert_fails;

fn serve(arguments: &[&str], write: impl FnOnce(&Path)) -> Server {
    let folder = tempfile::tempdir().unwrap();
    write(folder.path());
    let mut command = roundhouse(&folder);
    command.arg("serve").args(arguments);
    Server::spawn(command, folder)
}

fn write_qwen2_and_adapters(folder: &Path) {
    Model { weights: reference::model("qwen2"), sentencepiece: false }.write(&folder.join("m"));
    for name in ["every_matrix", "patterned"] {
        write_adapter(&reference::saved(name), &folder.join(name));
    }
}

fn scores(server: &Server, model: &str) -> Vec<f64> {
    let fields =
        json!({"model": model, "prompt": reference::prompt(), "echo": true, "logprobs": 0, "max_tokens": 0});
    let logprobs = server.complete(fields).pieces(0)[0]["logprobs"]["token_logprobs"].take();
    logprobs.as_array().unwrap().iter().filter_map(Value::as_f64).collect()
}

#[test]
fn one_gguf_file_is_enough_to_chat_and_any_of_its_end_tokens_ends_a_reply() {
    for (end, given) in ENDS.into_iter().zip(["m.gguf", "m.GGUF", "m-00002-of-00002.gguf", "m"]) {
        let file = GgufFile::of(&Model::saying(&[10, WORDS[0], WORDS[1], end]).weights);
        let server = serve(&[given], |folder| match given {
            "m" => drop((std::fs::create_dir(folder.join("m")), file.write(&folder.join("m/only.gguf")))),
            _ if given.contains("-of-") => drop(file.write_split(&folder.join("m"), 2)),
            _ => drop(file.write(&folder.join(given))),
        });
        server.chat(json!({})).assert_says("an old", "stop");
    }
}

#[test]
fn a_gguf_file_serves_as_the_tokenizer_of_another_engine() {
    let fake = Fake::agreeable();
    let entry = "[models.m]\nbackends = ['old']\ntokenizer = 't.gguf'\ndefaults = 'model'";
    let server = serve(&["--config", "roundhouse.toml"], |folder| {
        // Only its keys are read.
        let mut file = GgufFile::of(&Model::random().weights);
        (file.keys["general.architecture"], file.tensors[0].kind) = (json!("mamba"), 16);
        file.write(&folder.join("t.gguf"));
        std::fs::write(folder.join("roundhouse.toml"), format!("{}\n{entry}", fake.backend("old"))).unwrap();
    });
    server.chat(json!({"temperature": null})).ok();
    let sent = fake.last_job();
    let text = json!(Vec::from_iter(sent["prompt"].as_array().unwrap().iter().take(11)));
    assert_eq!((spelled(&text).as_str(), &sent["temperature"]), ("{bos}{start}user\nHi{end}\n", &json!(0.6)));
}

#[test]
fn the_flags_for_rounding_act() {
    let of = |flags: &[&str]| {
        let server =
            serve(&[&["m", "--device", "cpu", "--isa", "scalar"], flags].concat(), write_qwen2_and_adapters);
        (
            differences(&scores(&server, "m"), &expected("qwen2"))[0],
            server.metric("backend_kv_capacity_tokens", ""),
        )
    };
    let [plain, q8, q4, cache] =
        [&[][..], &["--quantize", "q8_0"], &["--quantize", "Q4_0"], &["--kv-cache-type", "q8"]].map(of);
    assert!(
        3.0 * plain.0 < q8.0.min(cache.0) && 3.0 * q8.0 < q4.0 && q4.0 < 0.5,
        "{plain:?} {q8:?} {q4:?} {cache:?}"
    );
    assert!(cache.1 > 1.5 * plain.1, "{cache:?} {plain:?}");
}

#[test]
fn adapters_are_chosen_by_the_models_name_and_share_no_cache() {
    let config = "[backends.local]\ndriver = 'native'\nmodel = 'm'\nadapters = { one = 'every_matrix', two = 'patterned/' }\n\
        [models]\nm.backends = ['local']\na = { backends = ['local'], adapter = 'one' }\n\
        b = { backends = ['local'], adapter = 'two' }";
    for arguments in
        [&["m", "--lora", "a=every_matrix", "--lora", "b=patterned"][..], &["--config", "roundhouse.toml"]]
    {
        let server = serve(arguments, |folder| {
            write_qwen2_and_adapters(folder);
            std::fs::write(folder.join("roundhouse.toml"), config).unwrap();
        });
        let cached = |model| server.complete(json!({"model": model, "prompt": vec![65; 40]})).ok().usage()[1];
        assert_eq!(["m", "a", "b", "a"].map(cached), [0, 0, 0, 32]);
        for (model, name) in [("m", "qwen2"), ("a", "every_matrix"), ("b", "patterned")] {
            assert!(differences(&scores(&server, model), &expected(name))[0] < 0.03, "{name}");
        }
    }
}

#[test]
fn an_adapter_that_cannot_be_served_is_named_at_the_start_and_by_check() {
    let folder = tempfile::tempdir().unwrap();
    write_qwen2_and_adapters(folder.path());
    std::fs::write(folder.path().join("lora.gguf"), "GGUF").unwrap();
    for (adapter, cause) in [
        ("m=patterned", "`m` is taken"),
        ("a=./nowhere", "the adapter `a`: `./nowhere` is neither"),
        ("a=m", "adapter_config.json"),
        ("a=lora.gguf", "that PEFT saved"),
    ] {
        assert_fails(
            roundhouse(&folder).args(["serve", "m", "--listen", "127.0.0.1:0", "--lora", adapter]),
            cause,
        );
    }
    let config = "backends.local = { driver = 'native', model = 'm', adapters.a = 'm' }\nmodels.m.backends = ['local']";
    std::fs::write(folder.path().join("roundhouse.toml"), config).unwrap();
    let checked = roundhouse(&folder).args(["check", "--config", "roundhouse.toml"]).output().unwrap();
    assert!(
        !checked.status.success() && String::from_utf8_lossy(&checked.stdout).contains("the adapter `a`")
    );
}

#[test]
fn a_gguf_conversation_has_one_bos_if_the_file_wants_it_and_no_control_token_from_a_user() {
    let fake = Fake::agreeable();
    let config = format!("{}\n[models.m]\nbackends = ['old']\ntokenizer = 't.gguf'", fake.backend("old"));
    for (template, adds_bos, opening) in [("", true, &[BOS][..]), ("<s>", true, &[BOS]), ("", false, &[])] {
        let server = serve(&["--config", "roundhouse.toml"], |folder| {
            let mut file = GgufFile::of(&Model::random().weights);
            let changes = json!({"tokenizer.chat_template": format!("{template}{{{{ messages[0].content }}}}"),
                "tokenizer.ggml.model": "llama", "tokenizer.ggml.add_space_prefix": false,
                "tokenizer.ggml.add_bos_token": adds_bos, "tokenizer.ggml.scores": vec![0.5; 270]});
            file.keys = merged(file.keys, changes);
            file.keys["tokenizer.ggml.tokens"][256] = json!("<s");
            file.write(&folder.join("t.gguf"));
            std::fs::write(folder.join("roundhouse.toml"), &config).unwrap();
        });
        server.chat(json!({"messages": says("<s>")})).ok();
        assert_eq!(fake.last_job()["prompt"], json!([opening, &[256, 62]].concat()));
    }
}
