//! Holds a reply while it is generated, so that it can outlive the engine that began it. A first attempt, a
//! retry and a continuation are the same call, on a state that has more or less output in it.

mod future_set;
mod job_step;
mod prepare;
mod resume;

use std::collections::VecDeque;
use std::sync::Arc;

use futures::{FutureExt, StreamExt, stream};
use roundhouse_api::{
    Backend, Capabilities, Error, ErrorKind, Event, FinishReason, JobId, Output, Request, RequestKind, Usage,
};
use serde_json::{Map, Value};

pub use self::prepare::PreparedRequest;
use crate::Model;
use crate::postprocess::choice::{ActiveJob, Choice};
use crate::postprocess::job::Job;
use crate::preprocess::constraints::OutputConstraints;
use crate::preprocess::pooling::{self, PoolingInputs};
use crate::preprocess::prompts::{PromptForms, SMALL_PROMPT_BYTES, TINY_PROMPT_BYTES, off_thread};
use crate::response::future_set::FutureSet;
use crate::response::job_step::{NextStep, Step};

/// A request's prepared prompts and all that has been generated for it, over any number of attempts.
pub struct ResponseState {
    pub(crate) model: Arc<Model>,
    pub(crate) request: Arc<Request>,
    pub(crate) prompts: Vec<PromptForms>,
    pub(crate) choices: Vec<Choice>,
    pub(crate) constraints: Arc<OutputConstraints>,
    /// The texts of an embedding or rerank request, which has no prompts or choices.
    pub(crate) pooling_inputs: Option<PoolingInputs>,
    /// Shared by all jobs.
    pub(crate) stops: Arc<[String]>,
    pub(crate) logit_bias: Arc<[(u32, f64)]>,
    pub(crate) forwarded: Arc<Map<String, Value>>,
    ready: VecDeque<Event>,
    /// What the events so far add up to.
    reported: Usage,
    /// An error to return once the events that are ready have been read.
    pending_error: Option<Error>,
    jobs_sent: u32,
}

/// A prepared request that is running on one backend. Dropping it cancels the jobs.
pub struct Attempt {
    backend: Arc<dyn Backend>,
    waiting: VecDeque<Job>,
    running: FutureSet<NextStep>,
    /// For each choice, whether the engine has produced anything for it.
    has_begun: Vec<bool>,
    progress: AttemptProgress,
}

/// How many of an attempt's choices are at each stage.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct AttemptProgress {
    /// Not yet sent to the engine. [`ResponseState::open`] sends them.
    pub waiting: usize,
    /// Sent, and not finished.
    pub open: usize,
    /// Those of the open ones for which the engine has produced something.
    pub streaming: usize,
    /// All for which it has, the finished ones too.
    pub begun: usize,
}

impl Attempt {
    pub fn progress(&self) -> AttemptProgress {
        AttemptProgress { waiting: self.waiting.len(), ..self.progress }
    }
}

impl ResponseState {
    /// Reads the request's prompts for engines with these capabilities.
    pub async fn new(
        model: Arc<Model>,
        request: Arc<Request>,
        all_capabilities: &[Arc<Capabilities>],
    ) -> Result<Self, Error> {
        let stops: Arc<[String]> = request.stop.as_slice().into();
        let generates = request.kind == RequestKind::Generate;
        let choice = |index| {
            Choice::new(model.clone(), stops.clone(), index, index % request.n == 0, request.token_events)
        };
        let choices =
            (0..if generates { request.prompts.len() * request.n } else { 0 }).map(choice).collect();
        let in_place_bytes = match &model.files {
            _ if OutputConstraints::are_heavy(&request) => 0,
            Some(_) => TINY_PROMPT_BYTES,
            None => SMALL_PROMPT_BYTES,
        };
        let reader = model.clone();
        let asked = request.clone();
        let all_capabilities = all_capabilities.to_vec();
        let read = move || match generates {
            true => Ok((OutputConstraints::new(&asked)?, reader.read(&asked, &all_capabilities), None)),
            false => {
                Ok((Arc::default(), vec![], Some(PoolingInputs::read(&reader, &asked, &all_capabilities))))
            }
        };
        let (constraints, prompts, pooling_inputs) = off_thread(&request, in_place_bytes, read).await?;
        Ok(Self {
            choices,
            prompts,
            pooling_inputs,
            constraints,
            pending_error: None,
            jobs_sent: 0,
            logit_bias: request.logit_bias.as_slice().into(),
            forwarded: request.forwarded.clone().into(),
            ready: VecDeque::new(),
            reported: Usage::default(),
            stops,
            model,
            request,
        })
    }

    /// The choices that an engine still has to work on.
    pub fn unfinished(&self) -> usize {
        self.choices.iter().filter(|choice| !choice.is_finished()).count()
            + self.pooling_inputs.iter().count()
    }

    /// The output tokens that the events so far add up to.
    pub fn reported_output(&self) -> usize {
        self.reported.output_tokens
    }

    /// Starts an attempt with `concurrency` of its jobs, and returns once the backend has accepted the first.
    /// `affordable` is the most output tokens that all choices together should have.
    pub async fn start(
        &mut self,
        prepared: &PreparedRequest,
        backend: Arc<dyn Backend>,
        concurrency: usize,
        affordable: Option<usize>,
    ) -> Result<Attempt, Error> {
        let mut progress = AttemptProgress::default();
        if let Some(encoding) = &prepared.encoding {
            progress = AttemptProgress { open: 1, begun: 1, ..progress };
            let events = pooling::encode(&*backend, encoding, prepared.prompt_tokens).await?;
            self.ready.extend(events);
        }
        let mut waiting = VecDeque::from(prepared.jobs.clone());
        if let Some(tokens) = affordable {
            // Each choice may use all of it, since the others may stop early. The budget ends them if they do not.
            waiting.iter_mut().for_each(|job| job.limit_if_estimated(tokens.max(1)));
        }
        progress.open += concurrency.min(waiting.len());
        let has_begun = vec![false; self.choices.len()];
        let mut attempt = Attempt { backend, waiting, running: FutureSet::new(), has_begun, progress };
        for _ in 0..concurrency {
            self.open_next(&mut attempt);
        }
        // An engine with few slots accepts later choices only as earlier ones end. So this waits for
        // the first, and takes the answers that are in by then.
        let mut answers = Vec::from_iter(attempt.running.next().await);
        while let Some(Some(answer)) = tokio::task::unconstrained(attempt.running.next()).now_or_never() {
            answers.push(answer);
        }
        answers.into_iter().try_for_each(|(active, step)| self.apply_step(&mut attempt, active, step))?;
        Ok(attempt)
    }

    /// Sends up to `count` of the waiting choices to the engine. Their prompts count as used from now on.
    pub fn open(&mut self, attempt: &mut Attempt, count: usize) {
        for _ in 0..count {
            let Some(job) = attempt.waiting.front() else { return };
            let choice = &mut self.choices[job.choice];
            if !choice.is_open() {
                choice.count_prompt(job, 0, &mut self.ready);
            }
            attempt.progress.open += 1;
            self.open_next(attempt);
        }
    }

    /// The last event is `Done`. After an error, another backend may [`ResponseState::start`] on the rest.
    /// While choices wait and none is open, this does not return. Nothing is lost if the future is dropped.
    pub async fn next(&mut self, attempt: &mut Attempt) -> Result<Event, Error> {
        loop {
            // Counts change only when a choice finishes. They go first, since its client may then leave.
            if matches!(self.ready.front(), Some(Event::Finished { .. })) && self.usage() != self.reported {
                self.ready.push_front(Event::Counted(self.usage()));
            }
            if let Some(event) = self.ready.pop_front() {
                self.reported.count(&event);
                return Ok(event);
            }
            if let Some(error) = self.pending_error.take() {
                return Err(error);
            }
            let Some((active, step)) = attempt.running.next().await else {
                return if attempt.waiting.is_empty() {
                    Ok(Event::Done)
                } else {
                    std::future::pending().await
                };
            };
            match self.apply_step(attempt, active, step) {
                // Its tokens were spent all the same.
                Err(error) if error.kind == ErrorKind::InvalidOutput => {
                    self.ready.push_back(Event::Counted(self.usage()));
                    self.pending_error = Some(error);
                }
                outcome => outcome?,
            }
        }
    }

    fn usage(&self) -> Usage {
        self.choices.iter().map(Choice::usage).fold(Usage::default(), |sum, one| Usage {
            prompt_tokens: sum.prompt_tokens + one.prompt_tokens,
            cached_tokens: sum.cached_tokens + one.cached_tokens,
            output_tokens: sum.output_tokens + one.output_tokens,
            reasoning_tokens: sum.reasoning_tokens + one.reasoning_tokens,
        })
    }

    fn open_next(&mut self, attempt: &mut Attempt) {
        let Some(mut job) = attempt.waiting.pop_front() else { return };
        job.generation.id = JobId::of(&self.request.id, self.jobs_sent);
        self.jobs_sent += 1;
        let active = Box::new(self.choices[job.choice].begin(job));
        let backend = attempt.backend.clone();
        attempt.running.push(NextStep::Opening(Box::pin(async move {
            let job = &active.job;
            let outputs = if job.room > 0 || job.generation.prompt_logprobs {
                backend.generate(job.generation.clone()).await
            } else {
                let nothing = [
                    Output::Prefilled { cached_tokens: 0, scores: vec![] },
                    Output::Finished(FinishReason::Length),
                ];
                Ok(stream::iter(nothing.map(Ok)).boxed())
            };
            (active, Step::Opened(outputs))
        })));
    }

    /// Applies one step of a job to its choice, and then polls that job again or starts the choice's next.
    fn apply_step(
        &mut self,
        attempt: &mut Attempt,
        mut active: Box<ActiveJob>,
        step: Step,
    ) -> Result<(), Error> {
        let index = active.job.choice;
        if let Step::Read(Some(Ok(output)), _) = &step
            && !matches!(output, Output::Prefilled { .. } | Output::Progress | Output::Counted(_))
            && !attempt.has_begun[index]
        {
            attempt.has_begun[index] = true;
            attempt.progress.begun += 1;
            attempt.progress.streaming += 1;
        }
        if let Step::Read(Some(Ok(Output::Interrupted(error))), _) = &step {
            if self.choices[index].generated() <= active.before {
                return Err(error.clone().unwrap_or_else(Error::closed_early));
            }
            if let Ok(rest) = self.next_job(&active.job) {
                attempt.waiting.push_front(rest);
                self.open_next(attempt);
                return Ok(());
            }
        }
        let choice = &mut self.choices[index];
        let echo = self.prompts[index / self.request.n].echo.as_ref();
        let outputs = match step {
            Step::Opened(outputs) => outputs?,
            Step::Read(Some(Ok(output)), outputs) => {
                choice.advance(&mut active, output, echo, &mut self.ready)?;
                outputs
            }
            // Only its counts were still to come.
            Step::Read(_, outputs) if choice.is_stopped() => {
                choice.finish(&active, FinishReason::Stop, false, &mut self.ready)?;
                outputs
            }
            Step::Read(Some(Err(error)), _) => return Err(error),
            Step::Read(None, _) => return Err(Error::closed_early()),
        };
        if choice.is_finished() || choice.is_between_segments() {
            // The engine stops now, however slowly the rest is read.
            drop(outputs);
            if choice.is_between_segments() {
                match self.next_job(&active.job) {
                    Ok(job) => {
                        attempt.waiting.push_front(job);
                        self.open_next(attempt);
                        return Ok(());
                    }
                    Err(error) if error.kind == ErrorKind::ContextLength => {
                        self.choices[index].end(FinishReason::Length, &mut self.ready)
                    }
                    Err(error) => return Err(error),
                }
            }
            attempt.progress.open -= 1;
            attempt.progress.streaming -= usize::from(attempt.has_begun[index]);
        } else {
            attempt.running.push(NextStep::Reading(Some((active, outputs))));
        }
        Ok(())
    }
}
