//! Which engines a request may go to next: those of the first tier that can do all that it asks.

use std::sync::Arc;

use roundhouse_adapt::{Model, PreparedRequest, ResponseState};
use roundhouse_api::{Capabilities, Error, ErrorKind, Request};

use super::Member;
use super::route::Target;

#[derive(Clone)]
pub(super) struct Listed {
    pub(super) target: Target,
    pub(super) member: Arc<Member>,
    pub(super) capabilities: Arc<Capabilities>,
    pub(super) draft: usize,
    pub(super) plan: Arc<PreparedRequest>,
}

impl Listed {
    /// Whether an engine runs the same weights as this one.
    fn is_same_model(&self, target: &Target, capabilities: &Capabilities) -> bool {
        let is_namesake = !capabilities.model.is_empty() && capabilities.model == self.capabilities.model;
        let is_known =
            (target.is_the_model && self.target.is_the_model) || Arc::ptr_eq(&target.pool, &self.target.pool);
        Arc::ptr_eq(&target.model, &self.target.model) && (is_known || is_namesake)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Round {
    /// In rotation, and not tried yet.
    Fresh,
    /// With nothing else left, one that is out of rotation is better than an error.
    Ejected,
    /// It said that it could not take the request just then.
    Again,
}

pub(super) struct Shortlist {
    request: Arc<Request>,
    /// In order of preference. Those of one tier share the load.
    tiers: Vec<Vec<Target>>,
    /// One for each tokenizer that has been needed, since a fallback may be another model.
    pub(super) drafts: Vec<(Arc<Model>, ResponseState)>,
    /// Engines by id, and whether each may be asked again.
    tried: Vec<(u64, bool)>,
    /// The context of an engine that found the prompt too long.
    too_small: usize,
    pub(super) has_tried_ejected: bool,
    /// The error to give if no engine is left.
    failure: Option<Error>,
}

impl Shortlist {
    pub(super) fn new(request: Arc<Request>, tiers: Vec<Vec<Target>>) -> Self {
        Self {
            request,
            tiers,
            drafts: vec![],
            tried: vec![],
            too_small: 0,
            has_tried_ejected: false,
            failure: None,
        }
    }

    /// For a reply that `begun` could not finish, only engines with the same model are listed.
    pub(super) async fn next(&mut self, begun: Option<&Listed>) -> Result<(Round, Vec<Listed>), Error> {
        for round in [Round::Fresh, Round::Ejected, Round::Again] {
            for tier in
                0..if round == Round::Ejected && self.has_tried_ejected { 0 } else { self.tiers.len() }
            {
                let mut listed = Vec::new();
                for target in self.tiers[tier].clone() {
                    self.list(&target, round, begun, &mut listed).await?;
                }
                if !listed.is_empty() {
                    return Ok((round, listed));
                }
            }
        }
        Err(self.failure())
    }

    async fn list(
        &mut self,
        target: &Target,
        round: Round,
        begun: Option<&Listed>,
        listed: &mut Vec<Listed>,
    ) -> Result<(), Error> {
        if target.pool.is_drained() && self.request.pinned_backend.is_none() {
            self.note(Error::new(ErrorKind::Unavailable, "the operator has drained this model's backend"));
            return Ok(());
        }
        let members = target.pool.members().unwrap_or_else(|error| {
            self.note(error);
            Arc::default()
        });
        // An engine that is still starting says nothing of a pool that has others.
        if members.iter().all(|member| member.capabilities().is_err()) {
            members
                .iter()
                .take(1)
                .filter_map(|member| member.capabilities().err())
                .for_each(|error| self.note(error));
        }
        let mut last: Option<(Arc<Capabilities>, Arc<PreparedRequest>)> = None;
        for member in members.iter() {
            let Some(capabilities) =
                member.capabilities().ok().filter(|capabilities| target.model.is_loaded(capabilities))
            else {
                continue;
            };
            let is_due = match self.tried.iter().rfind(|(id, _)| *id == member.id) {
                Some((_, may_repeat)) => round == Round::Again && *may_repeat,
                None => round == if member.is_in_rotation() { Round::Fresh } else { Round::Ejected },
            };
            if !is_due
                || capabilities.context.is_some_and(|context| context <= self.too_small)
                || begun.is_some_and(|begun| !begun.is_same_model(target, &capabilities))
            {
                continue;
            }
            let draft = self.draft(&target.model).await?;
            let plan = match last.take().filter(|(earlier, _)| *earlier == capabilities) {
                Some((_, plan)) => plan,
                None => match self.drafts[draft].1.prepare(&*member.backend, &capabilities) {
                    Ok(plan) => Arc::new(plan),
                    Err(error) if error.kind.is_backend_specific() || target.is_canary => {
                        self.note(error);
                        continue;
                    }
                    Err(error) => return Err(error),
                },
            };
            last = Some((capabilities.clone(), plan.clone()));
            listed.push(Listed { target: target.clone(), member: member.clone(), capabilities, draft, plan });
        }
        Ok(())
    }

    async fn draft(&mut self, model: &Arc<Model>) -> Result<usize, Error> {
        if let Some(index) = self.drafts.iter().position(|(known, _)| Arc::ptr_eq(known, model)) {
            return Ok(index);
        }
        let targets = self.tiers.iter().flatten().filter(|target| Arc::ptr_eq(&target.model, model));
        let members = targets.flat_map(|target| target.pool.members().unwrap_or_default().to_vec());
        let mut offers = Vec::from_iter(members.filter_map(|member| member.capabilities().ok()));
        offers.dedup();
        // A draft is large, and an open stream seldom needs a second.
        self.drafts.reserve_exact(1);
        self.drafts
            .push((model.clone(), ResponseState::new(model.clone(), self.request.clone(), &offers).await?));
        Ok(self.drafts.len() - 1)
    }

    /// Takes an engine off the list, for the reason that it gave.
    pub(super) fn strike(&mut self, listed: &Listed, error: &Error, may_repeat: bool) {
        self.tried.push((listed.member.id, may_repeat));
        if listed.target.is_canary {
            self.tiers.retain(|tier| !tier[0].is_canary);
            return;
        }
        if error.kind == ErrorKind::ContextLength {
            self.too_small = self.too_small.max(listed.capabilities.context.unwrap_or(0));
            let alike = listed.target.pool.members().unwrap_or_default();
            self.tried.extend(alike.iter().map(|member| (member.id, false)));
        }
        // What was said to this request comes before what a probe of another engine met.
        self.failure.take_if(|_| self.tried.len() == 1 && !error.kind.is_callers_fault());
        self.note(error.clone());
    }

    /// A backend that is only down or busy might have served what another refuses.
    fn note(&mut self, error: Error) {
        self.failure.take_if(|earlier| earlier.kind.is_callers_fault() && !error.kind.is_callers_fault());
        self.failure.get_or_insert(error);
    }

    /// A reply has begun, so earlier refusals no longer explain anything.
    pub(super) fn forget_failure(&mut self) {
        self.failure = None;
    }

    pub(super) fn failure(&mut self) -> Error {
        let unloaded =
            || Error::new(ErrorKind::Unavailable, "no engine of this model has its `adapter` loaded");
        self.failure.take().unwrap_or_else(unloaded)
    }
}
