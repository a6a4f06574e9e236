//! Shows a client's reply to its model's trials: the shadow compares it, and the canary's results time it.

use std::sync::Arc;
use std::time::Instant;

use futures::TryStreamExt;
use roundhouse_api::{Event, Events, Usage};

use crate::shadow::Mirror;
use crate::{Accepted, Canary, Dispatcher, TokenTimes};

/// What a model's shadow and canary want of one accepted request.
pub struct Trials {
    mirror: Option<Mirror>,
    timer: Option<Box<Timer>>,
}

/// Times one reply for a canary's results.
struct Timer {
    canary: Arc<Canary>,
    backend: Arc<str>,
    /// When the request began. It is `None` once the first token has been timed.
    began: Option<Instant>,
    usage: Usage,
    times: TokenTimes,
}

impl Trials {
    pub fn start(dispatcher: &Dispatcher, accepted: &Accepted) -> Self {
        let mut timer = None;
        if let Some((target, canary)) = &dispatcher.route.canary
            && dispatcher.is_for_a_client()
        {
            if dispatcher.has_passed_over_the_canary(accepted) {
                canary.results.record_attempt(&target.pool.name, "refused");
            }
            timer = Some(Box::new(Timer {
                canary: canary.clone(),
                backend: accepted.backend(),
                began: Some(dispatcher.began.into_std()),
                usage: Usage::default(),
                times: TokenTimes::default(),
            }));
        }
        Self { mirror: Mirror::start(dispatcher, accepted), timer }
    }

    /// Returns the same events.
    pub fn watch(self, mut events: Events) -> Events {
        if let Some(mirror) = self.mirror {
            events = mirror.watch(events);
        }
        if let Some(mut timer) = self.timer {
            events = Box::pin(events.inspect_ok(move |event| timer.observe(event)));
        }
        events
    }
}

impl Timer {
    fn observe(&mut self, event: &Event) {
        let now = Instant::now();
        self.usage.count(event);
        self.times.add(event, now);
        if self.usage.output_tokens > 0
            && let Some(began) = self.began.take()
        {
            self.canary.results.record_first_token(&self.backend, now - began);
        }
        if *event == Event::Done
            && let Some(correction) = self.times.correction(self.usage)
        {
            let times = std::mem::take(&mut self.times).finish(correction);
            self.canary.results.record_token_times(&self.backend, times);
        }
    }
}
