//! Token ids in, token ids out: a scheduler, a paged KV pool, models and weight files.
//!
//! This crate knows no HTTP, chat or tenant.

mod bench;
mod config;
mod doctor;
mod drafter;
mod encoder;
mod engine;
mod gguf;
mod guide;
mod job;
mod load;
mod lora;
mod models;
mod placement;
mod rope;
mod scheduler;
mod sequence;
mod shapes;
mod weights;
mod worker;

pub use bench::bench;
pub use config::check_config;
pub use doctor::{Depth, doctor};
pub use encoder::{Encoder, EncoderLimits, Text};
pub use engine::{Engine, Limits, Load, Refusal};
pub use gguf::gguf_files;
pub use guide::{Guide, Standing};
pub use job::{Ending, Job, Output, Outputs};
pub use load::{KvCacheType, MAX_STEP_TOKENS, Options, Quantize};
pub use lora::{ADAPTER_FILES, check_adapter};
pub use placement::{Placement, PreviousDevice};
pub use roundhouse_kernels::{Drawn, Isa, Sampler};
