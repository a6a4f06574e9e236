//! Which devices native backends run on. A reload or an upgrade passes this on, so that it moves no model by
//! accident.

use serde::{Deserialize, Serialize};

/// A native backend that runs on a GPU, or on the CPU by the choice of `auto`. An upgrade passes these to a
/// later version as JSON.
#[derive(Clone, Deserialize, Serialize)]
pub struct DeviceUse {
    pub(super) backend: String,
    /// The folder or file of its model.
    pub(super) model: String,
    /// As the key `device` spells it.
    pub(super) device: String,
}

/// The engines that run while a config is loaded.
pub enum DevicesInUse {
    Known(Vec<DeviceUse>),
    /// They are another process's, which has not said.
    Unknown,
}
