//! The vendors, and whether a machine has their GPUs.

use std::fmt;

use anyhow::Result;

use super::{cuda, hip};

/// A vendor's programming interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Api {
    Cuda,
    Hip,
}

impl Api {
    pub const ALL: [Self; 2] = [Self::Cuda, Self::Hip];

    /// The number of devices. The error is a [`NoGpu`] where there is none, and anything else where
    /// the driver is broken.
    pub fn devices(self) -> Result<usize> {
        match self {
            Self::Cuda => cuda::devices(),
            Self::Hip => hip::devices(),
        }
    }
}

/// Why a machine has no GPU of a kind.
#[derive(Debug)]
pub struct NoGpu(pub(super) String);

impl fmt::Display for NoGpu {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for NoGpu {}

impl fmt::Display for Api {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(if *self == Self::Cuda { "cuda" } else { "hip" })
    }
}
