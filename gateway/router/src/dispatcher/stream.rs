//! Reads an accepted request's events, and keeps its slots, its fair share and its engine's health up to date.

use roundhouse_api::{Error, Event};

use super::{Accepted, Dispatcher};
use crate::health::HealthSignal;

impl Dispatcher {
    /// After an error, [`Self::begin_continuation`] says whether another engine may go on with the reply.
    pub async fn next_event(&mut self, accepted: &mut Accepted) -> Result<Event, Error> {
        let Accepted { candidate, attempt, slot } = accepted;
        let (_, response) = &mut self.candidates.responses[candidate.response_index];
        let output_before = response.reported_output();
        let event = response.next(attempt).await?;
        slot.charge(response.reported_output().saturating_sub(output_before));
        match event {
            Event::Text { tokens: 1.., .. } | Event::Vectors(_) => {
                candidate.endpoint.note(HealthSignal::Delivered);
            }
            Event::Finished { .. } => slot.keep(response.unfinished()),
            Event::Done => self.record_outcome(candidate, None),
            _ => {}
        }
        Ok(event)
    }
}
