//! Mirrors a share of live requests to another backend, and counts how its replies compare.
//!
//! A mirror runs in a task of its own, takes only a slot that nobody wants, and is charged to nobody.

mod rounding;
mod summary;

use std::ops::ControlFlow;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use futures::TryStreamExt;
use roundhouse_api::{Error, ErrorKind, Event, Events, Request, RequestContext};
use tokio::sync::{Semaphore, oneshot};

use self::rounding::{Replay, TOLERANCE};
use self::summary::Summary;
use crate::shadow_results::{Outcome, ShadowResults};
use crate::{Accepted, AttemptError, Dispatcher, Router, Target};

/// Bounds the mirrors of all models together. An engine with no stated capacity would otherwise take any number.
static RUNNING: Semaphore = Semaphore::const_new(64);
/// Bounds those of them that are replayed with logprobs, which take much more memory than text.
static REPLAYING: Semaphore = Semaphore::const_new(8);
/// The alternatives that a replay asks for. TGI gives no more.
const ALTERNATIVES: u8 = 5;

/// A request that is being mirrored. It takes the live reply's summary to the task that compares the two.
pub(crate) struct Mirror(oneshot::Sender<Summary>);

/// One request's copies, and where their outcome is counted.
struct Comparison {
    router: Arc<Router>,
    results: Arc<ShadowResults>,
    /// It never runs. Each copy is made from it.
    original: Dispatcher,
    live: Target,
    shadow: Target,
}

impl Mirror {
    /// Mirrors a request that has just been accepted, if its model has a shadow and it is among the share.
    pub(crate) fn start(live: &Dispatcher, accepted: &Accepted) -> Option<Self> {
        let (shadow, results) = live.route.shadow.as_ref()?;
        // A canary's or a fallback's reply says nothing of how the shadow compares with `backends`.
        let is_comparable = live.may_be_mirrored() && live.route.is_backend(accepted.target());
        if !is_comparable || shadow.pool.is_drained() || fastrand::f64() >= results.share {
            return None;
        }
        let comparison = Comparison {
            router: live.router.clone(),
            results: results.clone(),
            original: live.mirror_to(shadow, live.request.clone()),
            live: accepted.target().clone(),
            shadow: shadow.clone(),
        };
        let running = if live.has_waited { None } else { RUNNING.try_acquire().ok() };
        if running.is_none() {
            comparison.record(Outcome::Dropped);
            return None;
        }
        let (sender, receiver) = oneshot::channel();
        tokio::spawn(async move {
            let outcome = comparison.run(receiver).await;
            comparison.record(outcome);
            drop(running);
        });
        Some(Self(sender))
    }

    /// Summarises the live reply as it passes. If that does not end well, the mirror is dropped.
    pub(crate) fn watch(self, events: Events) -> Events {
        let mut sender = Some(self.0);
        let mut summary = Summary::default();
        Box::pin(events.inspect_ok(move |event| {
            summary.add(event);
            if *event == Event::Done
                && let Some(sender) = sender.take()
            {
                let _ = sender.send(std::mem::take(&mut summary));
            }
        }))
    }
}

impl Comparison {
    async fn run(&self, live: oneshot::Receiver<Summary>) -> Outcome {
        let crowded = self.router.queue.crowded(self.shadow.pool.queue_index.load(SeqCst));
        let mut crowded = pin!(crowded.notified());
        let live = async { live.await.map_err(|_| Outcome::Dropped) };
        let both = tokio::select! {
            biased;
            () = &mut crowded => Err(Outcome::Dropped),
            both = futures::future::try_join(live, self.mirror()) => both,
        };
        let (live, mirrored) = match both {
            Ok(both) => both,
            Err(outcome) => return outcome,
        };
        match live.compare(&mirrored, self.shadow.model.is_greedy(&self.original.request)) {
            Outcome::UncheckedText => tokio::select! {
                biased;
                () = crowded => Outcome::UncheckedText,
                outcome = self.check_for_rounding(&live, &mirrored) => outcome,
            },
            outcome => outcome,
        }
    }

    /// Sends the shadow the request as the client made it.
    async fn mirror(&self) -> Result<Summary, Outcome> {
        let mut summary = Summary::default();
        let dispatcher = self.original.mirror_to(&self.shadow, self.original.request.clone());
        let read = read_events(dispatcher, |event| {
            summary.add(&event);
            ControlFlow::Continue(())
        });
        match read.await {
            Ok(()) => Ok(summary),
            Err(error) if error.kind == ErrorKind::Overloaded => Err(Outcome::Dropped),
            Err(_) => Err(Outcome::Failed),
        }
    }

    /// Finds whether two greedy texts part at a near tie. The live backend is asked only if the shadow's
    /// logprobs leave that open.
    async fn check_for_rounding(&self, live: &Summary, mirrored: &Summary) -> Outcome {
        let _replaying = REPLAYING.acquire().await;
        let Some(partings) = live.partings(mirrored) else { return Outcome::UncheckedText };
        let Ok(on_shadow) = self.replay(&self.shadow, Replay::new(&partings)).await else {
            return Outcome::UncheckedText;
        };
        let shadows_lead = on_shadow.lead(live, mirrored);
        if shadows_lead.is_some_and(|lead| lead > TOLERANCE) {
            return Outcome::DifferentText;
        }
        let on_live = match self.replay(&self.live, Replay::new(&partings)).await {
            Ok(on_live) => on_live,
            // It gives no logprobs, so the shadow's decide.
            Err(error) if error.kind.is_callers_fault() => Replay::new(&partings),
            Err(_) => return Outcome::UncheckedText,
        };
        if on_live.drifts_from(&on_shadow) {
            return Outcome::DifferentText;
        }
        match shadows_lead.into_iter().chain(on_live.lead(mirrored, live)).reduce(f32::max) {
            Some(lead) if lead > TOLERANCE => Outcome::DifferentText,
            Some(_) => Outcome::Rounding,
            None => Outcome::UncheckedText,
        }
    }

    /// Sends the request again with logprobs, and cancels it once it is past the places of interest.
    async fn replay(&self, target: &Target, mut replay: Replay) -> Result<Replay, Error> {
        let request = Request { logprobs: Some(ALTERNATIVES), ..Request::clone(&self.original.request) };
        let mut dispatcher = self.original.mirror_to(target, Arc::new(request));
        dispatcher.is_recorded = false;
        read_events(dispatcher, |event| replay.add(event)).await?;
        Ok(replay)
    }

    fn record(&self, outcome: Outcome) {
        let Request { id, model, .. } = &*self.original.request;
        tracing::debug!(id, model, outcome = outcome.name(), "the shadow was compared");
        self.router.metrics.shadow(model, &self.shadow.pool.name, outcome.name());
        self.results.record(id, outcome);
    }
}

/// Runs the request, until it is done or `take` breaks.
async fn read_events(
    mut dispatcher: Dispatcher,
    mut take: impl FnMut(Event) -> ControlFlow<()>,
) -> Result<(), Error> {
    loop {
        let mut accepted = match attempt(&mut dispatcher).await {
            Ok(accepted) => accepted,
            Err(AttemptError::Retry) => continue,
            Err(AttemptError::Fail(error)) => return Err(dispatcher.final_error(error)),
        };
        let error = loop {
            let event = match dispatcher.next_event(&mut accepted).await {
                Ok(event) => event,
                Err(error) => break error,
            };
            if event == Event::Done || take(event).is_break() {
                return Ok(());
            }
        };
        dispatcher.begin_continuation(accepted, error)?;
    }
}

/// The stages of a client's attempt, without the policies.
async fn attempt(dispatcher: &mut Dispatcher) -> Result<Accepted, AttemptError> {
    let prepared = dispatcher.prepare().await?;
    let admitted = dispatcher.admit(prepared, &RequestContext::default()).await?;
    dispatcher.dispatch(admitted).await
}
