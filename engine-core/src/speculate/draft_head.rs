//! Runs the model's own draft head to guess with.
//!
//! A head reads pairs of a hidden state and the token that came after it. The model's steps leave those states here, on
//! the host, and the head reads them only when it is to guess. If it has keys of its own, they are in a ring of blocks
//! for each lane, and go back to the last gap in the states. So it has no part in the prefix cache.

use anyhow::Result;
use roundhouse_kernels::{BLOCK_TOKENS, Batch, ROPE_AXES, SampleRequest, SampledToken};

use super::lanes::Lanes;
use super::{FULL_BATCH, MAX_DRAFT, Readiness, drafter_step_tokens};
use crate::layers::{HeadConfig, HeadKind, HeadLayout, KeptRows, Model};
use crate::scheduler::{Scheduler, SchedulerOutput, Slot, most_window_blocks};
use crate::sequence::Sequence;

/// The most pairs that a head reads of one sequence in a step.
const READ_TOKENS: usize = 256;

/// What a head has of one sequence.
#[derive(Default)]
struct Lane {
    /// The model's states that it has yet to read, from the position `first` on. The last may be of wrong guesses.
    unread: Vec<f32>,
    first: usize,
    /// The pairs that it has keys for, which end there.
    read: usize,
    /// Its own state at its last guess.
    latest: Vec<f32>,
}

pub(crate) struct DraftHead {
    kind: HeadKind,
    /// That of a hidden state.
    width: usize,
    owners: Lanes,
    lanes: [Lane; FULL_BATCH],
    /// The sequences whose states the next step keeps.
    followed: Vec<u64>,
    batch: Batch,
    inputs: Vec<f32>,
}

fn ring_blocks() -> usize {
    most_window_blocks(HeadConfig::WINDOW, READ_TOKENS + MAX_DRAFT)
}

impl DraftHead {
    pub(crate) fn new(kind: HeadKind, width: usize) -> Self {
        Self {
            kind,
            width,
            owners: Lanes::default(),
            lanes: Default::default(),
            followed: Vec::new(),
            batch: Batch::default(),
            inputs: Vec::new(),
        }
    }

    pub(crate) fn layout(config: &HeadConfig, is_optional: bool) -> HeadLayout<'_> {
        let step_tokens = drafter_step_tokens(READ_TOKENS);
        HeadLayout { config, step_tokens, blocks: FULL_BATCH * ring_blocks(), is_optional }
    }

    /// The rows whose states it needs from the model's next step, to guess for the sequences that are `wanted`.
    pub(super) fn follow(
        &mut self,
        scheduler: &Scheduler<Sequence>,
        output: &SchedulerOutput,
        is_wanted: impl Fn(&Sequence) -> bool,
    ) -> Option<KeptRows> {
        self.followed.clear();
        let mut kept = None;
        for (scheduled, span) in output.scheduled.iter().zip(&output.batch.spans) {
            let slot = &scheduler.slots[scheduled.slot];
            let is_in_sight = match self.kind {
                HeadKind::NextLayer => {
                    scheduled.logits_positions.end + HeadConfig::WINDOW > slot.tokens().len()
                }
                HeadKind::SharedKeys => scheduled.logits_positions.end == slot.tokens().len(),
            };
            if !is_in_sight || !is_wanted(&slot.state) {
                // What it has may end in states of wrong guesses, which this step would have replaced.
                if let Some(lane) = self.owners.of(slot.id) {
                    self.lanes[lane] = Lane::default();
                }
                continue;
            }
            if self.owners.of(slot.id).is_none() {
                let Some(lane) = self.owners.claim(scheduler, slot.id) else { continue };
                self.lanes[lane] = Lane::default();
            }
            self.followed.push(slot.id);
            let needs_all =
                self.kind == HeadKind::NextLayer && span.position < scheduled.logits_positions.start;
            kept = kept.max(Some(if needs_all { KeptRows::All } else { KeptRows::WithLogits }));
        }
        kept
    }

    /// Takes the states that the step has kept.
    pub(super) fn record(
        &mut self,
        scheduler: &Scheduler<Sequence>,
        output: &SchedulerOutput,
        kept: KeptRows,
        mut states: &[f32],
    ) {
        let width = self.width;
        for (scheduled, span) in output.scheduled.iter().zip(&output.batch.spans) {
            let start = if kept == KeptRows::All { span.position } else { scheduled.logits_positions.start };
            let own;
            (own, states) = states.split_at((span.position + span.rows.len() - start) * width);
            let id = scheduler.slots[scheduled.slot].id;
            let Some(lane) = self.owners.of(id).filter(|_| self.followed.contains(&id)) else { continue };
            let lane = &mut self.lanes[lane];
            let goes_on = (lane.first..=lane.first + lane.unread.len() / width).contains(&start);
            if self.kind == HeadKind::SharedKeys || !goes_on {
                lane.first = start;
                lane.read = 0;
            }
            lane.unread.truncate((start - lane.first) * width);
            lane.unread.extend_from_slice(own);
            let unread = lane.unread.len() / width;
            if unread > HeadConfig::WINDOW + READ_TOKENS {
                lane.unread.drain(..(unread - HeadConfig::WINDOW) * width);
                lane.first += unread - HeadConfig::WINDOW;
                lane.read = 0;
            }
        }
    }

    pub(super) fn join(&self, slot: &Slot<Sequence>) -> Readiness {
        let Some(lane) = self.owners.of(slot.id).map(|lane| &self.lanes[lane]) else {
            return Readiness::Unable;
        };
        let pairs = (slot.tokens().len() - 1).saturating_sub(lane.first);
        if pairs == 0 || pairs > lane.unread.len() / self.width {
            Readiness::Unable
        } else if self.kind == HeadKind::NextLayer && pairs > MAX_DRAFT + 1 {
            Readiness::Behind
        } else {
            Readiness::Ready
        }
    }

    /// Adds rows to the batch that come after so many in a lane's own keys.
    fn push(&mut self, lane: usize, tokens: &[u32], position: usize, logits: usize) {
        let blocks = 0..(position + tokens.len()).div_ceil(BLOCK_TOKENS);
        let table = Vec::from_iter(blocks.map(|block| (lane * ring_blocks() + block % ring_blocks()) as u32));
        self.batch.push(tokens, position, &table, logits);
        self.batch.push_window_table(&table);
    }

    /// Adds a lane's unread pairs to the batch, up to that of the state before the position `end`.
    fn read(&mut self, lane: usize, slot: &Slot<Sequence>, end: usize, logits: usize) {
        let Lane { first, read, .. } = self.lanes[lane];
        self.push(lane, &slot.tokens()[first + 1..=end], read, logits);
        let lane = &mut self.lanes[lane];
        self.inputs.extend(lane.unread.drain(..(end - first) * self.width));
        lane.first = end;
        lane.read += end - first;
    }

    /// Reads one step's worth of a sequence, short of its last pair. True if that was all.
    pub(super) fn catch_up(&mut self, model: &mut impl Model, slot: &Slot<Sequence>) -> Result<bool> {
        let Some(lane) = self.owners.of(slot.id) else { return Ok(false) };
        let last = slot.tokens().len() - 2;
        let end = last.min(self.lanes[lane].first + READ_TOKENS);
        self.batch.clear();
        self.inputs.clear();
        self.read(lane, slot, end, 0);
        model.run_head(&self.batch, &self.inputs, &[], &mut [])?;
        Ok(end == last)
    }

    /// Draws one more guess for each of some sequences, given by their index and their guesses so far.
    pub(super) fn guess<'a>(
        &mut self,
        model: &mut impl Model,
        scheduler: &Scheduler<Sequence>,
        sequences: impl Iterator<Item = (usize, &'a [u32])>,
        draws: &[SampleRequest],
        out: &mut [Option<SampledToken>],
    ) -> Result<()> {
        self.batch.clear();
        self.inputs.clear();
        let mut lanes = Vec::new();
        for (index, guesses) in sequences {
            let slot = &scheduler.slots[index];
            let lane = self.owners.of(slot.id).expect("a sequence that is ready has a lane");
            lanes.push(lane);
            let last = slot.tokens().len() - 1;
            let Lane { unread, first, read, latest } = &self.lanes[lane];
            match (self.kind, guesses.last()) {
                (HeadKind::NextLayer, None) => self.read(lane, slot, last, 1),
                (HeadKind::NextLayer, Some(guess)) => {
                    self.inputs.extend_from_slice(latest);
                    self.push(lane, &[*guess], read + guesses.len() - 1, 1);
                }
                (HeadKind::SharedKeys, guess) => {
                    let own_state = &unread[(last - 1 - first) * self.width..][..self.width];
                    self.inputs.extend_from_slice(if guess.is_some() { latest } else { own_state });
                    // Every guess is made at the last token's position, and sees the keys before that.
                    self.batch.push(
                        &[*guess.unwrap_or(&slot.tokens()[last])],
                        last - 1,
                        slot.block_table(),
                        1,
                    );
                    self.batch.rope_positions.push([last as u32; ROPE_AXES]);
                    if !slot.window_table().is_empty() {
                        self.batch.push_window_table(slot.window_table());
                    }
                }
            }
        }
        let states = model.run_head(&self.batch, &self.inputs, draws, out)?;
        for (lane, state) in lanes.into_iter().zip(states.chunks_exact(self.width)) {
            state.clone_into(&mut self.lanes[lane].latest);
        }
        Ok(())
    }
}
