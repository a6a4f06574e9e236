//! Who may ask for what, and how much. Each policy is one tower layer over typed requests, so it
//! holds for every wire API and every backend.

mod access;
mod concurrency;
mod identity;
mod layer;
mod meter;
mod queue;
mod rate;
mod tenant;

pub use access::Access;
pub use concurrency::Concurrency;
pub use identity::Identity;
pub use layer::{Permit, Policy, PolicyLayer};
pub use meter::Meter;
pub use queue::{FairQueue, Fit, Tab};
pub use rate::Rate;
pub use tenant::Tenant;
