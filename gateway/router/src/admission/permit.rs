//! The slots that one request holds on one engine. They also tell the endpoint when each sequence begins and ends.

use std::collections::VecDeque;
use std::sync::Arc;

use roundhouse_adapt::AttemptProgress;
use tokio::time::Instant;

use super::AdmissionQueue;
use crate::Endpoint;
use crate::fair_queue::VirtualTokenCounter;

/// Room for some of a request's sequences on one engine: all of them, or as many as were free.
pub(crate) struct SlotPermit {
    pub(super) queue: Arc<AdmissionQueue>,
    pub(crate) endpoint: Arc<Endpoint>,
    pub(crate) count: usize,
    /// `None` for a mirrored request, which counts against no tenant's share.
    pub(super) counter: Option<VirtualTokenCounter>,
    /// For the endpoint's capacity finder, a ticket for each sequence that has no token yet.
    pub(super) tickets: VecDeque<u64>,
    /// The sequences that it has been told have begun, and have not ended.
    pub(super) streaming: usize,
    /// All that have begun.
    pub(super) begun: usize,
}

impl SlotPermit {
    /// Counts tokens against the tenant's fair share.
    pub(crate) fn charge(&self, tokens: usize) {
        if let Some(counter) = &self.counter {
            counter.charge(tokens);
        }
    }

    /// Takes over more slots on the same endpoint.
    pub(crate) fn merge(&mut self, mut more: Self) {
        self.count += std::mem::take(&mut more.count);
        self.tickets.append(&mut more.tickets);
    }

    /// Notes the sequences that have begun, and gives up the slots of those that have ended.
    pub(crate) fn follow(&mut self, progress: AttemptProgress) {
        let new = progress.begun - std::mem::replace(&mut self.begun, progress.begun);
        let began = new.min(self.tickets.len());
        if began > 0 {
            let now = Instant::now();
            let tickets = self.tickets.drain(..began);
            self.endpoint.with_finder(|finder| tickets.for_each(|ticket| finder.began(now, ticket)));
            self.streaming += began;
        }
        if self.streaming > progress.streaming {
            self.endpoint.with_finder(|finder| finder.ended(self.streaming - progress.streaming));
            self.streaming = progress.streaming;
        }
        if began > 0 || progress.open < self.count {
            self.keep(progress.open);
        }
    }

    /// Gives up all but `count` of the slots.
    pub(super) fn keep(&mut self, count: usize) {
        let surplus = self.count.saturating_sub(count);
        self.count -= surplus;
        self.queue.release(&self.endpoint, surplus);
    }
}

impl Drop for SlotPermit {
    fn drop(&mut self) {
        if self.streaming > 0 || !self.tickets.is_empty() {
            self.endpoint.with_finder(|finder| {
                finder.ended(self.streaming);
                self.tickets.iter().for_each(|ticket| finder.abandoned(*ticket));
            });
        }
        if self.count > 0 {
            self.keep(0);
        }
    }
}
