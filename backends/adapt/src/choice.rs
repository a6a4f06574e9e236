//! One choice of a reply: an engine's outputs in, events out.

use std::collections::VecDeque;
use std::sync::Arc;

use async_stream::try_stream;
use futures::StreamExt;
use roundhouse_api::{
    Error, ErrorKind, Event, Events, FinishReason, Logprob, Output, Outputs, Scores, Token, TokenLogprobs,
};

use crate::Model;
use crate::prepare::Prepared;
use crate::stops::{Characters, Stops};

/// OpenAI's stand-in for the logprob of an impossible token, which JSON cannot spell.
const IMPOSSIBLE: f32 = -9999.0;

pub(crate) struct Choice {
    model: Arc<Model>,
    prepared: Arc<Prepared>,
    index: usize,
    /// A prompt is counted once, by the first of its choices.
    counts_prompt: bool,
    characters: Characters,
    stops: Stops,
    generated: usize,
    /// Characters so far, and how many of them have been sent.
    decoded: usize,
    sent: usize,
    /// Each waits for its token's text, so that it cannot give away a stop string.
    logprobs: VecDeque<TokenLogprobs>,
}

impl Choice {
    pub(crate) fn new(
        model: Arc<Model>,
        prepared: Arc<Prepared>,
        stops: Arc<[String]>,
        index: usize,
        counts_prompt: bool,
    ) -> Self {
        let echoed = prepared.echo.as_ref().map_or(0, |echo| echo.text.chars().count());
        Self {
            model,
            prepared,
            index,
            counts_prompt,
            characters: Characters::default(),
            stops: Stops::new(stops),
            generated: 0,
            decoded: echoed,
            sent: echoed,
            logprobs: VecDeque::new(),
        }
    }

    pub(crate) fn events(mut self, mut outputs: Outputs) -> Events {
        Box::pin(try_stream! {
            let (last, reason) = loop {
                let closed = || Error::new(ErrorKind::BadBackend, "the engine closed its stream before it had finished");
                match outputs.next().await.ok_or_else(closed)?? {
                    Output::Prefilled { cached_tokens, scores } => {
                        if self.counts_prompt {
                            let prompt_tokens = self.prepared.job.prompt.len();
                            yield Event::Prefilled { prompt_tokens, cached_tokens: cached_tokens.min(prompt_tokens) };
                        }
                        if let Some(echo) = self.echo(scores) {
                            yield echo;
                        }
                    }
                    Output::Token(token) => match self.token(token)? {
                        (event, None) => yield event,
                        (event, Some(reason)) => break (event, reason),
                    },
                    Output::Finished(reason) => break (self.rest(0), reason),
                }
            };
            // The engine stops now, however slowly the rest is read.
            drop(outputs);
            yield last;
            yield Event::Finished { choice: self.index, reason };
        })
    }

    fn echo(&self, scores: Vec<Scores>) -> Option<Event> {
        let echo = self.prepared.echo.as_ref()?;
        let scores = std::iter::once(None)
            .chain(scores.into_iter().map(Some))
            .filter(|_| self.prepared.job.prompt_logprobs);
        let entries = echo.ids.iter().zip(&echo.offsets).zip(scores);
        let logprobs = entries
            .map(|((id, offset), scores)| self.entry(self.model.tokenizer.bytes(*id), *offset, scores));
        Some(Event::Text {
            choice: self.index,
            text: echo.text.clone(),
            tokens: 0,
            logprobs: logprobs.collect(),
        })
    }

    /// The event for a token, and the reason if it ends the choice.
    fn token(&mut self, token: Token) -> Result<(Event, Option<FinishReason>), Error> {
        let (job, tokenizer) = (&self.prepared.job, &self.model.tokenizer);
        let room = job.max_tokens - self.generated;
        if token.count > room {
            return Ok((self.rest(room), Some(FinishReason::Length)));
        }
        self.generated += token.count;
        if token.id.is_some_and(|id| job.stop_tokens.contains(&id)) {
            return Ok((self.rest(token.count), Some(FinishReason::Stop)));
        }

        let special = token.id.filter(|id| token.count == 1 && tokenizer.is_special(*id));
        let given = token.bytes.filter(|_| special.is_none());
        let bytes = given.unwrap_or_else(|| token.id.map(|id| tokenizer.bytes(id)).unwrap_or_default());
        let text = if special.is_some() { String::new() } else { self.characters.push(&bytes) };
        if job.logprobs.is_some() && !bytes.is_empty() {
            let missing = || Error::new(ErrorKind::BadBackend, "the engine gave no logprobs");
            self.logprobs.push_back(self.entry(bytes, self.decoded, Some(token.scores.ok_or_else(missing)?)));
        }
        self.decoded += text.chars().count();
        let (text, stopped) = self.stops.push(&text, self.generated > job.min_tokens);
        Ok((self.send(text, token.count, false), stopped.then_some(FinishReason::Stop)))
    }

    /// All that was held back for a stop string that never came.
    fn rest(&mut self, tokens: usize) -> Event {
        let text = self.stops.flush();
        self.send(text, tokens, true)
    }

    fn send(&mut self, text: String, tokens: usize, all_logprobs: bool) -> Event {
        self.sent += text.chars().count();
        let due = self.logprobs.partition_point(|entry| all_logprobs || entry.offset < self.sent);
        Event::Text { choice: self.index, text, tokens, logprobs: self.logprobs.drain(..due).collect() }
    }

    fn entry(&self, bytes: Vec<u8>, offset: usize, scores: Option<Scores>) -> TokenLogprobs {
        let alternatives = usize::from(self.prepared.job.logprobs.unwrap_or(0));
        let top = scores.iter().flat_map(|scores| &scores.top).take(alternatives);
        let top = top.map(|(id, logprob)| Logprob {
            bytes: self.model.tokenizer.bytes(*id),
            logprob: logprob.max(IMPOSSIBLE),
        });
        TokenLogprobs {
            bytes,
            offset,
            top: top.collect(),
            logprob: scores.map(|scores| scores.logprob.max(IMPOSSIBLE)),
        }
    }
}
