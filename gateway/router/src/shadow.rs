//! Mirrors a share of live requests to another backend, and counts how its replies compare.
//!
//! A mirror runs in a task of its own, takes only a slot that nobody wants, and is charged to nobody.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::SeqCst;

use futures::TryStreamExt;
use roundhouse_api::{Error, ErrorKind, Event, Events, FinishReason, RequestContext, Usage};
use tokio::sync::{Semaphore, oneshot};

use crate::{Accepted, AttemptError, Dispatcher};

/// Bounds the mirrors of all models together. An engine with no stated capacity would otherwise take any number.
static RUNNING: Semaphore = Semaphore::const_new(64);

/// What is compared of a reply. It keeps no text.
#[derive(Default)]
struct Summary {
    usage: Usage,
    choices: BTreeMap<usize, (blake3::Hasher, Option<FinishReason>)>,
}

impl Summary {
    fn add(&mut self, event: &Event) {
        self.usage.count(event);
        match event {
            Event::Text { choice, text, .. }
            | Event::Call { choice, name: text, .. }
            | Event::Arguments { choice, text } => {
                self.choices.entry(*choice).or_default().0.update(text.as_bytes());
            }
            Event::Finished { choice, reason } => {
                // An engine that stops at a string itself does not say so.
                let reason =
                    if let FinishReason::StopString(_) = reason { FinishReason::Stop } else { *reason };
                self.choices.entry(*choice).or_default().1 = Some(reason);
            }
            _ => {}
        }
    }

    /// The first difference. Sampled replies differ even on one engine, so only their prompts are compared.
    fn compare(&self, other: &Self, is_greedy: bool) -> &'static str {
        let pairs = || self.choices.values().zip(other.choices.values());
        if self.usage.prompt_tokens != other.usage.prompt_tokens {
            "different_prompt_tokens"
        } else if !is_greedy {
            "sampled"
        } else if pairs().any(|(ours, theirs)| ours.0.finalize() != theirs.0.finalize()) {
            "different_text"
        } else if pairs().any(|(ours, theirs)| ours.1 != theirs.1) {
            "different_finish_reason"
        } else {
            "same"
        }
    }
}

/// A request that is being mirrored. It takes the live reply's summary to the task that compares the two.
pub struct Mirror(oneshot::Sender<Summary>);

impl Mirror {
    /// Mirrors a request that has just been accepted, if its model has a shadow and it is among the share.
    pub fn start(live: &Dispatcher) -> Option<Self> {
        let (target, share) = live.route.shadow.as_ref()?;
        if !live.may_be_mirrored() || target.pool.is_drained() || fastrand::f64() >= *share {
            return None;
        }
        let metrics = live.router.metrics.clone();
        let model = live.request.model.clone();
        let running = if live.has_waited { None } else { RUNNING.try_acquire().ok() };
        if running.is_none() {
            metrics.shadow(&model, "dropped");
            return None;
        }
        let crowded = live.router.queue.crowded(target.pool.queue_index.load(SeqCst));
        let is_greedy = target.model.is_greedy(&live.request);
        let dispatcher = live.mirror_to(target);
        let (sender, live) = oneshot::channel::<Summary>();
        tokio::spawn(async move {
            let live = async { live.await.map_err(|_| "dropped") };
            let mirrored = async {
                let refused =
                    |error: Error| if error.kind == ErrorKind::Overloaded { "dropped" } else { "failed" };
                summarise(dispatcher).await.map_err(refused)
            };
            let outcome = tokio::select! {
                biased;
                () = crowded.notified() => "dropped",
                both = futures::future::try_join(live, mirrored) => match both {
                    Ok((live, mirrored)) => live.compare(&mirrored, is_greedy),
                    Err(outcome) => outcome,
                },
            };
            metrics.shadow(&model, outcome);
            drop(running);
        });
        Some(Self(sender))
    }

    /// Summarises the live reply as it passes. If that does not end well, the mirror is dropped.
    pub fn watch(self, events: Events) -> Events {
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

async fn summarise(mut dispatcher: Dispatcher) -> Result<Summary, Error> {
    let mut summary = Summary::default();
    loop {
        let mut accepted = match attempt(&mut dispatcher).await {
            Ok(accepted) => accepted,
            Err(AttemptError::Retry) => continue,
            Err(AttemptError::Fail(error)) => return Err(dispatcher.final_error(error)),
        };
        let error = loop {
            match dispatcher.next_event(&mut accepted).await {
                Ok(Event::Done) => return Ok(summary),
                Ok(event) => summary.add(&event),
                Err(error) => break error,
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
