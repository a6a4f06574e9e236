//! Seats on engines, and the fair queue for them. A request is routed when a seat is free.
//!
//! No request waits while an engine that can serve it has a free seat. So a newcomer that finds one may
//! take it, and a seat that is given up need only be offered to the requests that can use it.

#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::num::NonZeroU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use roundhouse_api::{Error, ErrorKind};
use roundhouse_policies::{FairQueue, Fit, Tab, Tenant};
use tokio::sync::{Notify, oneshot};

use super::balance::{Balancer, Candidate};
use super::{Member, lock};

#[derive(Clone, Copy)]
pub(super) struct Terms {
    weight: NonZeroU32,
    max_queued: usize,
    pub(super) patience: Duration,
}

const TENANT: Terms = Terms { weight: NonZeroU32::MIN, max_queued: 256, patience: Duration::from_secs(60) };
/// With no tenants there is nobody to make room for.
const ANYONE: Terms = Terms { max_queued: 4096, patience: Duration::from_secs(600), ..TENANT };

#[derive(Default)]
pub(super) struct Seats {
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    lines: Vec<FairQueue<Waiter>>,
    /// For each line, fires when a request has to wait in it.
    crowded: Vec<Arc<Notify>>,
    terms: HashMap<Arc<str>, Terms>,
    bytes: usize,
    max_bytes: usize,
}

pub(super) struct Want {
    pub(super) tenant: Arc<str>,
    pub(super) arrival: u64,
    /// Not empty, and all of one line.
    pub(super) candidates: Vec<Candidate>,
    pub(super) balancer: Arc<Mutex<Balancer>>,
    pub(super) sequences: usize,
    pub(super) prompt_tokens: usize,
    pub(super) bytes: usize,
    /// It has been let in before, so its tenant's bound does not apply again.
    pub(super) is_admitted: bool,
}

struct Waiter {
    want: Want,
    tab: Tab,
    /// The engine that holds its conversation.
    home: Option<u64>,
    /// The engine whose queue it counts towards.
    behind: Arc<Member>,
    answer: oneshot::Sender<Result<Seat, Error>>,
}

/// Room for some of a request's sequences on one engine: all of them, or as many as were free.
pub(super) struct Seat {
    seats: Arc<Seats>,
    pub(super) member: Arc<Member>,
    pub(super) count: usize,
    /// `None` is not charged.
    pub(super) tab: Option<Tab>,
}

pub(super) enum Answer {
    Now(Seat),
    Later(Ticket),
}

/// A place in the queue, which is given up when this is dropped.
pub(super) struct Ticket {
    seats: Arc<Seats>,
    place: (usize, Arc<str>, u64),
    answer: oneshot::Receiver<Result<Seat, Error>>,
}

impl Seats {
    pub(super) fn crowded(&self, line: usize) -> Arc<Notify> {
        lock(&self.state).crowded[line].clone()
    }

    /// Lines are never taken away, since a backend that a reload has removed may still have requests.
    pub(super) fn configure(&self, lines: usize, max_bytes: usize, tenants: &[Tenant]) {
        let terms = |tenant: &Tenant| Terms {
            weight: tenant.weight.unwrap_or(TENANT.weight),
            max_queued: tenant.max_queued.map_or(TENANT.max_queued, |most| most as usize),
            patience: tenant
                .queue_timeout_seconds
                .map_or(TENANT.patience, |it| Duration::from_secs(it.get().into())),
        };
        let terms = tenants.iter().map(|tenant| (tenant.name.clone(), terms(tenant))).collect();
        let mut state = lock(&self.state);
        let lines = lines.max(state.lines.len());
        state.lines.resize_with(lines, FairQueue::default);
        state.crowded.resize_with(lines, Arc::default);
        (state.terms, state.max_bytes) = (terms, max_bytes);
    }

    pub(super) fn terms(&self, tenant: &str) -> Terms {
        lock(&self.state).terms(tenant)
    }

    /// A seat that nobody else wants, at no charge.
    pub(super) fn spare(self: &Arc<Self>, want: &Want) -> Option<Seat> {
        let _state = lock(&self.state);
        let chosen = lock(&want.balancer).pick(&want.candidates)?;
        Some(self.seat(want, chosen, None))
    }

    pub(super) fn ask(self: &Arc<Self>, want: Want) -> Result<Answer, Error> {
        let (mut state, line) = (lock(&self.state), want.candidates[0].member.line());
        let terms = state.terms(&want.tenant);
        let tab = state.lines[line].arrive(&want.tenant, terms.weight);
        let chosen = lock(&want.balancer).pick(&want.candidates);
        if let Some(chosen) = chosen {
            state.lines[line].had_turn(&want.tenant);
            return Ok(Answer::Now(self.seat(&want, chosen, Some(tab))));
        }
        state.crowded[line].notify_waiters();
        if !want.is_admitted
            && state.lines.iter().map(|line| line.waiting(&want.tenant)).sum::<usize>() >= terms.max_queued
        {
            let message = format!(
                "the backends are full, and {} of your requests are waiting (`max_queued`)",
                terms.max_queued
            );
            return Err(Error::new(ErrorKind::RateLimited, message).retry_after(Duration::from_secs(1)));
        }

        let candidates = || want.candidates.iter();
        let home = candidates()
            .max_by_key(|one| one.seen.length)
            .filter(|one| one.seen.is_private)
            .map(|one| one.member.id);
        let behind = candidates().map(|one| &one.member).min_by_key(|member| member.queued());
        let behind = behind.unwrap_or(&want.candidates[0].member).clone();
        let (place, (answer, answered)) = ((line, want.tenant.clone(), want.arrival), oneshot::channel());
        behind.queued.fetch_add(want.sequences, Relaxed);
        state.bytes += want.bytes;
        state.lines[line].push(&place.1, place.2, Waiter { want, tab, home, behind: behind.clone(), answer });

        while state.bytes > state.max_bytes
            && state.shed(
                |waiter| waiter.want.bytes,
                ErrorKind::RateLimited,
                "the gateway's queue is full (`max_queued_bytes`)",
            )
        {}
        let most = behind
            .capabilities()
            .ok()
            .and_then(|capabilities| capabilities.max_sequences)
            .unwrap_or(usize::MAX);
        let sequences =
            |waiter: &Waiter| if waiter.behind.id == behind.id { waiter.want.sequences } else { 0 };
        while behind.seated() + behind.queued() > most
            && state.shed(
                sequences,
                ErrorKind::Overloaded,
                &format!("the engine is full, with {most} sequences"),
            )
        {}
        Ok(Answer::Later(Ticket { seats: self.clone(), place, answer: answered }))
    }

    /// This is called under the lock.
    fn seat(self: &Arc<Self>, want: &Want, chosen: usize, tab: Option<Tab>) -> Seat {
        let chosen = &want.candidates[chosen];
        lock(&want.balancer).record(&want.candidates, chosen);
        let count = want.sequences.min(chosen.member.free_seats()).max(1);
        chosen.member.seated.fetch_add(count, Relaxed);
        tab.iter().for_each(|tab| tab.charge(want.prompt_tokens));
        Seat { seats: self.clone(), member: chosen.member.clone(), count, tab }
    }

    fn release(self: &Arc<Self>, member: &Member, count: usize) {
        let (mut state, mut unwanted) = (lock(&self.state), Vec::new());
        member.seated.fetch_sub(count, Relaxed);
        let place =
            |waiter: &Waiter| waiter.want.candidates.iter().position(|one| one.member.id == member.id);
        let fit = |waiter: &Waiter| match place(waiter) {
            None => Fit::No,
            Some(_) if waiter.home.is_some_and(|home| home != member.id) => Fit::Poor,
            Some(_) => Fit::Good,
        };
        while member.free_seats() > 0
            && let Some(waiter) = state.lines[member.line()].take(fit)
        {
            state.forget(&waiter);
            let seat = self.seat(&waiter.want, place(&waiter).unwrap_or(0), Some(waiter.tab));
            unwanted.extend(waiter.answer.send(Ok(seat)).err());
        }
        // Dropping a seat takes the lock.
        drop(state);
    }
}

impl State {
    fn terms(&self, tenant: &str) -> Terms {
        self.terms.get(tenant).copied().unwrap_or(if self.terms.is_empty() { ANYONE } else { TENANT })
    }

    fn forget(&mut self, waiter: &Waiter) {
        waiter.behind.queued.fetch_sub(waiter.want.sequences, Relaxed);
        self.bytes -= waiter.want.bytes;
    }

    fn remove(&mut self, line: usize, tenant: &str, arrival: u64) -> Option<Waiter> {
        self.lines[line].remove(tenant, arrival).inspect(|waiter| self.forget(waiter))
    }

    /// Refuses the newest request of the tenant that has most by `size`, and returns whether there was one.
    fn shed(&mut self, size: impl Fn(&Waiter) -> usize, kind: ErrorKind, message: &str) -> bool {
        let heaviest = self
            .lines
            .iter()
            .enumerate()
            .filter_map(|(line, queue)| Some((queue.heaviest(&size)?, line)))
            .max();
        let shed = heaviest.and_then(|((_, tenant, arrival), line)| self.remove(line, &tenant, arrival));
        shed.map(|waiter| {
            waiter.answer.send(Err(Error::new(kind, message).retry_after(Duration::from_secs(1))))
        })
        .is_some()
    }
}

impl Ticket {
    pub(super) async fn seat(&mut self) -> Result<Seat, Error> {
        (&mut self.answer).await.map_err(|_| Error::new(ErrorKind::Internal, "the queue lost the request"))?
    }

    /// Gives up the place, but not a seat that has just been granted.
    pub(super) fn leave(mut self) -> Option<Result<Seat, Error>> {
        lock(&self.seats.state).remove(self.place.0, &self.place.1, self.place.2);
        self.answer.try_recv().ok()
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        lock(&self.seats.state).remove(self.place.0, &self.place.1, self.place.2);
    }
}

impl Seat {
    /// Gives up all but `count`.
    pub(super) fn keep(&mut self, count: usize) {
        if count < self.count {
            self.seats.release(&self.member, std::mem::replace(&mut self.count, count) - count);
        }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.keep(0);
    }
}
