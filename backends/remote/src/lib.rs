//! Backends over HTTP.
//!
//! - `transport` gets a request to a server and its reply back. It knows no engine.
//! - `dialect` writes requests and reads replies as a [`Dialect`] describes them.
//! - `engines` has one `Dialect` for each engine, mostly as data.
//!
//! [`Remote`] joins them into a `Backend`.

mod dialect;
mod engines;
mod recognise;
mod remote;
#[cfg(test)]
mod tests;
mod transport;

pub use dialect::Dialect;
pub use dialect::body::RENAMABLE;
pub use dialect::hosts::known_api_prefix;
pub use dialect::probe::ModelCard;
pub use engines::DIALECTS;
pub use recognise::recognise;
pub use remote::{Remote, Settings};
pub use transport::{Upstream, UpstreamOptions, Url};
