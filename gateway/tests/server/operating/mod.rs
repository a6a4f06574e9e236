//! Running it as a service: TLS, changes under load, limits, and what it tells of itself.

pub mod changes;
mod examples;
mod import;
mod incidents;
mod limits;
mod telemetry;
mod tls;
