//! A correct server with every feature that a check looks at.

mod dialects;
pub mod model;
mod openai;
mod request;

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use serde_json::{Value, json};

use crate::wire::{CHAT, COMPLETIONS, EMBEDDINGS, MODELS};

pub const MODEL: &str = "toy";
pub const KEYS: [&str; 2] = ["first-secret", "second-secret"];

#[derive(Clone, Default)]
pub struct Asked {
    pub path: String,
    pub key: Option<String>,
    pub raw: Option<String>,
    /// Null if `raw` is not JSON.
    pub json: Value,
}

impl Asked {
    pub fn streams(&self) -> bool {
        self.json["stream"] == true
    }
}

pub struct Answer {
    pub status: u16,
    pub headers: Vec<(&'static str, String)>,
    /// The body, or its lines or events. A string is sent without quotes.
    pub objects: Vec<Value>,
    pub is_events: bool,
    /// What it takes time to make.
    pub tokens: usize,
}

impl Answer {
    pub fn json(body: Value) -> Self {
        let headers = vec![("content-type", "application/json".into())];
        Self { status: 200, headers, objects: vec![body], is_events: false, tokens: 0 }
    }

    pub fn events(objects: Vec<Value>) -> Self {
        let headers = vec![("content-type", "text/event-stream".into())];
        Self { status: 200, headers, objects, is_events: true, tokens: 0 }
    }

    pub fn error(status: u16, message: &str) -> Self {
        let error = json!({"message": message, "type": "invalid_request_error", "param": null, "code": null});
        Self { status, ..Self::json(json!({"error": error})) }
    }
}

pub struct Toy {
    pub weights: u64,
    pub window: usize,
    ids: AtomicUsize,
    /// The last few prompts, each with its key.
    cache: Mutex<VecDeque<(Option<String>, Vec<String>)>>,
}

impl Default for Toy {
    fn default() -> Self {
        Self { weights: 0, window: 400, ids: AtomicUsize::default(), cache: Mutex::default() }
    }
}

impl Toy {
    fn next_id(&self) -> String {
        format!("id-{}", self.ids.fetch_add(1, Relaxed))
    }

    fn cached(&self, asked: &Asked, prompt: &[String]) -> usize {
        let mut cache = self.cache.lock().unwrap();
        let own = cache.iter().filter(|(key, _)| *key == asked.key);
        let shared =
            own.map(|(_, earlier)| earlier.iter().zip(prompt).take_while(|(a, b)| a == b).count()).max();
        cache.push_front((asked.key.clone(), prompt.to_vec()));
        cache.truncate(4);
        shared.unwrap_or(0)
    }

    pub fn answer(&self, asked: &Asked) -> Answer {
        self.route(asked).unwrap_or_else(|refusal| refusal)
    }

    fn route(&self, asked: &Asked) -> Result<Answer, Answer> {
        if !KEYS.contains(&asked.key.as_deref().unwrap_or_default()) {
            return Err(Answer::error(401, "a wrong key"));
        }
        let model = json!({"id": MODEL, "object": "model", "created": 1, "owned_by": "tests", "max_model_len": self.window});
        let missing = Err(Answer::error(404, "no such route"));
        if asked.raw.is_none() {
            return match asked.path.strip_prefix(MODELS) {
                Some("") => Ok(Answer::json(json!({"object": "list", "data": [model]}))),
                Some("/toy") => Ok(Answer::json(model)),
                _ => missing,
            };
        }
        request::validate(&asked.json)?;
        match asked.path.as_str() {
            CHAT | COMPLETIONS => self.generation(asked),
            EMBEDDINGS => self.embeddings(&asked.json),
            "/v1/responses" => self.responses(&asked.json),
            "/v1/messages" => self.messages(asked),
            "/api/chat" => self.ollama(&asked.json),
            "/" | "/generate" | "/invocations" => self.tgi(asked),
            _ => missing,
        }
    }
}
