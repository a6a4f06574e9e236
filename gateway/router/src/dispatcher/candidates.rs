//! Which engines a request may go to next: those of the first tier that can do all that it asks.

use std::sync::Arc;

use roundhouse_adapt::{Model, PreparedRequest, ResponseState};
use roundhouse_api::{Capabilities, Error, ErrorKind, Request};

use crate::Endpoint;
use crate::route::Target;

/// An endpoint that can do all that a request asks, with the request as it would be sent there.
#[derive(Clone)]
pub(crate) struct Candidate {
    pub(crate) target: Target,
    pub(crate) endpoint: Arc<Endpoint>,
    pub(crate) capabilities: Arc<Capabilities>,
    /// Its place among [`Candidates::responses`].
    pub(crate) response_index: usize,
    pub(crate) prepared: Arc<PreparedRequest>,
}

impl Candidate {
    /// Whether an engine runs the same weights as this one.
    fn is_same_model(&self, target: &Target, capabilities: &Capabilities) -> bool {
        let is_namesake = !capabilities.model.is_empty() && capabilities.model == self.capabilities.model;
        let is_known = (target.has_same_weights && self.target.has_same_weights)
            || Arc::ptr_eq(&target.pool, &self.target.pool);
        Arc::ptr_eq(&target.model, &self.target.model) && (is_known || is_namesake)
    }
}

/// Which endpoints are considered. Each round is used only if those before it have none.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Round {
    /// In rotation, and not tried yet.
    Fresh,
    /// With nothing else left, one that is out of rotation is better than an error.
    Ejected,
    /// It said that it could not take the request just then.
    Again,
}

/// The endpoints that one request may still try, and why the others would not do.
pub(crate) struct Candidates {
    request: Arc<Request>,
    /// The operator has named the backend, so it is used even if it is drained.
    is_pinned: bool,
    /// In order of preference. Those of one tier share the load.
    tiers: Vec<Vec<Target>>,
    /// One for each tokenizer that has been needed, since a fallback may be another model.
    pub(crate) responses: Vec<(Arc<Model>, ResponseState)>,
    /// Engines by id, and whether each may be asked again.
    tried: Vec<(u64, bool)>,
    /// The context of an engine that found the prompt too long.
    too_small: usize,
    pub(crate) has_tried_ejected: bool,
    /// The error to give if no engine is left.
    failure: Option<Error>,
}

impl Candidates {
    pub(crate) fn new(request: Arc<Request>, tiers: Vec<Vec<Target>>, is_pinned: bool) -> Self {
        Self {
            request,
            tiers,
            is_pinned,
            responses: vec![],
            tried: vec![],
            too_small: 0,
            has_tried_ejected: false,
            failure: None,
        }
    }

    /// Returns the first tier's candidates. For a reply that `interrupted` could not finish, only
    /// engines with the same model are returned.
    pub(crate) async fn next(
        &mut self,
        interrupted: Option<&Candidate>,
    ) -> Result<(Round, Vec<Candidate>), Error> {
        for round in [Round::Fresh, Round::Ejected, Round::Again] {
            if round == Round::Ejected && self.has_tried_ejected {
                continue;
            }
            for tier in 0..self.tiers.len() {
                let mut found = Vec::new();
                for target in self.tiers[tier].clone() {
                    self.list(&target, round, interrupted, &mut found).await?;
                }
                if !found.is_empty() {
                    return Ok((round, found));
                }
            }
        }
        Err(self.failure())
    }

    async fn list(
        &mut self,
        target: &Target,
        round: Round,
        interrupted: Option<&Candidate>,
        found: &mut Vec<Candidate>,
    ) -> Result<(), Error> {
        if target.pool.is_drained() && !self.is_pinned {
            self.note(Error::new(ErrorKind::Unavailable, "the operator has drained this model's backend"));
            return Ok(());
        }
        let endpoints = target.pool.endpoints().unwrap_or_else(|error| {
            self.note(error);
            Arc::default()
        });
        // An engine that is still starting says nothing of a pool that has others.
        if endpoints.iter().all(|endpoint| endpoint.capabilities().is_err())
            && let Some(Err(error)) = endpoints.first().map(|endpoint| endpoint.capabilities())
        {
            self.note(error);
        }
        let mut last: Option<(Arc<Capabilities>, Arc<PreparedRequest>)> = None;
        for endpoint in endpoints.iter() {
            let Some(capabilities) =
                endpoint.capabilities().ok().filter(|capabilities| target.model.is_loaded(capabilities))
            else {
                continue;
            };
            let is_due = match self.tried.iter().rfind(|(id, _)| *id == endpoint.id) {
                Some((_, may_repeat)) => round == Round::Again && *may_repeat,
                None => round == if endpoint.is_in_rotation() { Round::Fresh } else { Round::Ejected },
            };
            if !is_due
                || capabilities.context.is_some_and(|context| context <= self.too_small)
                || interrupted.is_some_and(|interrupted| !interrupted.is_same_model(target, &capabilities))
            {
                continue;
            }
            let response_index = self.response_index(&target.model).await?;
            let prepared = match last.take().filter(|(earlier, _)| *earlier == capabilities) {
                Some((_, prepared)) => prepared,
                None => match self.responses[response_index].1.prepare(
                    &*endpoint.backend,
                    &capabilities,
                    &target.pool.estimator,
                ) {
                    Ok(prepared) => Arc::new(prepared),
                    Err(error) if error.kind.is_backend_specific() || target.is_canary => {
                        self.note(error);
                        continue;
                    }
                    Err(error) => return Err(error),
                },
            };
            last = Some((capabilities.clone(), prepared.clone()));
            found.push(Candidate {
                target: target.clone(),
                endpoint: endpoint.clone(),
                capabilities,
                response_index,
                prepared,
            });
        }
        Ok(())
    }

    async fn response_index(&mut self, model: &Arc<Model>) -> Result<usize, Error> {
        if let Some(index) = self.responses.iter().position(|(known, _)| Arc::ptr_eq(known, model)) {
            return Ok(index);
        }
        let targets = self.tiers.iter().flatten().filter(|target| Arc::ptr_eq(&target.model, model));
        let endpoints = targets.flat_map(|target| target.pool.endpoints().unwrap_or_default().to_vec());
        let mut capabilities = Vec::from_iter(endpoints.filter_map(|endpoint| endpoint.capabilities().ok()));
        capabilities.dedup();
        // A response's state is large, and an open stream seldom needs a second.
        self.responses.reserve_exact(1);
        self.responses.push((
            model.clone(),
            ResponseState::new(model.clone(), self.request.clone(), &capabilities).await?,
        ));
        Ok(self.responses.len() - 1)
    }

    /// Whether the request was meant for the canary, and no attempt there has failed.
    pub(crate) fn has_canary(&self) -> bool {
        self.tiers.iter().flatten().any(|target| target.is_canary)
    }

    /// Takes an engine off the list, for the reason that it gave.
    pub(crate) fn exclude(&mut self, candidate: &Candidate, error: &Error, may_repeat: bool) {
        self.tried.push((candidate.endpoint.id, may_repeat));
        if candidate.target.is_canary {
            self.tiers.retain(|tier| !tier[0].is_canary);
            return;
        }
        if error.kind == ErrorKind::ContextLength {
            self.too_small = self.too_small.max(candidate.capabilities.context.unwrap_or(0));
            let alike = candidate.target.pool.endpoints().unwrap_or_default();
            self.tried.extend(alike.iter().map(|endpoint| (endpoint.id, false)));
        }
        // Prefer this attempt's error to the one that a probe of another engine met.
        if self.tried.len() == 1 && !error.kind.is_callers_fault() {
            self.failure = None;
        }
        self.note(error.clone());
    }

    /// Passes over the rest of `failed`'s tier, if another attempt there would leave fewer than one retry for
    /// each later tier. `retries` are those left after the next attempt.
    pub(crate) fn keep_retries_for_later_tiers(&mut self, failed: &Candidate, retries: u32) {
        let has_failed = |target: &Target| Arc::ptr_eq(&target.pool, &failed.target.pool);
        let Some(index) = self.tiers.iter().position(|tier| tier.iter().any(has_failed)) else { return };
        let later_tiers = self.tiers.len() - index - 1;
        if retries as usize >= later_tiers {
            return;
        }
        for target in &self.tiers[index] {
            for endpoint in target.pool.endpoints().unwrap_or_default().iter() {
                if !self.tried.iter().any(|(id, _)| *id == endpoint.id) {
                    // It is still asked if the later tiers turn out to be down.
                    self.tried.push((endpoint.id, true));
                }
            }
        }
    }

    /// A backend that is only down or busy might have served what another refuses.
    fn note(&mut self, error: Error) {
        let is_better = |earlier: &Error| earlier.kind.is_callers_fault() && !error.kind.is_callers_fault();
        if self.failure.as_ref().is_none_or(is_better) {
            self.failure = Some(error);
        }
    }

    /// A reply has begun, so earlier refusals no longer explain anything.
    pub(crate) fn forget_failure(&mut self) {
        self.failure = None;
    }

    pub(crate) fn failure(&mut self) -> Error {
        let unloaded =
            || Error::new(ErrorKind::Unavailable, "no engine of this model has its `adapter` loaded");
        self.failure.take().unwrap_or_else(unloaded)
    }
}
