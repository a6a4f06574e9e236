//! Counts how one shadow's replies have compared since it began, and remembers which requests differed.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Mutex;
use std::time::UNIX_EPOCH;

use serde_json::{Value, json};

use crate::lock;

/// How many of the latest differences are listed.
const MAX_DIFFERENCES: usize = 100;

/// How a mirrored request compared with the live one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Outcome {
    Same,
    /// The greedy texts part at a near tie.
    Rounding,
    Sampled,
    DifferentPromptTokens,
    DifferentText,
    /// The texts differ, and no logprobs tell whether rounding is the cause.
    UncheckedText,
    DifferentFinishReason,
    Failed,
    Dropped,
}

impl Outcome {
    /// Its label in the metrics.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Same => "same",
            Self::Rounding => "rounding",
            Self::Sampled => "sampled",
            Self::DifferentPromptTokens => "different_prompt_tokens",
            Self::DifferentText | Self::UncheckedText => "different_text",
            Self::DifferentFinishReason => "different_finish_reason",
            Self::Failed => "failed",
            Self::Dropped => "dropped",
        }
    }
}

/// One shadow's share of the requests, and its results.
pub(crate) struct ShadowResults {
    pub(crate) share: f64,
    /// In seconds since 1970.
    started: u64,
    counts: Mutex<Counts>,
}

#[derive(Default)]
struct Counts {
    outcomes: BTreeMap<&'static str, u64>,
    unchecked: u64,
    /// The ids of the requests, the latest first.
    differences: VecDeque<(String, Outcome)>,
}

impl ShadowResults {
    pub(crate) fn new(share: f64) -> Self {
        Self { share, started: UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(), counts: Mutex::default() }
    }

    pub(crate) fn record(&self, request_id: &str, outcome: Outcome) {
        let mut counts = lock(&self.counts);
        *counts.outcomes.entry(outcome.name()).or_default() += 1;
        counts.unchecked += u64::from(outcome == Outcome::UncheckedText);
        if !matches!(outcome, Outcome::Same | Outcome::Rounding | Outcome::Sampled | Outcome::Dropped) {
            counts.differences.push_front((request_id.to_owned(), outcome));
            counts.differences.truncate(MAX_DIFFERENCES);
        }
    }

    /// For the admin API.
    pub(crate) fn describe(&self, backend: &str) -> Value {
        let counts = lock(&self.counts);
        let difference = |(id, outcome): &(String, Outcome)| json!({"id": id, "outcome": outcome.name(), "unchecked": *outcome == Outcome::UncheckedText});
        json!({
            "backend": backend, "share": self.share, "started": self.started, "outcomes": counts.outcomes,
            "unchecked": counts.unchecked, "differences": Value::from_iter(counts.differences.iter().map(difference)),
        })
    }
}
