//! NVIDIA NIM 2, which is vLLM behind a proxy with its own management routes.

use super::vllm::VLLM;
use crate::dialect::{Dialect, Gauges, Sign};

pub(super) const NIM: Dialect = Dialect {
    name: "nim",
    title: "NIM",
    sign: Sign("/v1/metadata", "/modelInfo", None),
    health: Some("/v1/health/ready"),
    gauges: Some(Gauges { path: "/v1/metrics", ..VLLM.gauges.unwrap() }),
    ..VLLM
};
