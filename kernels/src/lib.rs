//! The operations that a model is written in, and the devices that run them.
//!
//! This crate knows no model: only matrices, rows of activations and a paged KV pool.

mod batch;
mod cpu;
mod device;
mod draw;

pub use batch::{BLOCK_TOKENS, Batch, KvShape, Span};
pub use cpu::{Cpu, Isa};
pub use device::{Device, Dtype, Tensor};
pub use draw::{Draw, Drawn, MAX_TOP_LOGPROBS, Sampler};
