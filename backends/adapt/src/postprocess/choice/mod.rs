//! Turns engines' outputs into the events of one choice. The state is kept here and not in a job, so that
//! another engine can continue the choice when one fails.

mod scores;
mod tokens;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use roundhouse_api::{
    Counts, Error, ErrorKind, Event, FinishReason, Generation, Level, Output, TokenLogprobs, Usage,
};

use crate::Model;
use crate::postprocess::job::Job;
use crate::postprocess::output_state::{Delta, OutputState, Rewind, Transition};
use crate::postprocess::stops::StopMatcher;
use crate::postprocess::transcript::Transcript;
use crate::preprocess::detokenize::{Detokenized, Utf8Decoder};

/// One of the `n` completions of a prompt, and all that has been generated for it so far.
pub(crate) struct Choice {
    pub(crate) index: usize,
    model: Arc<Model>,
    /// A prompt is counted once, by the first of its choices.
    counts_prompt: bool,
    token_events: bool,
    stage: Stage,
    usage: Usage,
    /// The output as token ids. `None` once an engine has produced something that cannot be told as ids.
    transcript: Option<Transcript>,
    utf8: Utf8Decoder,
    stops: StopMatcher,
    output_state: OutputState,
    /// The tokens that were generated before this segment.
    tokens_before_segment: usize,
    /// The number of characters decoded so far.
    decoded: usize,
    /// The number of those that have been passed on. The rest may be the start of a stop string.
    sent: usize,
    /// Each waits for its token's text, so that it cannot give away a stop string.
    logprobs: VecDeque<TokenLogprobs>,
}

/// How far a choice has come.
#[derive(Clone, Copy, PartialEq)]
enum Stage {
    /// No engine has read its prompt yet.
    Waiting,
    Open,
    /// It needs a job for its next segment.
    BetweenSegments,
    /// The stop string with this index was found. The engine may still be about to report its counts.
    Stopped(usize),
    Finished,
}

/// A job that is running on an engine, and what it has produced.
pub(crate) struct ActiveJob {
    pub(crate) job: Job,
    /// The number of tokens that the choice had before this job.
    pub(crate) before: usize,
    /// A lower bound on the tokens that this job has produced. Some engines do not report each token.
    at_least: usize,
    counts: Counts,
}

type Events = VecDeque<Event>;

impl Choice {
    pub(crate) fn new(
        model: Arc<Model>,
        stops: Arc<[String]>,
        index: usize,
        counts_prompt: bool,
        token_events: bool,
    ) -> Self {
        Self {
            index,
            model,
            counts_prompt,
            token_events,
            stage: Stage::Waiting,
            usage: Usage::default(),
            transcript: Some(Transcript::default()),
            utf8: Utf8Decoder::default(),
            stops: StopMatcher::new(stops),
            output_state: OutputState::plain(Arc::default()),
            tokens_before_segment: 0,
            decoded: 0,
            sent: 0,
            logprobs: VecDeque::new(),
        }
    }

    pub(crate) fn is_open(&self) -> bool {
        self.stage != Stage::Waiting
    }

    pub(crate) fn is_between_segments(&self) -> bool {
        self.stage == Stage::BetweenSegments
    }

    pub(crate) fn is_stopped(&self) -> bool {
        matches!(self.stage, Stage::Stopped(_))
    }

    pub(crate) fn is_finished(&self) -> bool {
        self.stage == Stage::Finished
    }

    pub(crate) fn generated(&self) -> usize {
        self.usage.output_tokens
    }

    /// Whether an engine has begun this segment, and so may have a state that another lacks.
    pub(crate) fn is_within_a_segment(&self) -> bool {
        self.generated() > self.tokens_before_segment
    }

    pub(crate) fn usage(&self) -> Usage {
        self.usage
    }

    pub(crate) fn transcript(&self) -> Option<&Transcript> {
        self.transcript.as_ref()
    }

    pub(crate) fn output_state(&self) -> &OutputState {
        &self.output_state
    }

    /// Whether an engine can go on from the middle of a character.
    pub(crate) fn keeps_partial_characters(job: &Generation) -> bool {
        job.capabilities.reports_every_id && job.input.level() == Level::Tokens
    }

    /// Readies the choice for `job`, which may continue what another engine began.
    pub(crate) fn begin(&mut self, mut job: Job) -> ActiveJob {
        if let Some(opening) = job.opening.take() {
            let (output_state, transcript) = *opening;
            self.stops.skip_reasoning(if output_state.heeds_stops() { output_state.parser() } else { None });
            self.output_state = output_state;
            self.transcript = Some(transcript);
        }
        if let (Some(transcript), Some(tokenizer)) = (&mut self.transcript, self.model.tokenizer())
            && !Self::keeps_partial_characters(&job.generation)
        {
            self.usage.output_tokens =
                self.usage.output_tokens.saturating_sub(transcript.drop_partial(tokenizer));
            self.utf8 = Utf8Decoder::default();
        }
        if self.is_between_segments() {
            self.stage = Stage::Open;
        }
        ActiveJob { job, before: self.generated(), at_least: 0, counts: Counts::default() }
    }

    /// Takes one output of the engine, and appends the events that follow from it.
    pub(crate) fn advance(
        &mut self,
        active: &mut ActiveJob,
        output: Output,
        echo: Option<&Detokenized>,
        events: &mut Events,
    ) -> Result<(), Error> {
        match output {
            Output::Prefilled { cached_tokens, scores } if !self.is_open() => {
                let echo = echo.map(|echo| self.echo(active, echo, scores)).transpose()?;
                self.stage = Stage::Open;
                self.count_prompt(&active.job, cached_tokens, events);
                events.extend(echo);
            }
            Output::Prefilled { .. } | Output::Progress => {}
            Output::Counted(counts) => active.counts = counts,
            Output::Finished(reason) => self.finish(active, reason, true, events)?,
            Output::Interrupted(Some(error)) if !self.is_stopped() => return Err(error),
            Output::Interrupted(_) => self.finish(active, FinishReason::Length, false, events)?,
            _ if self.is_stopped() => self.finish(active, FinishReason::Stop, false, events)?,
            Output::Token(token) => {
                self.token(active, token, events).inspect_err(|_| self.transcript = None)?
            }
            // An engine may send a call's name and its arguments apart, for one token.
            Output::Call(mut piece) => {
                let likely = self.estimate(active, &format!("{} {}", piece.name, piece.arguments));
                let tokens = self.count(active, 0, likely);
                let mut deltas = Vec::new();
                let rest = self.stops.flush();
                self.send(rest, tokens, true, events)?;
                self.transcript = None;
                let signed = piece.signature.take();
                let first = events.len();
                self.output_state.relay(piece, &mut deltas)?;
                self.push_deltas(deltas, events);
                let opened = events.range_mut(first..).find(|event| matches!(event, Event::Call { .. }));
                if let Some(Event::Call { signature, .. }) = opened {
                    *signature = signed;
                }
            }
            _ if active.at_least >= active.job.room => {
                self.finish(active, FinishReason::Length, false, events)?
            }
            Output::Text { text, scores } => {
                self.text(active, &text, scores, events).inspect_err(|_| self.transcript = None)?
            }
            Output::Reasoning(text) => {
                self.transcript = None;
                self.stops.note_reasoning();
                self.output_state.note_reasoning();
                let likely = self.estimate(active, &text);
                let tokens = self.count(active, 1, likely);
                events.push_back(self.counted(String::new(), tokens, false));
                self.usage.reasoning_tokens += tokens;
                events.push_back(Event::Reasoning { choice: self.index, text, tokens });
            }
        }
        Ok(())
    }

    /// The tokens that a chunk of output probably has.
    fn estimate(&self, active: &mut ActiveJob, chunk: &str) -> usize {
        let Some(estimate) = &mut active.job.estimate else { return 1 };
        estimate.output.add_chunk(chunk);
        let so_far = self.generated() - active.before;
        estimate.output_ratios.estimate(&estimate.output).saturating_sub(so_far).max(1)
    }

    /// Counts the prompt, unless this or another choice has.
    pub(crate) fn count_prompt(&mut self, job: &Job, cached_tokens: usize, events: &mut Events) {
        if !self.counts_prompt {
            return;
        }
        let prompt_tokens = job.prompt_tokens;
        let cached_tokens = cached_tokens.min(prompt_tokens);
        if self.usage.prompt_tokens == 0 {
            events.push_back(Event::Prefilled { prompt_tokens, cached_tokens });
        }
        self.usage = Usage { prompt_tokens, cached_tokens, ..Usage::default() };
    }

    /// Counts `likely` tokens, as far as the limit allows, and returns how many that was.
    fn count(&mut self, active: &mut ActiveJob, at_least: usize, likely: usize) -> usize {
        let tokens = likely.min(active.job.room - (self.generated() - active.before));
        active.at_least = active.at_least.saturating_add(at_least);
        self.usage.output_tokens += tokens;
        tokens
    }

    /// Whether `min_tokens` lets a stop string end the choice.
    fn is_armed(&self, active: &ActiveJob) -> bool {
        self.generated().saturating_sub(active.before) > active.job.generation.min_tokens
    }

    /// Passes newly decoded text through the stop matcher, and sends what is safe to send.
    fn write(
        &mut self,
        active: &ActiveJob,
        text: &str,
        tokens: usize,
        events: &mut Events,
    ) -> Result<(), Error> {
        self.decoded += text.chars().count();
        let armed = self.is_armed(active);
        let (text, stop) =
            if self.output_state.heeds_stops() { self.stops.push(text, armed) } else { (text.into(), None) };
        match (self.send(text, tokens, false, events)?, stop) {
            (Some(transition), stop) => {
                // What a stop string has cut off is not known to the output state.
                let cut = stop.map(|_| Transition::End(FinishReason::Length));
                self.apply_counts(active, false);
                self.transition(cut.unwrap_or(transition), events)
            }
            (None, Some(which)) => {
                self.logprobs.clear();
                self.stage = Stage::Stopped(which);
                if active.job.exact { self.finish(active, FinishReason::Stop, false, events) } else { Ok(()) }
            }
            (None, None) => Ok(()),
        }
    }

    /// Ends a segment. `by_engine` is true if the engine ended it, so that the engine's count of output
    /// tokens is exactly what was read from it.
    pub(crate) fn finish(
        &mut self,
        active: &ActiveJob,
        reason: FinishReason,
        by_engine: bool,
        events: &mut Events,
    ) -> Result<(), Error> {
        // All that was held back for a stop string that never came.
        let (rest, stop) = self.stops.finish(self.is_armed(active));
        let reason = match (self.stage, stop) {
            (Stage::Stopped(which), _) | (_, Some(which)) => FinishReason::StopString(which),
            _ => reason,
        };
        let unseen = self.apply_counts(active, by_engine);
        let mut deltas = Vec::new();
        let transition = match self.send(rest, unseen, true, events)? {
            Some(transition) => Ok(transition),
            None => self.output_state.end(reason, &mut deltas),
        };
        self.push_deltas(deltas, events);
        self.transition(transition?, events)
    }

    /// Takes in the engine's counts, and returns the tokens that no output has shown.
    fn apply_counts(&mut self, active: &ActiveJob, by_engine: bool) -> usize {
        let counts = active.counts;
        if let Some(estimate) = &active.job.estimate {
            let output = counts.output.filter(|_| by_engine);
            estimate.estimator.learn(
                &estimate.tenant,
                (&estimate.prompt, counts.prompt),
                (&estimate.output, output),
            );
        }
        let usage = &mut self.usage;
        let mut unseen = 0;
        if by_engine && let Some(output) = counts.output {
            let total = active.before + output.min(active.job.room);
            // A correction of estimates goes out as `Counted`, which no budget withholds: those tokens are spent.
            if active.job.exact {
                unseen = total.saturating_sub(usage.output_tokens);
            }
            usage.output_tokens = total;
        }
        usage.reasoning_tokens = counts.reasoning.unwrap_or(usage.reasoning_tokens).min(usage.output_tokens);
        if self.counts_prompt && active.before == 0 {
            if !active.job.exact
                && let Some(prompt_tokens) = counts.prompt
            {
                usage.prompt_tokens = prompt_tokens;
            }
            usage.cached_tokens = counts.cached.unwrap_or(usage.cached_tokens).min(usage.prompt_tokens);
        }
        unseen
    }

    /// Ends the choice, or rewinds the transcript and readies it for the next segment.
    fn transition(&mut self, transition: Transition, events: &mut Events) -> Result<(), Error> {
        let (rewind, prefix) = match transition {
            Transition::Steer(rewind, prefix) => (rewind, prefix),
            Transition::End(reason) => {
                self.end(reason, events);
                return Ok(());
            }
        };
        let unread = self.stops.flush().len() + std::mem::take(&mut self.utf8).held();
        let (Some(transcript), Some(tokenizer)) = (&mut self.transcript, self.model.tokenizer()) else {
            return Err(Error::new(ErrorKind::Internal, "the reply's tokens are not known"));
        };
        match rewind {
            Rewind::Bytes(bytes) => transcript.rewind(bytes + unread, tokenizer),
            Rewind::Segment => transcript.rewind_segment(),
        }
        transcript.steer(&tokenizer.encode_rendered(&prefix)?);
        self.stage = Stage::BetweenSegments;
        self.tokens_before_segment = self.generated();
        self.sent = self.decoded;
        Ok(())
    }

    pub(crate) fn end(&mut self, reason: FinishReason, events: &mut Events) {
        if self.usage.reasoning_tokens > 0 {
            self.model.has_reasoned.store(true, Ordering::Relaxed);
        }
        events.push_back(Event::Finished { choice: self.index, reason });
        self.stage = Stage::Finished;
    }

    /// Parses `text` into events. The event that counts `tokens` goes first, so that a budget can withhold
    /// all that those tokens say.
    fn send(
        &mut self,
        text: String,
        tokens: usize,
        all_logprobs: bool,
        events: &mut Events,
    ) -> Result<Option<Transition>, Error> {
        self.sent += text.chars().count();
        let was_thinking = self.output_state.is_thinking();
        let mut deltas = Vec::new();
        let transition = self.output_state.read(text, &mut deltas);
        let content = match &mut deltas[..] {
            [Delta::Content(text)] => std::mem::take(text),
            _ => String::new(),
        };
        events.push_back(self.counted(content, tokens, all_logprobs));
        if tokens > 0 && (was_thinking || self.output_state.is_thinking()) {
            self.usage.reasoning_tokens += tokens;
            events.push_back(Event::Reasoning { choice: self.index, text: String::new(), tokens });
        }
        self.push_deltas(deltas, events);
        transition
    }

    /// A text event, with the logprobs of the tokens whose text has now been sent.
    fn counted(&mut self, text: String, tokens: usize, all_logprobs: bool) -> Event {
        let due = self.logprobs.partition_point(|entry| all_logprobs || entry.offset < self.sent);
        Event::Text { choice: self.index, text, tokens, logprobs: self.logprobs.drain(..due).collect() }
    }

    fn push_deltas(&self, deltas: Vec<Delta>, events: &mut Events) {
        let choice = self.index;
        events.extend(deltas.into_iter().filter_map(|delta| match delta {
            Delta::Content(text) if text.is_empty() => None,
            Delta::Content(text) => Some(Event::Text { choice, text, tokens: 0, logprobs: vec![] }),
            Delta::Reasoning(text) => Some(Event::Reasoning { choice, text, tokens: 0 }),
            Delta::Call { id, name } => Some(Event::Call { choice, id, name, signature: None }),
            Delta::Arguments(text) => Some(Event::Arguments { choice, text }),
        }));
    }
}
