//! What a policy can do: refuse a request, hold something while it runs, and watch or filter its events.

use async_trait::async_trait;
use roundhouse_api::{Error, Event, FinishReason, Reply, Request, RequestContext, RequestSize, Usage};

/// A rule that every request passes before it is prepared for a backend.
#[async_trait]
pub trait Policy: Send + Sync {
    /// Refuses, changes or admits a request. `None` admits one that is of no further concern to this policy.
    async fn admit(
        &self,
        request: &mut Request,
        context: &mut RequestContext,
    ) -> Result<Option<Box<dyn Permit>>, Error>;
}

/// A policy's state for one request. What it holds is released by `Drop`, so no way out can leak it.
#[async_trait]
pub trait Permit: Send {
    /// May refuse the request by its size. It is called before each attempt queues, once the prompts are
    /// counted for that attempt's backends, and each call replaces the one before it.
    async fn reserve(&mut self, _size: RequestSize, _context: &mut RequestContext) -> Result<(), Error> {
        Ok(())
    }

    /// A backend has accepted the request.
    fn accepted(&mut self, _reply: &Reply) {}

    /// A policy that decides which events reach the caller returns its filter here.
    fn event_filter(&mut self) -> Option<&mut dyn EventFilter> {
        None
    }

    /// Sees each event that has passed all filters, except `Done`. `usage` includes the event.
    fn observe(&mut self, _event: &Event, _usage: Usage) {}

    /// Runs before the caller learns of the end. If the caller leaves first, the permit is only dropped.
    async fn end(&mut self, _error: Option<&Error>) {}
}

/// Decides what becomes of each event of a reply.
///
/// Usage is counted from the events that come out of all filters. To withhold text and still have it
/// counted, pass on its `Text` event with the same `tokens`, and with no text and no logprobs.
///
/// The model's words also travel in `Reasoning`, `Arguments` and `Token` events, and a word may be split over
/// several. A filter that looks for one holds events back until it knows, and then releases them.
#[async_trait]
pub trait EventFilter: Send {
    /// Sees each event except `Done`, and the `Finished` events that a [`Flow::End`] makes. An error ends the
    /// reply with that error.
    async fn filter(&mut self, event: Event) -> Result<Flow, Error>;

    /// Gives up the events that are still held back. It is called before `Done`. It is not called after an
    /// error, nor once this filter or one nearer the caller has ended the reply.
    async fn flush(&mut self) -> Result<Vec<Event>, Error> {
        Ok(Vec::new())
    }
}

/// What a filter does with an event.
pub enum Flow {
    /// Sends this event on: the one that came, or a changed one.
    Pass(Event),
    /// Sends nothing for now. The filter may keep the event, and release it later.
    Hold,
    /// Sends these events on, in order.
    Release(Vec<Event>),
    /// Withholds the event, cancels the work, and finishes every open choice with this reason.
    End(FinishReason),
}
