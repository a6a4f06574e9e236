//! The engine's thread: schedule a step, run it, deliver its tokens.
//!
//! On a device that works asynchronously, each step is scheduled and submitted while the one before it runs.
//! A sequence that then turns out to have ended has had one token computed in vain. Steps are not overlapped
//! while a sequence has a draft, since a draft continues from the last token.

mod images;
#[cfg(test)]
mod tests;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{Receiver, TryRecvError};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use anyhow::Result;
use roundhouse_kernels::{BLOCK_TOKENS, SampleRequest, SampledToken};

pub(crate) use self::images::{ImageEncoder, ImageInputs};
use crate::disk::DiskCache;
use crate::guide::MaskWorkers;
use crate::layers::Model;
use crate::scheduler::{ImageSpan, Prompt, ScheduledSequence, Scheduler, SchedulerOutput};
use crate::sequence::Sequence;
use crate::speculate::Speculator;
use crate::{EndReason, Load};

/// Owns the model and the scheduler, and runs steps for as long as the engine lives.
pub(crate) struct Worker<M> {
    pub(crate) model: M,
    pub(crate) scheduler: Scheduler<Sequence>,
    /// `None` if the model takes no images.
    pub(crate) images: Option<ImageEncoder>,
    pub(crate) speculator: Speculator,
    /// `None` without a `kv_cache_dir`.
    pub(crate) disk: Option<DiskCache>,
    pub(crate) mask_workers: MaskWorkers,
    pub(crate) arrivals: Receiver<Sequence>,
    pub(crate) load: Arc<Mutex<Load>>,
    /// Keys the prefix cache's hashes, unless they must be the same in another process, for `disk`.
    pub(crate) secret: [u8; 32],
}

/// The samples of the last step, until they are delivered.
#[derive(Default)]
struct Pending {
    rows: Vec<Row>,
    sampled: Vec<Option<SampledToken>>,
    /// Whether the device is still computing them.
    on_device: bool,
}

/// The sequence and the position that one row of logits belongs to.
struct Row {
    sequence: u64,
    position: usize,
    /// The token at that position, if it came from a draft and has yet to be confirmed.
    guess: Option<u32>,
}

impl<M: Model> Worker<M> {
    /// Returns when the engine is dropped, or with an error when the device is lost.
    pub(crate) fn run(mut self) -> Result<()> {
        let mut output = SchedulerOutput::default();
        let mut pending = Pending::default();
        while self.take_arrivals() {
            self.speculator.remember_replies(&mut self.scheduler);
            let over: Vec<Sequence> = self.scheduler.remove(Sequence::is_over).collect();
            for slot in &mut self.scheduler.slots {
                slot.paused = slot.state.reader_is_behind() || slot.is_exhausted();
            }
            if let Some(disk) = &mut self.disk {
                disk.exchange(&mut self.model, &mut self.scheduler)?;
            }
            let drafting = self.speculator.draft(&mut self.model, &mut self.scheduler, pending.on_device)?;
            self.scheduler.schedule(&mut output);
            if let Some(disk) = &mut self.disk {
                disk.request(&mut self.scheduler);
            }
            self.publish_load();
            for (span, scheduled) in output.batch.spans.iter_mut().zip(&output.scheduled) {
                span.adapter = self.scheduler.slots[scheduled.slot].state.job().adapter;
            }
            over.into_iter().for_each(Sequence::close);
            let is_idle = output.scheduled.is_empty() && !pending.on_device;
            let started = Instant::now();
            if !output.scheduled.is_empty() {
                if let Some(images) = &self.images {
                    images.complete_batch(&mut self.scheduler, &mut output);
                }
                let is_overlapped = pending.on_device;
                let confirmed = self.scheduler.confirmed;
                self.step(&output, &mut pending)?;
                if drafting || !pending.on_device {
                    self.deliver(&mut pending)?;
                    let rows = output.batch.tokens.len();
                    if !is_overlapped && rows == output.batch.logits_indices.len() {
                        let tokens = output.scheduled.len() + (self.scheduler.confirmed - confirmed) as usize;
                        self.speculator.record_step(rows, tokens, started.elapsed());
                    }
                }
            } else if pending.on_device {
                self.deliver(&mut pending)?;
            }
            let step_time = (!is_idle).then(|| started.elapsed());
            let is_encoding = match &mut self.images {
                Some(images) => {
                    images.advance(&mut self.model, &mut self.scheduler, &output.stalled, step_time)?
                }
                None => false,
            };
            if is_idle && !is_encoding {
                match self.disk.as_ref().and_then(DiskCache::longest_sleep) {
                    Some(time) => std::thread::park_timeout(time),
                    None => std::thread::park(),
                }
            }
        }
        if let Some(disk) = &mut self.disk {
            self.scheduler.remove(|_| true).for_each(drop);
            disk.flush(&mut self.model, &mut self.scheduler)?;
        }
        Ok(())
    }

    /// Hands new sequences to the scheduler. Returns false once the engine has been dropped.
    fn take_arrivals(&mut self) -> bool {
        loop {
            let sequence = match self.arrivals.try_recv() {
                Ok(sequence) => sequence,
                Err(error) => return error == TryRecvError::Empty,
            };
            let job = sequence.job();
            // An adapter changes the keys and values, so its blocks are its own.
            let key = match &self.disk {
                Some(disk) => disk.identity(job.adapter),
                None => blake3::keyed_hash(&self.secret, format!("{:?}", job.adapter).as_bytes()).into(),
            };
            let root = blake3::keyed_hash(&key, job.cache_salt.as_bytes()).into();
            let tenant = blake3::hash(job.cache_salt.as_bytes()).into();
            let images = sequence.images.iter().map(|image| ImageSpan::new(image.positions(), image.hash()));
            let prompt = Prompt { tokens: job.prompt.clone(), images: images.collect() };
            self.scheduler.add(prompt, sequence.logits_from(), tenant, root, sequence);
            if let Some(disk) = &self.disk {
                disk.look_up_newest(&mut self.scheduler);
            }
        }
    }

    /// Runs the model on one batch, and samples or starts to. A panic fails only the sequences of that batch.
    fn step(&mut self, output: &SchedulerOutput, pending: &mut Pending) -> Result<()> {
        if !pending.on_device {
            self.prepare_sampling(output);
        }
        let forward = || self.speculator.forward(&mut self.model, &self.scheduler, output);
        let forwarded = match catch_unwind(AssertUnwindSafe(forward)) {
            Ok(outcome) => Ok(outcome?),
            Err(panic) => Err(panic),
        };
        if pending.on_device {
            // Masks and penalties need the last step's tokens. The device has this step to work on meanwhile.
            self.deliver(pending)?;
            self.prepare_sampling(output);
        }
        while let Some((slot, masks)) = self.mask_workers.next()? {
            self.scheduler.slots[slot].state.give_back(masks);
        }

        let rows = || {
            output.scheduled.iter().flat_map(|scheduled| {
                (scheduled.logits_positions.start..scheduled.logits_positions.end + scheduled.drafted)
                    .map(move |position| (scheduled, position))
            })
        };
        let sample = || {
            let sample_request = |(scheduled, position): (&ScheduledSequence, _)| {
                self.scheduler.slots[scheduled.slot].state.sample_request(position)
            };
            let sample_requests: Vec<SampleRequest> = rows().map(sample_request).collect();
            if self.model.start_sample(&sample_requests) {
                return Ok(true);
            }
            pending.sampled.resize(sample_requests.len(), None);
            self.model.sample(&sample_requests, &mut pending.sampled).map(|()| false)
        };
        let Ok(started) = forwarded.and_then(|()| catch_unwind(AssertUnwindSafe(sample))) else {
            // Nothing is committed, so no half-written block can enter the cache.
            for scheduled in &output.scheduled {
                self.scheduler.slots[scheduled.slot]
                    .state
                    .end(EndReason::Failed("a step of the engine failed"));
            }
            return Ok(());
        };
        pending.on_device = started?;
        self.scheduler.commit(output);
        for (sample_index, (scheduled, position)) in rows().enumerate() {
            let slot = &mut self.scheduler.slots[scheduled.slot];
            let guess = position.checked_sub(scheduled.logits_positions.end).map(|index| slot.draft[index]);
            pending.rows.push(Row { sequence: slot.id, position, guess });
            if guess.is_none() && slot.state.goes_on_after(position) {
                slot.expect(sample_index);
            }
        }
        Ok(())
    }

    /// Updates the penalties, and starts the grammar masks, of the sequences that sample in this step.
    fn prepare_sampling(&mut self, output: &SchedulerOutput) {
        for scheduled in &output.scheduled {
            let slot = &mut self.scheduler.slots[scheduled.slot];
            if !slot.state.is_over()
                && scheduled.logits_positions.contains(&slot.state.next_position())
                && let Some(masks) = slot.state.prepare(&slot.draft[..scheduled.drafted])
            {
                self.mask_workers.start(scheduled.slot, masks);
            }
        }
    }

    /// Gives each sampled token to its sequence, and drops those that follow a wrong draft token.
    fn deliver(&mut self, pending: &mut Pending) -> Result<()> {
        if std::mem::take(&mut pending.on_device) {
            pending.sampled.resize(pending.rows.len(), None);
            self.model.finish_sample(&mut pending.sampled)?;
        }
        for (Row { sequence, position, guess }, sampled) in
            pending.rows.drain(..).zip(pending.sampled.drain(..))
        {
            let Some(index) = self.scheduler.find(sequence) else { continue };
            if guess.is_some_and(|guess| !self.scheduler.confirm(index, position, guess)) {
                continue;
            }
            let slot = &mut self.scheduler.slots[index];
            let is_expected = slot.is_expecting() && position + 1 >= slot.state.job().prompt.len();
            if is_expected || slot.state.goes_on_after(position) {
                // After a draw that failed, the device has gone on from token zero.
                slot.push(sampled.as_ref().map_or(0, |sampled| sampled.token));
            }
            slot.state.accept(position, sampled, slot.num_cached_tokens());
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
            drafted: self.scheduler.drafted,
            confirmed: self.scheduler.confirmed,
        };
    }
}
