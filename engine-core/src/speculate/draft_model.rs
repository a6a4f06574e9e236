//! Runs a small model to guess with.
//!
//! The draft model keeps a sequence's keys and values under the same block numbers as the model does, so it needs no
//! scheduler. It reads a sequence only when it is to guess for it, and so costs nothing while the batch is full.

use anyhow::Result;
use roundhouse_kernels::{BLOCK_TOKENS, Batch, SampleRequest, SampledToken};

use super::lanes::Lanes;
use super::{FULL_BATCH, MAX_DRAFT, Readiness};
use crate::layers::{Config, Model};
use crate::scheduler::{BlockHash, Scheduler, Slot};
use crate::sequence::Sequence;

/// The recurrent states that a draft model needs. Each sequence has one after its tokens, and one after its guesses.
pub(crate) const DRAFT_STATES: usize = 2 * FULL_BATCH;

/// How far the draft model has read one sequence.
#[derive(Default)]
pub(super) struct Progress {
    /// Which of the sequence's admissions the rest is about. After a preemption it has other blocks.
    admission: Option<u32>,
    /// Whether it has reached the sequence's last token in this admission.
    has_caught_up: bool,
    computed: usize,
    /// The guesses that it has read after those.
    read_guesses: Vec<u32>,
}

pub(crate) struct DraftModel {
    vocabulary: u32,
    context: usize,
    step_tokens: usize,
    /// For a draft model with recurrent layers: which sequence has each pair of states.
    lanes: Option<Lanes>,
    /// By the number of a block: the prefix whose keys and values the draft model has there.
    contents: Vec<Option<BlockHash>>,
    batch: Batch,
}

impl DraftModel {
    pub(crate) fn new(draft: &Config, step_tokens: usize) -> Self {
        Self {
            vocabulary: draft.vocabulary as u32,
            context: draft.context,
            step_tokens,
            lanes: draft.state_shape().map(|_| Lanes::default()),
            contents: Vec::new(),
            batch: Batch::default(),
        }
    }

    /// The most guesses that fit in its context.
    pub(super) fn room(&self, slot: &Slot<Sequence>) -> usize {
        self.context.saturating_sub(slot.tokens().len())
    }

    /// Brings its progress with a sequence up to date.
    pub(super) fn join(&mut self, scheduler: &mut Scheduler<Sequence>, index: usize) -> Readiness {
        let id = scheduler.slots[index].id;
        if let Some(lanes) = &mut self.lanes
            && lanes.of(id).or_else(|| lanes.claim(scheduler, id)).is_none()
        {
            return Readiness::Unable;
        }
        let slot = &mut scheduler.slots[index];
        let len = slot.tokens().len();
        let mut progress = std::mem::take(&mut slot.state.draft_state.progress);
        if progress.admission.replace(slot.admissions) != Some(slot.admissions) {
            progress.has_caught_up = false;
            progress.computed = if self.lanes.is_some() { 0 } else { self.cached_tokens(slot) };
        } else if self.lanes.is_none() {
            // The sequence's last token must be an input again.
            let came = slot.tokens()[..len - 1].iter().skip(progress.computed);
            let kept =
                progress.read_guesses.iter().zip(came).take_while(|(guess, token)| guess == token).count();
            self.note_contents(slot, progress.computed..progress.computed + kept);
            progress.computed += kept;
        }
        progress.read_guesses.clear();
        let readiness = match len - progress.computed {
            0 => Readiness::Unable,
            unread if progress.has_caught_up && unread <= MAX_DRAFT + 1 => Readiness::Ready,
            _ => Readiness::Behind,
        };
        slot.state.draft_state.progress = progress;
        readiness
    }

    /// The first of a sequence's two recurrent states.
    fn states_of(&self, slot: &Slot<Sequence>) -> Option<u32> {
        Some(2 * self.lanes.as_ref()?.of(slot.id)? as u32)
    }

    /// How much of a sequence's start the draft model has in its blocks already.
    fn cached_tokens(&self, slot: &Slot<Sequence>) -> usize {
        let blocks = slot.block_table().iter().zip(slot.block_hashes());
        let held =
            blocks.take_while(|(block, hash)| self.contents.get(**block as usize) == Some(&Some(**hash)));
        held.count().min((slot.tokens().len() - 1) / BLOCK_TOKENS) * BLOCK_TOKENS
    }

    /// Notes the blocks that are completed by these of a sequence's tokens.
    fn note_contents(&mut self, slot: &Slot<Sequence>, read: std::ops::Range<usize>) {
        for block in read.start / BLOCK_TOKENS..read.end / BLOCK_TOKENS {
            self.contents[slot.block_table()[block] as usize] = Some(slot.block_hashes()[block]);
        }
    }

    /// Adds `tokens` at `position` to the batch. `states` are the recurrent state before them, and the one after.
    fn push(
        &mut self,
        slot: &Slot<Sequence>,
        tokens: &[u32],
        position: usize,
        logits: usize,
        states: Option<[u32; 2]>,
    ) {
        let block_table = slot.block_table();
        for &block in &block_table[position / BLOCK_TOKENS..(position + tokens.len()).div_ceil(BLOCK_TOKENS)]
        {
            self.contents.resize(self.contents.len().max(block as usize + 1), None);
            self.contents[block as usize] = None;
        }
        let batch = &mut self.batch;
        let start = batch.tokens.len();
        batch.push(tokens, position, block_table, logits);
        batch.push_window_table(block_table);
        batch.tokens[start..].iter_mut().for_each(|token| *token = (*token).min(self.vocabulary - 1));
        if let (Some([before, after]), Some(span)) = (states, batch.spans.last_mut()) {
            span.state = (position > 0).then_some(before);
            batch.saved_states.resize(batch.tokens.len() - 1, None);
            batch.saved_states.push(Some(after));
        }
    }

    /// Adds a sequence's unread tokens before `end` to the batch.
    fn read(&mut self, slot: &mut Slot<Sequence>, end: usize, logits: usize) {
        let start = std::mem::replace(&mut slot.state.draft_state.progress.computed, end);
        self.push(
            slot,
            &slot.tokens()[start..end],
            start,
            logits,
            self.states_of(slot).map(|first| [first; 2]),
        );
        self.note_contents(slot, start..end);
    }

    /// Reads one step's worth of a sequence, short of its last token. True if that was all.
    pub(super) fn catch_up(&mut self, model: &mut impl Model, slot: &mut Slot<Sequence>) -> Result<bool> {
        let last = slot.tokens().len() - 1;
        let start = slot.state.draft_state.progress.computed;
        let end = last.min(start + self.step_tokens);
        slot.state.draft_state.progress.has_caught_up = end == last;
        if start < end {
            self.batch.clear();
            self.read(slot, end, 0);
            model.run_draft(&self.batch, &[], &mut [])?;
        }
        Ok(end == last)
    }

    /// Draws one more guess for each of some sequences, given by their index and their guesses so far.
    pub(super) fn guess<'a>(
        &mut self,
        model: &mut impl Model,
        scheduler: &mut Scheduler<Sequence>,
        sequences: impl Iterator<Item = (usize, &'a [u32])>,
        draws: &[SampleRequest],
        out: &mut [Option<SampledToken>],
    ) -> Result<()> {
        self.batch.clear();
        for (index, guesses) in sequences {
            let slot = &mut scheduler.slots[index];
            let len = slot.tokens().len();
            let Some(&guess) = guesses.last() else {
                self.read(slot, len, 1);
                continue;
            };
            let states = self.states_of(slot).map(|first| [first + u32::from(guesses.len() > 1), first + 1]);
            self.push(slot, &[guess], len + guesses.len() - 1, 1, states);
            slot.state.draft_state.progress.read_guesses.push(guess);
        }
        model.run_draft(&self.batch, draws, out)
    }
}
