//! The record of a running request. The writer reads it too, so that a long reply's usage is stored as it grows.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use roundhouse_api::{AttemptEnd, Delays, Error, Reply, StoryLog, Usage};

use super::{DescribeError, MAX_WAITING, Sums};
use crate::rules::RulesSnapshot;
use crate::store::{Attempt, Failure, Record, Totals, TotalsKey};
use crate::tenant::first_characters;
use crate::{Price, locked};

/// A story has a request's first attempts, and its last.
const MAX_ATTEMPTS: usize = 20;
const MAX_MESSAGE_CHARACTERS: usize = 300;

pub(super) struct SharedRecord(pub(super) Mutex<OpenRecord>);

pub(super) struct OpenRecord {
    record: Record,
    price: Price,
    /// Those that admitted the request, for the prices of its backends.
    rules: Arc<RulesSnapshot>,
    backend_price: Price,
    /// Where another backend has gone on with the reply: the usage and the backends' cost up to there.
    continued_from: Option<(Usage, i64)>,
    /// Those of the key, its owner and the end user, for each that has a budget.
    accounts: Vec<Arc<str>>,
    route: &'static str,
    describe_error: DescribeError,
    began: Instant,
    /// The part of the record that has gone into the sums, and the backend that it went under.
    posted: Totals,
    posted_backend: Option<Arc<str>>,
}

pub(super) fn failure(code: &str, error: &Error) -> Failure {
    Failure {
        code: code.into(),
        message: first_characters(error.without_callers_text(), MAX_MESSAGE_CHARACTERS).into(),
    }
}

impl OpenRecord {
    pub(super) fn new(
        record: Record,
        rules: Arc<RulesSnapshot>,
        accounts: Vec<Arc<str>>,
        route: &'static str,
        describe_error: DescribeError,
    ) -> Self {
        Self {
            price: rules.price(&record.model).unwrap_or_default(),
            record,
            rules,
            continued_from: None,
            backend_price: Price::default(),
            accounts,
            route,
            describe_error,
            began: Instant::now(),
            posted: Totals::default(),
            posted_backend: None,
        }
    }

    fn elapsed_ms(&self) -> i64 {
        self.began.elapsed().as_millis() as i64
    }

    pub(super) fn accepted(&mut self, reply: &Reply, is_streamed: bool) {
        self.record.backend = Some(reply.backend.clone());
        self.record.delays = reply.delays;
        self.backend_price = self.rules.backend_price(&reply.backend);
        if is_streamed {
            self.record.status = Some(200);
        }
    }

    /// A backend that goes on with a reply reads the prompt again, and all that has been written.
    fn backend_cost(&self) -> i64 {
        let usage = self.record.usage;
        let Some((before, cost)) = self.continued_from else { return self.backend_price.of(usage) };
        let rest = Usage {
            prompt_tokens: usage.prompt_tokens + before.output_tokens,
            output_tokens: usage.output_tokens.saturating_sub(before.output_tokens),
            ..Usage::default()
        };
        cost.saturating_add(self.backend_price.of(rest))
    }

    pub(super) fn observe(&mut self, usage: Usage) {
        self.record.usage = usage;
        if usage.output_tokens > 0 && self.record.first_token_ms.is_none() {
            self.record.first_token_ms = Some(self.elapsed_ms());
        }
    }

    pub(super) fn failed(&mut self, error: &Error) {
        let (status, code) = (self.describe_error)(self.route, error);
        self.record.status.get_or_insert(status);
        self.record.failures.get_or_insert_default().error = Some(failure(code, error));
    }

    pub(super) fn has_been_posted(&self) -> bool {
        self.posted != Totals::default()
    }

    /// Returns the record as it is now, unless nothing has changed since the last time.
    pub(super) fn progress(&mut self, sums: &mut Sums) -> Option<Record> {
        if self.record.totals() == self.posted && self.record.backend == self.posted_backend {
            return None;
        }
        self.post(sums);
        self.posted_backend = self.record.backend.clone();
        Some(self.record.clone())
    }

    pub(super) fn close(&mut self, outcome: &'static str, sums: &mut Sums) -> Record {
        self.record.outcome = outcome;
        if outcome == "done" {
            self.record.status = Some(200);
        }
        self.post(sums);
        std::mem::take(&mut self.record)
    }

    /// Brings the record up to date, and adds what is new in it to `sums`.
    fn post(&mut self, sums: &mut Sums) {
        self.record.cost = self.price.of(self.record.usage);
        self.record.backend_cost = self.backend_cost();
        self.record.duration_ms = self.elapsed_ms();
        let mut place = self.record.totals_key();
        // Tokens' subjects and end users come without end. Tenants, models and backends are the operator's.
        if sums.totals.len() >= MAX_WAITING && !sums.totals.contains_key(&place) {
            place.key = "".into();
            place.end_user = None;
        }
        // A refusal costs its caller nothing, so it must not add rows for each name that the caller makes up.
        let is_only_refused = self.record.is_refused() && !self.has_been_posted();
        if is_only_refused {
            place.end_user = None;
            self.accounts.clear();
        }
        let totals = self.record.totals();
        let mut more = totals - self.posted;
        for account in &self.accounts {
            *sums.inner_spending.entry((account.clone(), place.day)).or_default() += more.into();
        }
        if self.has_been_posted() && self.posted_backend != place.backend {
            // It was counted while it waited for a backend.
            let earlier = TotalsKey { backend: self.posted_backend.take(), ..place.clone() };
            *sums.totals.entry(earlier).or_default() += Totals::default() - self.posted;
            more = totals;
        }
        *sums.totals.entry(place).or_default() += more;
        self.posted = totals;
    }
}

impl StoryLog for SharedRecord {
    fn attempt(&self, backend: &Arc<str>, end: AttemptEnd) {
        let mut open = locked(&self.0);
        if matches!(end, AttemptEnd::Accepted) && open.record.backend.is_some() {
            open.continued_from = Some((open.record.usage, open.backend_cost()));
            open.backend_price = open.rules.backend_price(backend);
        }
        let (outcome, error) = match end {
            AttemptEnd::Accepted => ("accepted", None),
            AttemptEnd::Failed(error) => {
                ("failed", Some(failure((open.describe_error)(open.route, error).1, error)))
            }
            AttemptEnd::Skipped(reason) => {
                ("skipped", Some(Failure { code: "unavailable".into(), message: reason.into() }))
            }
        };
        let attempt = Attempt {
            backend: backend.clone(),
            outcome: outcome.into(),
            at_ms: Some(open.elapsed_ms()),
            error,
        };
        let attempts = &mut open.record.failures.get_or_insert_default().attempts;
        // The backend that had accepted the request has failed in the middle of its reply.
        attempts.pop_if(|last| last.error.is_none());
        attempts.truncate(MAX_ATTEMPTS - 1);
        attempts.push(attempt);
    }

    fn delays(&self, delays: Delays) {
        locked(&self.0).record.delays = delays;
    }
}
