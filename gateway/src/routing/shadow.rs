//! Mirrors a share of live requests to another backend, and counts how its replies compare.
//!
//! A mirror runs in a task of its own, takes only a seat that nobody wants, and is charged to nobody.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use futures::{StreamExt, TryStreamExt};
use roundhouse_api::{Error, ErrorKind, Event, FinishReason, Reply, Request, RequestKind, Usage};
use tokio::sync::{Semaphore, oneshot};

use super::journey::Journey;
use super::{Route, Router};

/// Over all models. An engine with no stated capacity would otherwise take any number.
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

pub(super) struct Mirror(oneshot::Sender<Summary>);

impl Mirror {
    /// `live` has just been accepted.
    pub(super) fn start(router: &Arc<Router>, route: &Arc<Route>, live: &Journey) -> Option<Self> {
        let is_traffic = live.request.kind == RequestKind::Generate && live.request.pinned_backend.is_none();
        let (target, _) = route
            .shadow
            .as_ref()
            .filter(|(it, share)| is_traffic && !it.pool.is_drained() && fastrand::f64() < *share)?;
        let Some(running) = RUNNING.try_acquire().ok().filter(|_| !live.has_waited) else {
            router.counters.shadow(&live.request.model, "dropped");
            return None;
        };
        let (crowded, is_greedy) =
            (router.seats.crowded(target.pool.line.load(SeqCst)), target.model.is_greedy(&live.request));
        let (router, route, request) = (router.clone(), route.clone(), live.request.clone());
        let (sender, live) = oneshot::channel::<Summary>();
        tokio::spawn(async move {
            let live = async { live.await.map_err(|_| "dropped") };
            let mirrored = async {
                let refused =
                    |error: Error| if error.kind == ErrorKind::Overloaded { "dropped" } else { "failed" };
                summarise(router.clone(), route, request.clone()).await.map_err(refused)
            };
            let outcome = tokio::select! {
                biased;
                () = crowded.notified() => "dropped",
                both = futures::future::try_join(live, mirrored) => {
                    both.map_or_else(|outcome| outcome, |(live, mirrored)| live.compare(&mirrored, is_greedy))
                }
            };
            router.counters.shadow(&request.model, outcome);
            drop(running);
        });
        Some(Self(sender))
    }

    /// If the live reply does not end well, the mirror is dropped.
    pub(super) fn watch(self, reply: Reply) -> Reply {
        let mut watching = Some((self.0, Summary::default()));
        let events = reply.events.inspect_ok(move |event| {
            watching.iter_mut().for_each(|(_, summary)| summary.add(event));
            if let Some((sender, summary)) = watching.take_if(|_| *event == Event::Done) {
                let _ = sender.send(summary);
            }
        });
        Reply { events: events.boxed(), ..reply }
    }
}

async fn summarise(router: Arc<Router>, route: Arc<Route>, request: Arc<Request>) -> Result<Summary, Error> {
    let mut journey = Journey::new(router, route, request, true);
    let placed = journey.place(None).await?;
    let (mut events, mut summary) = (journey.reply(placed).events, Summary::default());
    while let Some(event) = events.try_next().await? {
        summary.add(&event);
    }
    Ok(summary)
}
