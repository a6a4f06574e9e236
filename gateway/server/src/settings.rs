//! What the server takes from a config, at the start and at each reload. Paths and defaults are resolved.

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::Duration;

use roundhouse_policies::{BorrowedFallbacks, Rules};
use roundhouse_protocols::ProtocolSettings;

use crate::{BodyLimits, CaptureSettings, Cors, TlsFiles};

/// The settings that hold from the first connection on, while the models may still be loading.
pub struct HttpSettings {
    pub protocols: ProtocolSettings,
    pub cors: Cors,
    pub tls: Option<TlsFiles>,
    pub bodies: BodyLimits,
    /// How long a client may go without reading its response.
    pub write_timeout: Duration,
    /// How long a stop waits for open requests.
    pub drain_timeout: Duration,
    pub audit_log: Option<PathBuf>,
}

/// The settings that take effect together with a router.
pub struct GatewaySettings {
    pub rules: Rules,
    pub borrowed_fallbacks: BorrowedFallbacks,
    /// The model that each alias stands for.
    pub aliases: HashMap<String, String>,
    /// By tenant.
    pub captures: HashMap<String, CaptureSettings>,
    pub max_queued_bytes: usize,
}
