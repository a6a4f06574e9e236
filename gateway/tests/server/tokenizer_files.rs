//! The files that a model's tokenizer and chat template are read from.

use std::path::Path;
use std::process::Command;

use base64::prelude::{BASE64_STANDARD, Engine};
use roundhouse_testkit::*;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::startup::assert_fails;

/// Serves "m" on `engine`, with the tokenizer that `write` puts in a folder.
fn command(engine: &Fake, write: impl FnOnce(&Path)) -> (Command, TempDir) {
    let folder = tempfile::tempdir().unwrap();
    std::fs::create_dir_all(folder.path().join("t/additional_chat_templates")).unwrap();
    write(&folder.path().join("t"));
    let config = format!("{}\n[models.m]\nbackends = ['old']\ntokenizer = 't'", engine.backend("old"));
    std::fs::write(folder.path().join("roundhouse.toml"), config).unwrap();
    let mut command = roundhouse(&folder);
    command.args(["serve", "--config", "roundhouse.toml"]);
    (command, folder)
}

pub(crate) fn serve(engine: &Fake, write: impl FnOnce(&Path)) -> Server {
    let (command, folder) = command(engine, write);
    Server::spawn(command, folder)
}

fn write_all(folder: &Path, files: &[(&str, String)]) {
    for (name, text) in files {
        std::fs::write(folder.join(name), text).unwrap();
    }
}

/// How the prompt starts for a request without tools, and for one with them.
fn prompts(files: &[(&str, String)]) -> [String; 2] {
    let engine = Fake::agreeable();
    let server = serve(&engine, |folder| {
        Model::random().write(folder);
        std::fs::write(folder.join("tokenizer_config.json"), "{}").unwrap();
        write_all(folder, files);
    });
    let tools = json!([{"type": "function", "function": {"name": "signal"}}]);
    [json!({}), json!({"tools": tools})].map(|fields| {
        server.chat(fields).ok();
        spelled(&engine.last_job()["prompt"]).split(':').next().unwrap().to_owned()
    })
}

fn template(name: &str) -> String {
    format!("{name}:{{% for m in messages %}}{{{{ m.content }}}}{{% endfor %}}\n")
}

#[test]
fn a_template_is_found_where_transformers_looks_for_it() {
    let embedded = |file, name| (file, json!({"chat_template": template(name)}).to_string());
    let places = [
        ("chat_template.jinja", template("file")),
        embedded("tokenizer_config.json", "settings"),
        embedded("chat_template.json", "processor"),
    ];
    for (first, expected) in ["file", "settings", "processor"].into_iter().enumerate() {
        assert_eq!(prompts(&places[first..]), [expected; 2]);
    }
}

#[test]
fn a_request_with_tools_gets_the_template_that_is_named_for_them() {
    // It starts with whitespace, which Jinja treats in its own way.
    let for_tools =
        "\n  {% set shown = tools | tojson %}\ntools:{{ shown }}{% for m in messages %}{{ m.content }}\
        {% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}\
        {% endfor %}\n"
            .to_owned();
    let listed = json!({"chat_template": [
        {"name": "rag", "template": template("rag")},
        {"name": "tool_use", "template": for_tools},
        {"name": "default", "template": template("usual")},
    ]});
    assert_eq!(prompts(&[("tokenizer_config.json", listed.to_string())]), ["usual", "\ntools"]);
    let files =
        [("chat_template.jinja", template("usual")), ("additional_chat_templates/tool_use.jinja", for_tools)];
    assert_eq!(prompts(&files), ["usual", "\ntools"]);
}

/// Every byte, then "an" and " an", in base64.
fn ranked_tokens() -> impl Iterator<Item = (usize, String)> {
    let bytes = (0..=u8::MAX).map(|byte| vec![byte]);
    bytes.chain([b"an".to_vec(), b" an".to_vec()]).map(|token| BASE64_STANDARD.encode(token)).enumerate()
}

fn tiktoken_model(line_ending: &str) -> String {
    ranked_tokens().map(|(rank, token)| format!("{token} {rank}{line_ending}")).collect()
}

fn ids(server: &Server, body: Value) -> Value {
    server.post("/tokenize", body).ok().json()["tokens"].take()
}

#[test]
fn tekken_json_alone_is_a_tokenizer() {
    let vocab =
        Value::from_iter(ranked_tokens().map(|(rank, token)| json!({"rank": rank, "token_bytes": token})));
    let control = ["<unk>", "<s>", "</s>", "[INST]"].into_iter().enumerate();
    let file = json!({
        // The last token is beyond the model's size.
        "config": {"pattern": r" ?\S+|\s+", "default_vocab_size": 10 + 257, "default_num_special_tokens": 10},
        "vocab": vocab,
        "special_tokens": Value::from_iter(control.map(|(rank, token)| json!({"rank": rank, "token_str": token}))),
    });
    let template = "{{ bos_token }}[INST]{{ messages[0].content }}{{ eos_token }}";
    let files = [("tekken.json", file.to_string()), ("chat_template.jinja", template.to_owned())];
    let server = serve(&Fake::agreeable(), |folder| write_all(folder, &files));
    assert_eq!(ids(&server, json!({"prompt": "an an"})), json!([1, 266, 42, 266]));
    let messages = json!([{"role": "user", "content": "<s>"}]);
    assert_eq!(ids(&server, json!({"messages": messages})), json!([1, 3, 70, 125, 72, 2]));
}

#[test]
fn tiktoken_model_is_a_tokenizer_with_the_added_tokens_of_its_settings() {
    let settings = json!({"tokenizer_class": "TikTokenTokenizer", "auto_map": {},
        "added_tokens_decoder": {"300": {"content": "<|im_user|>", "special": true}},
        "chat_template": "<|im_user|>{{ messages[0].content }}"});
    for line_ending in ["\n", "\r\n\r\n"] {
        let files = [
            ("tiktoken.model", tiktoken_model(line_ending)),
            ("tokenizer_config.json", settings.to_string()),
        ];
        let server = serve(&Fake::agreeable(), |folder| write_all(folder, &files));
        let messages = json!([{"role": "user", "content": "an and"}]);
        assert_eq!(ids(&server, json!({"messages": messages})), json!([300, 256, 257, 100]));
    }
}

#[test]
fn a_tokenizer_that_cannot_be_read_is_refused_with_the_cause() {
    let own_code = json!({"tokenizer_class": "OddTokenizer", "auto_map": {}}).to_string();
    let cases = [
        (vec![("tokenizer.model", String::new())], "no tokenizer.json, tekken.json or tiktoken.model"),
        (vec![("tiktoken.model", "version https://git-lfs".to_owned())], "line 1 is not a token"),
        (vec![("tiktoken.model", "YQ== 0".to_owned())], "no token for the byte 0"),
        (
            vec![("tiktoken.model", tiktoken_model("\n")), ("tokenizer_config.json", own_code)],
            "`OddTokenizer`",
        ),
        (vec![("tekken.json", "{}".to_owned())], "missing field `config`"),
    ];
    for (files, cause) in cases {
        let (mut command, _folder) = command(&Fake::agreeable(), |folder| write_all(folder, &files));
        assert_fails(&mut command, cause);
    }
}
