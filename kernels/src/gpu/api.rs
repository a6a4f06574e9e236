//! The vendors, and whether a machine has their GPUs.

use std::fmt;

use anyhow::{Result, ensure};

use super::{cuda, hip};

/// A vendor's programming interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Api {
    Cuda,
    Hip,
}

impl Api {
    pub const ALL: [Self; 2] = [Self::Cuda, Self::Hip];

    /// The number of devices. The error is a [`NoGpu`](super::NoGpu) where there is none, and anything else where
    /// the driver is broken.
    pub fn devices(self) -> Result<usize> {
        match self {
            Self::Cuda => cuda::devices(),
            Self::Hip => hip::devices(),
        }
    }
}

/// One GPU of this machine, written as `cuda:1`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GpuId {
    pub api: Api,
    /// Among the devices that the vendor's driver shows this process.
    pub index: usize,
}

impl GpuId {
    pub fn ensure_present(self) -> Result<()> {
        let api = self.api;
        let count = self.api.devices()?;
        let present = || Vec::from_iter((0..count).map(|index| Self { api, index }.to_string())).join(", ");
        ensure!(self.index < count, "there is no device {self}; this machine has {}", present());
        Ok(())
    }
}

impl fmt::Display for GpuId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}:{}", self.api, self.index)
    }
}
