//! The KV blocks of layers with a sliding window.
//!
//! A sequence holds only the blocks in its window, and those for its next step. What slides out is used again at
//! once, unless a later request would need it to resume at one of the sequence's checkpoints.

use std::ops::Range;

use roundhouse_kernels::BLOCK_TOKENS;

use super::blocks::{BlockHash, BlockPool};
use super::hits::{CacheKind, seen_after};
use super::second_tier::Load;
use super::slot::Slot;

/// A sequence's blocks, by their position. Those before `first` have been given back.
#[derive(Default)]
pub(super) struct WindowTable {
    pub(super) blocks: Vec<u32>,
    first: usize,
}

impl WindowTable {
    pub(super) fn held(&self) -> usize {
        self.blocks.len() - self.first
    }
}

/// The most blocks that one sequence holds in the layers with a window of so many tokens.
pub(crate) fn most_window_blocks(window: usize, step_tokens: usize) -> usize {
    (window + step_tokens).div_ceil(BLOCK_TOKENS) + 2
}

pub(super) struct Windows {
    pub(super) pool: BlockPool,
    window: usize,
    most_blocks: usize,
}

impl Windows {
    pub(super) fn new(blocks: usize, window: usize, step_tokens: usize) -> Self {
        Self { pool: BlockPool::new(blocks), window, most_blocks: most_window_blocks(window, step_tokens) }
    }

    fn seen_after(&self, blocks: usize) -> Range<usize> {
        seen_after(self.window, blocks)
    }

    fn end_for<T>(&self, slot: &Slot<T>, first: usize) -> usize {
        slot.blocks_needed().min(first + self.most_blocks)
    }

    fn found(&self, prefix: &[BlockHash]) -> Vec<u32> {
        self.pool.find(&prefix[self.seen_after(prefix.len())]).collect()
    }

    /// Whether there is room for a sequence that resumes after so many blocks.
    pub(super) fn has_room<T>(&self, slot: &Slot<T>, blocks: usize) -> bool {
        let first = self.seen_after(blocks).start;
        let found = self.found(&slot.block_hashes[..blocks]);
        self.pool.cost(&found, self.end_for(slot, first) - first) <= self.pool.available()
    }

    /// Returns the blocks of its window that were not cached.
    pub(super) fn admit<T>(&mut self, slot: &mut Slot<T>, blocks: usize) -> Vec<Load> {
        let first = self.seen_after(blocks).start;
        let found = self.found(&slot.block_hashes[..blocks]);
        found.iter().for_each(|id| self.pool.acquire(*id));
        let missing = first + found.len()..blocks;
        slot.window = WindowTable { blocks: [vec![0; first], found].concat(), first };
        self.grow(slot);
        missing
            .map(|block| Load { kind: CacheKind::Window, block, place: slot.window.blocks[block] })
            .collect()
    }

    /// Gives a sequence the blocks for its next step. False if there are too few.
    pub(super) fn grow<T>(&mut self, slot: &mut Slot<T>) -> bool {
        let end = self.end_for(slot, slot.window.first);
        self.pool.extend(&mut slot.window.blocks, end) >= end
    }

    /// Gives back the blocks that no later token of the sequence sees.
    pub(super) fn slide<T>(&mut self, slot: &mut Slot<T>) {
        let first = self.seen_after(slot.num_computed_tokens / BLOCK_TOKENS).start;
        for block in slot.window.first..first {
            let hash = &slot.block_hashes[block];
            self.pool.release(&slot.window.blocks[block..=block]);
            if slot.checkpoints.iter().any(|checkpoint| self.seen_after(*checkpoint).contains(&block)) {
                self.pool.keep(hash);
            }
            self.pool.forget(hash);
        }
        slot.window.first = first;
    }

    pub(super) fn release<T>(&mut self, slot: &mut Slot<T>) {
        let WindowTable { blocks, first } = std::mem::take(&mut slot.window);
        self.pool.release(&blocks[first..]);
        slot.block_hashes[first..blocks.len().min(slot.block_hashes.len())]
            .iter()
            .for_each(|hash| self.pool.keep(hash));
    }
}
