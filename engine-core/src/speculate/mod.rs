//! Speculation: guessing a sequence's next tokens, so that one step can check several.
//!
//! Guesses come from n-grams, and from a small model or the model's own draft head. They never change what is drawn,
//! only how soon. How many are worth checking follows from how often they have been right, and from what steps have cost.

mod costs;
mod draft_head;
mod draft_model;
mod drafter;
mod history;
mod lanes;
mod ngram;
mod vocabulary;

use std::time::{Duration, Instant};

use anyhow::Result;

use self::costs::StepCosts;
pub(crate) use self::draft_head::DraftHead;
pub(crate) use self::draft_model::{DRAFT_STATES, DraftModel};
pub(crate) use self::drafter::{DraftState, Drafter, Source};
use self::history::History;
pub(crate) use self::ngram::NgramProposer;
pub(crate) use self::vocabulary::check_vocabularies;
use crate::layers::Model;
use crate::scheduler::{Scheduler, SchedulerOutput};
use crate::sequence::Sequence;

/// The longest draft. Its tokens must fit in a job's channel.
pub(crate) const MAX_DRAFT: usize = 32;
/// A step with more tokens than this is bound by arithmetic, where a guess costs as much as a sure token.
pub(crate) const FULL_BATCH: usize = 8;
/// An n-gram that is at least this likely is taken without asking the drafter.
const CONVINCING: f32 = 0.8;

/// The tokens that a drafter must have room for in a step, if it catches up by so many.
pub(crate) fn drafter_step_tokens(read_tokens: usize) -> usize {
    read_tokens.max(FULL_BATCH * (MAX_DRAFT + 1))
}

/// Whether the steps will have room for guesses, once the prompts have been read.
fn has_few_sequences(scheduler: &Scheduler<Sequence>) -> bool {
    let wanting = scheduler.slots.iter().filter(|slot| slot.backlog() > 0).count();
    wanting.min(scheduler.config.sequences) <= FULL_BATCH
}

/// Whether a drafter can guess for a sequence.
#[derive(Clone, Copy, PartialEq)]
enum Readiness {
    Ready,
    /// Not until it has read more of it.
    Behind,
    Unable,
}

#[derive(Default)]
pub(crate) struct Speculator {
    costs: StepCosts,
    /// Whether step costs are measured. If not, the assumed costs are used.
    is_timed: bool,
    drafter: Option<Drafter>,
    history: History,
}

impl Speculator {
    pub(crate) fn new(drafter: Option<Drafter>, is_timed: bool) -> Self {
        Self { is_timed, drafter, ..Self::default() }
    }

    /// A step that only decoded has had so many rows, and has yielded so many tokens.
    pub(crate) fn record_step(&mut self, rows: usize, tokens: usize, time: Duration) {
        if self.is_timed {
            self.costs.record_step(rows, tokens, time);
        }
    }

    /// Keeps the replies of the sequences that are about to be removed.
    pub(crate) fn remember_replies(&mut self, scheduler: &mut Scheduler<Sequence>) {
        if scheduler.config.draft == 0 {
            return;
        }
        for slot in scheduler.slots.iter_mut().filter(|slot| slot.state.is_over()) {
            let root = slot.root();
            let (sequence, tokens) = slot.parts();
            self.history.add(root, tokens, sequence.job().prompt.len());
        }
    }

    /// Runs the model on a step's batch, and keeps what a draft head needs of it. An error means that the device is lost.
    pub(crate) fn forward(
        &mut self,
        model: &mut impl Model,
        scheduler: &Scheduler<Sequence>,
        output: &SchedulerOutput,
    ) -> Result<()> {
        let may_draft = has_few_sequences(scheduler);
        if let Some(drafter) = &mut self.drafter
            && let Some(kept) = drafter.follow(scheduler, output, may_draft)
        {
            drafter.record(scheduler, output, kept, &model.forward_keeping(&output.batch, kept)?);
        } else {
            model.forward(&output.batch);
        }
        Ok(())
    }

    /// Gives the sequences that are decoding their drafts. True if any has one, or would have if its next token were
    /// known. `is_drawing` says that the device has yet to deliver the last step's tokens.
    pub(crate) fn draft(
        &mut self,
        model: &mut impl Model,
        scheduler: &mut Scheduler<Sequence>,
        is_drawing: bool,
    ) -> Result<bool> {
        let most = scheduler.config.draft;
        if most == 0 {
            return Ok(false);
        }
        let batch = scheduler.backlog();
        let bars = self.costs.bars(batch);
        let mut drafting = false;
        let mut decoding = 0;
        let are_few = has_few_sequences(scheduler);
        let step_tokens = scheduler.config.step_tokens;
        let mut for_drafter = Vec::new();
        for (index, slot) in scheduler.slots.iter_mut().enumerate() {
            let mut draft = std::mem::take(&mut slot.draft);
            draft.clear();
            let may_draft = batch <= FULL_BATCH && !slot.paused && slot.backlog() == 1;
            let ends_prompt = (2..=step_tokens).contains(&slot.backlog());
            let is_last_token_known = !slot.is_expecting();
            let root = slot.root();
            let (sequence, tokens) = slot.parts();
            if let Some(drafter) = &mut self.drafter {
                drafter.review(&mut sequence.draft_state, tokens);
            }
            drafting |= are_few && ends_prompt && sequence.draft_state.is_on_trial();
            if may_draft {
                decoding += 1;
                let most = most.min(sequence.room_for_draft());
                let (guess, chance) = sequence.proposer.draft(tokens, self.history.of(&root), most, bars.row);
                let asks_drafter = sequence.draft_state.is_on_trial() && chance < CONVINCING && most > 0;
                drafting |= !guess.is_empty() || asks_drafter;
                if is_last_token_known {
                    draft.extend(guess);
                    for_drafter.extend((asks_drafter && !is_drawing).then_some((index, most)));
                }
            }
            slot.draft = draft;
        }
        if let Some(drafter) = &mut self.drafter {
            // A head's logits take the place of the model's.
            for_drafter.truncate(scheduler.config.sequences);
            let started = Instant::now();
            let work = drafter.draft(model, scheduler, &for_drafter, bars)?;
            let time = started.elapsed();
            let usual = self.costs.record_drafting(if work.has_read { 0 } else { work.steps }, time);
            let spent = if work.has_read { time } else { usual };
            drafter.account(decoding, spent.as_secs_f32() * bars.rate);
        }
        Ok(drafting)
    }
}
