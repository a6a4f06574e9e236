//! Remembers the tenants whose latest request a limit refused. Usage cannot show them: a budget refuses a request
//! that does not fit in what is left, and a refused request uses nothing.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use roundhouse_api::{Cause, Error, ErrorKind, Reply, Request, RequestContext};
use roundhouse_policies::{Budget, Permit, Policy, SharedRules, Tenant};
use roundhouse_protocols::error_code;
use serde_json::{Value, json};

use crate::lock;

/// A refusal by a rate is shown at least this long, so that a page that refreshes every few seconds sees it.
const SHOWN_AT_LEAST: Duration = Duration::from_secs(10);

/// The policy that keeps each tenant's latest refusal, until a backend accepts one of its requests.
#[derive(Clone)]
pub(crate) struct Refusals {
    rules: SharedRules,
    by_tenant: Arc<Mutex<HashMap<Arc<str>, Refusal>>>,
}

struct Refusal {
    error: Error,
    at: Instant,
    /// The tenant's budgets at the time. Under others, the request might have been served.
    budget: Budget,
}

impl Refusals {
    pub(crate) fn new(rules: SharedRules) -> Self {
        Self { rules, by_tenant: Arc::default() }
    }

    /// For the admin API. It is null if the tenant has no refusal that still holds.
    pub(crate) fn describe(&self, tenant: &Tenant) -> Value {
        let by_tenant = lock(&self.by_tenant);
        let Some(Refusal { error, at, budget }) = by_tenant.get(&tenant.name) else { return Value::Null };
        let holds_for = error.retry_after.unwrap_or_default().max(SHOWN_AT_LEAST);
        if at.elapsed() > holds_for || *budget != tenant.budget {
            return Value::Null;
        }
        json!({"code": error_code(error.kind), "message": error.message})
    }
}

#[async_trait]
impl Policy for Refusals {
    async fn admit(
        &self,
        request: &mut Request,
        _: &mut RequestContext,
    ) -> Result<Option<Box<dyn Permit>>, Error> {
        Ok(Some(Box::new(RefusalPermit { refusals: self.clone(), tenant: request.caller.tenant.clone() })))
    }
}

struct RefusalPermit {
    refusals: Refusals,
    tenant: Arc<str>,
}

#[async_trait]
impl Permit for RefusalPermit {
    fn accepted(&mut self, _: &Reply) {
        lock(&self.refusals.by_tenant).remove(&self.tenant);
    }

    async fn end(&mut self, error: Option<&Error>) {
        let Some(error) = error else { return };
        if !matches!(error.kind, ErrorKind::BudgetSpent | ErrorKind::RateLimited | ErrorKind::StoreDown) {
            return;
        }
        // What a key, a member or an end user has run out of says nothing of the rest of the tenant.
        if error.cause == Some(Cause::InnerBudget) {
            return;
        }
        let Some(budget) = self.refusals.rules.budget(&self.tenant) else { return };
        let mut by_tenant = lock(&self.refusals.by_tenant);
        // A client that retries a spent budget soon meets its rate too, which must not hide the cause.
        let is_out_of_budget = by_tenant.get(&self.tenant).is_some_and(|earlier| {
            earlier.error.kind == ErrorKind::BudgetSpent
                && earlier.budget == budget
                && Some(earlier.at.elapsed()) < earlier.error.retry_after
        });
        if error.kind == ErrorKind::BudgetSpent || !is_out_of_budget {
            by_tenant
                .insert(self.tenant.clone(), Refusal { error: error.clone(), at: Instant::now(), budget });
        }
    }
}
