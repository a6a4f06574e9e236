//! The operations that a model is written in, and the devices that run them.
//!
//! This crate knows no model: only matrices, rows of activations and a paged KV pool.

mod batch;
mod blocks;
pub mod check;
mod cpu;
mod device;
mod draw;
mod gpu;
mod tensor;

pub use batch::{BLOCK_TOKENS, Batch, Focus, KvShape, Span};
pub use cpu::{Cpu, Isa};
pub use device::{Device, Pick};
pub use draw::{Draw, Drawn, MAX_TOP_LOGPROBS, Sampler};
pub use gpu::{Api, Gpu, GpuId, NoGpu, Variant};
pub use tensor::{Dtype, Tensor, widen_fp8};
