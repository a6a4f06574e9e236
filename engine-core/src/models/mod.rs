//! Model families, each written once for every device.

mod llama;

use anyhow::Result;
pub(crate) use llama::Llama;
use roundhouse_kernels::{Batch, Draw, Drawn};

/// A model on its device, with its KV pool.
pub(crate) trait Model: Send + 'static {
    /// Stores the batch's keys and values, and computes the logits that it wants.
    fn forward(&mut self, batch: &Batch);
    /// Draws from those logits. An error means that the device is lost.
    fn sample(&mut self, draws: &[Draw], out: &mut [Option<Drawn>]) -> Result<()>;
}
