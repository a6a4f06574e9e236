//! All of a model's caches together: KV blocks for whole contexts, KV blocks for sliding windows, and recurrent states.

use std::ops::Range;

use roundhouse_kernels::{BLOCK_TOKENS, Batch};

use super::SchedulerConfig;
use super::blocks::BlockPool;
use super::hits::{CacheKind, Hit, Needs};
use super::second_tier::{Entry, Load};
use super::slot::Slot;
use super::states::States;
use super::windows::Windows;

/// A chat's next turn often differs in the last few tokens of the prompt before, which opened the reply.
const PROMPT_ENDING_TOKENS: usize = 8;

pub(super) struct Caches {
    pub(super) blocks: BlockPool,
    pub(super) windows: Option<Windows>,
    pub(super) states: Option<States>,
    pub(super) needs: Needs,
    /// What is worth saving to the second tier. `None` if there is none.
    pub(super) offers: Option<Vec<Entry>>,
}

impl Caches {
    pub(super) fn new(config: SchedulerConfig) -> Self {
        Self {
            blocks: BlockPool::new(config.blocks),
            windows: config.window.map(|window| {
                Windows::new(config.window_blocks, window, config.step_tokens + config.image_tokens)
            }),
            states: (config.states > 0).then(|| States { pool: BlockPool::new(config.states) }),
            needs: Needs { window: config.window, state: config.states > 0 },
            offers: config.has_second_tier.then(Vec::new),
        }
    }

    /// Whether a sequence can resume only at some points.
    pub(super) fn need_checkpoints(&self) -> bool {
        self.windows.is_some() || self.states.is_some()
    }

    pub(super) fn pool(&self, kind: CacheKind) -> Option<&BlockPool> {
        match kind {
            CacheKind::Block => Some(&self.blocks),
            CacheKind::Window => self.windows.as_ref().map(|windows| &windows.pool),
            CacheKind::State => self.states.as_ref().map(|states| &states.pool),
        }
    }

    pub(super) fn pool_mut(&mut self, kind: CacheKind) -> Option<&mut BlockPool> {
        match kind {
            CacheKind::Block => Some(&mut self.blocks),
            CacheKind::Window => self.windows.as_mut().map(|windows| &mut windows.pool),
            CacheKind::State => self.states.as_mut().map(|states| &mut states.pool),
        }
    }

    /// How much of a sequence is in memory.
    pub(super) fn hit<T>(&self, slot: &Slot<T>) -> Hit {
        self.needs.hit(slot.reusable().len(), |kind, block| {
            self.pool(kind).is_some_and(|pool| pool.contains(&slot.block_hashes[block]))
        })
    }

    /// Gives a waiting sequence all that it needs to run, from the cache where it can. What only the second tier has
    /// is then still to be loaded. False if there is no room.
    pub(super) fn admit<T>(&mut self, slot: &mut Slot<T>) -> bool {
        let hit = self.hit(slot);
        let known = hit.known.max(slot.tier.stored.known);
        let resumable = hit.resumable.max(slot.tier.stored.resumable);
        let found = Vec::from_iter(self.blocks.find(&slot.block_hashes[..resumable]));
        let has_room = self.blocks.cost(&found, slot.blocks_needed()) <= self.blocks.available()
            && self.windows.as_ref().is_none_or(|windows| windows.has_room(slot, resumable))
            && self.states.as_ref().is_none_or(|states| states.has_room(slot, resumable));
        if !has_room {
            return false;
        }
        found.iter().for_each(|id| self.blocks.acquire(*id));
        let missing = found.len()..resumable;
        slot.block_table = found;
        slot.admissions += 1;
        let needed = slot.blocks_needed();
        self.blocks.extend(&mut slot.block_table, needed);
        slot.num_computed_tokens = resumable * BLOCK_TOKENS;
        if !slot.has_run {
            slot.num_cached_tokens = slot.num_computed_tokens;
            slot.checkpoints = [known, slot.tokens.len().saturating_sub(PROMPT_ENDING_TOKENS) / BLOCK_TOKENS];
        }
        let load = |block| Load { kind: CacheKind::Block, block, place: slot.block_table[block] };
        let mut loads = Vec::from_iter(missing.map(load));
        if let Some(windows) = &mut self.windows {
            loads.extend(windows.admit(slot, resumable));
        }
        if let Some(states) = &mut self.states {
            loads.extend(states.admit(slot, resumable));
        }
        slot.tier.set_loads(loads);
        true
    }

    /// Gives back what a running sequence has no more use for after its last step.
    pub(super) fn settle<T>(&mut self, slot: &mut Slot<T>) {
        if let Some(windows) = &mut self.windows {
            windows.slide(slot);
        }
        if let Some(states) = &mut self.states {
            states.settle(slot);
        }
        self.offer(slot, false);
    }

    /// Gives a running sequence the blocks for its next step. False if there are too few.
    pub(super) fn grow<T>(&mut self, slot: &mut Slot<T>) -> bool {
        let needed = slot.blocks_needed();
        self.blocks.extend(&mut slot.block_table, needed) >= needed
            && self.windows.as_mut().is_none_or(|windows| windows.grow(slot))
    }

    /// How many of `drafted` tokens fit in blocks and slots that nobody holds.
    pub(super) fn fit_draft<T>(&mut self, slot: &mut Slot<T>, drafted: usize) -> usize {
        let known = slot.tokens.len();
        let drafted = self.states.as_ref().map_or(drafted, |states| drafted.min(states.pool.available()));
        let needed = (known + drafted).div_ceil(BLOCK_TOKENS);
        let mut blocks = self.blocks.extend(&mut slot.block_table, needed);
        if let Some(windows) = &mut self.windows {
            blocks = blocks.min(windows.pool.extend(&mut slot.window.blocks, needed));
        }
        drafted.min(blocks * BLOCK_TOKENS - known)
    }

    /// Completes the batch's last span, which has the sequence's `known` tokens and then its draft.
    pub(super) fn plan<T>(
        &mut self,
        slot: &mut Slot<T>,
        known: Range<usize>,
        drafted: usize,
        batch: &mut Batch,
    ) {
        if self.windows.is_some() {
            batch.push_window_table(&slot.window.blocks);
        }
        if let Some(states) = &mut self.states {
            states.plan(slot, known, drafted, batch);
        }
    }

    /// Makes blocks that have just been filled findable.
    pub(super) fn publish<T>(&mut self, slot: &Slot<T>, blocks: Range<usize>) {
        for block in blocks {
            self.blocks.publish(slot.block_table[block], slot.block_hashes[block]);
            if let Some(windows) = &mut self.windows {
                windows.pool.publish(slot.window.blocks[block], slot.block_hashes[block]);
            }
        }
    }

    pub(super) fn release<T>(&mut self, slot: &mut Slot<T>) {
        if slot.tier.is_loading() {
            // Only what has arrived is valid, and that has been published.
            slot.tier.set_loads(Vec::new());
            slot.num_computed_tokens = 0;
        } else if slot.is_running() {
            self.offer(slot, true);
        }
        self.blocks.release(&std::mem::take(&mut slot.block_table));
        if let Some(windows) = &mut self.windows {
            windows.release(slot);
        }
        if let Some(states) = &mut self.states {
            states.release(slot);
        }
    }
}
