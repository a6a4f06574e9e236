//! Who may ask for what, and how much. Each [`Policy`] works on typed requests and events, so it holds for
//! every wire API and every backend.

mod access;
mod budget;
mod calendar;
mod chain;
mod digest;
mod identity;
mod ledger;
mod limits;
mod money;
mod oidc_settings;
mod orders;
mod policy;
mod rate;
mod rules;
mod store;
mod tenant;
mod tenant_metrics;
#[cfg(test)]
mod tests;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use access::{Access, BorrowedFallbacks};
pub use budget::Budgets;
pub use calendar::Day;
pub use chain::{Permits, PolicyChain};
pub use identity::Identity;
pub use ledger::Ledger;
pub use limits::{Limits, LimitsUrl, SlotGrant, SlotReport};
pub use money::{Money, Price};
pub use oidc_settings::OidcSettings;
pub use orders::Orders;
pub use policy::{EventFilter, Flow, Permit, Policy};
pub use rate::RateLimiter;
pub use rules::{Rules, SharedRules};
pub use store::{
    Cell, ColumnType, Dimension, NewKey, OnOutage, OrderKind, Store, StoreUrl, Table, UsageFilter,
};
pub use tenant::{Budget, Key, OnBudgetEnd, Tenant};
pub use tenant_metrics::TenantMetrics;

/// A panic in one request must not stop the accounts of all others.
fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
