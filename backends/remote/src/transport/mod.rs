//! HTTP towards one server.

pub(crate) mod http1;
mod upstream;

pub use self::upstream::{Upstream, UpstreamOptions, Url};
