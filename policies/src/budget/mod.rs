//! Tokens and money, for a day and a month. A token is passed on only under a lease on every budget.
//!
//! A request reserves its prompt and a little output, and renews that as it goes. So nothing is spent
//! that was not reserved, and a huge `max_tokens` holds no more than a small one.

mod accounts;
mod draw;

use std::sync::Arc;

use roundhouse_api::{Error, Event, Request};

use self::accounts::Accounts;
use self::draw::Draw;
use crate::{Flow, Limits, OnOutage, Permit, Policy, Rulebook, Store};

pub struct Budgets {
    rules: Rulebook,
    limits: Arc<Limits>,
    accounts: Arc<Accounts>,
}

impl Budgets {
    pub fn new(rules: Rulebook, limits: Arc<Limits>, store: Arc<Store>, on_outage: OnOutage) -> Self {
        Self { rules, limits, accounts: Arc::new(Accounts::new(store, on_outage)) }
    }
}

impl Policy for Budgets {
    type Permit = Tab;

    /// A tenant without a budget is counted too, since a reload may give it one.
    async fn admit(&self, request: &mut Request) -> Result<Option<Tab>, Error> {
        let rules = self.rules.current();
        let (tenant, price) = (rules.tenant(&request.caller)?, rules.price(&request.model));
        let draw = Arc::new(Draw::new(&tenant, price, request, self.accounts.clone(), &self.limits));
        request.quota_reserver = Some(draw.clone());
        Ok(Some(Tab(Some(draw))))
    }
}

/// `None` once it is settled.
pub struct Tab(Option<Arc<Draw>>);

impl Permit for Tab {
    async fn observe(&mut self, event: &Event) -> Result<Flow, Error> {
        match &self.0 {
            Some(draw) => draw.spend(event).await,
            None => Ok(Flow::Cut),
        }
    }

    async fn end(mut self, _: Option<&Error>) {
        if let Some(released) = self.0.take().and_then(|draw| draw.settle()) {
            released.await;
        }
    }
}

impl Drop for Tab {
    fn drop(&mut self) {
        self.0.take().map(|draw| draw.settle());
    }
}
