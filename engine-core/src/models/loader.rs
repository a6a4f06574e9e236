//! From named tensors to what a layer holds on its device.

use anyhow::{Context, Result};
use roundhouse_kernels::{Device, Dtype, Tensor};

use super::Layout;
use super::adapters::{LoraBatch, LoraWeights};
use crate::config::Config;
use crate::weights::{StoredTensor, Weights};

/// A matrix, with what may be added to its product.
pub(super) struct Linear<D: Device> {
    matrix: D::Matrix,
    bias: Option<D::Rows>,
    /// What each adapter adds to the product, if anything.
    updates: Vec<Option<LoraWeights<D>>>,
}

impl<D: Device> Linear<D> {
    pub(super) fn apply(
        &self,
        device: &mut D,
        lora_batch: &mut LoraBatch<D>,
        x: &D::Rows,
        out: &mut D::Rows,
    ) {
        device.matmul(x, &self.matrix, out);
        if let Some(bias) = &self.bias {
            device.add_bias(out, bias);
        }
        lora_batch.add(device, &self.updates, x, out);
    }
}

/// The parts of a module that are multiplied together: each a name, and its number of outputs.
pub(super) type Parts<'a> = &'a [(&'a str, usize)];

/// Takes tensors from the weights by name, and puts them on the device in the format that was asked for.
pub(super) struct Loader<D: Device> {
    device: D,
    weights: Weights,
    layout: Layout,
    /// Gemma's norms are stored less one, except in GGUF.
    norm_offset: f32,
    lora_batch: LoraBatch<D>,
    /// The first matrix that could not be rounded to blocks.
    unrounded: Option<String>,
}

impl<D: Device> Loader<D> {
    pub(super) fn new(device: D, config: &Config, weights: Weights, layout: Layout) -> Self {
        let norm_offset = f32::from(config.family.gemma && !weights.is_gguf());
        Self { device, weights, layout, norm_offset, lora_batch: LoraBatch::default(), unrounded: None }
    }

    fn norm_values(&mut self, name: &str, len: usize, factor: f32) -> Result<Vec<f32>> {
        let stored = self.weights.take(&format!("{name}.weight"), &[len])?.values()?;
        Ok(stored.into_iter().map(|value| (value + self.norm_offset) * factor).collect())
    }

    pub(super) fn norm(&mut self, name: &str, len: usize, factor: f32) -> Result<D::Rows> {
        let values = self.norm_values(name, len, factor)?;
        self.device.upload(&values, len)
    }

    /// Each of the `norms` of a module, in as many rows as go with its name.
    pub(super) fn norms(&mut self, module: &str, norms: [(&str, usize); 2], len: usize) -> Result<D::Rows> {
        let mut values = Vec::new();
        for (name, rows) in norms {
            values.extend(self.norm_values(&format!("{module}.{name}"), len, 1.0)?.repeat(rows));
        }
        self.device.upload(&values, len)
    }

    fn stored(&mut self, name: &str, shape: [usize; 2], blocks: Option<Dtype>) -> Result<StoredTensor> {
        let stored = self.weights.take(&format!("{name}.weight"), &shape)?;
        let Some(blocks) = blocks else { return Ok(stored) };
        let rounded = stored.rounded(blocks).with_context(|| format!("cannot read `{name}`"))?;
        if rounded.is_none() {
            self.unrounded.get_or_insert_with(|| name.to_owned());
        }
        Ok(rounded.unwrap_or(stored))
    }

    /// A row for each token. Its errors go straight into the logits, so it is never float8 or four bits.
    pub(super) fn table(&mut self, name: &str, tokens: usize, width: usize) -> Result<D::Matrix> {
        let stored = self.stored(name, [tokens, width], self.layout.blocks.map(|_| Dtype::Q8_0))?;
        self.device.matrix(&[&stored]).with_context(|| format!("cannot load `{name}`"))
    }

    /// A matrix that is never rounded.
    pub(super) fn exact(&mut self, name: &str, outputs: usize, inputs: usize) -> Result<D::Matrix> {
        let stored = self.stored(name, [outputs, inputs], None)?;
        self.device.matrix(&[&stored]).with_context(|| format!("cannot load `{name}`"))
    }

    pub(super) fn matrix(&mut self, module: &str, parts: Parts, inputs: usize) -> Result<D::Matrix> {
        let take = |(name, outputs): &(&str, usize)| {
            self.stored(&format!("{module}.{name}"), [*outputs, inputs], self.layout.blocks)
        };
        let stored = parts.iter().map(take).collect::<Result<Vec<_>>>()?;
        let tensors: Vec<&dyn Tensor> = stored.iter().map(|part| part as _).collect();
        let stays_fp8 = self.device.has_fp8() && tensors.iter().all(|part| part.fp8_scales().is_some());
        let matrix = if self.layout.fp8 || stays_fp8 {
            self.device.fp8_matrix(&tensors)
        } else {
            self.device.matrix(&tensors)
        };
        matrix.with_context(|| format!("cannot load `{module}`"))
    }

    pub(super) fn linear(
        &mut self,
        module: &str,
        parts: Parts,
        inputs: usize,
        biased: bool,
    ) -> Result<Linear<D>> {
        let matrix = self.matrix(module, parts, inputs)?;
        let mut bias = Vec::new();
        if biased {
            for (name, outputs) in parts {
                bias.extend(self.weights.take(&format!("{module}.{name}.bias"), &[*outputs])?.values()?);
            }
        }
        let bias = biased.then(|| self.device.upload(&bias, bias.len())).transpose()?;
        let updates = self.weights.adapters.iter_mut().map(|lora| {
            let update =
                self.lora_batch.load(&mut self.device, lora, module, parts, inputs, self.layout.step_tokens);
            update.with_context(|| format!("the adapter `{}`", lora.name))
        });
        Ok(Linear { matrix, bias, updates: updates.collect::<Result<_>>()? })
    }

    pub(super) fn finish(mut self) -> Result<(D, LoraBatch<D>)> {
        if let Some(name) = self.unrounded {
            tracing::warn!(
                "`quantize` leaves matrices such as `{name}` as they are: their width is no multiple of 32"
            );
        }
        self.weights.discard("lm_head.weight");
        let adapters = std::mem::take(&mut self.weights.adapters);
        self.weights.finish()?;
        adapters.iter().try_for_each(crate::weights::lora::Lora::finish)?;
        Ok((self.device, self.lora_batch))
    }
}
