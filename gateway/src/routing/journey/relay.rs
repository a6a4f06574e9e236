//! A reply that has begun: its events, and its continuation on another engine if its own fails.

use async_stream::try_stream;
use roundhouse_api::{Error, ErrorKind, Event, Reply};

use super::{Journey, Placed};
use crate::routing::health::Sign;

impl Journey {
    pub(in crate::routing) fn reply(mut self, mut placed: Placed) -> Reply {
        let (backend, delays) = (placed.listed.member.name.clone(), self.delays);
        let events = try_stream! {
            loop {
                let draft = &mut self.shortlist.drafts[placed.listed.draft].1;
                let before = draft.reported_output();
                let event = match draft.next(&mut placed.work).await {
                    Ok(event) => event,
                    Err(error) => {
                        placed = self.take_over(placed, error).await?;
                        continue;
                    }
                };
                placed.seat.tab.iter().for_each(|tab| tab.charge(draft.reported_output().saturating_sub(before)));
                match event {
                    Event::Text { tokens: 1.., .. } | Event::Vectors(_) => placed.listed.member.note(Sign::Delivered),
                    Event::Finished { .. } => placed.seat.keep(draft.unfinished()),
                    Event::Done => {
                        self.record(&placed.listed, None);
                        yield event;
                        break;
                    }
                    _ => {}
                }
                yield event;
            }
        };
        Reply { backend, events: Box::pin(events), delays }
    }

    /// Has another engine go on with a reply, or gives back the error that broke it off.
    async fn take_over(&mut self, placed: Placed, error: Error) -> Result<Placed, Error> {
        let Placed { listed, work, seat } = placed;
        self.record(&listed, Some(&error));
        drop((work, seat));
        if error.kind.is_callers_fault()
            || !error.kind.is_backend_specific()
            || self.continuations == 0
            || !self.spend(&listed, &error)
        {
            return Err(error);
        }
        self.continuations -= 1;
        self.shortlist.strike(&listed, &error, false);
        self.shortlist.forget_failure();
        let placed = self.place(Some(&listed)).await.map_err(|refusal| match refusal.kind {
            ErrorKind::Unsupported => Error { message: format!("{error}; {refusal}"), ..error },
            _ => error,
        })?;
        tracing::info!(
            id = self.request.id,
            from = &*listed.member.name,
            to = &*placed.listed.member.name,
            "a reply is being continued"
        );
        self.router.counters.continuation(&self.request.model);
        Ok(placed)
    }
}
