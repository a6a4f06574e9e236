//! Turns an engine's scores into the logprobs that a client sees, with each token's text and offset.

use roundhouse_api::{Alternative, Error, Event, Logprob, Scores, TokenLogprobs};

use super::{ActiveJob, Choice};
use crate::preprocess::detokenize::Detokenized;

/// OpenAI's stand-in for the logprob of an impossible token, which JSON cannot spell.
const IMPOSSIBLE: f32 = -9999.0;

impl Choice {
    /// The event that repeats the prompt, with its logprobs if those were asked for.
    pub(super) fn echo(
        &mut self,
        active: &ActiveJob,
        echo: &Detokenized,
        scores: Vec<Scores>,
    ) -> Result<Event, Error> {
        let scored = active.job.generation.prompt_logprobs;
        if scored && scores.len() + 1 != echo.ids.len() {
            return Err(no_logprobs());
        }
        self.decoded = echo.text.chars().count();
        self.sent = self.decoded;
        let mut logprobs = Vec::new();
        if scored {
            // Nothing predicts the first token.
            let scores = std::iter::once(None).chain(scores.into_iter().map(Some));
            for ((id, offset), scores) in echo.ids.iter().zip(&echo.offsets).zip(scores) {
                logprobs.push(self.entry(active, Some(*id), self.detokenize(*id), *offset, scores));
            }
        }
        Ok(Event::Text { choice: self.index, text: echo.text.clone(), tokens: 0, logprobs })
    }

    pub(super) fn detokenize(&self, id: u32) -> Vec<u8> {
        self.model.tokenizer().map(|tokenizer| tokenizer.bytes(id).to_vec()).unwrap_or_default()
    }

    pub(super) fn entry(
        &self,
        active: &ActiveJob,
        id: Option<u32>,
        bytes: Vec<u8>,
        offset: usize,
        scores: Option<Scores>,
    ) -> TokenLogprobs {
        let tokenizer = self.model.tokenizer();
        let is_special =
            |id: Option<u32>| id.zip(tokenizer).is_some_and(|(id, tokenizer)| tokenizer.is_special(id));
        let logprob = scores.as_ref().map(|scores| scores.logprob.max(IMPOSSIBLE));
        let top = scores
            .into_iter()
            .flat_map(|scores| scores.top)
            .take(active.job.generation.logprobs.unwrap_or(0).into());
        let top = top.map(|Alternative { id, bytes, logprob }| Logprob {
            id,
            is_special: is_special(id),
            bytes: match (id, tokenizer) {
                (Some(id), Some(tokenizer)) => tokenizer.bytes(id).into(),
                _ => bytes,
            },
            logprob: logprob.max(IMPOSSIBLE),
        });
        TokenLogprobs { id, is_special: is_special(id), bytes, offset, logprob, top: top.collect() }
    }
}

pub(super) fn no_logprobs() -> Error {
    Error::unsupported("logprobs", "this model's engine gave none")
}
