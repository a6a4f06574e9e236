//! Stand-ins for other engines, as strict as they are, over the native engine.
//!
//! Each takes and refuses what its original does, and streams in its wire format. They only stream,
//! and they accept tools and images without acting on them. Penalties and the order of the
//! sampling filters are the native engine's.

mod discovery;
mod errors;
mod exchange;
mod fields;
mod grammar;
mod length;
mod llamacpp;
mod lmdeploy;
mod model;
mod ollama;
mod openai;
mod run;
mod sglang;
mod tests;
mod text;
mod tgi;
mod triton;

use std::collections::HashMap;
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use errors::Answer;
use exchange::Exchange;
use serde_json::Value;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Vllm,
    Sglang,
    Trtllm,
    LlamaCpp,
    Ollama,
    Tgi,
    Lmdeploy,
    Triton,
    Dynamo,
    Nim,
    OpenAi,
}

use Kind::*;

impl Kind {
    pub const ALL: [Kind; 11] =
        [Vllm, Sglang, Trtllm, LlamaCpp, Ollama, Tgi, Lmdeploy, Triton, Dynamo, Nim, OpenAi];

    pub fn driver(self) -> &'static str {
        match self {
            Vllm => "vllm",
            Sglang => "sglang",
            Trtllm => "trtllm",
            LlamaCpp => "llamacpp",
            Ollama => "ollama",
            Tgi => "tgi",
            Lmdeploy => "lmdeploy",
            Triton => "triton",
            Dynamo => "dynamo",
            Nim => "nim",
            OpenAi => "openai",
        }
    }

    fn generation_route(self, path: &str) -> Option<fn(&mut Exchange) -> Answer> {
        Some(match (self, path) {
            (Triton, _) => return triton::model_in(path, "/generate_stream").and(Some(triton::generate)),
            (_, "/v1/chat/completions" | "/v1/completions") => openai::generate,
            (Sglang, "/generate") => sglang::generate,
            (Lmdeploy, "/generate") => lmdeploy::generate,
            (LlamaCpp, "/completion" | "/completions") => llamacpp::generate,
            (Ollama, "/api/generate" | "/api/chat") => ollama::generate,
            (Tgi, "/generate_stream") => tgi::generate,
            _ => return None,
        })
    }
}

#[derive(Clone, Debug)]
pub enum Fault {
    /// After so many tokens, cuts the connection.
    CloseAfter(usize),
    /// After so many tokens, says nothing until it is hung up on.
    StallAfter(usize),
    /// After so many tokens, fails in the engine's own form.
    ErrorAfter(usize),
    /// An engine that would queue instead says that it is unavailable.
    Overloaded,
    BadRequest,
    /// Takes a grammar, and generates without it.
    IgnoresGrammars,
    /// A body that starts with `data:` is sent as an event stream.
    Status(u16, String),
    /// A 200 of random bytes.
    Garbage,
    Html,
    EndlessLine,
    /// No response head.
    Silent,
    /// A correct reply, in pieces that are cut inside every multi-byte character. Engines that can also
    /// send keep-alive comments, or two tokens in an event.
    Bytewise,
}

#[derive(Clone, Debug)]
pub struct Seen {
    /// With its query.
    pub path: String,
    pub head: String,
    pub body: Value,
}

/// Stops listening and cuts its connections when dropped.
pub struct Engine {
    pub url: String,
    address: SocketAddr,
    state: Arc<State>,
    acceptor: Option<JoinHandle<()>>,
}

#[derive(Default)]
struct State {
    fault: Mutex<Option<Fault>>,
    unhealthy: AtomicBool,
    version: Mutex<Option<&'static str>>,
    stopped: AtomicBool,
    requests: Mutex<Vec<Seen>>,
    probes: AtomicUsize,
    open: AtomicUsize,
    connections: Mutex<HashMap<usize, TcpStream>>,
    /// The context that Ollama last loaded its model with, or zero.
    loaded_context: AtomicUsize,
}

impl Engine {
    pub const MODEL: &str = "served";
    /// A LoRA adapter that generates as the base model does.
    pub const ADAPTER: &str = "adapter";

    pub fn start(kind: Kind, folder: &Path) -> Self {
        Self::start_at(kind, folder, ([127, 0, 0, 1], 0).into())
    }

    pub fn start_at(kind: Kind, folder: &Path, address: SocketAddr) -> Self {
        let (model, state) = (Arc::new(model::Model::load(kind, folder)), Arc::<State>::default());
        let listener = TcpListener::bind(address).unwrap();
        let (address, shared) = (listener.local_addr().unwrap(), state.clone());
        let acceptor = thread::spawn(move || {
            let sockets = listener.incoming().take_while(|_| !shared.stopped.load(SeqCst));
            for (number, socket) in sockets.flatten().enumerate() {
                let (model, state) = (model.clone(), shared.clone());
                state.connections.lock().unwrap().insert(number, socket.try_clone().unwrap());
                thread::spawn(move || {
                    let next = || answer(Exchange::read(kind, &model, &state, &socket)?);
                    // After a panic too, the connection must close, or a test would hang on it.
                    let _ = catch_unwind(AssertUnwindSafe(|| while next().is_ok() {}));
                    state.connections.lock().unwrap().remove(&number);
                });
            }
        });
        Self { url: format!("http://{address}"), address, state, acceptor: Some(acceptor) }
    }

    /// Holds for every generation request from now on.
    pub fn fail(&self, fault: Option<Fault>) {
        *self.state.fault.lock().unwrap() = fault;
    }

    /// An unhealthy engine answers 503 on its discovery and health routes, and still generates.
    pub fn set_healthy(&self, healthy: bool) {
        self.state.unhealthy.store(!healthy, SeqCst);
    }

    /// Changes only what TensorRT-LLM says that its version is.
    pub fn set_version(&self, version: &'static str) {
        *self.state.version.lock().unwrap() = Some(version);
    }

    /// The generation requests so far.
    pub fn requests(&self) -> Vec<Seen> {
        self.state.requests.lock().unwrap().clone()
    }

    /// The number of other requests so far.
    pub fn probes(&self) -> usize {
        self.state.probes.load(SeqCst)
    }

    /// The generation requests that are still being answered.
    pub fn open(&self) -> usize {
        self.state.open.load(SeqCst)
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.state.stopped.store(true, SeqCst);
        // A connection wakes the acceptor; once that has ended, the port is free.
        if TcpStream::connect(self.address).is_ok() {
            let _ = self.acceptor.take().map(JoinHandle::join);
        }
        for socket in self.state.connections.lock().unwrap().values() {
            let _ = socket.shutdown(Shutdown::Both);
        }
    }
}

/// Halts if the connection is not to be used again.
fn answer(mut x: Exchange) -> Answer {
    let state = x.state;
    let Some(route) = x.kind.generation_route(x.path()).filter(|_| x.method() == "POST") else {
        state.probes.fetch_add(1, SeqCst);
        let answer = discovery::answer(&mut x);
        return errors::conclude(&mut x, answer);
    };
    x.fault = state.fault.lock().unwrap().clone();
    state.open.fetch_add(1, SeqCst);
    state.requests.lock().unwrap().push(x.seen.clone());
    let answer = x.misbehave().and_then(|()| x.check_body()).and_then(|()| route(&mut x));
    let concluded = errors::conclude(&mut x, answer);
    state.open.fetch_sub(1, SeqCst);
    concluded
}
