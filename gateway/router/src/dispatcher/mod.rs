//! Gets one request to an engine that accepts it, in stages that each take what the one before returned:
//!
//! | stage | returns |
//! |---|---|
//! | [`Dispatcher::prepare`] | [`Prepared`]: the endpoints that can serve it, and its prompt for each |
//! | [`Dispatcher::admit`] | [`Admitted`]: a slot on the one that the balancer picks, after any wait |
//! | [`Dispatcher::dispatch`] | [`Accepted`]: the engine's running work |
//!
//! The server calls them, so that it can put its policies in between. [`AttemptError::Retry`] sends a
//! request back to the first stage.

mod admit;
mod candidates;
mod retry;
mod story;
mod stream;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use roundhouse_adapt::Attempt;
use roundhouse_api::{
    AttemptEnd, Delays, Error, PromptCount, Request, RequestContext, RequestKind, RequestSize,
};
use tokio::sync::futures::OwnedNotified;
use tokio::time::Instant;

use self::candidates::{Candidate, Candidates, Round};
pub use self::retry::AttemptError;
use self::story::Story;
use self::stream::MoreSlots;
use crate::admission::SlotPermit;
use crate::affinity::Prefixes;
use crate::route::{RetryLimits, Target};
use crate::{Route, Router};

/// The routing state of one request, over all its attempts.
pub struct Dispatcher {
    pub(crate) router: Arc<Router>,
    pub(crate) route: Arc<Route>,
    pub(crate) request: Arc<Request>,
    pub(crate) began: Instant,
    traffic: Traffic,
    /// Whether its attempts count in the metrics and in the endpoints' health.
    pub(crate) is_recorded: bool,
    candidates: Candidates,
    /// The prompt's prefixes, which are hashed when there is first a choice of endpoints.
    prefixes: Option<Prefixes>,
    /// The request's place in the queue, which it keeps over its attempts.
    arrival: u64,
    /// When its wait times out. It is set when the request first has to wait.
    queue_deadline: Option<Instant>,
    pub(crate) has_waited: bool,
    /// The most choices that run at once.
    max_sequences: usize,
    affordable_output_tokens: Option<usize>,
    retries_left: RetryLimits,
    /// While another engine is sought to go on with a reply: the one that failed, and its error.
    interrupted: Option<Box<(Candidate, Error)>>,
    story: Story,
}

/// On whose behalf a request is sent.
#[derive(Clone, Copy, PartialEq)]
enum Traffic {
    Client,
    /// The operator tries one backend.
    Pinned,
    /// It is a copy of a client's request, for the model's shadow.
    Mirrored,
}

/// A request with the endpoints that can serve it. Its prompts are rendered and counted for each.
pub struct Prepared {
    /// There is at least one.
    candidates: Vec<Candidate>,
    round: Round,
    /// Fires once the endpoints are no longer as they were when the candidates were listed.
    outdated: OwnedNotified,
}

/// A request that holds a slot on one endpoint, and has not been sent there yet.
pub struct Admitted {
    candidate: Candidate,
    slot: SlotPermit,
}

/// A request that an engine has accepted. Dropping this cancels the work and frees the slot.
pub struct Accepted {
    candidate: Candidate,
    /// It comes before the slot, so that these jobs are cancelled before the next ones start.
    attempt: Attempt,
    more: Option<Box<MoreSlots>>,
    slot: SlotPermit,
}

impl Dispatcher {
    pub fn new(router: Arc<Router>, route: Arc<Route>, request: Request, context: &RequestContext) -> Self {
        let tiers = route.tiers(&request, context);
        let traffic = if context.pinned_backend.is_some() { Traffic::Pinned } else { Traffic::Client };
        let max_sequences = context.max_sequences.unwrap_or(usize::MAX);
        let mut dispatcher =
            Self { max_sequences, ..Self::over(tiers, traffic, router, route, Arc::new(request)) };
        dispatcher.story.log = context.story.clone();
        dispatcher
    }

    /// Returns a dispatcher that sends `copy`, which is made from this request, to `target` alone.
    pub(crate) fn mirror_to(&self, target: &Target, copy: Arc<Request>) -> Self {
        let tiers = vec![vec![target.clone()]];
        let mut mirror = Self::over(tiers, Traffic::Mirrored, self.router.clone(), self.route.clone(), copy);
        mirror.retries_left.total = 0;
        mirror
    }

    fn over(
        tiers: Vec<Vec<Target>>,
        traffic: Traffic,
        router: Arc<Router>,
        route: Arc<Route>,
        request: Arc<Request>,
    ) -> Self {
        static ARRIVALS: AtomicU64 = AtomicU64::new(0);
        Self {
            began: Instant::now(),
            traffic,
            is_recorded: true,
            candidates: Candidates::new(request.clone(), tiers, traffic == Traffic::Pinned),
            prefixes: None,
            arrival: ARRIVALS.fetch_add(1, Relaxed),
            queue_deadline: None,
            has_waited: false,
            max_sequences: usize::MAX,
            affordable_output_tokens: None,
            retries_left: route.retries,
            interrupted: None,
            story: Story::default(),
            router,
            route,
            request,
        }
    }

    pub(crate) fn is_for_a_client(&self) -> bool {
        self.traffic == Traffic::Client
    }

    /// Whether the request was meant for the canary, but could not even be sent there.
    pub(crate) fn has_passed_over_the_canary(&self, accepted: &Accepted) -> bool {
        self.candidates.has_canary() && !accepted.target().is_canary
    }

    pub(crate) fn may_be_mirrored(&self) -> bool {
        self.traffic == Traffic::Client && self.request.kind == RequestKind::Generate
    }

    /// The time that all attempts so far have spent in preparing and in the queue.
    pub fn delays(&self) -> Delays {
        self.story.delays
    }

    /// Finds the best endpoints that are left, and prepares the request for them. It fails if none is left.
    pub async fn prepare(&mut self) -> Result<Prepared, Error> {
        let outdated = self.router.changed.clone().notified_owned();
        let began = Instant::now();
        let interrupted = self.interrupted.as_deref().map(|(candidate, _)| candidate);
        let (round, candidates) = self.candidates.next(interrupted).await?;
        self.story.delays.preparing += began.elapsed();
        Ok(Prepared { candidates, round, outdated })
    }

    /// The prompts that the engine gets at once with these slots.
    pub fn first_prompts(&self, admitted: &Admitted) -> PromptCount {
        let prompts = self.request.prompts.len().max(1);
        let at_once = match self.request.kind {
            RequestKind::Generate => admitted.slot.count.div_ceil(self.request.n.max(1)).min(prompts),
            _ => prompts,
        };
        PromptCount { prompts: at_once, tokens: admitted.candidate.prepared.tokens_of_first(at_once) }
    }

    /// Sends the request to its endpoint, and returns once the engine has accepted it.
    pub async fn dispatch(&mut self, admitted: Admitted) -> Result<Accepted, AttemptError> {
        let Admitted { candidate, slot } = admitted;
        self.note_skipped_backends(&candidate);
        let (_, response) = &mut self.candidates.responses[candidate.response_index];
        let backend = candidate.endpoint.backend.clone();
        match response.start(&candidate.prepared, backend, slot.count, self.affordable_output_tokens).await {
            Ok(attempt) => {
                self.record_continuation(&candidate);
                self.story.note(&candidate.endpoint.backend_name, AttemptEnd::Accepted);
                Ok(Accepted { candidate, attempt, more: None, slot })
            }
            Err(error) => Err(self.after_failed_start(&candidate, error)),
        }
    }
}

impl Prepared {
    /// The largest size that the request has on any of its candidates.
    pub fn size(&self) -> RequestSize {
        let requests = || self.candidates.iter().map(|candidate| &candidate.prepared);
        RequestSize {
            prompt_tokens: requests().map(|prepared| prepared.prompt_tokens).max().unwrap_or(0),
            max_output_tokens: requests().map(|prepared| prepared.output_tokens).max().unwrap_or(0),
        }
    }
}

impl Admitted {
    pub fn backend(&self) -> Arc<str> {
        self.candidate.endpoint.backend_name.clone()
    }
}

impl Accepted {
    pub(crate) fn target(&self) -> &Target {
        &self.candidate.target
    }

    pub fn backend(&self) -> Arc<str> {
        self.candidate.endpoint.backend_name.clone()
    }
}
