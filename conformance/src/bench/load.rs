//! Sends the load, and times each request from when it was due.

use std::sync::Arc;
use std::time::Duration;

use indicatif::ProgressBar;
use serde::Serialize;
use serde_json::json;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

use super::measure::{BenchRun, Sample, Slo};
use super::source::{Conversation, Source};
use crate::output::progress;
use crate::probe::user;
use crate::wire::{CHAT, Client, EMBEDDINGS, Request};

/// Past this, a request waits here for its turn, and the wait counts.
pub(super) const MAX_OPEN: usize = 10_000;

/// How load is applied: a fixed number of requests at once, or a number of arrivals a second.
#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum LoadPattern {
    Concurrency(usize),
    /// Requests a second.
    Rate(f64),
}

/// A server that is being benchmarked.
pub(super) struct Target {
    pub(super) sender: Arc<Sender>,
    seed: u32,
    /// Conversations so far. Each run takes new ones, so that none finds its prompts cached by the last.
    started: usize,
}

/// Sends a benchmark's requests, with only the optional fields that the server takes.
pub(super) struct Sender {
    pub(super) client: Client,
    source: Source,
    takes_usage: bool,
    takes_ignore_eos: bool,
}

impl Target {
    pub(super) async fn new(client: Client, source: Source, seed: u32) -> Self {
        let hello = client.request(CHAT, json!({"messages": [user("Hello")], "max_tokens": 1}));
        let takes = async |request: Request| {
            client.patiently(&request).await.is_ok_and(|reply| !matches!(reply.status, 400 | 422))
        };
        let takes_usage = takes(hello.metered()).await;
        let takes_ignore_eos =
            matches!(source, Source::Synthetic(_)) && takes(hello.with(json!({"ignore_eos": true}))).await;
        Self { sender: Arc::new(Sender { client, source, takes_usage, takes_ignore_eos }), seed, started: 0 }
    }

    pub(super) async fn run(&mut self, pace: LoadPattern, requests: usize, limits: &Slo) -> BenchRun {
        let turns = self.sender.source.turns();
        let conversations = requests.div_ceil(turns);
        // Given their number, Poisson arrivals fall evenly at random; so the mean rate is exactly the one asked for.
        let mut random = fastrand::Rng::with_seed(u64::from(self.seed) + self.started as u64);
        let mut arrivals = Vec::from_iter((0..conversations).map(|_| random.f64()));
        arrivals.sort_by(f64::total_cmp);
        let (slots, span) = match pace {
            LoadPattern::Concurrency(slots) => (slots, None),
            LoadPattern::Rate(rate) => (MAX_OPEN, Some(Duration::from_secs_f64(requests as f64 / rate))),
        };
        let slots = Arc::new(Semaphore::new(slots));
        let bar = progress(requests);
        let start = Instant::now();
        let mut tasks = JoinSet::new();
        let mut samples = Vec::new();
        for (place, arrival) in arrivals.into_iter().enumerate() {
            let due = span.map(|span| start + span.mul_f64(arrival));
            if let Some(due) = due {
                sleep_until(due).await;
            }
            let slot = slots.clone().acquire_owned().await;
            let sender = self.sender.clone();
            let bar = bar.clone();
            let conversation = Conversation::new(self.seed, self.started + place);
            let turns = turns.min(requests - place * turns);
            tasks.spawn(async move {
                let _slot = slot;
                sender.converse(conversation, turns, due, &bar).await
            });
            while let Some(done) = tasks.try_join_next() {
                samples.extend(done.expect("a conversation does not panic"));
            }
        }
        samples.extend(tasks.join_all().await.into_iter().flatten());
        self.started += conversations;
        BenchRun::new(pace, &samples, start.elapsed().max(span.unwrap_or_default()), limits)
    }
}

impl Sender {
    /// A later turn is due when the one before it ends.
    async fn converse(
        &self,
        mut conversation: Conversation,
        turns: usize,
        mut due: Option<Instant>,
        bar: &ProgressBar,
    ) -> Vec<Result<Sample, String>> {
        let mut samples = Vec::new();
        for _ in 0..turns {
            let request = self.streamed(conversation.next(&self.source, &self.client));
            let due = due.take().unwrap_or_else(Instant::now);
            let reply = self.client.send(&request).await;
            // After an error the conversation goes on, so that the load stays what was asked for.
            conversation.answered(reply.as_ref().map_or("Yes".to_owned(), |reply| reply.said()));
            let sample = reply.and_then(|reply| Sample::of(&reply, due, request.path != EMBEDDINGS));
            samples.push(sample.map_err(|error| self.client.scrub(&error)));
            bar.inc(1);
        }
        samples
    }

    fn streamed(&self, request: Request) -> Request {
        match request.path.as_str() {
            EMBEDDINGS => request,
            _ => {
                let request = if self.takes_usage { request.metered() } else { request.streamed() };
                if self.takes_ignore_eos { request.with(json!({"ignore_eos": true})) } else { request }
            }
        }
    }
}
