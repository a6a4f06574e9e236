//! Runs the binary, and talks to it.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use serde_json::{Value, json};
use tempfile::TempDir;

use super::{Fake, Model, merged, says};

/// The binary that Cargo has built for this test. A test that is run by hand finds it above its own folder.
fn binary() -> PathBuf {
    match std::env::var_os("CARGO_BIN_EXE_roundhouse") {
        Some(path) => path.into(),
        None => std::env::current_exe().unwrap().parent().unwrap().with_file_name("roundhouse"),
    }
}

/// The binary, kept from the hub and from the user's cache.
pub fn roundhouse(folder: &TempDir) -> Command {
    let mut command = Command::new(binary());
    command.current_dir(folder).env("HF_HUB_OFFLINE", "1").env("HF_HUB_CACHE", folder.path().join("cache"));
    command
}

/// A running `roundhouse serve`, with methods that call it.
pub struct Server {
    pub process: Child,
    pub address: String,
    pub greeting: String,
    pub key: Option<&'static str>,
    pub folder: TempDir,
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = (self.process.kill(), self.process.wait());
    }
}

impl Server {
    pub fn spawn(mut command: Command, folder: TempDir) -> Self {
        command.args(["--listen", "127.0.0.1:0", "--log", "debug"]);
        let mut process = command
            .stdout(Stdio::piped())
            .stderr(File::create(folder.path().join("log")).unwrap())
            .spawn()
            .unwrap();
        let lines = BufReader::new(process.stdout.take().unwrap()).lines().take(3);
        let greeting = Vec::from_iter(lines.map(Result::unwrap)).join("\n");
        let address =
            greeting.lines().next().and_then(|line| line.split("://").nth(1)).unwrap_or_default().to_owned();
        let server = Self { process, address, greeting, key: None, folder };
        assert!(!server.address.is_empty(), "the server did not start: {}", server.log());
        server
    }

    /// Serves `config`, beside which the folder `tiny` holds `model`.
    pub fn with_config(model: &Model, config: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        model.write(&folder.path().join("tiny"));
        std::fs::write(folder.path().join("roundhouse.toml"), config).unwrap();
        let mut command = roundhouse(&folder);
        command.args(["serve", "--config", "roundhouse.toml"]);
        Self::spawn(command, folder)
    }

    /// `model` as "m" on the native engine. `top` goes at the top of the config, `engine` into its backend.
    pub fn native(model: &Model, top: &str, engine: &str) -> Self {
        let backend = "[backends.local]\ndriver = 'native'\nmodel = 'tiny'\ndevice = 'cpu'\nthreads = 1";
        Self::with_config(model, &format!("{top}\n{backend}\n{engine}\n[models.m]\nbackends = ['local']"))
    }

    pub fn of(model: &Model) -> Self {
        Self::native(model, "", "")
    }

    /// "m" on a stand-in for llama-server. `entry` goes into the model's part of the config.
    pub fn over(fake: &Fake, top: &str, entry: &str) -> Self {
        let config = format!(
            "{top}\n{}\n[models.m]\nbackends = ['old']\ntokenizer = 'tiny'\n{entry}",
            fake.backend("old")
        );
        Self::with_config(&Model::random(), &config)
    }

    pub fn signal(&self, name: &str) {
        assert!(super::kill(name, self.process.id()));
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(self.folder.path().join("log")).unwrap()
    }

    pub fn request(
        &self,
        method: &str,
        path: &str,
        headers: &[(&str, &str)],
        body: impl Into<Vec<u8>>,
    ) -> Reply {
        let mut request =
            http::Request::builder().method(method).uri(format!("http://{}{path}", self.address));
        for (name, value) in headers {
            request = request.header(*name, *value);
        }
        if let Some(key) = self.key {
            request = request.header("authorization", format!("Bearer {key}"));
        }
        let agent = ureq::Agent::config_builder().http_status_as_error(false).proxy(None).build().new_agent();
        let response = match method {
            "POST" | "PATCH" => agent.run(request.body(body.into()).unwrap()),
            _ => agent.run(request.body(()).unwrap()),
        };
        let (head, mut body) = response.unwrap().into_parts();
        let text = String::from_utf8(body.with_config().limit(1 << 30).read_to_vec().unwrap()).unwrap();
        Reply { status: head.status.as_u16(), headers: head.headers, text }
    }

    pub fn get(&self, path: &str) -> Reply {
        self.request("GET", path, &[], "")
    }

    pub fn post(&self, path: &str, body: Value) -> Reply {
        self.request("POST", path, &[], body.to_string())
    }

    /// A short greedy chat, but for `fields`.
    pub fn chat(&self, fields: Value) -> Reply {
        let body = json!({"model": "m", "messages": says("Hi"), "temperature": 0, "max_tokens": 8});
        self.post("/v1/chat/completions", merged(body, fields))
    }

    pub fn complete(&self, fields: Value) -> Reply {
        let body = json!({"model": "m", "prompt": "A", "temperature": 0, "max_tokens": 8});
        self.post("/v1/completions", merged(body, fields))
    }

    /// Sends a completion request that has no limit, but for `fields`, and reads nothing.
    pub fn open(&self, fields: Value) -> TcpStream {
        let body =
            merged(json!({"model": "m", "prompt": "A", "max_tokens": 1 << 30, "ignore_eos": true}), fields)
                .to_string();
        let key = self.key.unwrap_or("none");
        let head =
            format!("POST /v1/completions HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer {key}\r\n");
        self.send(&format!("{head}content-length: {}\r\n\r\n{body}", body.len()))
    }

    pub fn send(&self, bytes: &str) -> TcpStream {
        let mut socket = TcpStream::connect(&self.address).unwrap();
        socket.write_all(bytes.as_bytes()).unwrap();
        socket
    }

    /// The sum of the series of `roundhouse_NAME` whose labels contain `label`.
    pub fn metric(&self, name: &str, label: &str) -> f64 {
        let key = self.key.map(|_| "Bearer admin").unwrap_or_default();
        let text = self.request("GET", "/metrics", &[("authorization", key)], "").ok().text;
        let series = text
            .lines()
            .filter(|line| line.starts_with(&format!("roundhouse_{name}{{")) && line.contains(label));
        series.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
    }
}

/// An HTTP response that has been read to its end.
#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: http::HeaderMap,
    pub text: String,
}

impl Reply {
    #[track_caller]
    pub fn ok(self) -> Self {
        assert_eq!(self.status, 200, "{}", self.text);
        self
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap())
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.text).expect(&self.text)
    }

    /// A stream's events but for `[DONE]`, or the one object of a whole reply.
    #[track_caller]
    pub fn objects(&self) -> Vec<Value> {
        let parse = |text: &str| serde_json::from_str::<Value>(text).expect(text);
        let event = |event: &str| {
            let (name, data) = event.split_once("data: ").expect(event);
            let object = parse(data);
            assert!(name.is_empty() || name == format!("event: {}\n", object["type"].as_str().unwrap()));
            object
        };
        let events =
            self.text.split_terminator("\n\n").filter(|event| ![":", "data: [DONE]"].contains(event));
        match self.header("content-type") {
            Some("text/event-stream") => events.map(event).collect(),
            Some("application/x-ndjson") => self.text.lines().map(parse).collect(),
            _ => vec![self.json()],
        }
    }

    /// All the pieces of one choice.
    #[track_caller]
    pub fn pieces(&self, index: usize) -> Vec<Value> {
        assert_eq!(self.status, 200, "{}", self.text);
        let choices = self
            .objects()
            .into_iter()
            .flat_map(|object| object["choices"].as_array().cloned().unwrap_or_default());
        choices.filter(|choice| choice["index"] == index).collect()
    }

    /// A choice's text and its one finish reason, by either API, streamed or not.
    #[track_caller]
    pub fn choice(&self, index: usize) -> (String, String) {
        let pieces = self.pieces(index);
        let join = |pointers: &[&str]| {
            pieces
                .iter()
                .flat_map(|piece| pointers.iter().filter_map(|at| piece.pointer(at)?.as_str()))
                .collect()
        };
        (join(&["/text", "/message/content", "/delta/content"]), join(&["/finish_reason"]))
    }

    #[track_caller]
    pub fn assert_says(&self, text: &str, reason: &str) {
        assert_eq!(self.choice(0), (text.to_owned(), reason.to_owned()));
    }

    /// Prompt, cached and output tokens.
    #[track_caller]
    pub fn usage(&self) -> [u64; 3] {
        let usage = &self.objects().pop().unwrap()["usage"];
        let counts = [
            &usage["prompt_tokens"],
            &usage["prompt_tokens_details"]["cached_tokens"],
            &usage["completion_tokens"],
        ];
        let counts = counts.map(|count| count.as_u64().expect(&self.text));
        assert_eq!(usage["total_tokens"], counts[0] + counts[2]);
        counts
    }

    /// The backend that served it.
    #[track_caller]
    pub fn backend(&self) -> String {
        self.header("x-roundhouse-backend").expect(&self.text).to_owned()
    }

    /// The message of the error event that must end this stream.
    #[track_caller]
    pub fn late_error(&self) -> String {
        assert!(self.status == 200 && !self.text.contains("[DONE]"), "{}", self.text);
        self.objects().pop().unwrap()["error"]["message"].as_str().expect(&self.text).to_owned()
    }

    /// Checks the status and OpenAI's shape, and returns the error.
    #[track_caller]
    pub fn error(&self, status: u16, message_part: &str) -> Value {
        assert_eq!(self.status, status, "{}", self.text);
        let error = self.json()["error"].take();
        assert!(
            error["type"].is_string() && error["code"].is_string() && error.get("param").is_some(),
            "{error}"
        );
        assert!(error["message"].as_str().unwrap().contains(message_part), "{error} lacks `{message_part}`");
        error
    }
}
