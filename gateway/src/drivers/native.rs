//! The settings of `driver = "native"`.

use std::num::NonZeroUsize;

use roundhouse_native::{Isa, Options, Placement, Quantize};
use serde::Deserialize;

use crate::config::{Text, parsed};

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NativeSettings {
    pub model: Text,
    #[serde(default, deserialize_with = "parsed")]
    pub device: Option<Placement>,
    #[serde(default, deserialize_with = "parsed")]
    pub quantize: Option<Quantize>,
    pub threads: Option<NonZeroUsize>,
    #[serde(default, deserialize_with = "parsed")]
    pub isa: Option<Isa>,
    pub kv_cache_tokens: Option<NonZeroUsize>,
    pub step_tokens: Option<NonZeroUsize>,
    pub max_running: Option<NonZeroUsize>,
    pub max_queued: Option<usize>,
    pub max_concurrent: Option<NonZeroUsize>,
}

impl NativeSettings {
    pub(super) fn options(&self) -> Options {
        Options {
            device: self.device,
            quantize: self.quantize,
            threads: self.threads,
            isa: self.isa,
            kv_cache_tokens: self.kv_cache_tokens,
            step_tokens: self.step_tokens,
            max_running: self.max_running,
            max_queued: self.max_queued,
        }
    }
}
