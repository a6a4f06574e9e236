//! Tokens and money, for a day and a month. A token is passed on only under a lease on every budget.
//!
//! A request reserves its prompt and a little output, and renews that as it goes. So nothing is spent
//! that was not reserved, and a huge `max_tokens` holds no more than a small one.

mod accounts;
mod permit;

use std::sync::Arc;

use async_trait::async_trait;
use roundhouse_api::{Error, Request, RequestContext};

use self::accounts::Accounts;
use self::permit::BudgetPermit;
use crate::{Day, Limits, OnOutage, Permit, Policy, SharedRules, Store, calendar};

/// The policy that keeps each tenant's tokens and cost within its daily and monthly budgets.
pub struct Budgets {
    rules: SharedRules,
    limits: Arc<Limits>,
    accounts: Arc<Accounts>,
}

impl Budgets {
    pub fn new(rules: SharedRules, limits: Arc<Limits>, store: Arc<Store>, on_outage: OnOutage) -> Self {
        Self { rules, limits, accounts: Arc::new(Accounts::new(store, on_outage)) }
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
        let price = rules.price(&request.model);
        let day = Day::of(*context.began.get_or_insert_with(calendar::now));
        Ok(Some(Box::new(BudgetPermit::new(&tenant, price, day, self.accounts.clone(), &self.limits))))
    }
}
