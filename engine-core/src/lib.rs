//! Token ids in, token ids out: a scheduler, a paged KV pool, models and weight files.
//!
//! This crate knows no HTTP, chat or tenant.

mod config;
mod engine;
mod job;
mod load;
mod models;
mod scheduler;
mod sequence;
mod weights;
mod worker;

pub use config::check_config;
pub use engine::{Engine, Limits, Load, Refusal};
pub use job::{Ending, Job, Output, Outputs};
pub use load::Options;
pub use roundhouse_kernels::{Drawn, Isa, Sampler};
