//! Decides which tokens each step computes. Integers only: no tensors, clock or I/O.
//!
//! There is no prefill phase and no decode phase. Each step hands one token budget, oldest first, to
//! the sequences whose computed length is behind their known length.

mod blocks;
#[cfg(test)]
mod tests;

use std::ops::Range;

use roundhouse_kernels::{BLOCK_TOKENS, Batch};

use self::blocks::{Blocks, Digest};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Capacity {
    pub(crate) blocks: usize,
    pub(crate) step_tokens: usize,
    /// Sequences in a step, and rows of logits.
    pub(crate) sequences: usize,
}

/// A sequence, and the caller's `state` for it. It must fit in the pool on its own.
pub(crate) struct Slot<T> {
    pub(crate) state: T,
    /// Counts up in the order of arrival.
    pub(crate) id: u64,
    /// A paused sequence is not computed, and is the first to lose its blocks.
    pub(crate) paused: bool,
    tokens: Vec<u32>,
    /// The last token is only a stand-in, for the result of this draw of the step that is running.
    awaited: Option<usize>,
    computed: usize,
    /// The first position whose logits are still wanted. Nothing from there on is taken from the cache.
    wanted_from: usize,
    /// Empty while the sequence waits.
    table: Vec<u32>,
    /// The key of the first digest; sequences with different roots share nothing.
    root: Digest,
    digests: Vec<Digest>,
    cached: Option<usize>,
}

impl<T> Slot<T> {
    /// Tokens that the cache held when the sequence first ran.
    pub(crate) fn cached(&self) -> usize {
        self.cached.unwrap_or(0)
    }

    /// Lets the next step be planned before the token that it goes on from is known.
    pub(crate) fn expect(&mut self, draw: usize) {
        self.tokens.push(0);
        self.awaited = Some(draw);
    }

    /// Adds a token, or fills in the one that is expected.
    pub(crate) fn push(&mut self, token: u32) {
        if self.awaited.take().is_some() {
            self.tokens.pop();
        }
        self.tokens.push(token);
        self.digest_full_blocks();
    }

    pub(crate) fn is_expecting(&self) -> bool {
        self.awaited.is_some()
    }

    /// Whether all its logits have been computed, and no token has been added since.
    pub(crate) fn is_exhausted(&self) -> bool {
        self.wanted_from == self.tokens.len()
    }

    fn digest_full_blocks(&mut self) {
        for block in &self.tokens.as_chunks::<BLOCK_TOKENS>().0[self.digests.len()..] {
            let parent = self.digests.last().unwrap_or(&self.root);
            self.digests.push(blake3::keyed_hash(parent, block.map(u32::to_le_bytes).as_flattened()).into());
        }
    }

    fn is_running(&self) -> bool {
        !self.table.is_empty()
    }

    fn blocks_needed(&self) -> usize {
        self.tokens.len().div_ceil(BLOCK_TOKENS)
    }
}

/// One sequence's part of a step.
pub(crate) struct Share {
    pub(crate) slot: usize,
    /// The positions that yield logits. It ends where the computed tokens do, and may be empty.
    pub(crate) wanted: Range<usize>,
}

#[derive(Default)]
pub(crate) struct Plan {
    pub(crate) batch: Batch,
    pub(crate) shares: Vec<Share>,
}

pub(crate) struct Scheduler<T> {
    capacity: Capacity,
    blocks: Blocks,
    /// In the order of arrival.
    pub(crate) slots: Vec<Slot<T>>,
    arrivals: u64,
    pub(crate) preemptions: u64,
}

impl<T> Scheduler<T> {
    pub(crate) fn new(capacity: Capacity) -> Self {
        Self {
            capacity,
            blocks: Blocks::new(capacity.blocks),
            slots: Vec::new(),
            arrivals: 0,
            preemptions: 0,
        }
    }

    pub(crate) fn add(&mut self, tokens: Vec<u32>, wanted_from: usize, root: Digest, state: T) {
        let (table, digests) = (Vec::new(), Vec::new());
        self.arrivals += 1;
        let mut slot = Slot {
            state,
            id: self.arrivals,
            awaited: None,
            paused: false,
            tokens,
            computed: 0,
            wanted_from,
            table,
            root,
            digests,
            cached: None,
        };
        slot.digest_full_blocks();
        self.slots.push(slot);
    }

    /// Takes out the sequences that are `done`, and frees their blocks.
    pub(crate) fn remove(&mut self, done: impl Fn(&T) -> bool) -> impl Iterator<Item = T> {
        self.slots.extract_if(.., move |slot| done(&slot.state)).map(|mut slot| {
            self.blocks.release(&mut slot.table);
            slot.state
        })
    }

    /// `None` if it has been removed.
    pub(crate) fn find(&mut self, id: u64) -> Option<&mut Slot<T>> {
        let index = self.slots.binary_search_by_key(&id, |slot| slot.id).ok()?;
        Some(&mut self.slots[index])
    }

    pub(crate) fn running(&self) -> usize {
        self.slots.iter().filter(|slot| slot.is_running()).count()
    }

    pub(crate) fn blocks_in_use(&self) -> usize {
        self.blocks.in_use()
    }

    pub(crate) fn plan(&mut self, plan: &mut Plan) {
        plan.batch.clear();
        plan.shares.clear();
        let mut active = self.slots.iter().filter(|slot| slot.is_running() && !slot.paused).count();
        let mut admitting = true;
        for index in 0..self.slots.len() {
            let tokens_left = self.capacity.step_tokens - plan.batch.tokens.len();
            let logits_left = self.capacity.sequences - plan.batch.wanted.len();
            if tokens_left == 0 || logits_left == 0 {
                break;
            }
            if self.slots[index].paused {
                continue;
            }
            if !self.slots[index].is_running() {
                if !admitting || active >= self.capacity.sequences || self.awaits_shared_prefix(index, plan) {
                    continue;
                }
                // Nobody overtakes a sequence that waits for blocks, or a long one could wait for ever.
                admitting = self.admit(index);
                active += 1;
            } else if !self.grow(index) {
                admitting = false;
            }

            let slot = &self.slots[index];
            if slot.is_running() {
                let end =
                    slot.tokens.len().min(slot.computed + tokens_left).min(slot.wanted_from + logits_left);
                let wanted = slot.wanted_from.min(end)..end;
                plan.batch.push(&slot.tokens[slot.computed..end], slot.computed, &slot.table, wanted.len());
                if let Some(draw) = slot.awaited.filter(|_| end == slot.tokens.len()) {
                    plan.batch.carried.push((plan.batch.tokens.len() - 1, draw));
                }
                plan.shares.push(Share { slot: index, wanted });
            }
        }
    }

    /// Records that the plan's tokens were computed, once all of them are known. The caller then pushes,
    /// or expects, the tokens it drew.
    pub(crate) fn commit(&mut self, plan: &Plan) {
        for share in &plan.shares {
            let (slot, end) = (&mut self.slots[share.slot], share.wanted.end);
            for block in slot.computed / BLOCK_TOKENS..end / BLOCK_TOKENS {
                self.blocks.publish(slot.table[block], slot.digests[block]);
            }
            (slot.computed, slot.wanted_from) = (end, slot.wanted_from.max(end));
        }
    }

    fn reusable(&self, index: usize) -> &[Digest] {
        let slot = &self.slots[index];
        &slot.digests[..slot.wanted_from / BLOCK_TOKENS]
    }

    /// Whether this step already computes the sequence's next block for another, as it does for the
    /// choices of one request. A step later, that block is in the cache.
    fn awaits_shared_prefix(&self, index: usize, plan: &Plan) -> bool {
        let reusable = self.reusable(index);
        let block = self.blocks.find(reusable).count();
        let computes_it = |share: &Share| {
            let other = &self.slots[share.slot];
            other.computed < (block + 1) * BLOCK_TOKENS && other.digests.get(block) == Some(&reusable[block])
        };
        block < reusable.len() && plan.shares.iter().any(computes_it)
    }

    /// Gives a waiting sequence blocks for all its known tokens, from the cache where it can.
    fn admit(&mut self, index: usize) -> bool {
        let mut table: Vec<u32> = self.blocks.find(self.reusable(index)).collect();
        loop {
            let shared = table.iter().filter(|id| self.blocks.is_held(**id)).count();
            if self.slots[index].blocks_needed() - shared <= self.blocks.available() {
                break;
            }
            let Some(victim) = self.paused_holder() else { return false };
            self.preempt(victim);
        }
        table.iter().for_each(|id| self.blocks.share(*id));
        let slot = &mut self.slots[index];
        slot.computed = table.len() * BLOCK_TOKENS;
        slot.cached.get_or_insert(slot.computed);
        table.extend((table.len()..slot.blocks_needed()).map_while(|_| self.blocks.allocate()));
        slot.table = table;
        true
    }

    /// Finds room for a running sequence's newest token. False if the sequence itself had to yield.
    fn grow(&mut self, index: usize) -> bool {
        while self.slots[index].table.len() < self.slots[index].blocks_needed() {
            if let Some(id) = self.blocks.allocate() {
                self.slots[index].table.push(id);
                continue;
            }
            let youngest = || self.slots.iter().rposition(Slot::is_running).unwrap_or(index);
            let victim = self.paused_holder().unwrap_or_else(youngest);
            self.preempt(victim);
            if victim == index {
                return false;
            }
        }
        true
    }

    fn paused_holder(&self) -> Option<usize> {
        self.slots.iter().rposition(|slot| slot.paused && slot.is_running())
    }

    /// Frees a sequence's blocks. It keeps its tokens, and later recomputes what the cache has lost.
    fn preempt(&mut self, index: usize) {
        self.blocks.release(&mut self.slots[index].table);
        self.preemptions += 1;
    }
}
