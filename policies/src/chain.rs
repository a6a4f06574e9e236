//! Runs a request through a list of policies, and its events back through their permits.
//!
//! A reply's usage is counted here, once. The permits and the encoder are all given this count.

use std::sync::Arc;

use async_stream::stream;
use futures::StreamExt;
use roundhouse_api::{
    Error, ErrorKind, Event, Events, FinishReason, MeteredEvent, MeteredEvents, PromptCount, Reply, Request,
    RequestContext, RequestSize, Usage,
};

use crate::{Flow, Permit, Policy};

/// Policies in order. A request passes them from first to last, and its events from last to first.
pub struct PolicyChain(pub Vec<Arc<dyn Policy>>);

impl PolicyChain {
    /// If a policy refuses the request, those before it are told that it ended with that error.
    pub async fn admit(&self, request: &mut Request, context: &mut RequestContext) -> Result<Permits, Error> {
        let mut permits = Permits::none();
        for policy in &self.0 {
            match policy.admit(request, context).await {
                Ok(permit) => permits.permits.extend(permit),
                Err(error) => {
                    permits.end(Some(&error)).await;
                    return Err(error);
                }
            }
        }
        permits.open_choices = (0..request.prompts.len() * request.n).collect();
        Ok(permits)
    }
}

/// All that the policies hold for one request.
pub struct Permits {
    permits: Vec<Box<dyn Permit>>,
    usage: Usage,
    /// The choices whose `Finished` has not been sent to the caller.
    open_choices: Vec<usize>,
    /// The prompts that an engine has been sent, and for which no `Prefilled` event has come yet.
    unreported: PromptCount,
}

/// A step on the way from the backend to the caller.
enum Step {
    /// The event has still to pass the filters of the first `remaining` permits.
    Filter {
        event: Event,
        remaining: usize,
    },
    /// The filters of the first `remaining` permits have still to give up what they hold.
    Flush {
        remaining: usize,
    },
    /// A filter has ended the reply, so the open choices are finished with its reason.
    Finish(FinishReason),
    Done,
}

impl Permits {
    /// For a request that no policy applies to.
    pub fn none() -> Self {
        Self {
            permits: Vec::new(),
            usage: Usage::default(),
            open_choices: Vec::new(),
            unreported: PromptCount::default(),
        }
    }

    pub async fn reserve(&mut self, size: RequestSize, context: &mut RequestContext) -> Result<(), Error> {
        for permit in &mut self.permits {
            permit.reserve(size, context).await?;
        }
        Ok(())
    }

    /// An engine is being sent these prompts. If the request is cancelled before it reports them, they count as
    /// used.
    pub fn dispatched(&mut self, prompts: PromptCount) {
        self.unreported = prompts;
    }

    /// The engine has not taken the request.
    pub fn undispatched(&mut self) {
        self.unreported = PromptCount::default();
    }

    fn charge_unreported_prompts(&mut self) {
        let PromptCount { prompts, tokens } = std::mem::take(&mut self.unreported);
        if prompts > 0 {
            self.count(Event::Prefilled { prompt_tokens: tokens, cached_tokens: 0 });
        }
    }

    /// Tells each policy how the request has ended, and releases its permit.
    pub async fn end(mut self, error: Option<&Error>) {
        // An engine's failure is not the caller's to pay for.
        if error.is_some_and(|error| error.kind == ErrorKind::Cancelled) {
            self.charge_unreported_prompts();
        }
        self.undispatched();
        while let Some(mut permit) = self.permits.pop() {
            permit.end(error).await;
        }
    }

    /// Returns the events that the filters let through, each with the usage so far.
    pub fn meter(mut self, reply: Reply) -> MeteredEvents {
        for permit in &mut self.permits {
            permit.accepted(&reply);
        }
        let mut reply = FilteredReply { events: Some(reply.events), steps: Vec::new(), permits: self };
        Box::pin(stream! {
            let ending = loop {
                match reply.next().await {
                    Ok(Event::Done) => break Ok(()),
                    Ok(event) => yield Ok(reply.permits.count(event)),
                    Err(error) => break Err(error),
                }
            };
            let usage = reply.permits.usage;
            reply.end(ending.as_ref().err()).await;
            yield ending.map(|()| MeteredEvent { event: Event::Done, usage });
        })
    }

    fn count(&mut self, event: Event) -> MeteredEvent {
        self.usage.count(&event);
        match event {
            Event::Finished { choice, .. } => self.open_choices.retain(|open| *open != choice),
            Event::Prefilled { prompt_tokens, .. } => {
                self.unreported.prompts = self.unreported.prompts.saturating_sub(1);
                self.unreported.tokens = self.unreported.tokens.saturating_sub(prompt_tokens);
            }
            _ => {}
        }
        for permit in &mut self.permits {
            permit.observe(&event, self.usage);
        }
        MeteredEvent { event, usage: self.usage }
    }
}

impl Drop for Permits {
    /// The caller has left. The permits are released in the same order as by [`Permits::end`].
    fn drop(&mut self) {
        self.charge_unreported_prompts();
        self.permits.reverse();
    }
}

/// A backend's events, as they come out of the filters.
struct FilteredReply {
    /// `None` once the work is over. It is the first field, so that it is cancelled before the permits go.
    events: Option<Events>,
    /// What is to be done before the backend is read again. The last comes next.
    steps: Vec<Step>,
    permits: Permits,
}

impl FilteredReply {
    /// One event at a time goes all the way, so each filter has observed all that the caller got before it.
    async fn next(&mut self) -> Result<Event, Error> {
        loop {
            let step = match self.steps.pop() {
                Some(step) => step,
                None => self.read().await?,
            };
            match step {
                Step::Filter { event, remaining } => {
                    if let Some(event) = self.filter(event, remaining).await? {
                        return Ok(event);
                    }
                }
                Step::Flush { remaining } => self.flush(remaining).await?,
                Step::Finish(reason) => {
                    let choices = self.permits.open_choices.iter().rev();
                    let finished = choices.map(|&choice| Event::Finished { choice, reason });
                    self.steps.extend(finished.map(|event| Step::Filter { event, remaining: 0 }));
                }
                Step::Done => return Ok(Event::Done),
            }
        }
    }

    async fn read(&mut self) -> Result<Step, Error> {
        let Some(events) = &mut self.events else { return Ok(Step::Done) };
        let remaining = self.permits.permits.len();
        match events.next().await.transpose()? {
            Some(Event::Done) => {
                self.events = None;
                Ok(Step::Flush { remaining })
            }
            Some(event) => Ok(Step::Filter { event, remaining }),
            None => Err(Error::new(ErrorKind::Internal, "the reply broke off")),
        }
    }

    /// Returns the event if it passes every remaining filter.
    async fn filter(&mut self, mut event: Event, remaining: usize) -> Result<Option<Event>, Error> {
        for index in (0..remaining).rev() {
            let Some(filter) = self.permits.permits[index].event_filter() else { continue };
            match filter.filter(event).await? {
                Flow::Pass(passed) => event = passed,
                Flow::Hold => return Ok(None),
                Flow::Release(events) => {
                    self.release(events, index);
                    return Ok(None);
                }
                Flow::End(reason) => {
                    self.events = None;
                    // What this filter has passed before may still be held by those nearer the caller.
                    self.steps = vec![Step::Finish(reason), Step::Flush { remaining: index }];
                    return Ok(None);
                }
            }
        }
        Ok(Some(event))
    }

    async fn flush(&mut self, remaining: usize) -> Result<(), Error> {
        let Some(index) = remaining.checked_sub(1) else { return Ok(()) };
        self.steps.push(Step::Flush { remaining: index });
        if let Some(filter) = self.permits.permits[index].event_filter() {
            let held = filter.flush().await?;
            self.release(held, index);
        }
        Ok(())
    }

    fn release(&mut self, events: Vec<Event>, remaining: usize) {
        self.steps.extend(events.into_iter().rev().map(|event| Step::Filter { event, remaining }));
    }

    async fn end(self, error: Option<&Error>) {
        drop(self.events);
        self.permits.end(error).await;
    }
}
