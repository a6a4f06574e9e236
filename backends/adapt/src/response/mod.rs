//! Holds a reply while it is generated, so that it can outlive the engine that began it. A first attempt, a
//! retry and a continuation are the same call, on a state that has more or less output in it.

mod future_set;
mod prepare;
mod resume;

use std::collections::VecDeque;
use std::sync::Arc;

use futures::{FutureExt, StreamExt, stream};
use roundhouse_api::{
    Backend, Capabilities, Error, ErrorKind, Event, FinishReason, Output, Outputs, Request, RequestKind,
    Usage,
};
use serde_json::{Map, Value};

pub use self::prepare::PreparedRequest;
use crate::Model;
use crate::postprocess::choice::{ActiveJob, Choice};
use crate::postprocess::job::Job;
use crate::preprocess::constraints::OutputConstraints;
use crate::preprocess::pooling::{self, PoolingInputs};
use crate::preprocess::prompts::{PromptForms, off_thread};
use crate::response::future_set::FutureSet;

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
}

/// A prepared request that is running on one backend. Dropping it cancels the jobs.
pub struct Attempt {
    backend: Arc<dyn Backend>,
    waiting: VecDeque<Job>,
    running: FutureSet<(Box<ActiveJob>, Step)>,
}

/// What a running job has just done: been accepted by the backend, or produced its next output.
enum Step {
    Opened(Result<Outputs, Error>),
    Read(Option<Result<Output, Error>>, Outputs),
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
        let is_quick = model.files.is_none() && !OutputConstraints::are_heavy(&request);
        let reader = model.clone();
        let asked = request.clone();
        let all_capabilities = all_capabilities.to_vec();
        let read = move || match generates {
            true => Ok((OutputConstraints::new(&asked)?, reader.read(&asked, &all_capabilities), None)),
            false => Ok((
                OutputConstraints::default(),
                vec![],
                Some(PoolingInputs::read(&reader, &asked, &all_capabilities)),
            )),
        };
        let (constraints, prompts, pooling_inputs) = off_thread(&request, is_quick, read).await?;
        Ok(Self {
            choices,
            prompts,
            pooling_inputs,
            constraints: constraints.into(),
            pending_error: None,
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

    /// Starts an attempt that runs `concurrency` jobs at a time. Returns once the backend has accepted the
    /// first.
    pub async fn start(
        &mut self,
        prepared: &PreparedRequest,
        backend: Arc<dyn Backend>,
        concurrency: usize,
    ) -> Result<Attempt, Error> {
        if let Some(encoding) = &prepared.encoding {
            let events = pooling::encode(&*backend, encoding, prepared.prompt_tokens).await?;
            self.ready.extend(events);
        }
        let mut attempt =
            Attempt { backend, waiting: prepared.jobs.clone().into(), running: FutureSet::new() };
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

    /// The last event is `Done`. After an error, another backend may [`ResponseState::start`] on the rest.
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
            let Some((active, step)) = attempt.running.next().await else { return Ok(Event::Done) };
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
        let Some(job) = attempt.waiting.pop_front() else { return };
        let active = Box::new(self.choices[job.choice].begin(job));
        let backend = attempt.backend.clone();
        attempt.running.push(Box::pin(async move {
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
        }));
    }

    /// Applies one step of a job to its choice, and then polls that job again or starts the next.
    fn apply_step(
        &mut self,
        attempt: &mut Attempt,
        mut active: Box<ActiveJob>,
        step: Step,
    ) -> Result<(), Error> {
        let index = active.job.choice;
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
        let mut outputs = match step {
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
                    Ok(job) => attempt.waiting.push_front(job),
                    Err(error) if error.kind == ErrorKind::ContextLength => {
                        self.choices[index].end(FinishReason::Length, &mut self.ready)
                    }
                    Err(error) => return Err(error),
                }
            }
            self.open_next(attempt);
        } else {
            attempt
                .running
                .push(Box::pin(async move { (active, Step::Read(outputs.next().await, outputs)) }));
        }
        Ok(())
    }
}
