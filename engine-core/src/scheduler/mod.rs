//! Decides which tokens each step computes. Integers only: no tensors, clock or I/O.
//!
//! There is no prefill phase and no decode phase. Each step hands one token budget to the sequences whose
//! computed length is behind their known length: first to those that are one token behind, and then to
//! prompts, for which tenants take turns.

mod blocks;
mod caches;
mod hits;
mod second_tier;
mod shares;
mod slot;
mod states;
#[cfg(test)]
mod tests;
mod windows;

use std::collections::BTreeMap;
use std::ops::Range;

use roundhouse_kernels::{BLOCK_TOKENS, Batch};

pub(crate) use self::blocks::BlockHash;
use self::caches::Caches;
pub(crate) use self::hits::{CacheKind, Hit};
pub(crate) use self::second_tier::{Entry, Lookup};
use self::shares::Shares;
pub(crate) use self::shares::Tenant;
pub(crate) use self::slot::{ImageSpan, Prompt, Slot};
pub(crate) use self::windows::most_window_blocks;

/// While another tenant's reply is being generated, prompts get at most one in so many of a step's tokens, or
/// as many as the replies do. The step then takes about twice as long as one without them.
const PROMPT_FRACTION_BESIDE_REPLIES: usize = 8;

/// The limits within which the scheduler fills a step.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct SchedulerConfig {
    pub(crate) blocks: usize,
    /// The tokens that the layers with a sliding window see, if the model has such layers.
    pub(crate) window: Option<usize>,
    /// The blocks for those layers. They are at least the lesser of `blocks` and [`most_window_blocks`].
    pub(crate) window_blocks: usize,
    /// The slots for recurrent states: none, or at least two.
    pub(crate) states: usize,
    pub(crate) step_tokens: usize,
    /// If the tokens of an image see each other, a step never ends among them, and may take this many more for that.
    pub(crate) image_tokens: usize,
    /// Sequences in a step, and rows of logits for tokens that are known.
    pub(crate) sequences: usize,
    /// The most draft tokens that one sequence computes in one step.
    pub(crate) draft: usize,
    /// Whether the caller keeps cached entries in a second, slower place too.
    pub(crate) has_second_tier: bool,
}

impl SchedulerConfig {
    /// The rows of logits that a model needs room for.
    pub(crate) fn logits(self) -> usize {
        (self.sequences + self.draft).min(self.step_tokens)
    }
}

/// One sequence's part of a step.
pub(crate) struct ScheduledSequence {
    /// The sequence's index in [`Scheduler::slots`].
    pub(crate) slot: usize,
    /// The positions that yield logits. It ends where the computed tokens do, and may be empty.
    pub(crate) logits_positions: Range<usize>,
    /// This many tokens of the slot's draft come after them, and yield logits too.
    pub(crate) drafted: usize,
}

/// What one step computes: the flat batch, and which sequence each part of it belongs to.
#[derive(Default)]
pub(crate) struct SchedulerOutput {
    pub(crate) batch: Batch,
    pub(crate) scheduled: Vec<ScheduledSequence>,
    /// The slots whose turn it was, and that could not take all of it for want of an image's embeddings.
    pub(crate) stalled: Vec<usize>,
}

/// What is left of a step.
struct Budget {
    tokens: usize,
    /// Rows of logits for tokens that are known.
    logits: usize,
    drafts: usize,
}

impl Budget {
    fn is_spent(&self) -> bool {
        self.tokens == 0 || self.logits == 0
    }
}

/// Shares each step's tokens, and the KV blocks, among sequences. `T` is the caller's state for a sequence.
pub(crate) struct Scheduler<T> {
    pub(crate) config: SchedulerConfig,
    caches: Caches,
    /// All sequences, running or waiting, in the order of their arrival.
    pub(crate) slots: Vec<Slot<T>>,
    arrivals: u64,
    shares: Shares,
    pub(crate) preemptions: u64,
    pub(crate) drafted: u64,
    pub(crate) confirmed: u64,
}

impl<T> Scheduler<T> {
    pub(crate) fn new(config: SchedulerConfig) -> Self {
        Self {
            config,
            caches: Caches::new(config),
            slots: Vec::new(),
            arrivals: 0,
            shares: Shares::default(),
            preemptions: 0,
            drafted: 0,
            confirmed: 0,
        }
    }

    pub(crate) fn add(
        &mut self,
        prompt: Prompt,
        logits_from: usize,
        tenant: Tenant,
        root: BlockHash,
        state: T,
    ) {
        self.arrivals += 1;
        self.slots.push(Slot::new(self.arrivals, prompt, logits_from, tenant, root, state));
    }

    /// Takes out the sequences that are `done`, and frees their blocks.
    pub(crate) fn remove(&mut self, done: impl Fn(&T) -> bool) -> impl Iterator<Item = T> {
        self.slots.extract_if(.., move |slot| done(&slot.state)).map(|mut slot| {
            self.caches.release(&mut slot);
            slot.state
        })
    }

    /// The index of the sequence with this id, unless it has been removed.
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
        self.caches.blocks.in_use()
    }

    /// Gives a sequence that is decoding free blocks for up to `drafted` more tokens. Returns how many fit.
    pub(crate) fn reserve_draft(&mut self, index: usize, drafted: usize) -> usize {
        let slot = &mut self.slots[index];
        if !slot.is_decoding() {
            return 0;
        }
        let known = slot.tokens.len();
        let blocks =
            self.caches.blocks.extend(&mut slot.block_table, (known + drafted).div_ceil(BLOCK_TOKENS));
        drafted.min((blocks * BLOCK_TOKENS).saturating_sub(known))
    }

    /// Fills `output` with the next step, admitting and preempting sequences as the blocks allow.
    pub(crate) fn schedule(&mut self, output: &mut SchedulerOutput) {
        output.batch.clear();
        output.scheduled.clear();
        output.stalled.clear();
        for slot in self.slots.iter_mut().filter(|slot| slot.is_running() && !slot.tier.is_loading()) {
            self.caches.settle(slot);
        }
        // Blocks come first, since a sequence that is in the batch can no longer give its own up.
        let mut admitting = true;
        for index in 0..self.slots.len() {
            if self.slots[index].is_running() && !self.slots[index].paused && !self.grow(index) {
                admitting = false;
            }
        }
        // A draft token never takes the row of a token that is known.
        let drafts = self.config.logits().saturating_sub(self.backlog());
        let mut budget = Budget { tokens: self.config.step_tokens, logits: self.config.sequences, drafts };
        for index in 0..self.slots.len() {
            if self.slots[index].is_decoding() && !self.slots[index].paused && !budget.is_spent() {
                self.add_to_batch(index, &mut budget, output);
            }
        }
        self.schedule_prompts(admitting, budget, output);
    }

    /// Gives what is left of the step to the sequences that are more than a token behind, or still wait.
    fn schedule_prompts(&mut self, mut admitting: bool, mut budget: Budget, output: &mut SchedulerOutput) {
        let is_reading = |index: &usize| {
            let slot = &self.slots[*index];
            !slot.is_decoding() && !slot.paused && !slot.tier.is_waiting()
        };
        let mut reading = Vec::from_iter((0..self.slots.len()).filter(is_reading));
        self.shares.update(reading.iter().map(|index| self.slots[*index].tenant));
        // The sort is stable, so a tenant's own sequences stay in their order.
        reading.sort_by_key(|index| self.shares.tokens(&self.slots[*index].tenant));

        let replies = output.scheduled.len();
        let beside_replies = (self.config.step_tokens / PROMPT_FRACTION_BESIDE_REPLIES).max(replies);
        let mut active = self.slots.iter().filter(|slot| slot.is_running() && !slot.paused).count();
        for index in reading {
            let tenant = self.slots[index].tenant;
            if budget.is_spent() {
                break;
            }
            if !self.slots[index].is_running() {
                if !admitting || active >= self.config.sequences || self.awaits_shared_prefix(index, output) {
                    continue;
                }
                // Nobody overtakes a sequence that waits for blocks, or a long one could wait for ever.
                admitting = self.admit(index);
                if !admitting {
                    continue;
                }
                active += 1;
                if self.slots[index].tier.is_loading() {
                    continue;
                }
            }
            if output.scheduled[..replies].iter().any(|reply| self.slots[reply.slot].tenant != tenant) {
                let taken = output.batch.spans[replies..].iter().map(|span| span.rows.len()).sum();
                budget.tokens = budget.tokens.min(beside_replies.saturating_sub(taken));
            }
            if !budget.is_spent() {
                let before = budget.tokens;
                self.add_to_batch(index, &mut budget, output);
                self.shares.charge(tenant, before - budget.tokens);
            }
        }
    }

    /// Adds as much of a running sequence to the step as the budget allows.
    fn add_to_batch(&mut self, index: usize, budget: &mut Budget, output: &mut SchedulerOutput) {
        let slot = &mut self.slots[index];
        slot.has_run = true;
        let known = slot.tokens.len();
        let start = slot.num_computed_tokens;
        let mut end = known.min(start + budget.tokens).min(slot.logits_from + budget.logits);
        if let Some(awaited) = slot.awaited_image()
            && let image_start = slot.images[awaited].positions.start
            && image_start < end
        {
            output.stalled.push(index);
            end = image_start;
        }
        if end <= start {
            return;
        }
        let is_cut = |image: &&ImageSpan| image.positions.start < end && end < image.positions.end;
        if self.config.image_tokens > 0
            && let Some(image) = slot.images.iter().find(is_cut)
        {
            end = image.positions.end;
        }
        let logits_positions = slot.logits_from.min(end)..end;
        budget.tokens = budget.tokens.saturating_sub(end - start);
        budget.logits -= logits_positions.len();
        let wanted = slot.draft.len().min(budget.drafts).min(budget.tokens);
        let drafted = if end == known { self.caches.fit_draft(slot, wanted) } else { 0 };
        budget.tokens -= drafted;
        budget.drafts -= drafted;

        slot.tokens.extend_from_slice(&slot.draft[..drafted]);
        let tokens = &slot.tokens[start..end + drafted];
        output.batch.push(tokens, start, &slot.block_table, logits_positions.len() + drafted);
        slot.tokens.truncate(known);
        self.caches.plan(slot, start..end, drafted, &mut output.batch);
        if end == known
            && let Some(sample) = slot.pending_sample
        {
            output.batch.carried.push((output.batch.tokens.len() - 1, sample));
        }
        output.scheduled.push(ScheduledSequence { slot: index, logits_positions, drafted });
    }

    /// Records that the step's tokens were computed, once all of them are known. Before it schedules again,
    /// the caller pushes or expects the tokens that it sampled, and confirms those of the drafts.
    pub(crate) fn commit(&mut self, output: &SchedulerOutput) {
        for scheduled in &output.scheduled {
            self.drafted += scheduled.drafted as u64;
            self.mark_computed(scheduled.slot, scheduled.logits_positions.end);
        }
    }

    /// Whether the draft token at `position` is the one that was just pushed. If so, it counts as computed.
    pub(crate) fn confirm(&mut self, index: usize, position: usize, token: u32) -> bool {
        let slot = &self.slots[index];
        let right = slot.num_computed_tokens == position && slot.tokens[position..] == [token];
        if right {
            self.confirmed += 1;
            self.mark_computed(index, position + 1);
        }
        right
    }

    fn mark_computed(&mut self, index: usize, end: usize) {
        let slot = &mut self.slots[index];
        self.caches.publish(slot, slot.num_computed_tokens / BLOCK_TOKENS..end / BLOCK_TOKENS);
        slot.num_computed_tokens = end;
        slot.logits_from = slot.logits_from.max(end);
    }

    /// Whether this step already computes the sequence's next block for another, as it does for the choices of one
    /// request, or works towards a checkpoint that both share. Some steps later, that is in the cache.
    fn awaits_shared_prefix(&self, index: usize, output: &SchedulerOutput) -> bool {
        let reusable = self.slots[index].reusable();
        let cached = self.caches.hit(&self.slots[index]).resumable;
        if self.awaits_shared_load(index, cached) {
            return true;
        }
        output.scheduled.iter().map(|scheduled| &scheduled.slot).chain(&output.stalled).any(|other| {
            let other = &self.slots[*other];
            let is_coming = |blocks: &usize| {
                (cached + 1..=reusable.len()).contains(blocks)
                    && other.num_computed_tokens < blocks * BLOCK_TOKENS
                    && other.block_hashes.get(blocks - 1) == Some(&reusable[blocks - 1])
            };
            is_coming(&(cached + 1))
                || (self.caches.need_checkpoints() && other.checkpoints.iter().any(is_coming))
        })
    }

    /// Gives a waiting sequence room for all its known tokens, at the cost of paused ones if need be.
    fn admit(&mut self, index: usize) -> bool {
        while !self.caches.admit(&mut self.slots[index]) {
            let Some(victim) = self.paused_holder() else { return false };
            self.preempt(victim);
        }
        true
    }

    /// Finds room for a running sequence's next step. False if the sequence itself had to yield.
    fn grow(&mut self, index: usize) -> bool {
        while !self.caches.grow(&mut self.slots[index]) {
            let victim =
                self.paused_holder().or_else(|| self.youngest_of_largest_holder(index)).unwrap_or(index);
            self.preempt(victim);
            if victim == index {
                return false;
            }
        }
        true
    }

    /// The youngest running sequence of the tenant that holds the most of the blocks that `needy` lacks.
    fn youngest_of_largest_holder(&self, needy: usize) -> Option<usize> {
        let lacks_window_blocks = self.slots[needy].block_table.len() >= self.slots[needy].blocks_needed();
        let mut held = BTreeMap::<Tenant, usize>::new();
        for slot in &self.slots {
            *held.entry(slot.tenant).or_default() +=
                if lacks_window_blocks { slot.window.held() } else { slot.block_table.len() };
        }
        let running = (0..self.slots.len()).filter(|index| self.slots[*index].is_running());
        running.max_by_key(|index| held[&self.slots[*index].tenant])
    }

    fn paused_holder(&self) -> Option<usize> {
        self.slots.iter().rposition(|slot| slot.paused && slot.is_running())
    }

    /// Frees a sequence's blocks. It keeps its tokens, and later recomputes what the cache has lost.
    fn preempt(&mut self, index: usize) {
        self.caches.release(&mut self.slots[index]);
        self.preemptions += 1;
    }
}
