//! The engine's thread: plan a step, run it, deliver its tokens.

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

impl<M: Model> Worker<M> {
    /// Returns when the engine is dropped, or with an error when the device is lost.
    pub(crate) fn run(mut self) -> Result<()> {
        let (mut plan, mut drawn) = (Plan::default(), Vec::new());
        while self.take_arrivals() {
            let over: Vec<Sequence> = self.scheduler.remove(Sequence::is_over).collect();
            for slot in &mut self.scheduler.slots {
                slot.paused = slot.state.reader_is_behind();
            }
            self.scheduler.plan(&mut plan);
            self.publish_load();
            over.into_iter().for_each(Sequence::close);
            if plan.shares.is_empty() {
                std::thread::park();
            } else {
                self.step(&plan, &mut drawn)?;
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

    fn step(&mut self, plan: &Plan, drawn: &mut Vec<Option<Drawn>>) -> Result<()> {
        let rows = || {
            plan.shares.iter().flat_map(|share| share.wanted.clone().map(|position| (share.slot, position)))
        };
        drawn.resize(plan.batch.wanted.len(), None);
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            self.model.forward(&plan.batch);
            let draws: Vec<Draw> =
                rows().map(|(slot, position)| self.scheduler.slots[slot].state.draw(position)).collect();
            self.model.sample(&draws, drawn)
        }));
        let Ok(sampled) = outcome else {
            // Nothing is committed, so no half-written block can enter the cache.
            for share in &plan.shares {
                self.scheduler.slots[share.slot].state.end(Ending::Failed("a step of the engine failed"));
            }
            return Ok(());
        };
        sampled?;
        self.scheduler.commit(plan);
        for ((slot, position), drawn) in rows().zip(drawn.drain(..)) {
            let slot = &mut self.scheduler.slots[slot];
            if let Some(token) = slot.state.accept(position, drawn, slot.cached()) {
                slot.push(token);
            }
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
