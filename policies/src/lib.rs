//! Who may ask for what, and how much. Each [`Policy`] works on typed requests and events, so it holds for
//! every wire API and every backend.

mod access;
mod alerts;
mod audit;
mod budget;
mod calendar;
mod chain;
mod digest;
mod http_client;
mod identity;
mod ledger;
mod limits;
mod oidc_settings;
mod orders;
mod per_minute;
mod policy;
mod price;
mod rate;
mod rules;
mod store;
mod stored_tenants;
mod tenant;
mod tenant_metrics;
#[cfg(test)]
mod tests;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use access::{Access, BorrowedFallbacks};
pub use alerts::{Alert, AlertSettings, Alerts};
pub use audit::{AuditRecord, AuditTrail};
pub use budget::Budgets;
pub use calendar::Day;
pub use chain::{Permits, PolicyChain};
pub use identity::{Identity, Person, Role, Roles};
pub use ledger::{Ledger, LedgerSettings, Rejection};
pub use limits::{Limits, LimitsUrl, SlotGrant, SlotReport};
pub use oidc_settings::{OidcSettings, RolePattern, SignInSettings};
pub use orders::Orders;
pub use per_minute::PerMinute;
pub use policy::{EventFilter, Flow, Permit, Policy};
pub use price::Price;
pub use rate::RateLimiter;
pub use roundhouse_api::Money;
pub use rules::{Rules, SharedRules};
pub use store::{
    AuditFilter, Cell, ColumnType, Dimension, KeyFilter, KeySettings, NewKey, OnOutage, OrderKind,
    RecordFilter, Store, StoreUrl, Table, UsageFilter, Viewer,
};
pub use stored_tenants::{StoredTenants, TenantReader};
pub use tenant::{BUDGETS, Budget, BudgetKind, Key, Labels, OnBudgetEnd, Tenant};
pub use tenant_metrics::TenantMetrics;

/// A panic in one request must not stop the accounts of all others.
fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
