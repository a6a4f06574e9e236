//! Tokens and money, for a day and a month. A token is passed on only under a lease on every budget.
//!
//! A request reserves its prompt and a little output, and renews that as it goes. So nothing is spent
//! that was not reserved, and a huge `max_tokens` holds no more than a small one.

mod accounts;
mod holder;
mod notices;
mod permit;

use std::sync::Arc;

use async_trait::async_trait;
use roundhouse_api::{Error, ErrorKind, Request, RequestContext};

use self::accounts::{Accounts, BudgetLimit};
pub(crate) use self::holder::Holder;
use self::permit::BudgetPermit;
use crate::{Alerts, Day, Limits, OnOutage, Permit, Policy, SharedRules, Store, calendar};

/// The policy that keeps the tokens and cost of tenants, keys, members and end users within their budgets.
pub struct Budgets {
    rules: SharedRules,
    limits: Arc<Limits>,
    accounts: Arc<Accounts>,
}

impl Budgets {
    pub fn new(
        rules: SharedRules,
        limits: Arc<Limits>,
        store: Arc<Store>,
        alerts: Arc<Alerts>,
        on_outage: OnOutage,
    ) -> Self {
        Self { rules, limits, accounts: Arc::new(Accounts::new(store, alerts, on_outage)) }
    }
}

#[async_trait]
impl Policy for Budgets {
    /// A tenant without a budget is counted too, since a reload may give it one.
    async fn admit(
        &self,
        request: &mut Request,
        context: &mut RequestContext,
    ) -> Result<Option<Box<dyn Permit>>, Error> {
        let rules = self.rules.current();
        let tenant = rules.tenant(&request.caller)?;
        let day = Day::of(*context.began.get_or_insert_with(calendar::now));
        let mut budgets = Vec::from_iter(BudgetLimit::all(&tenant.name, Holder::Tenant, &tenant.budget, day));
        let mut key = None;
        for (holder, budget) in tenant.inner_budgets(&request.caller, request.end_user.as_deref()) {
            if let Holder::EndUser(name) = &holder
                && !tenant.end_users.contains_key(&**name)
            {
                self.accounts.admit_end_user(&request.caller, name, day)?;
            }
            budgets.extend(BudgetLimit::all(&tenant.name, holder, &budget, day));
            key = request.caller.profile.clone();
        }
        let price = rules.price(&request.model);
        // A reload may have added the model since a stored tenant or key was given its budget.
        if price.is_none() && budgets.iter().any(|budget| budget.kind.is_money) {
            let message =
                format!("there is a budget of money, and the model `{}` has no `price`", request.model);
            return Err(Error::new(ErrorKind::Forbidden, message).about("model"));
        }
        let price = price.unwrap_or_default();
        let accounts = self.accounts.clone();
        Ok(Some(Box::new(BudgetPermit::new(tenant, key, budgets, price, day, accounts, &self.limits))))
    }
}
