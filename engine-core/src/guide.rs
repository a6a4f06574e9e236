//! Keeps a sequence to a grammar. Its masks are made on other threads, while the model runs.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;

use anyhow::{Context, Result};

use crate::Job;

/// A sequence's position in a grammar, which says what tokens may come next. It is never shown a stop token.
pub trait Guide: Send {
    /// Sets the bit of each token that may come next, and clears the others.
    fn allow(&mut self, mask: &mut [u32]) -> GrammarState;
    /// Moves past a token that was allowed.
    fn advance(&mut self, token: u32) -> GrammarState;
    /// A copy, to try a draft on.
    fn fork(&self) -> Box<dyn Guide>;
}

/// Whether the text so far can end, or go on, under its grammar.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum GrammarState {
    Open,
    /// It is whole, and may also go on.
    MayEnd,
    /// Nothing can follow.
    Complete,
    /// It can neither end nor go on.
    Stuck,
}

impl GrammarState {
    fn goes_on(self) -> bool {
        matches!(self, Self::Open | Self::MayEnd)
    }
}

/// A sequence's guide, and the masks for its draws in one step.
pub(crate) struct Masks {
    pub(crate) guide: Box<dyn Guide>,
    words: usize,
    stop_tokens: Vec<u32>,
    banned_tokens: Vec<u32>,
    /// That of the first draw. The others each follow one more token of the draft.
    position: usize,
    draft: Vec<u32>,
    bits: Vec<u32>,
    states: Vec<GrammarState>,
}

impl Masks {
    pub(crate) fn new(guide: Box<dyn Guide>, job: &Job, vocabulary: usize) -> Self {
        Self {
            guide,
            words: vocabulary.div_ceil(32),
            stop_tokens: job.stop_tokens.clone(),
            banned_tokens: job.banned_tokens.clone(),
            position: 0,
            draft: Vec::new(),
            bits: Vec::new(),
            states: Vec::new(),
        }
    }

    pub(crate) fn aim(&mut self, position: usize, draft: &[u32]) {
        self.position = position;
        draft.clone_into(&mut self.draft);
    }

    /// `None` for a draw that scores the prompt, or that follows a part of the draft that cannot be drawn.
    pub(crate) fn at(&self, position: usize) -> Option<(&[u32], GrammarState)> {
        let row = position.checked_sub(self.position)?;
        let state = *self.states.get(row)?;
        Some((&self.bits[row * self.words..][..self.words], state))
    }

    fn compute(&mut self) {
        self.states.clear();
        self.bits.resize((self.draft.len() + 1) * self.words, 0);
        let mut ahead: Option<Box<dyn Guide>> = None;
        for (row, mask) in self.bits.chunks_mut(self.words).enumerate() {
            let state = ahead.as_mut().unwrap_or(&mut self.guide).allow(mask);
            let may_end = matches!(state, GrammarState::MayEnd | GrammarState::Complete);
            if state == GrammarState::Stuck {
                mask.fill(0);
            }
            self.stop_tokens.iter().for_each(|token| set(mask, *token, may_end));
            self.banned_tokens.iter().for_each(|token| set(mask, *token, false));
            self.states.push(match (mask.iter().any(|word| *word != 0), may_end) {
                (true, _) => state,
                (false, true) => GrammarState::Complete,
                (false, false) => GrammarState::Stuck,
            });

            let Some(&token) = self.draft.get(row) else { return };
            let drawable = mask[token as usize / 32] >> (token % 32) & 1 == 1;
            if !drawable
                || self.stop_tokens.contains(&token)
                || !ahead.get_or_insert_with(|| self.guide.fork()).advance(token).goes_on()
            {
                return;
            }
        }
    }
}

fn set(mask: &mut [u32], token: u32, allowed: bool) {
    let word = &mut mask[token as usize / 32];
    let bit = token % 32;
    *word = *word & !(1 << bit) | u32::from(allowed) << bit;
}

/// The threads that compute masks. Their queues hold at most one step's sequences.
pub(crate) struct MaskWorkers {
    work: mpsc::Sender<(usize, Masks)>,
    /// `None` if the guide panicked.
    done: mpsc::Receiver<(usize, Option<Masks>)>,
    under_way: usize,
}

impl MaskWorkers {
    pub(crate) fn spawn() -> Result<Self> {
        let (work, inbox) = mpsc::channel::<(usize, Masks)>();
        let (outbox, done) = mpsc::channel();
        let inbox = Arc::new(Mutex::new(inbox));
        for _ in 0..(thread::available_parallelism()?.get() / 4).clamp(1, 8) {
            let inbox = inbox.clone();
            let outbox = outbox.clone();
            thread::Builder::new().name("masks".into()).spawn(move || {
                while let Some((slot, mut masks)) = inbox.lock().ok().and_then(|inbox| inbox.recv().ok()) {
                    let computed = catch_unwind(AssertUnwindSafe(|| masks.compute()));
                    let _ = outbox.send((slot, computed.is_ok().then_some(masks)));
                }
            })?;
        }
        Ok(Self { work, done, under_way: 0 })
    }

    pub(crate) fn start(&mut self, slot: usize, masks: Masks) {
        self.under_way += 1;
        // If the threads are gone, `next` says so.
        let _ = self.work.send((slot, masks));
    }

    /// Waits for one of those that were started, if any is left.
    pub(crate) fn next(&mut self) -> Result<Option<(usize, Option<Masks>)>> {
        let Some(left) = self.under_way.checked_sub(1) else { return Ok(None) };
        self.under_way = left;
        self.done.recv().map(Some).context("the threads that compute masks have stopped")
    }
}
