//! Token ids in, token ids out: a scheduler, a paged KV pool, models and weight files.
//!
//! This crate knows no HTTP, chat or tenant.

mod bench;
mod config;
mod disk;
mod doctor;
mod encoder;
mod engine;
mod gguf;
mod guide;
mod images;
mod job;
mod layers;
mod load;
mod models;
mod open;
mod options;
mod scheduler;
mod sequence;
mod speculate;
mod status;
mod weights;
mod worker;

pub use bench::bench;
pub use doctor::{Depth, doctor};
pub use encoder::{Encoder, EncoderInput, EncoderLimits};
pub use engine::Engine;
pub use gguf::{gguf_files, lacks_gguf_header};
pub use guide::{GrammarState, Guide};
pub use images::{Image, ImageLayout, ImageProcessor, Size};
pub use job::{EndReason, Job, Output, Outputs, SubmitError};
pub use models::heads::head_suffix;
pub use models::vision::{PROCESSOR_FILES, check_projector};
pub use open::{Companions, check_config, check_draft};
pub use options::{KvCacheType, MAX_STEP_TOKENS, Options, Placement, PreviousDevice, Quantize};
pub use roundhouse_kernels::{Isa, SampledToken, Sampler};
pub use status::{Limits, Load};
pub use weights::lora::{ADAPTER_FILES, check_adapter};
