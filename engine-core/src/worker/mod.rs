//! The engine's thread: plan a step, run it, deliver its tokens.
//!
//! Where the device works on its own, each step is planned and submitted while the one before it runs.
//! A sequence that then turns out to have ended has had one token computed in vain.

#[cfg(test)]
mod tests;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{Receiver, TryRecvError};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Result;
use roundhouse_kernels::{BLOCK_TOKENS, Draw, Drawn};

use crate::models::Model;
use crate::scheduler::{Plan, Scheduler};
use crate::sequence::Sequence;
use crate::{Ending, Load};

pub(crate) struct Worker<M> {
    pub(crate) model: M,
    pub(crate) scheduler: Scheduler<Sequence>,
    pub(crate) arrivals: Receiver<Sequence>,
    pub(crate) load: Arc<Mutex<Load>>,
    /// Keys the prefix cache's digests, so that nobody can construct a collision.
    pub(crate) secret: [u8; 32],
}

/// The draws of the last step, until they are delivered.
#[derive(Default)]
struct Pending {
    /// Each one's sequence and position.
    rows: Vec<(u64, usize)>,
    drawn: Vec<Option<Drawn>>,
    on_device: bool,
}

impl<M: Model> Worker<M> {
    /// Returns when the engine is dropped, or with an error when the device is lost.
    pub(crate) fn run(mut self) -> Result<()> {
        let (mut plan, mut pending) = (Plan::default(), Pending::default());
        while self.take_arrivals() {
            let over: Vec<Sequence> = self.scheduler.remove(Sequence::is_over).collect();
            for slot in &mut self.scheduler.slots {
                slot.paused = slot.state.reader_is_behind() || slot.is_exhausted();
            }
            self.scheduler.plan(&mut plan);
            self.publish_load();
            over.into_iter().for_each(Sequence::close);
            if !plan.shares.is_empty() {
                self.step(&plan, &mut pending)?;
            } else if pending.on_device {
                self.deliver(&mut pending)?;
            } else {
                std::thread::park();
            }
        }
        Ok(())
    }

    /// False once no more can come.
    fn take_arrivals(&mut self) -> bool {
        loop {
            let sequence = match self.arrivals.try_recv() {
                Ok(sequence) => sequence,
                Err(error) => return error == TryRecvError::Empty,
            };
            let job = sequence.job();
            let root = blake3::keyed_hash(&self.secret, job.cache_salt.as_bytes()).into();
            let wanted_from = if job.score_prompt { 0 } else { job.prompt.len() - 1 };
            self.scheduler.add(job.prompt.clone(), wanted_from, root, sequence);
        }
    }

    fn step(&mut self, plan: &Plan, pending: &mut Pending) -> Result<()> {
        let rows = || {
            plan.shares.iter().flat_map(|share| share.wanted.clone().map(|position| (share.slot, position)))
        };
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            self.model.forward(&plan.batch);
            let draws: Vec<Draw> =
                rows().map(|(slot, position)| self.scheduler.slots[slot].state.draw(position)).collect();
            if self.model.start_sample(&draws) {
                return Ok(true);
            }
            pending.drawn.resize(draws.len(), None);
            self.model.sample(&draws, &mut pending.drawn).map(|()| false)
        }));
        if pending.on_device {
            self.deliver(pending)?;
        }
        let Ok(started) = outcome else {
            // Nothing is committed, so no half-written block can enter the cache.
            for share in &plan.shares {
                self.scheduler.slots[share.slot].state.end(Ending::Failed("a step of the engine failed"));
            }
            return Ok(());
        };
        pending.on_device = started?;
        self.scheduler.commit(plan);
        let mut needed_now = !pending.on_device;
        for (draw, (slot, position)) in rows().enumerate() {
            let slot = &mut self.scheduler.slots[slot];
            pending.rows.push((slot.id, position));
            if slot.state.goes_on_after(position) {
                slot.expect(draw);
                needed_now |= slot.state.is_penalised();
            }
        }
        if needed_now { self.deliver(pending) } else { Ok(()) }
    }

    fn deliver(&mut self, pending: &mut Pending) -> Result<()> {
        if std::mem::take(&mut pending.on_device) {
            pending.drawn.resize(pending.rows.len(), None);
            self.model.finish_sample(&mut pending.drawn)?;
        }
        for ((id, position), drawn) in pending.rows.drain(..).zip(pending.drawn.drain(..)) {
            let Some(slot) = self.scheduler.find(id) else { continue };
            if slot.is_expecting() && position + 1 >= slot.state.job().prompt.len() {
                // After a draw that failed, the device has gone on from token zero.
                slot.push(drawn.as_ref().map_or(0, |drawn| drawn.token));
            }
            slot.state.accept(position, drawn, slot.cached());
        }
        Ok(())
    }

    fn publish_load(&self) {
        let running = self.scheduler.running();
        *self.load.lock().unwrap_or_else(PoisonError::into_inner) = Load {
            running,
            waiting: self.scheduler.slots.len() - running,
            kv_tokens: self.scheduler.blocks_in_use() * BLOCK_TOKENS,
            preemptions: self.scheduler.preemptions,
        };
    }
}
