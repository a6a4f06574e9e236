//! One choice of a reply: engines' outputs in, events out. It outlives an engine that fails.

use std::collections::VecDeque;
use std::sync::Arc;

use roundhouse_api::{
    Alternative, Counts, Error, Event, FinishReason, Generation, Level, Logprob, Output, Scores, Token,
    TokenLogprobs, Usage,
};

use crate::Model;
use crate::plan::Job;
use crate::reading::Echo;
use crate::stops::{Characters, Stops};
use crate::transcript::Transcript;

/// OpenAI's stand-in for the logprob of an impossible token, which JSON cannot spell.
const IMPOSSIBLE: f32 = -9999.0;

pub(crate) struct Choice {
    pub(crate) index: usize,
    model: Arc<Model>,
    /// A prompt is counted once, by the first of its choices.
    counts_prompt: bool,
    stage: Stage,
    usage: Usage,
    /// `None` once it is not known.
    transcript: Option<Transcript>,
    characters: Characters,
    stops: Stops,
    /// Characters so far, and how many of them have been sent.
    decoded: usize,
    sent: usize,
    /// Each waits for its token's text, so that it cannot give away a stop string.
    logprobs: VecDeque<TokenLogprobs>,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Waiting,
    Open,
    /// Its text is complete, and the engine may be about to tell its counts.
    Stopped,
    Finished,
}

/// One engine's part of a choice.
pub(crate) struct Run {
    pub(crate) job: Job,
    /// The choice's tokens before it.
    pub(crate) before: usize,
    /// The fewest tokens that it can have had.
    at_least: usize,
    counts: Counts,
}

type Events = VecDeque<Event>;

impl Choice {
    pub(crate) fn new(model: Arc<Model>, stops: Arc<[String]>, index: usize, counts_prompt: bool) -> Self {
        Self {
            index,
            model,
            counts_prompt,
            stage: Stage::Waiting,
            usage: Usage::default(),
            transcript: Some(Transcript::default()),
            characters: Characters::default(),
            stops: Stops::new(stops),
            decoded: 0,
            sent: 0,
            logprobs: VecDeque::new(),
        }
    }

    pub(crate) fn is_open(&self) -> bool {
        self.stage != Stage::Waiting
    }

    pub(crate) fn is_stopped(&self) -> bool {
        self.stage == Stage::Stopped
    }

    pub(crate) fn is_finished(&self) -> bool {
        self.stage == Stage::Finished
    }

    pub(crate) fn generated(&self) -> usize {
        self.usage.output_tokens
    }

    pub(crate) fn usage(&self) -> Usage {
        self.usage
    }

    pub(crate) fn transcript(&self) -> Option<&Transcript> {
        self.transcript.as_ref()
    }

    /// Whether an engine can go on from the middle of a character.
    pub(crate) fn keeps_partial_characters(job: &Generation) -> bool {
        job.offer.every_id && job.input.level() == Level::Tokens
    }

    pub(crate) fn begin(&mut self, job: Job) -> Run {
        if let (Some(transcript), Some(tokenizer)) = (&mut self.transcript, self.model.tokenizer())
            && !Self::keeps_partial_characters(&job.generation)
        {
            self.usage.output_tokens =
                self.usage.output_tokens.saturating_sub(transcript.drop_partial(tokenizer));
            self.characters = Characters::default();
        }
        Run { job, before: self.generated(), at_least: 0, counts: Counts::default() }
    }

    pub(crate) fn advance(
        &mut self,
        run: &mut Run,
        output: Output,
        echo: Option<&Echo>,
        events: &mut Events,
    ) -> Result<(), Error> {
        match output {
            Output::Prefilled { cached_tokens, scores } if !self.is_open() => {
                let echo = echo.map(|echo| self.echo(run, echo, scores)).transpose()?;
                self.stage = Stage::Open;
                if self.counts_prompt {
                    let prompt_tokens = run.job.prompt_tokens;
                    let cached_tokens = cached_tokens.min(prompt_tokens);
                    self.usage = Usage { prompt_tokens, cached_tokens, output_tokens: 0 };
                    events.push_back(Event::Prefilled { prompt_tokens, cached_tokens });
                }
                events.extend(echo);
            }
            Output::Prefilled { .. } | Output::Progress => {}
            Output::Counted(counts) => run.counts = counts,
            Output::Finished(reason) => self.finish(run, reason, true, events),
            Output::Interrupted(Some(error)) if !self.is_stopped() => return Err(error),
            Output::Interrupted(_) => self.finish(run, FinishReason::Length, false, events),
            _ if self.is_stopped() => self.finish(run, FinishReason::Stop, false, events),
            Output::Token(token) => self.token(run, token, events).inspect_err(|_| self.transcript = None)?,
            _ if run.at_least >= run.job.room => self.finish(run, FinishReason::Length, false, events),
            Output::Text { text, scores } => {
                self.text(run, &text, scores, events).inspect_err(|_| self.transcript = None)?
            }
            Output::Reasoning(text) => {
                self.transcript = None;
                let tokens = self.count(run, 1, 1);
                events.push_back(self.send(String::new(), tokens, false));
                events.push_back(Event::Reasoning { choice: self.index, text });
            }
        }
        Ok(())
    }

    fn echo(&mut self, run: &Run, echo: &Echo, scores: Vec<Scores>) -> Result<Event, Error> {
        let scored = run.job.generation.prompt_logprobs;
        if scored && scores.len() + 1 != echo.ids.len() {
            return Err(no_logprobs());
        }
        self.decoded = echo.text.chars().count();
        self.sent = self.decoded;
        let scores = std::iter::once(None).chain(scores.into_iter().map(Some)).filter(|_| scored);
        let entries = echo.ids.iter().zip(&echo.offsets).zip(scores);
        let logprobs =
            entries.map(|((id, offset), scores)| self.entry(run, self.spell(*id), *offset, scores));
        Ok(Event::Text {
            choice: self.index,
            text: echo.text.clone(),
            tokens: 0,
            logprobs: logprobs.collect(),
        })
    }

    fn token(&mut self, run: &mut Run, token: Token, events: &mut Events) -> Result<(), Error> {
        let fits = run.at_least.saturating_add(token.count) <= run.job.room;
        let tokens = self.count(run, token.count, token.count);
        let (job, model) = (&run.job.generation, self.model.clone());
        if !fits || token.id.is_some_and(|id| job.ending_tokens().any(|end| end == id)) {
            events.push_back(self.send(String::new(), tokens, false));
            self.finish(run, if fits { FinishReason::Stop } else { FinishReason::Length }, false, events);
            return Ok(());
        }

        let id = token.id.filter(|_| token.count == 1 && model.files.is_some());
        let is_special = id.zip(model.tokenizer()).is_some_and(|(id, tokenizer)| tokenizer.is_special(id));
        let bytes = match (id, token.bytes) {
            (Some(id), given) if is_special || job.offer.every_id || given.is_none() => self.spell(id),
            (_, given) => given.unwrap_or_default(),
        };
        let text = if is_special { String::new() } else { self.characters.push(&bytes) };
        match id {
            Some(id) => self.record(run, &[id], &text),
            None => self.record(run, &self.encode(run, &bytes), &text),
        }
        if job.logprobs.is_some() && !bytes.is_empty() {
            let scores = token.scores.ok_or_else(no_logprobs)?;
            self.logprobs.push_back(self.entry(run, bytes, self.decoded, Some(scores)));
        }
        self.write(run, &text, tokens, events);
        Ok(())
    }

    fn text(
        &mut self,
        run: &mut Run,
        text: &str,
        mut scores: Vec<(Vec<u8>, Scores)>,
        events: &mut Events,
    ) -> Result<(), Error> {
        let ids = self.encode(run, text.as_bytes());
        // Some engines spell out special tokens.
        if let (&[id], Some(tokenizer)) = (&ids[..], self.model.tokenizer())
            && tokenizer.is_special(id)
        {
            return self.token(run, Token::of_id(id, scores.pop().map(|(_, scores)| scores)), events);
        }
        // Engines spell a part of a character as U+FFFD.
        if ids.len() == scores.len() {
            scores.iter_mut().zip(&ids).for_each(|((bytes, _), id)| *bytes = self.spell(*id));
        }
        let at_least = scores.len().max(1);
        let tokens = self.count(run, at_least, if at_least > 1 { at_least } else { ids.len().max(1) });
        self.record(run, &ids, text);
        let mut offset = self.decoded;
        for (bytes, scores) in scores.into_iter().filter(|_| run.job.generation.logprobs.is_some()) {
            let length = bytes.utf8_chunks().map(|chunk| chunk.valid().chars().count()).sum::<usize>();
            self.logprobs.push_back(self.entry(run, bytes, offset, Some(scores)));
            offset += length;
        }
        // Text that an engine held back may come after its logprobs, but the first cannot come without.
        if run.job.generation.logprobs.is_some() && run.at_least == 1 && self.logprobs.is_empty() {
            return Err(no_logprobs());
        }
        self.write(run, text, tokens, events);
        Ok(())
    }

    /// Counts `likely` tokens, as far as the limit allows, and returns how many that was.
    fn count(&mut self, run: &mut Run, at_least: usize, likely: usize) -> usize {
        let tokens = likely.min(run.job.room - (self.generated() - run.before));
        run.at_least = run.at_least.saturating_add(at_least);
        self.usage.output_tokens += tokens;
        tokens
    }

    fn encode(&self, run: &Run, piece: &[u8]) -> Vec<u32> {
        let tokenizer = self.model.tokenizer().filter(|_| run.job.exact);
        tokenizer.map(|tokenizer| tokenizer.encode_piece(piece)).unwrap_or_default()
    }

    fn record(&mut self, run: &Run, ids: &[u32], text: &str) {
        match &mut self.transcript {
            Some(transcript) if run.job.exact => transcript.push(ids, text, self.characters.is_whole()),
            unknown => *unknown = None,
        }
    }

    fn write(&mut self, run: &Run, text: &str, tokens: usize, events: &mut Events) {
        self.decoded += text.chars().count();
        let armed = self.generated() - run.before > run.job.generation.min_tokens;
        let (text, stopped) = self.stops.push(text, armed);
        events.push_back(self.send(text, tokens, false));
        if stopped {
            self.logprobs.clear();
            self.stage = Stage::Stopped;
            if run.job.exact {
                self.finish(run, FinishReason::Stop, false, events);
            }
        }
    }

    /// `by_engine` says that the engine's count of the output is of just what was taken from it.
    pub(crate) fn finish(&mut self, run: &Run, reason: FinishReason, by_engine: bool, events: &mut Events) {
        let reason = if self.is_stopped() { FinishReason::Stop } else { reason };
        let (counts, usage) = (run.counts, &mut self.usage);
        let total = counts.output.filter(|_| by_engine).map(|output| run.before + output.min(run.job.room));
        // A correction of estimates goes out as `Counted`, which no budget withholds: those tokens are spent.
        let unseen =
            total.filter(|_| run.job.exact).map_or(0, |total| total.saturating_sub(usage.output_tokens));
        usage.output_tokens = total.unwrap_or(usage.output_tokens);
        if self.counts_prompt && run.before == 0 {
            usage.prompt_tokens = counts.prompt.filter(|_| !run.job.exact).unwrap_or(usage.prompt_tokens);
            usage.cached_tokens = counts.cached.unwrap_or(usage.cached_tokens).min(usage.prompt_tokens);
        }
        // All that was held back for a stop string that never came.
        let rest = self.stops.flush();
        events.push_back(self.send(rest, unseen, true));
        events.push_back(Event::Finished { choice: self.index, reason });
        self.stage = Stage::Finished;
    }

    fn send(&mut self, text: String, tokens: usize, all_logprobs: bool) -> Event {
        self.sent += text.chars().count();
        let due = self.logprobs.partition_point(|entry| all_logprobs || entry.offset < self.sent);
        Event::Text { choice: self.index, text, tokens, logprobs: self.logprobs.drain(..due).collect() }
    }

    fn spell(&self, id: u32) -> Vec<u8> {
        self.model.tokenizer().map(|tokenizer| tokenizer.bytes(id)).unwrap_or_default()
    }

    fn entry(&self, run: &Run, bytes: Vec<u8>, offset: usize, scores: Option<Scores>) -> TokenLogprobs {
        let logprob = scores.as_ref().map(|scores| scores.logprob.max(IMPOSSIBLE));
        let top = scores
            .into_iter()
            .flat_map(|scores| scores.top)
            .take(run.job.generation.logprobs.unwrap_or(0).into());
        let top = top.map(|Alternative { id, bytes, logprob }| Logprob {
            bytes: id.filter(|_| self.model.files.is_some()).map_or(bytes, |id| self.spell(id)),
            logprob: logprob.max(IMPOSSIBLE),
        });
        TokenLogprobs { bytes, offset, logprob, top: top.collect() }
    }
}

fn no_logprobs() -> Error {
    Error::unsupported("logprobs", "this model's engine gave none")
}
