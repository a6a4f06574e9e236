//! Downloads, from a stand-in for the hub.

use std::io::Write;
use std::path::Path;
use std::process::Command;
use std::sync::{Arc, Mutex};

use roundhouse_testkit::gguf_file::GgufFile;
use roundhouse_testkit::*;
use serde_json::json;
use tempfile::TempDir;

use crate::startup::assert_fails;

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const LISTING: &str = "the list of files";

/// Offers one gated model, `owner/tiny`, and `owner/tiny-assistant` if there is a folder `m-assistant` beside its files.
struct Hub {
    url: String,
    downloads: Arc<Mutex<Vec<String>>>,
    home: TempDir,
}

/// What the hub says of a repository that has the files in `folder`, and in the folders directly below it.
fn listing(folder: &Path) -> Vec<u8> {
    let entries = |folder: &Path| folder.read_dir().into_iter().flatten().map(|entry| entry.unwrap().path());
    let files = entries(folder).flat_map(|path| entries(&path).chain([path])).filter(|path| path.is_file());
    let siblings = Vec::from_iter(files.map(|path| json!({"rfilename": path.strip_prefix(folder).unwrap()})));
    json!({"id": "owner/tiny", "sha": COMMIT, "siblings": siblings}).to_string().into()
}

impl Hub {
    fn of(model: &Model) -> Self {
        Self::offering(|files| model.write(files))
    }

    fn offering(write: impl FnOnce(&Path)) -> Self {
        let (home, downloads) = (tempfile::tempdir().unwrap(), Arc::<Mutex<Vec<String>>>::default());
        let (files, log) = (home.path().join("files"), downloads.clone());
        std::fs::create_dir(&files).unwrap();
        write(&files);
        let url = Fake::listen(move |head, _, socket| {
            let path = head.split(' ').nth(1).unwrap();
            let files =
                if path.contains("-assistant") { files.with_file_name("m-assistant") } else { files.clone() };
            let path = path.replacen("-assistant", "", 1);
            let name = path.splitn(6, '/').last().unwrap();
            let etag = name.replace('/', "-");
            let is_listing = path.starts_with("/api/models/owner/tiny");
            let allowed = (is_listing || path.starts_with("/owner/tiny/resolve/"))
                && head.contains("Bearer hf_secret")
                && files.exists();
            let (status, body) = match std::fs::read(files.join(name)) {
                _ if !allowed => (401, vec![]),
                _ if is_listing => (200, listing(&files)),
                Ok(bytes) => (200, bytes),
                Err(_) => (404, vec![]),
            };
            write!(socket, "HTTP/1.1 {status} Hub\r\netag: \"{etag}\"\r\nx-repo-commit: {COMMIT}\r\n")?;
            write!(socket, "connection: close\r\ncontent-length: {}\r\n\r\n", body.len())?;
            log.lock().unwrap().push(if is_listing { LISTING } else { name }.to_owned());
            if head.starts_with("GET") { socket.write_all(&body) } else { Ok(()) }
        });
        Self { url, downloads, home }
    }

    fn serve(&self, token: &str) -> Command {
        self.serve_as("owner/tiny", token)
    }

    fn serve_as(&self, model: &str, token: &str) -> Command {
        let mut command = roundhouse(&self.home);
        command
            .env_remove("HF_HUB_OFFLINE")
            .env("HF_ENDPOINT", &self.url)
            .env("HF_TOKEN", token)
            .env("NO_PROXY", "127.0.0.1");
        command.args(["serve", model]);
        command
    }

    fn take_requests(&self) -> Vec<String> {
        std::mem::take(&mut self.downloads.lock().unwrap())
    }
}

#[test]
fn a_model_is_downloaded_once_and_then_needs_no_hub() {
    for shards in [1, 3] {
        let mut model = Model::saying(&[10, WORDS[0], ENDS[0]]);
        model.weights.shards = shards;
        let hub = Hub::of(&model);
        let beside = ["modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"];
        beside
            .iter()
            .for_each(|file| std::fs::write(hub.home.path().join("files").join(file), "{}").unwrap());
        for (token, offline, downloads) in
            [("hf_secret", "0", true), ("none", "0", false), ("none", "1", false)]
        {
            let mut command = hub.serve(token);
            command.env("HF_HUB_OFFLINE", offline);
            let server = Server::spawn(command, tempfile::tempdir().unwrap());
            server.chat(json!({"model": "owner/tiny"})).assert_says("an", "stop");
            assert_eq!(
                (!hub.take_requests().is_empty(), server.log().contains("downloading model")),
                (downloads, downloads)
            );
            assert!(!server.log().contains("hf_secret"));
        }
        let snapshot = hub.home.path().join("cache/models--owner--tiny/snapshots").join(COMMIT);
        assert!(beside.iter().all(|file| snapshot.join(file).exists()));
    }
}

#[test]
fn a_cached_model_starts_although_the_hub_is_silent() {
    let hub = Hub::of(&Model::random());
    let cached = hub.home.path().join("cache/models--owner--tiny");
    Model::random().write(&cached.join("snapshots").join(COMMIT));
    std::fs::create_dir(cached.join("refs")).unwrap();
    std::fs::write(cached.join("refs/main"), COMMIT).unwrap();
    let mut command = hub.serve("none");
    command.env("HF_ENDPOINT", Fake::listen(|_, _, socket| socket.peek(&mut [0]).map(drop)));
    assert!(Server::spawn(command, tempfile::tempdir().unwrap()).log().contains("using the cached files"));
}

#[test]
fn a_gated_or_unsupported_model_fails_before_its_weights_are_downloaded() {
    let mut model = Model::random();
    model.weights.config["model_type"] = json!("mamba");
    let hub = Hub::of(&model);
    assert_fails(hub.serve("wrong").args(["--listen", "127.0.0.1:0"]), "HF_TOKEN");
    assert_fails(hub.serve("hf_secret").args(["--listen", "127.0.0.1:0"]), "`mamba`");
    assert!(hub.take_requests().iter().all(|file| file == "config.json" || file == LISTING));
}

#[test]
fn a_tag_picks_one_gguf_model_and_only_that_is_downloaded() {
    let saying = |word| GgufFile::of(&Model::saying(&[10, WORDS[word], ENDS[0]]).weights);
    let hub = Hub::offering(|files| {
        saying(0).write(&files.join("tiny-Q4_K_M.gguf"));
        std::fs::create_dir(files.join("Q8_0")).unwrap();
        saying(1).write_split(&files.join("Q8_0/tiny-Q8_0"), 2);
        for other in ["tiny-IQ2_M.gguf", "config.json"] {
            std::fs::write(files.join(other), "{}").unwrap();
        }
    });
    for (model, offline, text, files) in [
        (
            "owner/tiny:q8_0",
            "0",
            " old",
            &["Q8_0/tiny-Q8_0-00001-of-00002.gguf", "Q8_0/tiny-Q8_0-00002-of-00002.gguf", LISTING][..],
        ),
        ("owner/tiny", "0", "an", &[LISTING, "tiny-Q4_K_M.gguf"]),
        ("owner/tiny:Q4_K_M", "0", "an", &[LISTING]),
        ("owner/tiny:Q8_0", "1", " old", &[]),
    ] {
        let mut command = hub.serve_as(model, "hf_secret");
        command.env("HF_HUB_OFFLINE", offline);
        Server::spawn(command, tempfile::tempdir().unwrap())
            .chat(json!({"model": model}))
            .assert_says(text, "stop");
        assert_eq!(Vec::from_iter(std::collections::BTreeSet::from_iter(hub.take_requests())), files);
    }
    for (tag, cause) in [("Q6_K", "it has Q8_0, IQ2_M, Q4_K_M"), ("IQ2_M", "the type IQ2_M is not supported")]
    {
        assert_fails(
            hub.serve_as(&format!("owner/tiny:{tag}"), "hf_secret").args(["--listen", "127.0.0.1:0"]),
            cause,
        );
        assert_eq!(hub.take_requests(), [LISTING]);
    }
}

#[test]
fn a_gguf_model_comes_with_its_vision_tower_unless_that_cannot_be_run() {
    for (kind, flags, sees) in
        [("idefics3", &[][..], true), ("idefics3", &["--image-tokens", "0"], false), ("other", &[], false)]
    {
        let hub = Hub::offering(|files| {
            GgufFile::of(&Model::random().weights).write(&files.join("tiny-Q8_0.gguf"));
            let mut projector = GgufFile::projector(tiny::HIDDEN);
            projector.keys["clip.projector_type"] = json!(kind);
            projector.write(&files.join("mmproj-F16.gguf"));
        });
        for offline in ["0", "1"] {
            let mut command = hub.serve("hf_secret");
            command.args(flags).args(["--name", "m"]).env("HF_HUB_OFFLINE", offline);
            assert_eq!(crate::images::sees(&Server::spawn(command, tempfile::tempdir().unwrap())), sees);
        }
        let snapshot = hub.home.path().join("cache/models--owner--tiny/snapshots").join(COMMIT);
        assert_eq!(snapshot.join("mmproj-F16.gguf").exists(), sees);
    }
}

#[test]
fn a_model_comes_with_the_draft_head_that_is_published_beside_it() {
    for (is_offered, flags, guesses) in
        [(true, &[][..], 2.0), (true, &["--speculate", "0"], 0.0), (false, &[], 0.0)]
    {
        let hub = Hub::offering(|files| {
            heads::write("gemma4_small", files.parent().unwrap());
            std::fs::rename(files.with_file_name("m"), files).unwrap();
            if !is_offered {
                std::fs::remove_dir_all(files.with_file_name("m-assistant")).unwrap();
            }
        });
        for offline in ["0", "1"] {
            let mut command = hub.serve("hf_secret");
            command.args(flags).args(["--name", "m"]).env("HF_HUB_OFFLINE", offline);
            let server = Server::spawn(command, tempfile::tempdir().unwrap());
            server.complete(heads::first_round("gemma4_small")).ok();
            assert_eq!(server.metric("backend_confirmed_tokens_total", ""), guesses, "{}", server.log());
        }
        assert_eq!(hub.home.path().join("cache/models--owner--tiny-assistant").exists(), guesses > 0.0);
    }
}

#[test]
fn the_modules_of_an_embedder_are_downloaded_too() {
    let hub = Hub::offering(|files| {
        Model::random().write(files);
        let modules = json!([{"type": "Pooling", "path": "1_Pooling"}, {"type": "Dense", "path": "2_Dense"},
            {"type": "Normalize", "path": "3_Normalize"}]);
        std::fs::write(files.join("modules.json"), modules.to_string()).unwrap();
        let config = json!({"in_features": tiny::HIDDEN, "out_features": 3, "bias": false});
        let weight = (vec![3, tiny::HIDDEN], vec![0.5; 3 * tiny::HIDDEN]);
        let dense =
            tiny::Tiny { config, tensors: [("linear.weight".into(), weight)].into(), ..Default::default() };
        ["1_Pooling", "2_Dense"].iter().for_each(|folder| std::fs::create_dir(files.join(folder)).unwrap());
        std::fs::write(files.join("1_Pooling/config.json"), "{}").unwrap();
        dense.write(&files.join("2_Dense"));
    });
    let server = Server::spawn(hub.serve("hf_secret"), tempfile::tempdir().unwrap());
    let reply = server.post("/v1/embeddings", json!({"model": "owner/tiny", "input": "a"})).ok().json();
    assert_eq!(reply["data"][0]["embedding"].as_array().unwrap().len(), 3);
}

#[test]
fn an_adapter_is_downloaded_too() {
    let hub = Hub::offering(|files| reference::write_adapter(&reference::saved("patterned"), files));
    Model { weights: reference::model("qwen2"), sentencepiece: false }.write(&hub.home.path().join("m"));
    let mut command = hub.serve_as("m", "hf_secret");
    command.args(["--lora", "tuned=owner/tiny"]);
    Server::spawn(command, tempfile::tempdir().unwrap()).chat(json!({"model": "tuned"})).ok();
    assert!(hub.take_requests().contains(&"adapter_model.safetensors".to_owned()));
}

impl Hub {
    fn has_cached(&self, file: &str) -> bool {
        self.home.path().join("cache/models--owner--tiny/snapshots").join(COMMIT).join(file).exists()
    }
}

#[test]
fn a_gguf_file_that_cannot_be_used_is_refused_from_its_header() {
    for (key, value, cause) in
        [("general.architecture", "mamba", "`mamba`"), ("tokenizer.ggml.pre", "chameleon", "`chameleon`")]
    {
        let mut file = GgufFile::of(&Model::random().weights);
        file.keys[key] = json!(value);
        let hub = Hub::offering(|files| drop(file.write(&files.join("tiny-Q8_0.gguf"))));
        assert_fails(hub.serve("hf_secret").args(["--listen", "127.0.0.1:0"]), cause);
        assert!(!hub.has_cached("tiny-Q8_0.gguf"));
    }
}

#[test]
fn a_tokenizer_that_cannot_be_used_is_refused_before_the_weights_are_downloaded() {
    let hub = Hub::offering(|files| {
        Model::random().write(files);
        std::fs::write(files.join("chat_template.jinja"), "{% if %}").unwrap();
    });
    assert_fails(hub.serve("hf_secret").args(["--listen", "127.0.0.1:0"]), "chat template");
    assert!(!hub.take_requests().contains(&"model.safetensors".to_owned()));
}

#[test]
fn of_a_gguf_file_that_is_only_a_tokenizer_only_the_header_is_kept() {
    const FILE_BYTES: u64 = 64 << 20;
    let hub = Hub::offering(|files| {
        let path = GgufFile::of(&Model::random().weights).write(&files.join("tiny-Q8_0.gguf"));
        std::fs::File::options().write(true).open(path).unwrap().set_len(FILE_BYTES).unwrap();
    });
    let engine = Fake::agreeable();
    let config =
        format!("{}\n[models.m]\nbackends = ['old']\ntokenizer = 'owner/tiny:Q8_0'", engine.backend("old"));
    std::fs::write(hub.home.path().join("roundhouse.toml"), config).unwrap();
    for offline in ["0", "1"] {
        let mut command = hub.serve_as("--config=roundhouse.toml", "hf_secret");
        command.env("HF_HUB_OFFLINE", offline);
        Server::spawn(command, tempfile::tempdir().unwrap()).chat(json!({})).ok();
        assert!(spelled(&engine.last_job()["prompt"]).starts_with("{bos}{start}user\nHi"));
    }
    let header = hub.home.path().join("cache/models--owner--tiny/headers/main/tiny-Q8_0.gguf");
    assert!(header.metadata().unwrap().len() < FILE_BYTES / 8 && !hub.has_cached("tiny-Q8_0.gguf"));
}
