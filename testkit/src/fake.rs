//! A scripted HTTP server on loopback: a stand-in for llama-server that misbehaves on demand, or for the hub.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Barrier, Mutex};

use serde_json::{Value, json};

/// How a [`Fake`] answers a request to generate.
#[derive(Clone)]
pub enum Script {
    /// Writes each piece by itself, then closes.
    Pieces(Vec<Vec<u8>>),
    /// The same, but then says nothing until the gateway hangs up.
    Stall(Vec<Vec<u8>>),
    /// Writes the first, meets the test at the barrier, and writes the second.
    Paused(Vec<u8>, Arc<Barrier>, Vec<u8>),
    /// Streams tokens with this text until the gateway hangs up.
    Endless(String),
    Status(u16, String),
    /// Each job is answered with the next of these ASCII texts, a byte a token, and the last is repeated.
    Says(Vec<String>),
    /// The same, with the text that this makes of each prompt.
    Answers(fn(&str) -> String),
}

pub fn saying(texts: &[&str]) -> Script {
    Script::Says(texts.iter().map(|text| text.to_string()).collect())
}

pub fn token(text: &str, id: u32, total: usize) -> Vec<u8> {
    format!(
        "data: {}\n\n",
        json!({"content": text, "tokens": [id], "stop": false, "tokens_predicted": total})
    )
    .into()
}

pub fn finished(reason: &str, total: usize) -> Vec<u8> {
    format!(
        "data: {}\n\n",
        json!({"content": "", "tokens": [], "stop": true, "stop_type": reason, "tokens_predicted": total})
    )
    .into()
}

/// An engine on loopback that answers as its [`Script`] says, and records what it is asked.
pub struct Fake {
    pub url: String,
    state: Arc<State>,
}

#[derive(Default)]
struct State {
    script: Mutex<Option<Script>>,
    jobs: Mutex<Vec<Value>>,
    open: AtomicUsize,
}

impl Fake {
    pub const CONTEXT: usize = 1 << 20;

    /// Calls `answer` with the head and the body of each request, and returns the server's URL.
    pub fn listen(
        answer: impl Fn(&str, &[u8], &mut TcpStream) -> io::Result<()> + Send + Sync + 'static,
    ) -> String {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let answer = Arc::new(answer);
        let url = format!("http://{}", listener.local_addr().unwrap());
        std::thread::spawn(move || {
            for socket in listener.incoming() {
                let mut reader = BufReader::new(socket.unwrap());
                let answer = answer.clone();
                std::thread::spawn(move || {
                    let mut head = String::new();
                    while reader.read_line(&mut head)? > 2 {}
                    let length =
                        head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
                    let mut body = vec![0; length.unwrap_or(0)];
                    reader.read_exact(&mut body)?;
                    reader.get_ref().set_nodelay(true)?;
                    answer(&head, &body, reader.get_mut())
                });
            }
        });
        url
    }

    pub fn llama_server(script: Script) -> Self {
        let state = Arc::new(State { script: Some(script).into(), ..State::default() });
        let shared = state.clone();
        let url = Self::listen(move |head, body, socket| {
            if head.starts_with("GET") {
                let facts = json!({"default_generation_settings": {"n_ctx": Self::CONTEXT}, "data": [{"meta": {"n_vocab": 270}}]});
                return play(Script::Status(200, facts.to_string()), socket);
            }
            let job: Value = serde_json::from_slice(body)?;
            let script = match shared.script.lock().unwrap().as_mut().unwrap() {
                Script::Says(texts) if texts.len() > 1 => Script::Says(vec![texts.remove(0)]),
                Script::Answers(answer) => Script::Says(vec![answer(&super::spelled(&job["prompt"]))]),
                script => script.clone(),
            };
            shared.jobs.lock().unwrap().push(job);
            shared.open.fetch_add(1, SeqCst);
            let played = play(script, socket);
            shared.open.fetch_sub(1, SeqCst);
            played
        });
        Self { url, state }
    }

    /// Answers "ok", in one token.
    pub fn agreeable() -> Self {
        Self::llama_server(Script::Pieces(vec![token("ok", 1, 1), finished("eos", 1)]))
    }

    pub fn backend(&self, name: &str) -> String {
        format!("[backends.{name}]\ndriver = 'llamacpp'\nurl = '{}/v1/'", self.url)
    }

    pub fn play(&self, script: Script) {
        *self.state.script.lock().unwrap() = Some(script);
    }

    pub fn jobs(&self) -> Vec<Value> {
        self.state.jobs.lock().unwrap().clone()
    }

    pub fn last_job(&self) -> Value {
        self.jobs().pop().unwrap()
    }

    pub fn open_jobs(&self) -> usize {
        self.state.open.load(SeqCst)
    }
}

fn play(script: Script, socket: &mut TcpStream) -> io::Result<()> {
    let status = if let Script::Status(status, _) = script { status } else { 200 };
    write!(socket, "HTTP/1.1 {status} Scripted\r\nconnection: close\r\n\r\n")?;
    let mut write_apart = |piece: &Vec<u8>| {
        // Long enough that the gateway nearly always reads them apart; it must not matter if not.
        std::thread::sleep(std::time::Duration::from_millis(2));
        socket.write_all(piece)
    };
    match script {
        Script::Status(_, body) => socket.write_all(body.as_bytes()),
        Script::Pieces(pieces) => pieces.iter().try_for_each(write_apart),
        Script::Stall(pieces) => {
            pieces.iter().try_for_each(&mut write_apart).and_then(|()| socket.read(&mut [0]).map(drop))
        }
        Script::Paused(first, barrier, second) => {
            write_apart(&first)?;
            barrier.wait();
            write_apart(&second)
        }
        Script::Says(texts) => {
            let tokens = texts[0].chars().zip(1..).map(|(c, total)| token(&c.to_string(), c.into(), total));
            let total = texts[0].len() + 1;
            let end = [token("", super::ENDS[0], total), finished("eos", total)];
            socket.write_all(&Vec::from_iter(tokens.chain(end)).concat())
        }
        Script::Answers(_) => unreachable!("it needs a prompt"),
        Script::Endless(text) => {
            (1..=Fake::CONTEXT).try_for_each(|total| socket.write_all(&token(&text, 1, total)))
        }
    }
}
