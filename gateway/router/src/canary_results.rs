//! Counts how a canary and the backends that it is to replace have served clients, since the canary began.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, UNIX_EPOCH};

use serde_json::{Value, json};

use crate::lock;
use crate::token_times::{bucket, bucket_seconds};

/// The results of one canary, and of its model's other backends over the same time.
pub(crate) struct CanaryResults {
    /// In seconds since 1970.
    pub(crate) started: u64,
    backends: Mutex<BTreeMap<Arc<str>, BackendResults>>,
}

#[derive(Default)]
struct BackendResults {
    done: u64,
    failed: u64,
    /// Requests that it refused, had no room for, or could not be sent.
    refused: u64,
    /// Its failures and refusals since it last finished a request.
    unserved_in_a_row: u64,
    first_token: Histogram,
    between_tokens: Histogram,
}

/// Counts of times, by [`bucket`].
#[derive(Default)]
struct Histogram(BTreeMap<i32, usize>);

impl Histogram {
    fn add(&mut self, seconds: f64, count: usize) {
        let total = self.0.entry(bucket(seconds)).or_default();
        *total = total.saturating_add(count);
    }

    fn median(&self) -> Option<f64> {
        let half = self.0.values().map(|count| *count as f64).sum::<f64>() / 2.0;
        let mut below = 0.0;
        for (bucket, count) in &self.0 {
            below += *count as f64;
            if *count > 0 && below >= half {
                return Some(bucket_seconds(*bucket));
            }
        }
        None
    }
}

impl CanaryResults {
    pub(crate) fn new() -> Self {
        Self { started: UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(), backends: Mutex::default() }
    }

    /// `outcome` is that of `roundhouse_attempts_total`.
    pub(crate) fn record_attempt(&self, backend: &Arc<str>, outcome: &str) {
        let mut backends = lock(&self.backends);
        let results = backends.entry(backend.clone()).or_default();
        match outcome {
            "done" => results.done += 1,
            "failed" => results.failed += 1,
            _ => results.refused += 1,
        }
        results.unserved_in_a_row = if outcome == "done" { 0 } else { results.unserved_in_a_row + 1 };
    }

    pub(crate) fn record_first_token(&self, backend: &Arc<str>, time: Duration) {
        lock(&self.backends).entry(backend.clone()).or_default().first_token.add(time.as_secs_f64(), 1);
    }

    /// `times` are as [`crate::TokenTimes::finish`] returns them.
    pub(crate) fn record_token_times(&self, backend: &Arc<str>, times: Vec<(f64, usize)>) {
        let mut backends = lock(&self.backends);
        let results = backends.entry(backend.clone()).or_default();
        for (seconds, count) in times {
            results.between_tokens.add(seconds, count);
        }
    }

    /// For the admin API.
    pub(crate) fn describe(&self, backend: &Arc<str>) -> Value {
        let mut backends = lock(&self.backends);
        let results = backends.entry(backend.clone()).or_default();
        json!({
            "backend": backend, "done": results.done, "failed": results.failed, "refused": results.refused,
            "unserved_in_a_row": results.unserved_in_a_row,
            "median_time_to_first_token_seconds": results.first_token.median(),
            "median_time_between_tokens_seconds": results.between_tokens.median(),
        })
    }
}
