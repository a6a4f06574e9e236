//! One choice of a reply: engines' outputs in, events out. It outlives an engine that fails.

mod scores;
mod tokens;

use std::collections::VecDeque;
use std::sync::Arc;

use roundhouse_api::{
    Counts, Error, ErrorKind, Event, FinishReason, Generation, Level, Output, TokenLogprobs, Usage,
};

use crate::Model;
use crate::course::{Back, Course, Said, Turn};
use crate::plan::Job;
use crate::reading::Echo;
use crate::stops::{Characters, Stops};
use crate::transcript::Transcript;

pub(crate) struct Choice {
    pub(crate) index: usize,
    model: Arc<Model>,
    /// A prompt is counted once, by the first of its choices.
    counts_prompt: bool,
    itemises: bool,
    stage: Stage,
    usage: Usage,
    /// `None` once it is not known.
    transcript: Option<Transcript>,
    characters: Characters,
    stops: Stops,
    course: Course,
    /// The tokens that were generated before this leg.
    before_leg: usize,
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
    /// It needs a job for its next leg.
    Turning,
    /// At this stop string. The engine may be about to tell its counts.
    Stopped(usize),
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
    pub(crate) fn new(
        model: Arc<Model>,
        stops: Arc<[String]>,
        index: usize,
        counts_prompt: bool,
        itemises: bool,
    ) -> Self {
        Self {
            index,
            model,
            counts_prompt,
            itemises,
            stage: Stage::Waiting,
            usage: Usage::default(),
            transcript: Some(Transcript::default()),
            characters: Characters::default(),
            stops: Stops::new(stops),
            course: Course::plain(Arc::default()),
            before_leg: 0,
            decoded: 0,
            sent: 0,
            logprobs: VecDeque::new(),
        }
    }

    pub(crate) fn is_open(&self) -> bool {
        self.stage != Stage::Waiting
    }

    pub(crate) fn is_turning(&self) -> bool {
        self.stage == Stage::Turning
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

    /// Whether an engine has begun this leg, and so may have a state that another lacks.
    pub(crate) fn is_within_a_leg(&self) -> bool {
        self.generated() > self.before_leg
    }

    pub(crate) fn usage(&self) -> Usage {
        self.usage
    }

    pub(crate) fn transcript(&self) -> Option<&Transcript> {
        self.transcript.as_ref()
    }

    pub(crate) fn course(&self) -> &Course {
        &self.course
    }

    /// Whether an engine can go on from the middle of a character.
    pub(crate) fn keeps_partial_characters(job: &Generation) -> bool {
        job.offer.every_id && job.input.level() == Level::Tokens
    }

    pub(crate) fn begin(&mut self, mut job: Job) -> Run {
        if let Some(opening) = job.opening.take() {
            (self.course, self.transcript) = (opening.0, Some(opening.1));
        }
        if let (Some(transcript), Some(tokenizer)) = (&mut self.transcript, self.model.tokenizer())
            && !Self::keeps_partial_characters(&job.generation)
        {
            self.usage.output_tokens =
                self.usage.output_tokens.saturating_sub(transcript.drop_partial(tokenizer));
            self.characters = Characters::default();
        }
        if self.is_turning() {
            self.stage = Stage::Open;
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
                    self.usage = Usage { prompt_tokens, cached_tokens, ..Usage::default() };
                    events.push_back(Event::Prefilled { prompt_tokens, cached_tokens });
                }
                events.extend(echo);
            }
            Output::Prefilled { .. } | Output::Progress => {}
            Output::Counted(counts) => run.counts = counts,
            Output::Finished(reason) => self.finish(run, reason, true, events)?,
            Output::Interrupted(Some(error)) if !self.is_stopped() => return Err(error),
            Output::Interrupted(_) => self.finish(run, FinishReason::Length, false, events)?,
            _ if self.is_stopped() => self.finish(run, FinishReason::Stop, false, events)?,
            Output::Token(token) => self.token(run, token, events).inspect_err(|_| self.transcript = None)?,
            // An engine may send a call's name and its arguments apart, for one token.
            Output::Call(piece) => {
                let (tokens, mut said) = (self.count(run, 0, 1), Vec::new());
                let rest = self.stops.flush();
                self.send(rest, tokens, true, events)?;
                self.transcript = None;
                self.course.relay(piece, &mut said)?;
                self.tell(said, events);
            }
            _ if run.at_least >= run.job.room => self.finish(run, FinishReason::Length, false, events)?,
            Output::Text { text, scores } => {
                self.text(run, &text, scores, events).inspect_err(|_| self.transcript = None)?
            }
            Output::Reasoning(text) => {
                self.transcript = None;
                let tokens = self.count(run, 1, 1);
                events.push_back(self.counted(String::new(), tokens, false));
                self.usage.reasoning_tokens += tokens;
                events.push_back(Event::Reasoning { choice: self.index, text, tokens });
            }
        }
        Ok(())
    }

    /// Counts `likely` tokens, as far as the limit allows, and returns how many that was.
    fn count(&mut self, run: &mut Run, at_least: usize, likely: usize) -> usize {
        let tokens = likely.min(run.job.room - (self.generated() - run.before));
        run.at_least = run.at_least.saturating_add(at_least);
        self.usage.output_tokens += tokens;
        tokens
    }

    fn write(&mut self, run: &Run, text: &str, tokens: usize, events: &mut Events) -> Result<(), Error> {
        self.decoded += text.chars().count();
        let armed = self.generated() - run.before > run.job.generation.min_tokens;
        let (text, stop) =
            if self.course.heeds_stops() { self.stops.push(text, armed) } else { (text.into(), None) };
        match (self.send(text, tokens, false, events)?, stop) {
            (Some(turn), stop) => {
                // What a stop string has cut off is not known to the course.
                let cut = stop.map(|_| Turn::End(FinishReason::Length));
                self.settle(run, false);
                self.turn(cut.unwrap_or(turn), events)
            }
            (None, Some(which)) => {
                self.logprobs.clear();
                self.stage = Stage::Stopped(which);
                if run.job.exact { self.finish(run, FinishReason::Stop, false, events) } else { Ok(()) }
            }
            (None, None) => Ok(()),
        }
    }

    /// Ends a leg. `by_engine` says that the engine's count of the output is of just what was taken from it.
    pub(crate) fn finish(
        &mut self,
        run: &Run,
        reason: FinishReason,
        by_engine: bool,
        events: &mut Events,
    ) -> Result<(), Error> {
        let reason =
            if let Stage::Stopped(which) = self.stage { FinishReason::StopString(which) } else { reason };
        let unseen = self.settle(run, by_engine);
        // All that was held back for a stop string that never came.
        let (rest, mut said) = (self.stops.flush(), Vec::new());
        let turn = self.send(rest, unseen, true, events)?;
        let turn = turn.map_or_else(|| self.course.end(reason, &mut said), Ok);
        self.tell(said, events);
        self.turn(turn?, events)
    }

    /// Takes in the engine's counts, and returns the tokens that no output has shown.
    fn settle(&mut self, run: &Run, by_engine: bool) -> usize {
        let (counts, usage) = (run.counts, &mut self.usage);
        let total = counts.output.filter(|_| by_engine).map(|output| run.before + output.min(run.job.room));
        // A correction of estimates goes out as `Counted`, which no budget withholds: those tokens are spent.
        let unseen =
            total.filter(|_| run.job.exact).map_or(0, |total| total.saturating_sub(usage.output_tokens));
        usage.output_tokens = total.unwrap_or(usage.output_tokens);
        usage.reasoning_tokens = counts.reasoning.unwrap_or(usage.reasoning_tokens).min(usage.output_tokens);
        if self.counts_prompt && run.before == 0 {
            usage.prompt_tokens = counts.prompt.filter(|_| !run.job.exact).unwrap_or(usage.prompt_tokens);
            usage.cached_tokens = counts.cached.unwrap_or(usage.cached_tokens).min(usage.prompt_tokens);
        }
        unseen
    }

    fn turn(&mut self, turn: Turn, events: &mut Events) -> Result<(), Error> {
        let (back, words) = match turn {
            Turn::Steer(back, words) => (back, words),
            Turn::End(reason) => {
                self.end(reason, events);
                return Ok(());
            }
        };
        let unread = self.stops.flush().len() + std::mem::take(&mut self.characters).held();
        let (Some(transcript), Some(tokenizer)) = (&mut self.transcript, self.model.tokenizer()) else {
            return Err(Error::new(ErrorKind::Internal, "the reply's tokens are not known"));
        };
        let text_of = |id| tokens::shown(tokenizer, &self.course, id).unwrap_or_default();
        match back {
            Back::Bytes(bytes) => transcript.take_back(bytes + unread, tokenizer, text_of),
            Back::Leg => transcript.take_back_leg(),
        }
        transcript.steer(&tokenizer.encode_rendered(&words)?);
        (self.stage, self.before_leg, self.sent) = (Stage::Turning, self.generated(), self.decoded);
        Ok(())
    }

    pub(crate) fn end(&mut self, reason: FinishReason, events: &mut Events) {
        events.push_back(Event::Finished { choice: self.index, reason });
        self.stage = Stage::Finished;
    }

    /// `tokens` go first, so that a budget can withhold all that they say.
    fn send(
        &mut self,
        text: String,
        tokens: usize,
        all_logprobs: bool,
        events: &mut Events,
    ) -> Result<Option<Turn>, Error> {
        self.sent += text.chars().count();
        let (was_thinking, mut said) = (self.course.is_thinking(), Vec::new());
        let turn = self.course.read(text, &mut said);
        let content = match &mut said[..] {
            [Said::Content(text)] => std::mem::take(text),
            _ => String::new(),
        };
        events.push_back(self.counted(content, tokens, all_logprobs));
        if tokens > 0 && (was_thinking || self.course.is_thinking()) {
            self.usage.reasoning_tokens += tokens;
            events.push_back(Event::Reasoning { choice: self.index, text: String::new(), tokens });
        }
        self.tell(said, events);
        turn
    }

    fn counted(&mut self, text: String, tokens: usize, all_logprobs: bool) -> Event {
        let due = self.logprobs.partition_point(|entry| all_logprobs || entry.offset < self.sent);
        Event::Text { choice: self.index, text, tokens, logprobs: self.logprobs.drain(..due).collect() }
    }

    fn tell(&self, said: Vec<Said>, events: &mut Events) {
        let choice = self.index;
        events.extend(said.into_iter().filter_map(|said| match said {
            Said::Content(text) if text.is_empty() => None,
            Said::Content(text) => Some(Event::Text { choice, text, tokens: 0, logprobs: vec![] }),
            Said::Reasoning(text) => Some(Event::Reasoning { choice, text, tokens: 0 }),
            Said::Call { id, name } => Some(Event::Call { choice, id, name }),
            Said::Arguments(text) => Some(Event::Arguments { choice, text }),
        }));
    }
}
