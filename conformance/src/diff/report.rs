//! What `diff` found, and its verdict.

use std::collections::BTreeMap;

use serde::Serialize;

use super::Pair;
use super::cause::Cause;
use super::defaults::Defaults;
use super::remedy;
use crate::output::{Terminal, word};
use crate::wire::Reply;

/// How alike two servers' replies to one request are.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Similarity {
    Same,
    /// The texts part at a near tie.
    Rounding,
    /// The old server differs as much from itself.
    Unstable,
    Different,
}

/// The outcome of the whole comparison.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Verdict {
    Same,
    Different,
    Inconclusive,
}

/// What the report shows of one reply.
#[derive(Serialize)]
pub(super) struct Answer {
    status: u16,
    prompt_tokens: Option<u64>,
    finish_reason: String,
    tool_calls: Vec<(String, serde_json::Value)>,
    /// The reply, or the error's message.
    text: String,
    ms: f64,
}

impl Answer {
    pub(super) fn of(reply: &Reply) -> Self {
        Self {
            status: reply.status,
            prompt_tokens: reply.count("prompt_tokens"),
            finish_reason: reply.first().finish.clone(),
            tool_calls: reply.first().called(),
            text: if reply.is_ok() { reply.said() } else { crate::wire::excerpt(&reply.message()) },
            ms: (reply.ended - reply.sent).as_micros() as f64 / 1000.0,
        }
    }
}

/// The replies of both servers to one request, and how they differ.
#[derive(Serialize)]
pub(super) struct Comparison {
    pub(super) name: String,
    pub(super) result: Similarity,
    pub(super) cause: Option<Cause>,
    pub(super) differences: Vec<String>,
    pub(super) curl: Vec<String>,
    pub(super) old: Answer,
    pub(super) new: Answer,
}

impl Comparison {
    fn served(&self) -> bool {
        (self.old.status, self.new.status) == (200, 200)
    }

    pub(super) fn show(&self, terminal: &mut Terminal) {
        let remark = match self.cause {
            Some(cause) => format!(": {}", cause.name()),
            None if !self.served() => format!(" (status {} from both)", self.old.status),
            None => String::new(),
        };
        terminal.say(format!("{:<10} {}{remark}", word(self.result), self.name));
        self.differences.iter().for_each(|difference| terminal.say(format!("             {difference}")));
    }
}

/// One of the two servers, as the report describes it.
#[derive(Serialize)]
struct Side {
    url: String,
    model: String,
    /// The median time of the requests that both servers served.
    median_ms: f64,
    /// With those that looked for causes and defaults.
    requests_sent: usize,
}

/// A cause that was found, and the evidence for it.
#[derive(Serialize)]
struct Reason {
    name: Cause,
    evidence: String,
}

#[derive(Serialize)]
pub(super) struct Report {
    pub(super) verdict: Verdict,
    /// The most frequent first.
    causes: Vec<Reason>,
    /// The lines of Roundhouse's config that would remove the causes.
    config: Vec<String>,
    notes: Vec<String>,
    old: Side,
    new: Side,
    requests: Vec<Comparison>,
}

impl Report {
    pub(super) fn new(pair: &Pair, requests: Vec<Comparison>, defaults: Defaults) -> Self {
        let mut counts = BTreeMap::<Cause, usize>::new();
        requests
            .iter()
            .filter_map(|request| request.cause)
            .for_each(|cause| *counts.entry(cause).or_default() += 1);
        let mut counts = Vec::from_iter(counts);
        counts.sort_by_key(|(_, count)| std::cmp::Reverse(*count));
        let found = Vec::from_iter(counts.iter().map(|(cause, _)| *cause));
        let config = remedy::config(&pair.sides[1].client.model, &found, &defaults.differences);
        let of_requests = counts.into_iter().map(|(name, count)| Reason {
            name,
            evidence: format!("{} ({count} of {} requests)", name.evidence(), requests.len()),
        });
        let of_defaults = defaults
            .differences
            .into_iter()
            .map(|difference| Reason { name: Cause::Defaults, evidence: difference.evidence });
        let causes = Vec::from_iter(of_requests.chain(of_defaults));

        let served = Vec::from_iter(requests.iter().filter(|request| request.served()));
        let unstable = served.iter().filter(|request| request.result == Similarity::Unstable).count();
        let verdict = match () {
            _ if !causes.is_empty() => Verdict::Different,
            _ if served.is_empty() || 2 * unstable > served.len() => Verdict::Inconclusive,
            _ => Verdict::Same,
        };
        let side = |side: usize| {
            let mut times =
                Vec::from_iter(served.iter().map(|request| [&request.old, &request.new][side].ms));
            times.sort_by(f64::total_cmp);
            let client = &pair.sides[side].client;
            let median_ms = times.get(times.len() / 2).copied().unwrap_or(0.0);
            Side {
                url: client.server.root.to_string(),
                model: client.model.clone(),
                median_ms,
                requests_sent: client.requests_sent(),
            }
        };
        let untold = Some(defaults.untold.join(", ")).filter(|names| !names.is_empty());
        let notes =
            Vec::from_iter(untold.map(|names| format!("These defaults could not be compared: {names}")));
        Self { verdict, causes, config, notes, old: side(0), new: side(1), requests }
    }

    pub(super) fn show(&self, terminal: &mut Terminal) {
        let [same, rounding, unstable, different] =
            [Similarity::Same, Similarity::Rounding, Similarity::Unstable, Similarity::Different]
                .map(|result| self.requests.iter().filter(|request| request.result == result).count());
        terminal.say("");
        terminal.say(format!("{same} same, {rounding} rounding, {unstable} unstable, {different} different"));
        terminal.say(format!("Median latency: {:.0} ms → {:.0} ms", self.old.median_ms, self.new.median_ms));
        terminal.say(format!("Requests sent: {} → {}", self.old.requests_sent, self.new.requests_sent));
        self.notes.iter().for_each(|note| terminal.say(note));
        for cause in &self.causes {
            terminal.say(format!("Likely cause: {}: {}", cause.name.name(), cause.evidence));
        }
        if !self.config.is_empty() {
            terminal.say(
                "If the new server is Roundhouse, these lines of its config bring it nearer to the old:",
            );
            self.config.iter().for_each(|line| terminal.say(format!("    {line}")));
        }
        terminal.say(format!("Verdict: {}", word(self.verdict)));
    }
}
