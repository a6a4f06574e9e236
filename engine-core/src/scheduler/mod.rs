//! Decides which tokens each step computes. Integers only: no tensors, clock or I/O.
//!
//! There is no prefill phase and no decode phase. Each step hands one token budget, oldest first, to
//! the sequences whose computed length is behind their known length.

mod blocks;
mod slot;
#[cfg(test)]
mod tests;

use std::ops::Range;

use roundhouse_kernels::{BLOCK_TOKENS, Batch};

use self::blocks::{Blocks, Digest};
use self::slot::Slot;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Capacity {
    pub(crate) blocks: usize,
    pub(crate) step_tokens: usize,
    /// Sequences in a step, and rows of logits for tokens that are known.
    pub(crate) sequences: usize,
    /// The most tokens that a sequence computes on a guess in one step.
    pub(crate) draft: usize,
}

impl Capacity {
    /// The rows of logits that a model needs room for.
    pub(crate) fn logits(self) -> usize {
        (self.sequences + self.draft).min(self.step_tokens)
    }
}

/// One sequence's part of a step.
pub(crate) struct Share {
    pub(crate) slot: usize,
    /// The positions that yield logits. It ends where the computed tokens do, and may be empty.
    pub(crate) wanted: Range<usize>,
    /// This many tokens of the slot's draft come after them, and yield logits too.
    pub(crate) drafted: usize,
}

#[derive(Default)]
pub(crate) struct Plan {
    pub(crate) batch: Batch,
    pub(crate) shares: Vec<Share>,
}

pub(crate) struct Scheduler<T> {
    pub(crate) capacity: Capacity,
    blocks: Blocks,
    /// In the order of arrival.
    pub(crate) slots: Vec<Slot<T>>,
    arrivals: u64,
    pub(crate) preemptions: u64,
    pub(crate) drafted: u64,
    pub(crate) confirmed: u64,
}

impl<T> Scheduler<T> {
    pub(crate) fn new(capacity: Capacity) -> Self {
        Self {
            capacity,
            blocks: Blocks::new(capacity.blocks),
            slots: Vec::new(),
            arrivals: 0,
            preemptions: 0,
            drafted: 0,
            confirmed: 0,
        }
    }

    pub(crate) fn add(&mut self, tokens: Vec<u32>, wanted_from: usize, root: Digest, state: T) {
        self.arrivals += 1;
        self.slots.push(Slot::new(self.arrivals, tokens, wanted_from, root, state));
    }

    /// Takes out the sequences that are `done`, and frees their blocks.
    pub(crate) fn remove(&mut self, done: impl Fn(&T) -> bool) -> impl Iterator<Item = T> {
        self.slots.extract_if(.., move |slot| done(&slot.state)).map(|mut slot| {
            self.blocks.release(&mut slot.table);
            slot.state
        })
    }

    /// Its index, unless it has been removed.
    pub(crate) fn find(&self, id: u64) -> Option<usize> {
        self.slots.binary_search_by_key(&id, |slot| slot.id).ok()
    }

    /// Tokens that the next step would compute if it had room for all.
    pub(crate) fn backlog(&self) -> usize {
        self.slots.iter().filter(|slot| !slot.paused).map(Slot::backlog).sum()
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
        // A guess never takes the row of a token that is known.
        let (spare, mut guesses) = (self.capacity.logits().saturating_sub(self.backlog()), 0);
        for index in 0..self.slots.len() {
            let tokens_left = self.capacity.step_tokens - plan.batch.tokens.len();
            let logits_left = self.capacity.sequences + guesses - plan.batch.wanted.len();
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
                let known = slot.tokens.len();
                let end = known.min(slot.computed + tokens_left).min(slot.wanted_from + logits_left);
                let wanted = slot.wanted_from.min(end)..end;
                // One that lost its blocks a moment ago has more to compute than the backlog said.
                let rows = (spare - guesses).min(slot.computed + tokens_left - end);
                let drafted = if end == known { self.fit_draft(index, rows) } else { 0 };
                guesses += drafted;

                let slot = &mut self.slots[index];
                slot.tokens.extend_from_slice(&slot.draft[..drafted]);
                let tokens = &slot.tokens[slot.computed..end + drafted];
                plan.batch.push(tokens, slot.computed, &slot.table, wanted.len() + drafted);
                slot.tokens.truncate(known);
                if let Some(draw) = slot.awaited.filter(|_| end == known) {
                    plan.batch.carried.push((plan.batch.tokens.len() - 1, draw));
                }
                plan.shares.push(Share { slot: index, wanted, drafted });
            }
        }
    }

    /// How much of a sequence's draft fits in `rows`, and in blocks that nobody holds.
    fn fit_draft(&mut self, index: usize, rows: usize) -> usize {
        let slot = &mut self.slots[index];
        let (known, drafted) = (slot.tokens.len(), slot.draft.len().min(rows));
        let missing = slot.table.len()..(known + drafted).div_ceil(BLOCK_TOKENS);
        slot.table.extend(missing.map_while(|_| self.blocks.allocate()));
        drafted.min(slot.table.len() * BLOCK_TOKENS - known)
    }

    /// Records that the plan's tokens were computed, once all of them are known. The caller then pushes,
    /// or expects, the tokens it drew, and confirms those of the drafts, before it plans again.
    pub(crate) fn commit(&mut self, plan: &Plan) {
        for share in &plan.shares {
            self.drafted += share.drafted as u64;
            self.mark_computed(share.slot, share.wanted.end);
        }
    }

    /// Whether `token`, which the last step computed on a guess at `position`, is the one that was just
    /// pushed. If so it counts as computed.
    pub(crate) fn confirm(&mut self, index: usize, position: usize, token: u32) -> bool {
        let slot = &self.slots[index];
        let right = slot.computed == position && slot.tokens[position..] == [token];
        if right {
            self.confirmed += 1;
            self.mark_computed(index, position + 1);
        }
        right
    }

    fn mark_computed(&mut self, index: usize, end: usize) {
        let slot = &mut self.slots[index];
        for block in slot.computed / BLOCK_TOKENS..end / BLOCK_TOKENS {
            self.blocks.publish(slot.table[block], slot.digests[block]);
        }
        (slot.computed, slot.wanted_from) = (end, slot.wanted_from.max(end));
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
