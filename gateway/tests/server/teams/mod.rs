//! Sharing one endpoint: identity, rates, budgets, the ledger, reloads, and replicas.

mod alerts;
mod backup;
mod budgets;
mod chargeback;
mod defaults;
mod engine;
mod estimates;
mod fairness;
mod incidents;
mod key_limits;
mod keys;
mod load;
mod oidc;
mod on_store_servers;
mod rates;
mod reload;
mod roles;
mod stored_tenants;
mod stores;
mod stories;
mod usage;

use std::io::{BufRead, BufReader};
use std::net::TcpStream;
use std::process::{Command, ExitStatus};

use roundhouse_testkit::*;
use serde_json::{Value, json};
use tempfile::TempDir;

use self::engine::{Ending, Engine};

/// One config, its store and its engine, which outlive the replicas that serve them.
struct Site {
    folder: TempDir,
    engine: Engine,
}

impl Site {
    /// Serves the models "m" and "other". The admin key is "admin".
    fn new(top: &str) -> Self {
        let site = Self { folder: tempfile::tempdir().unwrap(), engine: Engine::start() };
        Model::random().write(&site.folder.path().join("tiny"));
        site.configure(top);
        site
    }

    fn configure(&self, top: &str) {
        let config = format!(
            "admin_key = 'admin'\n{top}\n[backends.old]\ndriver = 'llamacpp'\nurl = '{}'
            [models.other]\nbackends = ['old']\ntokenizer = 'tiny'\nprice = {{ input = 0, output = 0 }}
            [models.m]\nbackends = ['old']\ntokenizer = 'tiny'\nprice = {{ input = 1000, output = 2000 }}",
            self.engine.url
        );
        std::fs::write(self.folder.path().join("roundhouse.toml"), config).unwrap();
    }

    fn edit(&self, from: &str, to: &str) {
        let file = self.folder.path().join("roundhouse.toml");
        let config = std::fs::read_to_string(&file).unwrap();
        assert!(config.contains(from), "{from}");
        std::fs::write(file, config.replace(from, to)).unwrap();
    }

    fn serve(&self) -> Server {
        let folder = tempfile::tempdir().unwrap();
        let mut command = roundhouse(&folder);
        command.args(["serve", "--no-watch", "--config"]).arg(self.folder.path().join("roundhouse.toml"));
        Server::spawn(command, folder)
    }

    fn command(&self, arguments: &str) -> Command {
        let mut command = roundhouse(&self.folder);
        command.args(arguments.split(' '));
        command
    }

    /// What the command prints.
    #[track_caller]
    fn run(&self, arguments: &str) -> String {
        let output = self.command(arguments).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap().trim_end().to_owned()
    }

    #[track_caller]
    fn rows(&self, arguments: &str) -> Vec<Value> {
        let list: Value = serde_json::from_str(&self.run(&format!("{arguments} --json"))).unwrap();
        list["data"].as_array().unwrap().clone()
    }

    /// Requests, prompt tokens and output tokens that are in the store.
    fn totals(&self) -> [u64; 3] {
        let all = &self.rows("usage --by= --from 2026-01-01")[0];
        ["requests", "prompt_tokens", "output_tokens"].map(|column| all[column].as_u64().unwrap())
    }
}

/// What these tests do to a server, as its tenants and as its operator.
trait TeamsClient {
    /// An empty key is none.
    fn with(&self, key: &str, method: &str, path: &str, body: Value) -> Reply;
    fn admin(&self, path: &str) -> Reply;
    /// The rows of a list of the admin API.
    fn list(&self, path: &str) -> Vec<Value>;
    /// Makes a key as the operator, and returns its id and its secret.
    fn new_key(&self, settings: Value) -> [String; 2];
    /// Ten tokens of prompt, for a reply that stops by itself after `output`.
    fn ask(&self, key: &str, output: u32, fields: Value) -> Reply;
    /// Sends a request for a stream, and reads nothing.
    fn stream(&self, key: &str, body: Value) -> Stream;
    /// A stream that has had `tokens`, and gets no more.
    fn stalled(&self, key: &str, tokens: u32) -> Stream;
    /// The sum of the series whose line starts with `roundhouse_NAME`.
    fn gauge(&self, name: &str) -> f64;
    /// Spends the rest of a budget, and says how much that was. Under 11 tokens cannot be spent.
    fn rest(&self, key: &str) -> u64;
    fn stop(self, signal: &str) -> ExitStatus;
    fn reload(&self);
}

impl TeamsClient for Server {
    fn with(&self, key: &str, method: &str, path: &str, body: Value) -> Reply {
        self.request(method, path, &[("authorization", &format!("Bearer {key}"))], body.to_string())
    }

    fn admin(&self, path: &str) -> Reply {
        self.with("admin", "GET", path, Value::Null)
    }

    #[track_caller]
    fn list(&self, path: &str) -> Vec<Value> {
        self.admin(path).ok().json()["data"].as_array().unwrap().clone()
    }

    #[track_caller]
    fn new_key(&self, settings: Value) -> [String; 2] {
        let made = self.with("admin", "POST", "/admin/keys", settings);
        ["id", "key"].map(|field| made.json()[field].as_str().expect(&made.text).to_owned())
    }

    fn ask(&self, key: &str, output: u32, fields: Value) -> Reply {
        self.with(key, "POST", "/v1/completions", merged(engine::body(output, Ending::Stops), fields))
    }

    fn stream(&self, key: &str, body: Value) -> Stream {
        let body = merged(body, json!({"stream": true})).to_string();
        let head =
            format!("POST /v1/completions HTTP/1.1\r\nhost: x\r\nconnection: close\r\nx-api-key: {key}\r\n");
        Stream(BufReader::new(self.send(&format!("{head}content-length: {}\r\n\r\n{body}", body.len()))))
    }

    fn stalled(&self, key: &str, tokens: u32) -> Stream {
        let mut stream = self.stream(key, engine::body(tokens, Ending::Stalls));
        assert_eq!(stream.read(tokens), tokens);
        stream
    }

    fn gauge(&self, name: &str) -> f64 {
        let text = self.admin("/metrics").ok().text;
        let lines = text.lines().filter(|line| line.starts_with(&format!("roundhouse_{name}")));
        lines.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
    }

    fn rest(&self, key: &str) -> u64 {
        let reply = self.ask(key, 10_000, json!({}));
        if reply.status == 429 {
            assert_eq!(reply.error(429, "budget")["code"], "insufficient_quota");
            return 0;
        }
        assert_eq!(reply.choice(0).1, "length");
        reply.usage()[0] + reply.usage()[2]
    }

    fn stop(mut self, signal: &str) -> ExitStatus {
        self.signal(signal);
        self.process.wait().unwrap()
    }

    fn reload(&self) {
        let before = self.gauge("reloads_total");
        self.signal("-HUP");
        eventually("the config is read again", || self.gauge("reloads_total") > before);
    }
}

struct Stream(BufReader<TcpStream>);

impl Stream {
    /// Reads until `tokens` more have come or the stream has ended, and says how many came.
    fn read(&mut self, tokens: u32) -> u32 {
        let lines = (&mut self.0).lines().map_while(Result::ok);
        lines.filter(|line| line.contains(r#""text":"x""#)).take(tokens as usize).count() as u32
    }
}

/// Runs `work` on `callers` threads at once.
fn at_once<T: Send>(callers: usize, work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    let (start, work) = (&std::sync::Barrier::new(callers), &work);
    std::thread::scope(|scope| {
        let threads =
            Vec::from_iter((0..callers).map(|caller| scope.spawn(move || (start.wait(), work(caller)).1)));
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}
