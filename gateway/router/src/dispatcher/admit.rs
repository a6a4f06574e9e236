//! The stage that waits in the fair queue. The balancer picks the endpoint only when a slot is free.

use std::sync::Arc;
use std::time::Duration;

use roundhouse_api::{Error, ErrorKind, Prompt, RequestContext, RequestKind};
use tokio::sync::futures::OwnedNotified;
use tokio::time::{Instant, sleep, sleep_until};

use super::candidates::{Candidate, Round};
use super::{Admitted, AttemptError, Dispatcher, Prepared, Traffic};
use crate::admission::{Admission, SlotPermit, SlotRequest};
use crate::affinity::{PrefixMatch, Prefixes};
use crate::balance::WeightedEndpoint;
use crate::lock;

/// The memory that a waiting request holds beside its prompts.
const REQUEST_BYTES: usize = 16 << 10;
/// Each job has its own copy of its prompt, so the choices of a huge one take turns.
const RUNNING_BYTES: usize = 64 << 20;
/// A reply of up to this many tokens is over about as soon as it has begun.
const BRIEF_TOKENS: usize = 4;
/// The least pause before an engine that has just refused is asked again. Jitter may double it.
const BACKOFF: Duration = Duration::from_millis(100);

impl Dispatcher {
    /// Waits for a slot on one of the candidates. If the endpoints change meanwhile, the request has to be
    /// prepared again, and keeps its place and its deadline.
    pub async fn admit(
        &mut self,
        prepared: Prepared,
        context: &RequestContext,
    ) -> Result<Admitted, AttemptError> {
        self.affordable_output_tokens = context.affordable_output_tokens;
        let Prepared { candidates, round, outdated } = prepared;
        if round == Round::Again {
            sleep(BACKOFF.mul_f64(1.0 + fastrand::f64())).await;
        }
        let slot_request = self.slot_request(&candidates);
        self.story.waiting_since = Some(Instant::now());
        let waited = self.wait(slot_request, outdated).await;
        self.story.stop_waiting();
        let slot = match waited {
            // An engine's own queue is full, which is what fallbacks are for.
            Err(AttemptError::Fail(error)) if error.kind == ErrorKind::Overloaded => {
                for candidate in &candidates {
                    self.candidates.exclude(candidate, &error, false);
                }
                return Err(AttemptError::Retry);
            }
            waited => waited?,
        };
        let chosen = candidates.into_iter().find(|candidate| candidate.endpoint.id == slot.endpoint.id);
        let candidate = chosen.ok_or(AttemptError::Retry)?;
        if round == Round::Ejected {
            self.candidates.has_tried_ejected = true;
        }
        if let Some(prefixes) = &self.prefixes {
            lock(&candidate.endpoint.prefixes).add(prefixes);
        }
        Ok(Admitted { candidate, slot })
    }

    fn slot_request(&mut self, candidates: &[Candidate]) -> SlotRequest {
        if self.route.follows_prefixes && candidates.len() > 1 && self.prefixes.is_none() {
            self.prefixes = Some(Prefixes::of(&self.request));
        }
        let weighted = |candidate: &Candidate| WeightedEndpoint {
            endpoint: candidate.endpoint.clone(),
            weight: candidate.target.weight,
            prefix_match: match &self.prefixes {
                Some(prefixes) => lock(&candidate.endpoint.prefixes).find(prefixes),
                None => PrefixMatch::default(),
            },
        };
        let prompt_bytes = Vec::from_iter(self.request.prompts.iter().map(Prompt::weight));
        let largest_prompt = prompt_bytes.iter().max().unwrap_or(&0);
        let job_bytes = REQUEST_BYTES + largest_prompt + 64 * self.request.logit_bias.len();
        self.max_sequences = self.max_sequences.min((RUNNING_BYTES / job_bytes).max(1));
        let (_, response) = &self.candidates.responses[candidates[0].response_index];
        let prompt_tokens = candidates[0].prepared.prompt_tokens;
        let is_continuation = self.interrupted.is_some();
        SlotRequest {
            tenant: self.request.caller.tenant.clone(),
            key: self.key_in_queue(),
            arrival: self.arrival,
            candidates: candidates.iter().map(weighted).collect(),
            balancer: self.route.balancer.clone(),
            sequences: response.unfinished().min(self.max_sequences),
            prompt_tokens: if is_continuation { 0 } else { prompt_tokens },
            bytes: REQUEST_BYTES + prompt_bytes.iter().sum::<usize>() + 4 * prompt_tokens,
            was_admitted: self.has_waited || is_continuation,
            is_running: false,
            is_brief: self.is_brief(),
        }
    }

    /// Asks for slots for further choices, on the endpoint that has the first ones.
    pub(super) fn request_for_more(&self, candidate: &Candidate, sequences: usize) -> SlotRequest {
        let endpoint = candidate.endpoint.clone();
        SlotRequest {
            tenant: self.request.caller.tenant.clone(),
            key: self.key_in_queue(),
            arrival: self.arrival,
            candidates: vec![WeightedEndpoint {
                endpoint,
                weight: 1.0,
                prefix_match: PrefixMatch::default(),
            }],
            balancer: self.route.balancer.clone(),
            sequences,
            prompt_tokens: 0,
            bytes: 0,
            was_admitted: true,
            is_running: true,
            is_brief: self.is_brief(),
        }
    }

    /// All keys of one person share their turns, or a member could get more by making more keys.
    fn key_in_queue(&self) -> Arc<str> {
        let caller = &self.request.caller;
        caller.owner().unwrap_or(&caller.key).clone()
    }

    fn is_brief(&self) -> bool {
        self.request.kind != RequestKind::Generate
            || self.request.max_tokens.is_some_and(|most| most <= BRIEF_TOKENS)
    }

    /// A mirror never waits.
    pub(super) fn acquire(&self, request: SlotRequest) -> Result<Admission, Error> {
        if self.traffic != Traffic::Mirrored {
            return self.router.queue.acquire(request);
        }
        let spare = self.router.queue.acquire_spare(&request).map(Admission::Now);
        spare.ok_or_else(|| Error::new(ErrorKind::Overloaded, "no slot is spare"))
    }

    async fn wait(
        &mut self,
        request: SlotRequest,
        outdated: OwnedNotified,
    ) -> Result<SlotPermit, AttemptError> {
        let mut ticket = match self.acquire(request)? {
            Admission::Now(slot) => return Ok(slot),
            Admission::Later(ticket) => ticket,
        };
        self.has_waited = true;
        let timeout = self.router.queue.config(&self.request.caller.tenant).queue_timeout;
        let deadline = *self.queue_deadline.get_or_insert(Instant::now() + timeout);
        let is_late = tokio::select! {
            slot = ticket.slot() => return Ok(slot?),
            () = outdated => false,
            () = sleep_until(deadline) => true,
        };
        match ticket.leave() {
            Some(slot) => Ok(slot?),
            None if is_late => Err(stayed_full(timeout).into()),
            None => Err(AttemptError::Retry),
        }
    }
}

pub(super) fn stayed_full(timeout: Duration) -> Error {
    let message = format!("the backends stayed full for {} s (`queue_timeout_seconds`)", timeout.as_secs());
    Error::new(ErrorKind::RateLimited, message).retry_after(Duration::from_secs(1))
}
