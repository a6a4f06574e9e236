//! Who may ask for what, and how much. Each policy is one tower layer over typed requests, so it
//! holds for every wire API and every backend.

mod access;
mod budget;
mod calendar;
mod identity;
mod layer;
mod ledger;
mod limits;
mod meter;
mod money;
mod queue;
mod rate;
mod rules;
mod store;
mod tenant;
#[cfg(test)]
mod tests;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use access::Access;
pub use budget::Budgets;
pub use calendar::Day;
pub use identity::{Identity, OidcSettings};
pub use layer::{Flow, Permit, Policy, PolicyLayer};
pub use ledger::Ledger;
pub use limits::{Limits, LimitsUrl};
pub use meter::Meter;
pub use money::{Money, Price};
pub use queue::{FairQueue, Fit, Tab};
pub use rate::Rate;
pub use rules::{Rulebook, Rules};
pub use store::{Cell, Dimension, Kind, NewKey, OnOutage, Selection, Store, StoreUrl, Table};
pub use tenant::{Budget, Key, OnBudgetEnd, Tenant};

/// A panic in one request must not stop the accounts of all others.
fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
