//! One job's progress: what to draw next, and when to end.

use roundhouse_kernels::{Draw, Drawn};
use tokio::sync::{OwnedSemaphorePermit, mpsc};

use crate::{Ending, Job, Output};

/// Outputs that a job may be ahead of its reader.
pub(crate) const CHANNEL: usize = 64;
/// The most that a job sends after a check for room, with two steps under way: `Prefilled`, two of
/// `Token`, and `Ended`.
const OUTPUTS_UNDER_WAY: usize = 4;

pub(crate) struct Sequence {
    job: Job,
    sender: mpsc::Sender<Output>,
    /// Its place in the engine's bounded queue.
    place: OwnedSemaphorePermit,
    generated: usize,
    /// For penalties: tokens in ascending order, and how often each was generated.
    seen: Option<Vec<(u32, u32)>>,
    /// The banned tokens and the stop tokens.
    banned_early: Vec<u32>,
    scores: Vec<Drawn>,
    ending: Option<Ending>,
}

impl Sequence {
    pub(crate) fn new(mut job: Job, sender: mpsc::Sender<Output>, place: OwnedSemaphorePermit) -> Self {
        let sampler = &job.sampler;
        let penalised =
            [sampler.repetition_penalty - 1.0, sampler.presence_penalty, sampler.frequency_penalty]
                != [0.0; 3];
        let seen = penalised.then(|| {
            let mut seen: Vec<_> = job.prompt.iter().map(|token| (*token, 0)).collect();
            seen.sort_unstable();
            seen.dedup();
            seen
        });
        job.logprobs = job.logprobs.or(job.score_prompt.then_some(0));
        let banned_early = [&job.banned_tokens[..], &job.stop_tokens].concat();
        Self { job, sender, place, generated: 0, seen, banned_early, scores: Vec::new(), ending: None }
    }

    pub(crate) fn job(&self) -> &Job {
        &self.job
    }

    pub(crate) fn is_over(&self) -> bool {
        self.ending.is_some() || self.sender.is_closed()
    }

    pub(crate) fn reader_is_behind(&self) -> bool {
        self.sender.capacity() < OUTPUTS_UNDER_WAY
    }

    /// Whether the draw at `position` yields a token to go on from, short of a stop token.
    pub(crate) fn goes_on_after(&self, position: usize) -> bool {
        let generated = (position + 2).saturating_sub(self.job.prompt.len());
        self.ending.is_none() && (1..self.job.max_tokens).contains(&generated)
    }

    /// Whether a draw depends on the token before it.
    pub(crate) fn is_penalised(&self) -> bool {
        self.seen.is_some()
    }

    /// What to do with the logits at `position`.
    pub(crate) fn draw(&self, position: usize) -> Draw<'_> {
        let job = &self.job;
        let generated = (position + 1).saturating_sub(job.prompt.len());
        Draw {
            sampler: &job.sampler,
            seen: self.seen.as_deref().unwrap_or_default(),
            banned: if generated < job.min_tokens { &self.banned_early } else { &job.banned_tokens },
            random: uniform(job.seed, position),
            forced: job.prompt.get(position + 1).copied(),
            logprobs: job.logprobs,
        }
    }

    /// Takes the result of that draw.
    pub(crate) fn accept(&mut self, position: usize, drawn: Option<Drawn>, cached_tokens: usize) {
        let Some(drawn) = drawn.filter(|_| self.ending.is_none()) else {
            self.end(Ending::Failed("the model's output was not a number, or no token was allowed"));
            return;
        };
        if position + 1 < self.job.prompt.len() {
            self.scores.push(drawn);
            return;
        }
        if self.generated == 0 {
            let scores = std::mem::take(&mut self.scores);
            self.send(Output::Prefilled { cached_tokens, scores });
        }
        let token = drawn.token;
        if self.generated < self.job.max_tokens {
            self.generated += 1;
            self.count(token);
            self.send(Output::Token(drawn));
            if self.job.stop_tokens.contains(&token) {
                self.end(Ending::Stop);
            }
        }
        if self.generated == self.job.max_tokens {
            self.end(Ending::Length);
        }
    }

    /// The first ending holds.
    pub(crate) fn end(&mut self, ending: Ending) {
        self.ending.get_or_insert(ending);
    }

    /// Frees the job's place before announcing its end, so that a caller's next job finds room.
    pub(crate) fn close(self) {
        drop(self.place);
        if let Some(ending) = self.ending {
            let _ = self.sender.try_send(Output::Ended(ending));
        }
    }

    fn count(&mut self, token: u32) {
        if let Some(seen) = &mut self.seen {
            match seen.binary_search_by_key(&token, |(token, _)| *token) {
                Ok(index) => seen[index].1 += 1,
                Err(index) => seen.insert(index, (token, 1)),
            }
        }
    }

    /// There is room, since the job was not paused; so this fails only if the reader has left.
    fn send(&self, output: Output) {
        let _ = self.sender.try_send(output);
    }
}

/// A number in `[0, 1)` that depends on nothing but its arguments, so that neither the batch nor a
/// preemption changes what a seed draws.
fn uniform(seed: u64, position: usize) -> f64 {
    let hash = blake3::hash([seed, position as u64].map(u64::to_le_bytes).as_flattened());
    let bits = u64::from_le_bytes(hash.as_bytes().as_chunks().0[0]);
    (bits >> 11) as f64 / (1u64 << 53) as f64
}
