//! A backend on trial, which gets a share of the conversations until too many of its requests fail.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use roundhouse_api::{Prompt, Request, Role};

use crate::canary_results::CanaryResults;
use crate::lock;

/// The error rate is the failures among the last `WINDOW` requests, divided by at least `FEWEST`.
const WINDOW: usize = 100;
const FEWEST: usize = 20;
/// What names a conversation that is one raw prompt, growing.
const OPENING_BYTES: usize = 256;

/// Decides which conversations go to a model's canary, and withdraws it if too many fail.
pub struct Canary {
    pub(crate) weight: f64,
    max_error_rate: f64,
    failed: Mutex<VecDeque<bool>>,
    withdrawn: AtomicBool,
    pub(crate) results: CanaryResults,
}

impl Canary {
    pub fn new(weight: f64, max_error_rate: f64) -> Self {
        Self {
            weight,
            max_error_rate,
            failed: Mutex::default(),
            withdrawn: false.into(),
            results: CanaryResults::new(),
        }
    }

    /// A conversation is named by its tenant and its opening, so every turn and every replica agree, and
    /// raising the weight moves none back.
    pub(crate) fn takes(&self, request: &Request) -> bool {
        let mut hasher = blake3::Hasher::new();
        hasher.update(request.caller.tenant.as_bytes());
        match request.prompts.first() {
            Some(Prompt::Chat(chat)) => {
                let first = chat.messages.iter().find(|message| message.role == Role::User);
                hasher.update(first.map_or("", |message| &message.content).as_bytes())
            }
            Some(Prompt::Text(text)) => hasher.update(&text.as_bytes()[..text.len().min(OPENING_BYTES)]),
            Some(Prompt::Tokens(ids)) => {
                hasher.update(&Vec::from_iter(ids.iter().flat_map(|id| id.to_le_bytes()).take(OPENING_BYTES)))
            }
            None => &mut hasher,
        };
        let place = hasher.finalize().as_bytes()[..4]
            .iter()
            .fold(0.0, |place, byte| (place + f64::from(*byte)) / 256.0);
        place < self.weight && !self.is_withdrawn()
    }

    /// Returns whether this withdraws it.
    pub(crate) fn record(&self, has_failed: bool) -> bool {
        let mut failed = lock(&self.failed);
        failed.push_front(has_failed);
        failed.truncate(WINDOW);
        let rate = failed.iter().filter(|failed| **failed).count() as f64 / failed.len().max(FEWEST) as f64;
        rate > self.max_error_rate && !self.withdrawn.swap(true, Relaxed)
    }

    pub(crate) fn is_withdrawn(&self) -> bool {
        self.withdrawn.load(Relaxed)
    }
}
