//! A reply in the making: its choices, and the jobs that one backend at a time runs for them.

use std::collections::VecDeque;
use std::sync::Arc;

use futures::{FutureExt, StreamExt, stream};
use roundhouse_api::{
    Ask, Backend, Error, ErrorKind, Event, FinishReason, Offer, Output, Outputs, Request, Usage,
};
use serde_json::{Map, Value};

use crate::choice::{Choice, Run};
use crate::demands::Demands;
use crate::passages::Passages;
use crate::plan::Job;
use crate::reading::{Forms, off_thread};
use crate::running::Running;
use crate::{Model, Plan};

pub struct Draft {
    pub(crate) model: Arc<Model>,
    pub(crate) request: Arc<Request>,
    pub(crate) prompts: Vec<Forms>,
    pub(crate) choices: Vec<Choice>,
    pub(crate) demands: Arc<Demands>,
    /// In place of prompts and choices, for embeddings and scores.
    pub(crate) passages: Option<Passages>,
    /// Shared by all jobs.
    pub(crate) stops: Arc<[String]>,
    pub(crate) logit_bias: Arc<[(u32, f64)]>,
    pub(crate) forwarded: Arc<Map<String, Value>>,
    ready: VecDeque<Event>,
    /// What the events so far add up to.
    reported: Usage,
    /// Follows the events that are ready.
    verdict: Option<Error>,
}

/// A plan that a backend has accepted. Dropping it cancels the jobs.
pub struct Work {
    backend: Arc<dyn Backend>,
    waiting: VecDeque<Job>,
    running: Running<(Box<Run>, Step)>,
}

enum Step {
    Opened(Result<Outputs, Error>),
    Read(Option<Result<Output, Error>>, Outputs),
}

impl Draft {
    /// Reads the request's prompts for engines with these offers.
    pub async fn new(model: Arc<Model>, request: Arc<Request>, offers: &[Arc<Offer>]) -> Result<Self, Error> {
        let stops: Arc<[String]> = request.stop.as_slice().into();
        let generates = request.ask == Ask::Generate;
        let choice =
            |index| Choice::new(model.clone(), stops.clone(), index, index % request.n == 0, request.itemise);
        let choices =
            (0..if generates { request.prompts.len() * request.n } else { 0 }).map(choice).collect();
        let is_quick = model.files.is_none() && !Demands::are_heavy(&request);
        let (reader, asked, offers) = (model.clone(), request.clone(), offers.to_vec());
        let read = move || match generates {
            true => Ok((Demands::new(&asked)?, reader.read(&asked, &offers), None)),
            false => Ok((Demands::default(), vec![], Some(Passages::read(&reader, &asked, &offers)))),
        };
        let (demands, prompts, passages) = off_thread(&request, is_quick, read).await?;
        Ok(Self {
            choices,
            prompts,
            passages,
            demands: demands.into(),
            verdict: None,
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
        self.choices.iter().filter(|choice| !choice.is_finished()).count() + self.passages.iter().count()
    }

    /// The output tokens that the events so far add up to.
    pub fn reported_output(&self) -> usize {
        self.reported.output_tokens
    }

    /// Runs `lanes` jobs at a time. Returns once the backend has accepted the first.
    pub async fn start(
        &mut self,
        plan: &Plan,
        backend: Arc<dyn Backend>,
        lanes: usize,
    ) -> Result<Work, Error> {
        if let Some(encoding) = &plan.encoding {
            let events = crate::passages::encode(&*backend, encoding, plan.prompt_tokens).await?;
            self.ready.extend(events);
        }
        let mut work = Work { backend, waiting: plan.jobs.clone().into(), running: Running::new() };
        (0..lanes).for_each(|_| self.open_next(&mut work));
        // An engine with few slots accepts later choices only as earlier ones end. So this waits for
        // the first, and takes the answers that are in by then.
        let mut answers = Vec::from_iter(work.running.next().await);
        while let Some(Some(answer)) = tokio::task::unconstrained(work.running.next()).now_or_never() {
            answers.push(answer);
        }
        answers.into_iter().try_for_each(|(run, step)| self.take(&mut work, run, step))?;
        Ok(work)
    }

    /// The last event is `Done`. After an error, another backend may [`Draft::start`] on the rest.
    pub async fn next(&mut self, work: &mut Work) -> Result<Event, Error> {
        loop {
            // Counts change only when a choice finishes. They go first, since its client may then leave.
            if matches!(self.ready.front(), Some(Event::Finished { .. })) && self.usage() != self.reported {
                self.ready.push_front(Event::Counted(self.usage()));
            }
            if let Some(event) = self.ready.pop_front() {
                self.reported.count(&event);
                return Ok(event);
            }
            self.verdict.take().map_or(Ok(()), Err)?;
            let Some((run, step)) = work.running.next().await else { return Ok(Event::Done) };
            match self.take(work, run, step) {
                // Its tokens were spent all the same.
                Err(error) if error.kind == ErrorKind::InvalidOutput => {
                    self.ready.push_back(Event::Counted(self.usage()));
                    self.verdict = Some(error);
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

    fn open_next(&mut self, work: &mut Work) {
        let Some(job) = work.waiting.pop_front() else { return };
        let (run, backend) = (Box::new(self.choices[job.choice].begin(job)), work.backend.clone());
        work.running.push(Box::pin(async move {
            let job = &run.job;
            let outputs = if job.room > 0 || job.generation.prompt_logprobs {
                backend.generate(job.generation.clone()).await
            } else {
                let nothing = [
                    Output::Prefilled { cached_tokens: 0, scores: vec![] },
                    Output::Finished(FinishReason::Length),
                ];
                Ok(stream::iter(nothing.map(Ok)).boxed())
            };
            (run, Step::Opened(outputs))
        }));
    }

    fn take(&mut self, work: &mut Work, mut run: Box<Run>, step: Step) -> Result<(), Error> {
        let index = run.job.choice;
        if let Step::Read(Some(Ok(Output::Interrupted(error))), _) = &step {
            if self.choices[index].generated() <= run.before {
                return Err(error.clone().unwrap_or_else(Error::closed_early));
            }
            if let Ok(rest) = self.again(&run.job) {
                work.waiting.push_front(rest);
                self.open_next(work);
                return Ok(());
            }
        }
        let (choice, echo) = (&mut self.choices[index], self.prompts[index / self.request.n].echo.as_ref());
        let mut outputs = match step {
            Step::Opened(outputs) => outputs?,
            Step::Read(Some(Ok(output)), outputs) => {
                choice.advance(&mut run, output, echo, &mut self.ready)?;
                outputs
            }
            // Only its counts were still to come.
            Step::Read(_, outputs) if choice.is_stopped() => {
                choice.finish(&run, FinishReason::Stop, false, &mut self.ready)?;
                outputs
            }
            Step::Read(Some(Err(error)), _) => return Err(error),
            Step::Read(None, _) => return Err(Error::closed_early()),
        };
        if choice.is_finished() || choice.is_turning() {
            // The engine stops now, however slowly the rest is read.
            drop(outputs);
            match choice.is_turning().then(|| self.again(&run.job)) {
                Some(Err(error)) if error.kind == ErrorKind::ContextLength => {
                    self.choices[index].end(FinishReason::Length, &mut self.ready)
                }
                next => next.transpose()?.into_iter().for_each(|leg| work.waiting.push_front(leg)),
            }
            self.open_next(work);
        } else {
            work.running.push(Box::pin(async move { (run, Step::Read(outputs.next().await, outputs)) }));
        }
        Ok(())
    }
}
