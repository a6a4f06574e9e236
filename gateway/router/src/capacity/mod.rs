//! Finds how many sequences an engine runs at once, when neither it nor the config says.
//!
//! Whatever waits inside an engine is served first come, first served. So the gateway keeps just enough on it to
//! hold it busy, and the rest in the fair queue. The limit is found by trials. Whenever the engine has as many
//! sequences as the limit allows, or more than it has been tried with, the newest is watched. If its first token
//! comes in the usual time, the limit rises. If it is late, the engine is queueing, and the limit falls to what the
//! engine is at work on.
//!
//! There is no clock or I/O here: the caller says what time it is.

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::time::Duration;

use roundhouse_api::Load;
use tokio::time::Instant;

/// Until the first trial fails, a limit below this is quadrupled, and a higher one doubled.
const FAST_START_LIMIT: usize = 128;
/// A first token is late once it has taken this much longer than usual.
const SLACK: Duration = Duration::from_millis(30);
/// The same for a request with next to no output. An engine batches those better the more of them wait.
const BRIEF_SLACK: Duration = Duration::from_millis(250);
/// After a failed trial, the next waits this many times as long as that one's sequence did, within these bounds.
const REST_FACTOR: u32 = 16;
const MIN_REST: Duration = Duration::from_secs(1);
const MAX_REST: Duration = Duration::from_secs(20);
/// An engine that gives no token to anybody shows nothing of its capacity. It gets a few more sequences so often.
const SILENCE: Duration = Duration::from_secs(1);
const SILENCE_STEP: usize = 4;
/// How long the most that an engine was seen to run is trusted. Its capacity falls when contexts get longer.
const PEAK_LIFE: Duration = Duration::from_secs(30);
/// The weight of a new sample in the usual time to a first token.
const SMOOTHING: f64 = 1.0 / 8.0;

/// One engine's limit on sequences, and the observations that it is found from.
pub(crate) struct CapacityFinder {
    limit: usize,
    /// The most sequences that need no further trial. The limit runs ahead of it.
    tried: usize,
    /// What the next successful trial adds. `None` until one has failed.
    step: Option<usize>,
    /// The sequences that have no token yet, in the order in which they were sent.
    pending: BTreeMap<u64, Pending>,
    next_ticket: u64,
    /// The sequences that have had a token, and have not ended.
    streaming: usize,
    /// The most that have run at once. The limit is never below it.
    peak: usize,
    /// The same, since `peak_renewed`.
    recent_peak: usize,
    peak_renewed: Instant,
    /// How many sequences have ended.
    ended: u64,
    usual: Option<UsualWait>,
    trial: Option<Trial>,
    resting_until: Instant,
    silent_since: Instant,
}

/// A sequence that has been sent, and has no token yet.
#[derive(Clone, Copy)]
struct Pending {
    sent: Instant,
    is_brief: bool,
    /// The engine had been seen to run as many as it then had.
    had_room: bool,
    ended_before: u64,
}

/// The time to a first token of sequences that did not wait for a slot, in seconds.
#[derive(Clone, Copy)]
struct UsualWait {
    mean: f64,
    deviation: f64,
}

/// A test of whether the engine takes so many sequences without queueing.
struct Trial {
    /// The sequence that is watched.
    ticket: u64,
    sequences: usize,
    /// Whether the limit allowed no more.
    was_full: bool,
    step: Option<usize>,
    /// Once that sequence is late, what the peak was then.
    peak_when_late: Option<usize>,
}

impl CapacityFinder {
    pub(crate) fn new(first_limit: usize, now: Instant) -> Self {
        Self {
            limit: first_limit,
            tried: first_limit,
            step: None,
            pending: BTreeMap::new(),
            next_ticket: 0,
            streaming: 0,
            peak: 0,
            recent_peak: 0,
            peak_renewed: now,
            ended: 0,
            usual: None,
            trial: None,
            resting_until: now,
            silent_since: now,
        }
    }

    pub(crate) fn limit(&self) -> usize {
        self.limit
    }

    /// Whether the engine has ever been seen to queue.
    pub(crate) fn has_found_it(&self) -> bool {
        self.step.is_some()
    }

    /// Notes a sequence that is being sent, which brings the engine to `in_flight`. Returns its ticket.
    pub(crate) fn sent(&mut self, now: Instant, in_flight: usize, is_brief: bool) -> u64 {
        if self.pending.is_empty() {
            self.silent_since = now;
        }
        let pending =
            Pending { sent: now, is_brief, had_room: in_flight <= self.peak, ended_before: self.ended };
        self.next_ticket += 1;
        self.pending.insert(self.next_ticket, pending);
        self.next_ticket
    }

    /// The sequence has had its first token.
    pub(crate) fn began(&mut self, now: Instant, ticket: u64) {
        let Some(pending) = self.pending.remove(&ticket) else { return };
        self.streaming += 1;
        // Those that were sent well before it are in no queue either. The engine is still reading their prompts.
        let is_ahead = |other: &&Pending| other.sent + SLACK < pending.sent && !self.is_late(other, now);
        let ahead = self.pending.range(..ticket).map(|(_, other)| other).filter(is_ahead).count();
        self.note_running(self.streaming + ahead);
        self.silent_since = now;
        let was_late = self.is_late(&pending, now);
        // If none has ended meanwhile, it did not need another's slot.
        let needed_no_slot = pending.ended_before == self.ended;
        if pending.had_room || needed_no_slot || self.usual.is_none() {
            self.note_usual_wait((now - pending.sent).as_secs_f64());
        }
        // A sequence that overtakes the watched one shows that it is in no queue, and stands in for it.
        let Some(trial) = self.trial.take_if(|trial| ticket >= trial.ticket) else { return };
        if !was_late || needed_no_slot || self.streaming >= trial.sequences {
            self.step = trial.step;
            self.tried = self.tried.max(trial.sequences);
            if trial.was_full || trial.peak_when_late.is_some() {
                self.raise(trial.sequences);
            }
            return;
        }
        if trial.peak_when_late.is_none() {
            self.lower(self.at_work(now, self.streaming + self.pending.len()));
        }
        // An engine that went on to run more was only slow to read the prompts.
        if trial.peak_when_late.is_none_or(|peak| peak >= self.peak) {
            self.resting_until = now + (REST_FACTOR * (now - pending.sent)).clamp(MIN_REST, MAX_REST);
        }
    }

    /// Sequences that had begun have ended.
    pub(crate) fn ended(&mut self, count: usize) {
        self.streaming = self.streaming.saturating_sub(count);
        self.ended += count as u64;
    }

    /// The sequence has failed, or been cancelled, before its first token.
    pub(crate) fn abandoned(&mut self, ticket: u64) {
        self.pending.remove(&ticket);
        self.ended += 1;
        self.trial.take_if(|trial| trial.ticket == ticket);
    }

    /// Takes in the engine's own metrics. `in_flight` is the least that it had from here while they were read.
    pub(crate) fn reported(&mut self, load: Load, in_flight: usize) {
        self.note_running(load.running.min(in_flight));
        if load.waiting > 0 && load.running > 0 && in_flight >= self.limit {
            self.lower(in_flight.saturating_sub(load.waiting));
        }
    }

    /// Begins a trial, or finds that one has failed. Call it after each change, and a few times a second.
    pub(crate) fn update(&mut self, now: Instant, in_flight: usize) {
        let is_full = in_flight >= self.limit;
        if now - self.peak_renewed >= PEAK_LIFE {
            // With little traffic, a low peak says nothing of the engine.
            if is_full {
                self.peak = self.recent_peak;
            }
            self.recent_peak = self.streaming;
            self.peak_renewed = now;
        }
        let is_trial_due = match &self.trial {
            Some(trial) => is_full && !trial.was_full && trial.peak_when_late.is_none(),
            None => is_full || in_flight > self.tried,
        };
        if is_trial_due && now >= self.resting_until {
            if let Some((&ticket, _)) = self.pending.last_key_value() {
                let sequences = in_flight.min(self.limit);
                self.trial = Some(Trial {
                    ticket,
                    sequences,
                    was_full: is_full,
                    step: self.step,
                    peak_when_late: None,
                });
            } else if is_full {
                self.raise(self.limit);
            }
        }
        let undecided = self.trial.as_ref().filter(|trial| trial.peak_when_late.is_none());
        let watched = undecided.and_then(|trial| self.pending.get(&trial.ticket));
        if watched.is_some_and(|watched| self.is_late(watched, now)) {
            self.lower(self.at_work(now, in_flight));
            self.trial.iter_mut().for_each(|trial| trial.peak_when_late = Some(self.peak));
        }
        let silence = self.longest_usual_wait().map_or(SILENCE, |usual| usual.max(SILENCE));
        if is_full && self.streaming == 0 && now - self.silent_since >= silence {
            self.limit = in_flight + SILENCE_STEP;
            self.silent_since = now;
        }
    }

    /// The engine has taken `tried` sequences without queueing.
    fn raise(&mut self, tried: usize) {
        let step = match &mut self.step {
            None if tried < FAST_START_LIMIT => 3 * tried,
            None => tried,
            Some(step) => std::mem::replace(step, (2 * *step).min(tried)),
        };
        self.limit = self.limit.max(tried.saturating_add(step));
    }

    fn lower(&mut self, at_work: usize) {
        self.limit = self.limit.min(at_work).max(self.peak).max(1);
        self.tried = self.limit;
        self.step = Some(self.limit.div_ceil(16));
    }

    fn note_running(&mut self, running: usize) {
        self.peak = self.peak.max(running);
        self.recent_peak = self.recent_peak.max(running);
        self.limit = self.limit.max(running);
    }

    fn note_usual_wait(&mut self, seconds: f64) {
        let usual = self.usual.get_or_insert(UsualWait { mean: seconds, deviation: 0.0 });
        usual.deviation += SMOOTHING * ((seconds - usual.mean).abs() - usual.deviation);
        usual.mean += SMOOTHING * (seconds - usual.mean);
    }

    fn longest_usual_wait(&self) -> Option<Duration> {
        self.usual.map(|usual| Duration::from_secs_f64(1.25 * usual.mean + 3.0 * usual.deviation))
    }

    fn is_late(&self, pending: &Pending, now: Instant) -> bool {
        let slack = if pending.is_brief { BRIEF_SLACK } else { SLACK };
        self.longest_usual_wait().is_some_and(|usual| now - pending.sent > usual + slack)
    }

    /// How many of `in_flight` are probably in no queue. In a short queue most are not late, so the peak bounds it,
    /// except where sequences are too brief to be seen running together.
    fn at_work(&self, now: Instant, in_flight: usize) -> usize {
        let late = self.pending.values().filter(|pending| self.is_late(pending, now)).count();
        let brief = self.pending.values().filter(|pending| pending.is_brief).count();
        in_flight.saturating_sub(late).min(self.peak + self.peak / 8 + brief)
    }
}
