//! NVIDIA NIM 2, which is vLLM behind a proxy with its own management routes.

use super::vllm::VLLM;
use crate::dialect::{Dialect, Fingerprint, LoadMetrics};

pub(super) const NIM: Dialect = Dialect {
    name: "nim",
    title: "NIM",
    fingerprint: Fingerprint { path: "/v1/metadata", pointer: "/modelInfo", expected: None },
    health: Some("/v1/health/ready"),
    load_metrics: Some(LoadMetrics { path: "/v1/metrics", ..VLLM.load_metrics.unwrap() }),
    ..VLLM
};
