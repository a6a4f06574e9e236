//! Decides, by an error's kind and the retries that are left, whether a request gets another attempt.

use roundhouse_api::{AttemptEnd, Error, ErrorKind};

use super::candidates::Candidate;
use super::{Accepted, Dispatcher};

/// Why an attempt did not end with an engine's acceptance.
pub enum AttemptError {
    /// The request is to be prepared again, for the endpoints that are left.
    Retry,
    /// The request ends with this error.
    Fail(Error),
}

impl From<Error> for AttemptError {
    fn from(error: Error) -> Self {
        Self::Fail(error)
    }
}

impl Dispatcher {
    /// An engine did not accept the request.
    pub(super) fn after_failed_start(&mut self, candidate: &Candidate, error: Error) -> AttemptError {
        self.record_failure(candidate, &error);
        if !error.kind.is_backend_specific() && !candidate.target.is_canary {
            return AttemptError::Fail(error);
        }
        let may_repeat = matches!(error.kind, ErrorKind::Overloaded | ErrorKind::Unavailable);
        self.candidates.exclude(candidate, &error, may_repeat);
        if !self.take_retry(candidate, &error) {
            return AttemptError::Fail(self.candidates.failure());
        }
        if self.retries_left.are_kept_for_fallbacks {
            self.candidates.keep_retries_for_later_tiers(candidate, self.retries_left.total);
        }
        AttemptError::Retry
    }

    /// An engine has failed in the middle of a reply. If this returns `Ok`, the next attempt asks another
    /// engine of the same model for the rest of it.
    pub fn begin_continuation(&mut self, failed: Accepted, error: Error) -> Result<(), Error> {
        let Accepted { candidate, attempt, more, slot } = failed;
        self.record_failure(&candidate, &error);
        drop(attempt);
        drop(more);
        drop(slot);
        let could_help = error.kind.is_backend_specific() && !error.kind.is_callers_fault();
        if !could_help || self.retries_left.continuations == 0 || !self.take_retry(&candidate, &error) {
            return Err(error);
        }
        self.retries_left.continuations -= 1;
        self.candidates.exclude(&candidate, &error, false);
        self.candidates.forget_failure();
        self.queue_deadline = None;
        self.interrupted = Some(Box::new((candidate, error)));
        Ok(())
    }

    /// The error for the caller, when the last attempt has failed with `last`. A reply that could not be
    /// continued ends with the error that interrupted it.
    pub fn final_error(&mut self, last: Error) -> Error {
        let Some(interrupted) = self.interrupted.take() else { return last };
        let (_, error) = *interrupted;
        match last.kind {
            ErrorKind::Unsupported => Error { message: format!("{error}; {last}"), ..error },
            _ => error,
        }
    }

    /// Returns whether a retry was left.
    fn take_retry(&mut self, candidate: &Candidate, error: &Error) -> bool {
        // A connection that was never made cost no engine anything, and a canary is not to cost the client.
        let is_free = error.kind == ErrorKind::Unreachable || candidate.target.is_canary;
        if !is_free {
            let left = &mut self.retries_left;
            let is_failure = matches!(error.kind, ErrorKind::BadBackend | ErrorKind::Timeout);
            if left.total == 0 || (is_failure && left.after_failure == 0) {
                return false;
            }
            left.total -= 1;
            if is_failure {
                left.after_failure -= 1;
            }
        }
        self.router.metrics.retry(&self.request.model, &candidate.endpoint.backend_name);
        true
    }

    /// If the reply was interrupted, notes that `successor` has taken it over.
    pub(super) fn record_continuation(&mut self, successor: &Candidate) {
        let Some(interrupted) = self.interrupted.take() else { return };
        let (failed, _) = *interrupted;
        let from = &*failed.endpoint.backend_name;
        let to = &*successor.endpoint.backend_name;
        tracing::info!(id = self.request.id, from, to, "a reply is being continued");
        self.router.metrics.continuation(&self.request.model);
    }

    fn record_failure(&mut self, candidate: &Candidate, error: &Error) {
        self.story.note(&candidate.endpoint.backend_name, AttemptEnd::Failed(error));
        self.record_outcome(candidate, Some(error));
    }

    /// Tells the metrics, the endpoint's health and the canary how an attempt has ended.
    pub(super) fn record_outcome(&self, candidate: &Candidate, error: Option<&Error>) {
        if !self.is_recorded {
            return;
        }
        let model = &*self.request.model;
        let backend = &*candidate.endpoint.backend_name;
        let outcome = match error {
            None => "done",
            Some(error) if error.kind == ErrorKind::Overloaded => "overloaded",
            Some(error) if error.kind.is_callers_fault() => "refused",
            Some(error) => {
                tracing::warn!(id = self.request.id, backend, "{}", error.unquoted());
                candidate.endpoint.failed(error);
                "failed"
            }
        };
        self.router.metrics.attempt(model, backend, outcome);
        if let Some((_, canary)) = &self.route.canary
            && self.is_for_a_client()
        {
            canary.results.record_attempt(&candidate.endpoint.backend_name, outcome);
        }
        if candidate.target.is_canary
            && ["done", "failed"].contains(&outcome)
            && let Some((_, canary)) = &self.route.canary
            && canary.record(error.is_some())
        {
            let reason = "its error rate has passed `max_error_rate`";
            tracing::warn!(model, backend, "the canary is withdrawn, since {reason}");
        }
    }
}
