//! Tells a request's record what only the dispatcher sees: failed attempts, and waits that led to nothing.

use std::sync::Arc;

use roundhouse_api::{AttemptEnd, Delays, StoryLog};
use tokio::time::Instant;

use super::Dispatcher;
use super::candidates::Candidate;

/// What has happened to one request so far.
#[derive(Default)]
pub(super) struct Story {
    pub(super) log: Option<Arc<dyn StoryLog>>,
    pub(super) delays: Delays,
    /// Set while it waits in the queue.
    pub(super) waiting_since: Option<Instant>,
    /// Until something goes wrong, the reply says all that there is to say.
    has_had_trouble: bool,
    was_accepted: bool,
}

impl Story {
    pub(super) fn note(&mut self, backend: &Arc<str>, end: AttemptEnd) {
        match end {
            AttemptEnd::Accepted => self.was_accepted = true,
            _ => self.has_had_trouble = true,
        }
        if self.has_had_trouble
            && let Some(log) = &self.log
        {
            log.attempt(backend, end);
        }
    }

    pub(super) fn stop_waiting(&mut self) {
        if let Some(since) = self.waiting_since.take() {
            self.delays.queueing += since.elapsed();
        }
    }
}

impl Drop for Story {
    fn drop(&mut self) {
        self.stop_waiting();
        if !self.was_accepted
            && let Some(log) = &self.log
        {
            log.delays(self.delays);
        }
    }
}

impl Dispatcher {
    /// If the first attempt goes to a fallback, says why none of the model's own backends was asked.
    pub(super) fn note_skipped_backends(&mut self, chosen: &Candidate) {
        if self.story.has_had_trouble || chosen.target.is_canary || self.route.is_backend(&chosen.target) {
            return;
        }
        for target in self.route.backends() {
            let endpoints = target.pool.endpoints().unwrap_or_default();
            let reason = if target.pool.is_drained() {
                "the operator has drained it"
            } else if endpoints.iter().any(|endpoint| endpoint.is_in_rotation()) {
                "it is full, or cannot do all that the request asks"
            } else {
                "it is down"
            };
            self.story.note(&target.pool.name, AttemptEnd::Skipped(reason));
        }
    }
}
