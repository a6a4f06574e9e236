//! Model families, each written once for every device.

mod adapters;
mod experts;
mod llama;
mod loader;

use anyhow::{Result, bail};
pub(crate) use llama::Llama;
use roundhouse_kernels::{Batch, Dtype, SampleRequest, SampledToken};

/// How a model is laid out on its device.
#[derive(Clone, Copy)]
pub(crate) struct Layout {
    pub(crate) step_tokens: usize,
    /// Rows of logits.
    pub(crate) sequences: usize,
    /// Rounds the layers' matrices to float8.
    pub(crate) fp8: bool,
    /// Or to this block format.
    pub(crate) blocks: Option<Dtype>,
}

/// A model on its device, with its KV pool.
pub(crate) trait Model: Send + 'static {
    /// Stores the batch's keys and values, and computes the logits that it wants.
    fn forward(&mut self, batch: &Batch);
    /// Draws from those logits. An error means that the device is lost.
    fn sample(&mut self, sample_requests: &[SampleRequest], out: &mut [Option<SampledToken>]) -> Result<()>;
    /// Starts those draws without waiting, if the device can; one more step may then be submitted.
    fn start_sample(&mut self, _draws: &[SampleRequest]) -> bool {
        false
    }
    /// Waits for the oldest draws that were started.
    fn finish_sample(&mut self, _out: &mut [Option<SampledToken>]) -> Result<()> {
        bail!("no draws were started")
    }
}
