//! Downloads, from a stand-in for the hub.

use std::io::Write;
use std::process::Command;
use std::sync::{Arc, Mutex};

use serde_json::json;
use tempfile::TempDir;

use crate::startup::assert_fails;
use crate::support::*;

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

/// Offers one gated model, `owner/tiny`.
struct Hub {
    url: String,
    downloads: Arc<Mutex<Vec<String>>>,
    home: TempDir,
}

impl Hub {
    fn of(model: &Model) -> Self {
        let (home, downloads) = (tempfile::tempdir().unwrap(), Arc::<Mutex<Vec<String>>>::default());
        let (files, log) = (home.path().join("files"), downloads.clone());
        model.write(&files);
        let url = Fake::listen(move |head, _, socket| {
            let path = head.split(' ').nth(1).unwrap();
            let name = path.splitn(6, '/').last().unwrap();
            let etag = name.replace('/', "-");
            let allowed = path.starts_with("/owner/tiny/resolve/") && head.contains("Bearer hf_secret");
            let (status, body) = match std::fs::read(files.join(name)) {
                _ if !allowed => (401, vec![]),
                Ok(bytes) => (200, bytes),
                Err(_) => (404, vec![]),
            };
            write!(socket, "HTTP/1.1 {status} Hub\r\netag: \"{etag}\"\r\nx-repo-commit: {COMMIT}\r\n")?;
            write!(socket, "connection: close\r\ncontent-length: {}\r\n\r\n", body.len())?;
            log.lock().unwrap().push(name.to_owned());
            if head.starts_with("GET") { socket.write_all(&body) } else { Ok(()) }
        });
        Self { url, downloads, home }
    }

    fn serve(&self, token: &str) -> Command {
        let mut command = roundhouse(&self.home);
        command
            .env_remove("HF_HUB_OFFLINE")
            .env("HF_ENDPOINT", &self.url)
            .env("HF_TOKEN", token)
            .env("NO_PROXY", "127.0.0.1");
        command.args(["serve", "owner/tiny"]);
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
        std::fs::create_dir(hub.home.path().join("files/1_Pooling")).unwrap();
        std::fs::write(hub.home.path().join("files/1_Pooling/config.json"), "{}").unwrap();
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
        assert!(
            hub.home
                .path()
                .join("cache/models--owner--tiny/snapshots")
                .join(COMMIT)
                .join("1_Pooling/config.json")
                .exists()
        );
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
    assert!(hub.take_requests().iter().all(|file| file == "config.json"));
}
