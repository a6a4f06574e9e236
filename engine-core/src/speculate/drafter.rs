//! Decides for which sequences a draft model or a draft head guesses, and how far.
//!
//! A sequence starts a trial, which lasts for as long as its guesses pay. Trials are paid for from an account: it gains
//! what right guesses save and a small share of all steps, and loses what drafting costs. While it is in debt, no trial
//! starts. So a drafter that never pays costs that share.

use anyhow::Result;
use roundhouse_kernels::{SampleRequest, SampledToken, Sampler};

use super::Readiness;
use super::costs::Bars;
use super::draft_head::DraftHead;
use super::draft_model::{DraftModel, Progress};
use crate::layers::{KeptRows, Model};
use crate::scheduler::{Scheduler, SchedulerOutput};
use crate::sequence::Sequence;

/// A sequence whose trial has ended starts no other for so many tokens, times the number of its trials squared.
const PAUSE_TOKENS: usize = 128;
/// A trial starts from a rate of hits that counts as so many guesses, and later only the last so many count.
const ASSUMED_GUESSES: f32 = 3.0;
const REMEMBERED_GUESSES: f32 = 16.0;
/// The share of each token's time that goes to the account.
const TRIAL_SHARE: f32 = 0.005;
/// What the account starts with, and its bounds, in tokens. So one long prompt with a short reply is soon forgiven.
const FIRST_CREDIT: f32 = 16.0;
const MAX_CREDIT: f32 = 64.0;
const MAX_DEBT: f32 = 8.0;
/// Guesses are told apart by the drafter's own probability for them, at these bounds.
const CONFIDENCES: [f32; 3] = [0.4, 0.7, 0.92];

/// What does the guessing.
pub(crate) enum Source {
    Model(Box<DraftModel>),
    Head(Box<DraftHead>),
}

/// How often the drafter has been right about one sequence.
pub(crate) struct DraftState {
    pub(super) progress: Progress,
    is_on_trial: bool,
    ended_trials: usize,
    paused_until: usize,
    /// The last guesses, each with its class of confidence, and the position of the first.
    guesses: Vec<(u32, usize)>,
    guessed_from: usize,
    /// The chance from which a guess paid when those were made.
    bar: f32,
    /// The rate of hits in each class, and over all.
    hits: [f32; CONFIDENCES.len() + 1],
    all_hits: f32,
    /// How many guesses the latter stands for.
    scored: f32,
}

impl Default for DraftState {
    fn default() -> Self {
        Self {
            progress: Progress::default(),
            is_on_trial: false,
            ended_trials: 0,
            paused_until: 0,
            guesses: Vec::new(),
            guessed_from: 0,
            bar: 0.0,
            hits: [0.4, 0.65, 0.85, 0.97],
            all_hits: 0.75,
            scored: ASSUMED_GUESSES,
        }
    }
}

impl DraftState {
    pub(super) fn is_on_trial(&self) -> bool {
        self.is_on_trial
    }

    /// Scores the last guesses by the tokens that came. Returns how many were right.
    fn score(&mut self, tokens: &[u32]) -> usize {
        let mut right = 0;
        for ((guess, class), token) in self.guesses.drain(..).zip(&tokens[self.guessed_from..]) {
            let hit = f32::from(guess == *token);
            self.scored = (self.scored + 1.0).min(REMEMBERED_GUESSES);
            self.hits[class] += (hit - self.hits[class]) / REMEMBERED_GUESSES;
            self.all_hits += (hit - self.all_hits) / self.scored;
            if guess != *token {
                break;
            }
            right += 1;
        }
        right
    }
}

/// One sequence's part in a round of guesses.
struct Round {
    slot: usize,
    most: usize,
    sampler: Sampler,
    guesses: Vec<u32>,
    /// That all of them are right.
    chance: f32,
}

/// What the drafter has done before one step of the model.
#[derive(Default)]
pub(super) struct Work {
    pub(super) steps: usize,
    /// Whether it has caught up with a sequence too. Its time then says nothing of what a step costs.
    pub(super) has_read: bool,
}

pub(crate) struct Drafter {
    source: Source,
    /// That of the model.
    vocabulary: u32,
    /// The account, in tokens.
    credit: f32,
}

impl Drafter {
    pub(crate) fn new(source: Source, vocabulary: usize) -> Self {
        Self { source, vocabulary: vocabulary as u32, credit: FIRST_CREDIT }
    }

    /// The engine has yielded so many tokens, and the drafter has taken the time of so many.
    pub(super) fn account(&mut self, yielded: usize, spent: f32) {
        self.credit = (self.credit + TRIAL_SHARE * yielded as f32 - spent).clamp(-MAX_DEBT, MAX_CREDIT);
    }

    /// Scores a sequence's last guesses, and starts or ends its trial.
    pub(super) fn review(&mut self, state: &mut DraftState, tokens: &[u32]) {
        if !state.guesses.is_empty() && tokens.len() > state.guessed_from {
            self.credit += state.score(tokens) as f32;
            if state.all_hits < state.bar {
                state.is_on_trial = false;
                state.ended_trials += 1;
                state.paused_until = tokens.len() + PAUSE_TOKENS * state.ended_trials.pow(2);
                // The next trial is then a short one, unless the guesses have got better.
                state.all_hits = (2.0 * state.bar).min(1.0);
                state.scored = ASSUMED_GUESSES;
            }
        }
        state.is_on_trial |= tokens.len() >= state.paused_until && self.credit >= 0.0;
    }

    /// The rows whose hidden states it needs from the model's next step.
    pub(super) fn follow(
        &mut self,
        scheduler: &Scheduler<Sequence>,
        output: &SchedulerOutput,
        may_draft: bool,
    ) -> Option<KeptRows> {
        let Source::Head(head) = &mut self.source else { return None };
        head.follow(scheduler, output, |sequence| {
            may_draft && sequence.draft_state.is_on_trial && sequence.room_for_draft() > 0
        })
    }

    pub(super) fn record(
        &mut self,
        scheduler: &Scheduler<Sequence>,
        output: &SchedulerOutput,
        kept: KeptRows,
        states: &[f32],
    ) {
        if let Source::Head(head) = &mut self.source {
            head.record(scheduler, output, kept, states);
        }
    }

    /// Guesses for each slot that is `wanted`, up to so many tokens.
    pub(super) fn draft(
        &mut self,
        model: &mut impl Model,
        scheduler: &mut Scheduler<Sequence>,
        wanted: &[(usize, usize)],
        bars: Bars,
    ) -> Result<Work> {
        let mut rounds = Vec::new();
        let mut work = Work::default();
        for &(slot, most) in wanted {
            let room = match &self.source {
                Source::Model(draft) => draft.room(&scheduler.slots[slot]),
                Source::Head(_) => most,
            };
            let most = scheduler.reserve_draft(slot, most.min(room));
            if most > 0 && self.prepare(model, scheduler, slot, &mut work)? {
                // A draft model's vocabulary may be the smaller, so it gets no setting that names tokens.
                let sampler = Sampler { logit_bias: Vec::new(), ..scheduler.slots[slot].state.job().sampler };
                rounds.push(Round { slot, most, sampler, guesses: Vec::new(), chance: 1.0 });
            }
        }
        while !rounds.is_empty() {
            let mut sampled = self.guess(model, scheduler, &rounds)?.into_iter();
            rounds.retain_mut(|round| match sampled.next().flatten() {
                Some(sampled) if sampled.token < self.vocabulary => {
                    self.weigh(round, &sampled, scheduler, bars)
                }
                _ => false,
            });
            work.steps += 1;
        }
        Ok(work)
    }

    /// Whether it can guess for a sequence now.
    fn prepare(
        &mut self,
        model: &mut impl Model,
        scheduler: &mut Scheduler<Sequence>,
        index: usize,
        work: &mut Work,
    ) -> Result<bool> {
        let readiness = match &mut self.source {
            Source::Model(draft) => draft.join(scheduler, index),
            Source::Head(head) => head.join(&scheduler.slots[index]),
        };
        // Sequences that share blocks must not write them in one step, so each catches up alone.
        if readiness != Readiness::Behind || work.has_read {
            return Ok(readiness == Readiness::Ready);
        }
        work.has_read = true;
        match &mut self.source {
            Source::Model(draft) => draft.catch_up(model, &mut scheduler.slots[index]),
            Source::Head(head) => head.catch_up(model, &scheduler.slots[index]),
        }
    }

    /// Draws one more guess for each of `rounds`.
    fn guess(
        &mut self,
        model: &mut impl Model,
        scheduler: &mut Scheduler<Sequence>,
        rounds: &[Round],
    ) -> Result<Vec<Option<SampledToken>>> {
        let draws = Vec::from_iter(rounds.iter().map(|round| {
            let slot = &scheduler.slots[round.slot];
            // With the random number that the model will draw by, a sampled guess is right more often.
            let random = slot.state.random(slot.tokens().len() + round.guesses.len() - 1);
            SampleRequest { logprobs: Some(0), ..SampleRequest::plain(&round.sampler, random) }
        }));
        let sequences = rounds.iter().map(|round| (round.slot, &round.guesses[..]));
        let mut sampled = vec![None; rounds.len()];
        match &mut self.source {
            Source::Model(draft) => draft.guess(model, scheduler, sequences, &draws, &mut sampled)?,
            Source::Head(head) => head.guess(model, scheduler, sequences, &draws, &mut sampled)?,
        }
        Ok(sampled)
    }

    /// Adds a guess to its sequence's draft, if it is worth a row. Returns whether another guess would pay.
    fn weigh(
        &mut self,
        round: &mut Round,
        sampled: &SampledToken,
        scheduler: &mut Scheduler<Sequence>,
        bars: Bars,
    ) -> bool {
        let slot = &mut scheduler.slots[round.slot];
        let len = slot.tokens().len();
        let state = &mut slot.state.draft_state;
        let confidence = sampled.logprob.map_or(0.0, f32::exp);
        let class = CONFIDENCES.partition_point(|bound| *bound <= confidence);
        state.guesses.truncate(round.guesses.len());
        state.guesses.push((sampled.token, class));
        state.guessed_from = len;
        state.bar = bars.guess;
        round.chance *= state.hits[class];
        if round.chance < bars.row {
            return false;
        }
        self.credit -= bars.row;
        round.guesses.push(sampled.token);
        slot.draft.clone_from(&round.guesses);
        round.guesses.len() < round.most && round.chance * state.all_hits >= bars.guess
    }
}
