//! What the operator can set about the wire APIs.

use std::num::NonZeroUsize;

use crate::ImageHost;

/// The parts of the config that decoders and encoders read.
pub struct ProtocolSettings {
    /// Whether a field that no decoder knows is an error. Otherwise it is named in a header.
    pub refuses_unknown_fields: bool,
    pub image_hosts: Vec<ImageHost>,
    pub tgi: TgiLimits,
}

/// The limits that TGI's routes enforce, and that its `/info` reports.
#[derive(Clone, Copy)]
pub struct TgiLimits {
    pub best_of: usize,
    pub stop_sequences: usize,
    pub top_n_tokens: usize,
    /// This one is only reported here. The server enforces it, for every API.
    pub max_concurrent_requests: Option<NonZeroUsize>,
}
