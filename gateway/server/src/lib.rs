//! The HTTP server: listeners, identity, the admin API, the dashboard, and the stages that join the wire
//! APIs to the policies and the router. To follow a request, start in `stages.rs`.

mod admin;
mod app;
mod audit_log;
mod bodies;
mod browser;
mod budgets;
mod catalog;
mod credentials;
mod gateway;
mod guesses;
mod inflight;
mod listeners;
mod outages;
mod policy_state;
mod replicas;
pub mod report;
mod routes;
mod session;
mod settings;
pub mod settings_json;
mod sign_in;
mod stages;
mod telemetry;
mod tls;
mod ui;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use self::app::App;
pub use self::audit_log::{AUDIT_TARGET, write_audit_line};
pub use self::bodies::BodyLimits;
pub use self::browser::Cors;
pub use self::listeners::Listeners;
pub use self::policy_state::{PolicyState, StoreSettings};
pub use self::routes::Scope;
pub use self::settings::{GatewaySettings, HttpSettings};
pub use self::telemetry::{CaptureSettings, TraceSettings};
pub use self::tls::TlsFiles;

/// No lock here is held over anything that could leave its data half changed.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
