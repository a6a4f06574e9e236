//! A stand-in for llama-server that does what each prompt tells it, and counts what it has sent.

use std::io::{Read, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use roundhouse_testkit::{Fake, finished, token};
use serde_json::{Value, json};

pub const PROMPT_TOKENS: u64 = 10;

#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    Stops,
    /// Until the gateway hangs up.
    Stalls,
    Breaks,
    /// With a 400, instead of any token.
    Refuses,
}

/// A completion request whose prompt asks for `output` tokens, and then for `ending`.
pub fn body(output: u32, ending: Ending) -> Value {
    let prompt = [ending as u32, output / 100, output % 100, 1, 1, 1, 1, 1, 1, 1];
    json!({"model": "m", "prompt": prompt, "max_tokens": 1_000_000})
}

pub struct Engine {
    pub url: String,
    sent: Arc<AtomicU64>,
    prompts: Arc<AtomicU64>,
}

impl Engine {
    pub fn start() -> Self {
        let sent = Arc::new(AtomicU64::new(0));
        let prompts = Arc::new(AtomicU64::new(0));
        let (counter, prompt_counter) = (sent.clone(), prompts.clone());
        let url = Fake::listen(move |head, body, socket| {
            let answer =
                |status| format!("HTTP/1.1 {status} Scripted\r\nconnection: close\r\n\r\n").into_bytes();
            if head.starts_with("GET") {
                let facts = json!({
                    "default_generation_settings": {"n_ctx": Fake::CONTEXT},
                    "total_slots": 256,
                    "data": [{"id": "m", "meta": {"n_vocab": 270}}],
                });
                return socket.write_all(&[answer(200), facts.to_string().into()].concat());
            }
            let job: Value = serde_json::from_slice(body)?;
            let ids: Vec<usize> = serde_json::from_value(job["prompt"].clone())?;
            // Any other prompt, such as a chat's, gets as many tokens as it allows.
            let (ending, wanted) =
                if ids[0] <= Ending::Refuses as usize { (ids[0], ids[1] * 100 + ids[2]) } else { (0, 9999) };
            if ending == Ending::Refuses as usize {
                return socket.write_all(&answer(400));
            }
            prompt_counter.fetch_add(ids.len() as u64, SeqCst);
            let count = wanted.min(job["n_predict"].as_u64().unwrap() as usize);
            let mut reply = answer(200);
            reply.extend((1..=count).flat_map(|total| token("x", 1, total)));
            if ending == Ending::Stops as usize {
                reply.extend(finished(if count < wanted { "limit" } else { "eos" }, count));
            }
            counter.fetch_add(count as u64, SeqCst);
            socket.write_all(&reply)?;
            if ending == Ending::Stalls as usize { socket.read(&mut [0]).map(drop) } else { Ok(()) }
        });
        Self { url, sent, prompts }
    }

    pub fn prompt_tokens_read(&self) -> u64 {
        self.prompts.load(SeqCst)
    }

    pub fn tokens_sent(&self) -> u64 {
        self.sent.load(SeqCst)
    }
}
