//! The slots for recurrent states.
//!
//! A state cannot be rewound. So a step saves it wherever it may be needed again: after each draft token, at the
//! sequence's checkpoints, and at the last block boundary that it passes. A state at a boundary is cached under
//! that block's hash, and never written again. Besides those, each running sequence has a slot of its own.

use std::ops::Range;

use roundhouse_kernels::{BLOCK_TOKENS, Batch};

use super::blocks::{BlockHash, BlockPool};
use super::hits::CacheKind;
use super::second_tier::Load;
use super::slot::Slot;

/// The slots that one sequence holds.
#[derive(Default)]
pub(super) struct HeldStates {
    own: Option<u32>,
    /// The others, each with the number of tokens that its state is after, in ascending order.
    saved: Vec<(usize, u32)>,
    /// The last block after which the sequence has cached its state.
    latest: Option<usize>,
}

pub(super) struct States {
    pub(super) pool: BlockPool,
}

impl States {
    fn found(&self, prefix: &[BlockHash]) -> Vec<u32> {
        self.pool.find(&prefix[prefix.len().saturating_sub(1)..]).collect()
    }

    /// Whether there is room for a sequence that resumes after so many blocks.
    pub(super) fn has_room<T>(&self, slot: &Slot<T>, blocks: usize) -> bool {
        let found = self.found(&slot.block_hashes[..blocks]);
        self.pool.cost(&found, usize::from(blocks > 0) + 1) <= self.pool.available()
    }

    /// Returns the state that it resumes from, if that was not cached.
    pub(super) fn admit<T>(&mut self, slot: &mut Slot<T>, blocks: usize) -> Option<Load> {
        let found = self.found(&slot.block_hashes[..blocks]);
        found.iter().for_each(|id| self.pool.acquire(*id));
        let missing = if found.is_empty() && blocks > 0 { self.pool.allocate() } else { None };
        let saved = found.into_iter().chain(missing).map(|id| (blocks * BLOCK_TOKENS, id)).collect();
        slot.states = HeldStates { own: self.pool.allocate(), saved, latest: None };
        missing.map(|place| Load { kind: CacheKind::State, block: blocks - 1, place })
    }

    /// Says where the batch's last span finds and saves its states. It has the `known` tokens, and then a draft for
    /// which there are enough slots.
    pub(super) fn plan<T>(
        &mut self,
        slot: &mut Slot<T>,
        known: Range<usize>,
        drafted: usize,
        batch: &mut Batch,
    ) {
        let HeldStates { own, saved, .. } = &mut slot.states;
        let span = batch.spans.last_mut().expect("the span has been pushed");
        span.state = if known.start == 0 { None } else { saved.first().map(|(_, id)| *id).or(*own) };
        for tokens in known.start + 1..=known.end + drafted {
            let is_boundary = tokens.is_multiple_of(BLOCK_TOKENS);
            let is_wanted =
                tokens + BLOCK_TOKENS > known.end || slot.checkpoints.contains(&(tokens / BLOCK_TOKENS));
            let saves = tokens > known.end || (is_boundary && is_wanted && self.pool.available() > drafted);
            let id = if saves { self.pool.allocate() } else { None };
            saved.extend(id.map(|id| (tokens, id)));
            batch.saved_states.push(if tokens == known.end { id.or(*own) } else { id });
        }
    }

    /// After a step: caches the states at boundaries, and lets go of all but the one that the sequence goes on from.
    pub(super) fn settle<T>(&mut self, slot: &mut Slot<T>) {
        let computed = slot.num_computed_tokens;
        let HeldStates { saved, latest, .. } = &mut slot.states;
        for &(tokens, id) in &*saved {
            if tokens <= computed && tokens.is_multiple_of(BLOCK_TOKENS) {
                let block = tokens / BLOCK_TOKENS - 1;
                self.pool.publish(id, slot.block_hashes[block]);
                if slot.checkpoints.contains(&(block + 1)) {
                    self.pool.keep(&slot.block_hashes[block]);
                }
                if let Some(earlier) = latest.replace(block).filter(|earlier| *earlier != block) {
                    self.pool.forget(&slot.block_hashes[earlier]);
                }
            }
            if tokens != computed {
                self.pool.release(&[id]);
            }
        }
        saved.retain(|(tokens, _)| *tokens == computed);
    }

    pub(super) fn release<T>(&mut self, slot: &mut Slot<T>) {
        self.settle(slot);
        let HeldStates { own, saved, latest } = std::mem::take(&mut slot.states);
        saved.into_iter().map(|(_, id)| id).chain(own).for_each(|id| self.pool.release(&[id]));
        if let Some(latest) = latest {
            self.pool.keep(&slot.block_hashes[latest]);
        }
    }
}
