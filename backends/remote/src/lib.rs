//! Backends over HTTP. What is particular to an engine is a [`Dialect`], one file each and mostly data;
//! [`Remote`] speaks any of them.

mod body;
mod client;
mod connections;
mod dialect;
mod encode;
mod endpoint;
mod engines;
mod grammar;
mod probe;
mod refusal;
mod remote;
mod stream;
#[cfg(test)]
mod tests;

pub use body::RENAMABLE;
pub use dialect::Dialect;
pub use endpoint::{Access, Endpoint, Url};
pub use engines::DIALECTS;
pub use probe::{Card, recognise};
pub use remote::{Remote, Settings};
