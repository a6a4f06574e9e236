//! Turns what is left of a reply into the jobs that one backend can run, or finds the reason why it cannot.
//! Routing asks this of each candidate before it chooses one.

use std::sync::Arc;

use roundhouse_api::{
    Backend, Capabilities, Constraint, Encoding, Error, ErrorKind, Generation, Input, Level, Sampling,
};

use crate::estimate::{JobEstimate, Measure};
use crate::postprocess::job::Job;
use crate::preprocess::prompts::too_long;
use crate::{ResponseState, TokenEstimator};

/// Stands for the longest reply where neither the request nor the engine gives a limit.
const LIKELY_LONGEST: usize = 32_768;

/// The work that one backend would be given: a job for each choice that has not finished.
#[derive(Default)]
pub struct PreparedRequest {
    pub(crate) jobs: Vec<Job>,
    /// The one job of an embedding or rerank request, in place of `jobs`.
    pub(crate) encoding: Option<Encoding>,
    /// The tokens of all prompts, each counted once. An estimate if the model has no tokenizer.
    pub prompt_tokens: usize,
    tokens_by_prompt: Vec<usize>,
    /// The most tokens that all choices together can produce.
    pub output_tokens: usize,
}

impl PreparedRequest {
    /// The tokens of the first `prompts` prompts, or of all texts to embed or rerank.
    pub fn tokens_of_first(&self, prompts: usize) -> usize {
        if self.encoding.is_some() {
            return self.prompt_tokens;
        }
        self.tokens_by_prompt.iter().take(prompts).sum()
    }
}

impl ResponseState {
    /// Makes the jobs for an engine with these capabilities. The error names what the engine cannot do.
    pub fn prepare(
        &self,
        backend: &dyn Backend,
        capabilities: &Arc<Capabilities>,
        estimator: &Arc<TokenEstimator>,
    ) -> Result<PreparedRequest, Error> {
        self.model.check_task(&self.request.kind, capabilities)?;
        if let Some(pooling_inputs) = &self.pooling_inputs {
            let (encoding, prompt_tokens) =
                pooling_inputs.prepare(&self.model, &self.request, capabilities)?;
            return Ok(PreparedRequest {
                encoding: Some(encoding),
                prompt_tokens,
                ..PreparedRequest::default()
            });
        }
        self.check(capabilities)?;
        let mut prepared = PreparedRequest::default();
        let mut checked_level = None;
        prepared.jobs.reserve_exact(self.choices.len());
        for (prompt, choices) in self.choices.chunks(self.request.n).enumerate() {
            let whole = self.job(prompt, capabilities, Some(estimator))?;
            let level = whole.generation.input.level();
            if checked_level != Some(level) {
                self.check_grammars(backend, &whole.generation)?;
                checked_level = Some(level);
            }
            prepared.prompt_tokens += whole.prompt_tokens;
            prepared.tokens_by_prompt.push(whole.prompt_tokens);
            for choice in choices.iter().filter(|choice| !choice.is_finished()) {
                let job = self.job_for_choice(choice, whole.clone(), capabilities)?;
                let longest = if job.room == usize::MAX { LIKELY_LONGEST } else { job.room };
                prepared.output_tokens = prepared.output_tokens.saturating_add(longest);
                prepared.jobs.push(job);
            }
        }
        Ok(prepared)
    }

    /// The job for the rest of one choice, on the engine that had the last.
    pub(crate) fn next_job(&self, last: &Job) -> Result<Job, Error> {
        let capabilities = &last.generation.capabilities;
        let estimator = last.estimate.as_ref().map(|estimate| &estimate.estimator);
        self.job_for_choice(
            &self.choices[last.choice],
            self.job(last.choice / self.request.n, capabilities, estimator)?,
            capabilities,
        )
    }

    /// Checks that the backend can enforce every grammar that this reply may need.
    fn check_grammars(&self, backend: &dyn Backend, job: &Generation) -> Result<(), Error> {
        // At chat level the engine is sent the tools themselves, and not their grammars.
        let is_chat = job.input.level() == Level::Chat;
        let needed = if is_chat { self.constraints.format.iter().count() } else { usize::MAX };
        for compiled in self.constraints.all_compiled().take(needed) {
            let constraint = Some(self.constraint(&compiled.constraint));
            backend.accepts(&Generation { constraint, ..job.clone() })?;
        }
        backend.accepts(&Generation { constraint: None, ..job.clone() })
    }

    pub(crate) fn constraint(&self, constraint: &Constraint) -> Constraint {
        let vocabulary = self.model.files.as_ref().map(|files| files.tokenizer.clone() as _);
        Constraint { vocabulary, ..constraint.clone() }
    }

    /// Checks the parameters that do not depend on the prompt.
    fn check(&self, capabilities: &Capabilities) -> Result<(), Error> {
        let request = &self.request;
        if let Some(most) = capabilities.max_sequences.filter(|most| self.choices.len() > *most) {
            return Err(Error::unsupported(
                "n",
                format!("this model's engine takes at most {most} choices at once"),
            ));
        }
        self.check_id("logit_bias", request.logit_bias.iter().map(|(id, _)| *id).max(), capabilities)?;
        self.check_id("stop_token_ids", request.stop_token_ids.iter().copied().max(), capabilities)?;
        let Some(tokenizer) = self.model.tokenizer() else {
            let reason = "with `logprobs` it needs the model to have a `tokenizer`";
            let scores_prompt = request.echo && request.logprobs.is_some();
            return if scores_prompt { Err(Error::unsupported("echo", reason)) } else { Ok(()) };
        };
        if capabilities.reports_every_id {
            return Ok(());
        }
        let is_partial = |id: &&u32| str::from_utf8(tokenizer.bytes(**id)).is_err();
        match request.stop_token_ids.iter().find(is_partial) {
            Some(id) => Err(Error::unsupported(
                "stop_token_ids",
                format!("this model's engine does not report {id}, which is part of a character"),
            )),
            None => Ok(()),
        }
    }

    fn vocabulary(&self, capabilities: &Capabilities) -> usize {
        capabilities
            .vocabulary
            .or(self.model.tokenizer().map(|tokenizer| tokenizer.size()))
            .unwrap_or(usize::MAX)
    }

    fn check_id(&self, param: &str, highest: Option<u32>, capabilities: &Capabilities) -> Result<(), Error> {
        let vocabulary = self.vocabulary(capabilities);
        match highest.filter(|id| *id as usize >= vocabulary) {
            Some(id) => Err(Error::invalid(
                param,
                format!("has the token id {id}; this model's are from 0 to {}", vocabulary.saturating_sub(1)),
            )),
            None => Ok(()),
        }
    }

    /// The job for a choice that has not begun.
    fn job(
        &self,
        index: usize,
        capabilities: &Arc<Capabilities>,
        estimator: Option<&Arc<TokenEstimator>>,
    ) -> Result<Job, Error> {
        let request = &self.request;
        let model = &self.model;
        let forms = &self.prompts[index];
        let prompt = &request.prompts[index];
        let level = model.level(prompt, capabilities)?;
        if let Some(Ok(tokenized)) = &forms.tokens {
            self.check_id(prompt.param(), Some(tokenized.highest), capabilities)?;
        }
        // The engine came up, or changed, after the request was read.
        let unread = || Error::new(ErrorKind::Unavailable, "this model's engine has just changed");
        let (input, counted) = match level {
            Level::Tokens => {
                let ids = forms.tokens.clone().ok_or_else(unread)??.ids;
                (Input::Tokens(ids.clone()), Some(ids.len()))
            }
            Level::Text => {
                let prompt = forms.text.clone().ok_or_else(unread)??;
                (Input::Text(prompt.text), prompt.tokens)
            }
            Level::Chat => (Input::Chat(forms.chat.clone().ok_or_else(unread)??), None),
        };

        let mut prompt_tokens = counted.unwrap_or(0);
        let mut estimate = None;
        if let (None, Some(estimator), Some(measure)) = (counted, estimator, &forms.measure) {
            let ratios = estimator.ratios(&request.caller.tenant);
            prompt_tokens = ratios.prompt.estimate(measure).max(1);
            estimate = Some(Box::new(JobEstimate {
                estimator: estimator.clone(),
                tenant: request.caller.tenant.clone(),
                output_ratios: ratios.output,
                prompt: **measure,
                output: Measure::default(),
            }));
        }
        let wanted = request.max_tokens.unwrap_or(usize::MAX);
        let (max_tokens, room) = match (counted, capabilities.context) {
            (Some(tokens), _) => {
                let room = wanted.min(self.room(prompt.param(), tokens, capabilities)?);
                (Some(room), room)
            }
            // Some engines refuse a limit that is past their context. In a chat, none means the rest of it.
            (None, Some(context))
                if wanted > context / 8 && prompt_tokens.saturating_add(wanted) > context =>
            {
                let rest = context.saturating_sub(prompt_tokens).max(context / 8);
                ((level == Level::Text).then_some(rest), wanted.min(context))
            }
            (None, _) => (request.max_tokens, wanted),
        };
        // Most engines that stop by themselves send the logprobs of the match, and stop within reasoning too.
        let engine_stops = request.min_tokens == 0
            && !request.exact_stops
            && !model.may_reason(prompt)
            && (capabilities.prefers_stop_strings || (counted.is_none() && request.logprobs.is_none()));
        let ends = model.files.iter().flat_map(|files| &files.end_tokens).copied();
        let usual = Sampling {
            top_k: if capabilities.lacks_top_k { 0 } else { request.usual.top_k },
            ..request.usual
        };
        let generation = Generation {
            trace: self.request.trace.clone(),
            id: None,
            capabilities: capabilities.clone(),
            adapter: model.settings.adapter.clone(),
            images: if level == Level::Tokens { forms.images.clone() } else { Arc::default() },
            input,
            max_tokens,
            min_tokens: request.min_tokens,
            sampling: request.sampling.over(model.defaults.over(usual)),
            typical_p: request.typical_p,
            seed: request.seed,
            logit_bias: self.logit_bias.clone(),
            end_tokens: ends.filter(|id| (*id as usize) < self.vocabulary(capabilities)).collect(),
            ignore_eos: request.ignore_eos,
            stop_tokens: request.stop_token_ids.as_slice().into(),
            stop_hints: if engine_stops { self.stops.clone() } else { [].into() },
            constraint: None,
            keep_special_tokens: false,
            logprobs: request.logprobs,
            prompt_logprobs: request.echo && request.logprobs.is_some(),
            cache_salt: request.caller.cache_salt.clone(),
            may_use_cache: true,
            forwarded: self.forwarded.clone(),
        };
        Ok(Job {
            choice: 0,
            generation,
            prompt_tokens,
            exact: counted.is_some(),
            estimate,
            room,
            opening: None,
        })
    }

    /// What a prompt of so many tokens leaves of the context.
    pub(crate) fn room(
        &self,
        param: &str,
        tokens: usize,
        capabilities: &Capabilities,
    ) -> Result<usize, Error> {
        let unknown =
            "neither this model's engine nor its config.json gives its context; set the backend's `context`";
        let context =
            self.model.context(capabilities).ok_or_else(|| Error::new(ErrorKind::Unavailable, unknown))?;
        let room = context.checked_sub(tokens).filter(|room| *room > 0 || self.request.max_tokens == Some(0));
        let room = room.ok_or_else(|| too_long(param, tokens, context))?;
        match self.model.max_prompt(capabilities).filter(|most| tokens > *most) {
            Some(most) => Err(too_long(param, tokens, most + 1)),
            None => Ok(room),
        }
    }
}
