//! What the tests of several crates share: tiny models, a scripted engine, the binary as a running server,
//! and the stores' servers. It depends on no crate of ours, so it cannot share a mistake with one.

mod fake;
pub mod gguf_file;
pub mod heads;
mod model;
pub mod reference;
mod server;
pub mod store_servers;
pub mod tiny;
pub mod vision;

use std::time::{Duration, Instant};

use serde_json::{Value, json};

pub use fake::{Fake, Script, finished, saying, token};
pub use image;
pub use model::*;
pub use server::{Reply, Server, roundhouse};

/// Waits for something that another process does. The limit only keeps a failure from hanging.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(60), "this never happened: {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// Returns whether the signal was sent. It uses the shell's `kill`, since small systems have no other.
pub fn kill(signal: &str, process: impl std::fmt::Display) -> bool {
    let command = format!("kill {signal} {process}");
    std::process::Command::new("sh").args(["-c", &command]).output().unwrap().status.success()
}

/// `base` with the fields of `extra` added.
pub fn merged(mut base: Value, extra: Value) -> Value {
    base.as_object_mut().unwrap().extend(extra.as_object().unwrap().clone());
    base
}

pub fn says(text: &str) -> Value {
    json!([{"role": "user", "content": text}])
}
