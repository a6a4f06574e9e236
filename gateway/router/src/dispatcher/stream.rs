//! Reads an accepted request's events, and keeps its slots, its fair share and its engine's health up to date.
//!
//! A choice that ends gives its slot back. Those that have not started take their turns in the fair queue, so a
//! request with many choices neither keeps others waiting nor leaves slots idle.

use std::pin::Pin;
use std::time::Duration;

use roundhouse_api::{Error, Event};
use tokio::sync::futures::OwnedNotified;
use tokio::time::sleep;

use super::admit::stayed_full;
use super::{Accepted, Dispatcher};
use crate::admission::{Admission, QueueTicket, SlotPermit};
use crate::health::HealthSignal;

/// The place in the queue of an accepted request's waiting choices.
pub(super) struct MoreSlots {
    ticket: QueueTicket,
    /// Fires after a reload, which may have given the endpoint another queue.
    outdated: Pin<Box<OwnedNotified>>,
    /// How long the request may wait with no choice running.
    timeout: Duration,
}

impl Dispatcher {
    /// After an error, [`Self::begin_continuation`] says whether another engine may go on with the reply.
    pub async fn next_event(&mut self, accepted: &mut Accepted) -> Result<Event, Error> {
        let index = accepted.candidate.response_index;
        let output_before = self.candidates.responses[index].1.reported_output();
        let event = loop {
            accepted.slot.follow(accepted.attempt.progress());
            self.ask_for_more_slots(accepted)?;
            let has_open_choice = accepted.attempt.progress().open > 0;
            let next = self.candidates.responses[index].1.next(&mut accepted.attempt);
            let Some(more) = &mut accepted.more else { break next.await? };
            let timeout = more.timeout;
            let granted = tokio::select! {
                biased;
                slot = more.ticket.slot() => slot.ok(),
                () = &mut more.outdated => None,
                event = next => break event?,
                () = sleep(timeout), if !has_open_choice => return Err(stayed_full(timeout)),
            };
            accepted.more = None;
            if let Some(slot) = granted {
                self.open_choices(accepted, slot);
            }
        };
        accepted.slot.follow(accepted.attempt.progress());
        accepted
            .slot
            .charge(self.candidates.responses[index].1.reported_output().saturating_sub(output_before));
        match event {
            Event::Text { tokens: 1.., .. } | Event::Vectors(_) => {
                accepted.candidate.endpoint.note(HealthSignal::Delivered);
            }
            Event::Done => self.record_outcome(&accepted.candidate, None),
            _ => {}
        }
        Ok(event)
    }

    /// Takes free slots for the choices that wait and may run, or else a place in the queue.
    fn ask_for_more_slots(&mut self, accepted: &mut Accepted) -> Result<(), Error> {
        while accepted.more.is_none() {
            let progress = accepted.attempt.progress();
            let wanted = progress.waiting.min(self.max_sequences.saturating_sub(progress.open));
            if wanted == 0 {
                break;
            }
            let outdated = Box::pin(self.router.changed.clone().notified_owned());
            let request = self.request_for_more(&accepted.candidate, wanted);
            match self.acquire(request) {
                Ok(Admission::Now(slot)) => self.open_choices(accepted, slot),
                Ok(Admission::Later(ticket)) => {
                    let timeout = self.router.queue.config(&self.request.caller.tenant).queue_timeout;
                    accepted.more = Some(Box::new(MoreSlots { ticket, outdated, timeout }));
                }
                // Only a mirror is refused. It asks again when one of its choices ends.
                Err(_) if progress.open > 0 => break,
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    fn open_choices(&mut self, accepted: &mut Accepted, slot: SlotPermit) {
        let (_, response) = &mut self.candidates.responses[accepted.candidate.response_index];
        response.open(&mut accepted.attempt, slot.count);
        accepted.slot.merge(slot);
    }
}
