//! From named tensors to what a layer holds on its device.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use roundhouse_kernels::{Device, Dtype, KvShape, Tensor};

use super::Config;
use super::adapters::LoraBatch;
use super::linear::Part;
use super::runtime::{Activations, Rotations, Widths, Workspace};
use crate::config::Rope;
use crate::weights::lora::Lora;
use crate::weights::{StoredTensor, Weights};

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

/// Where a layer's keys and values are.
#[derive(Clone, Copy)]
pub(super) struct KvPlace {
    pub(super) pool: usize,
    pub(super) layer: usize,
}

/// Takes tensors from the weights by name, and puts them on the device in the format that was asked for. It also
/// notes the buffers and caches that the layers ask for, which are made once tensors have vouched for their sizes.
pub(super) struct Loader<'a, D: Device> {
    pub(super) device: D,
    pub(super) config: &'a Config,
    pub(super) weights: Weights,
    pub(super) layout: Layout,
    pub(super) lora: LoraBatch<D>,
    pub(super) widths: Widths,
    /// Each with the size of its heads.
    pub(super) ropes: Vec<(Rope, usize)>,
    pub(super) kv_shapes: Vec<KvShape>,
    /// By the number of the model's layer.
    pub(super) kv_places: BTreeMap<usize, KvPlace>,
    pub(super) recurrent_layers: usize,
    /// The first matrix that could not be rounded to blocks.
    pub(super) unrounded: Option<String>,
}

impl<'a, D: Device> Loader<'a, D> {
    pub(super) fn new(device: D, config: &'a Config, weights: Weights, layout: Layout) -> Self {
        Self {
            device,
            config,
            weights,
            layout,
            lora: LoraBatch::default(),
            widths: Widths::default(),
            ropes: Vec::new(),
            kv_shapes: Vec::new(),
            kv_places: BTreeMap::new(),
            recurrent_layers: 0,
            unrounded: None,
        }
    }

    /// Asks for buffers of at least these widths.
    pub(super) fn reserve(&mut self, mut widths: Widths) -> Result<()> {
        // Gates are read one at a time.
        for width in (Widths { gates: 0, chosen: 0, ..widths }).each() {
            ensure!(
                width.is_multiple_of(D::ALIGNMENT),
                "this device needs widths that are multiples of {}; this one is {width}",
                D::ALIGNMENT
            );
        }
        for (reserved, width) in self.widths.each().into_iter().zip(widths.each()) {
            *reserved = *width.max(reserved);
        }
        Ok(())
    }

    /// The index of the rotations for heads of this size.
    pub(super) fn rope(&mut self, rope: &Rope, head_dim: usize) -> usize {
        self.ropes.iter().position(|known| known.0 == *rope && known.1 == head_dim).unwrap_or_else(|| {
            self.ropes.push((rope.clone(), head_dim));
            self.ropes.len() - 1
        })
    }

    /// Gives a layer of the model a place in the pool for its shape.
    pub(super) fn kv_place(&mut self, layer: usize, shape: KvShape) -> KvPlace {
        let is_alike = |known: &KvShape| KvShape { layers: shape.layers, ..*known } == shape;
        let pool = self.kv_shapes.iter().position(is_alike).unwrap_or_else(|| {
            self.kv_shapes.push(KvShape { layers: 0, ..shape });
            self.kv_shapes.len() - 1
        });
        let place = KvPlace { pool, layer: self.kv_shapes[pool].layers };
        self.kv_shapes[pool].layers += 1;
        self.kv_places.insert(layer, place);
        place
    }

    pub(super) fn has(&self, module: &str) -> bool {
        self.weights.has_matrix(&format!("{module}.weight"))
    }

    pub(super) fn values(&mut self, name: &str, len: usize) -> Result<Vec<f32>> {
        self.weights.take(name, &[len])?.values()
    }

    pub(super) fn norm_values(&mut self, module: &str, len: usize, factor: f32) -> Result<Vec<f32>> {
        let stored = self.values(&format!("{module}.weight"), len)?;
        Ok(stored.into_iter().map(|value| (value + self.config.norm_offset) * factor).collect())
    }

    /// The weights of a norm of the whole residual, times `factor`.
    pub(super) fn norm(&mut self, module: &str, factor: f32) -> Result<D::Rows> {
        let values = self.norm_values(module, self.config.hidden, factor)?;
        self.device.upload(&values, values.len())
    }

    fn stored(&mut self, part: &Part, inputs: usize, blocks: Option<Dtype>) -> Result<StoredTensor> {
        let name = format!("{}.weight", part.module);
        let stored = match part.transposed {
            true => self.weights.take_transposed(&name, part.stored_outputs, inputs)?,
            false => self.weights.take(&name, &[part.stored_outputs, inputs])?,
        };
        let stored = part.of(stored);
        let Some(blocks) = blocks else { return Ok(stored) };
        let rounded = stored.rounded(blocks).with_context(|| format!("cannot read `{name}`"))?;
        if rounded.is_none() {
            self.unrounded.get_or_insert(name);
        }
        Ok(rounded.unwrap_or(stored))
    }

    /// A row for each token. Its errors go straight into the logits, so it is never float8 or four bits.
    pub(super) fn table(&mut self, module: &str, width: usize) -> Result<D::Matrix> {
        let part = Part::new(module.to_owned(), self.config.vocabulary);
        let stored = self.stored(&part, width, self.layout.blocks.map(|_| Dtype::Q8_0))?.in_order(None)?;
        self.device.matrix(&[&stored]).with_context(|| format!("cannot load `{module}`"))
    }

    pub(super) fn matrix(
        &mut self,
        parts: &[Part],
        inputs: usize,
        may_be_rounded: bool,
    ) -> Result<D::Matrix> {
        let blocks = if may_be_rounded { self.layout.blocks } else { None };
        let stored =
            parts.iter().map(|part| self.stored(part, inputs, blocks)).collect::<Result<Vec<_>>>()?;
        // Matrices with the same inputs get the same activation order, unless one of them is not quantised.
        let order = stored.iter().find_map(Tensor::input_order).map(<[u32]>::to_vec);
        let stored =
            stored.into_iter().map(|part| part.in_order(order.as_deref())).collect::<Result<Vec<_>>>()?;
        let tensors: Vec<&dyn Tensor> = stored.iter().map(|part| part as _).collect();
        let stays_fp8 = self.device.has_fp8() && tensors.iter().all(|part| part.fp8_scales().is_some());
        let matrix = if may_be_rounded && (self.layout.fp8 || stays_fp8) {
            self.device.fp8_matrix(&tensors)
        } else {
            self.device.matrix(&tensors)
        };
        matrix.with_context(|| format!("cannot load `{}`", parts[0].module))
    }

    /// Makes the buffers that the layers have asked for.
    pub(super) fn workspace(&mut self) -> Result<Workspace<D>> {
        let tokens = self.layout.step_tokens;
        let rows = Activations::new(&mut self.device, tokens, self.config.hidden, self.widths)?;
        let rotations = self
            .ropes
            .iter()
            .map(|(rope, head_dim)| Rotations::new(&mut self.device, rope, *head_dim, tokens));
        let rotations = rotations.collect::<Result<_>>()?;
        Ok(Workspace {
            rows,
            lora: std::mem::take(&mut self.lora),
            rotations,
            epsilon: self.config.norm_epsilon,
        })
    }

    /// Checks that every tensor has found its place.
    pub(super) fn finish(&mut self) -> Result<()> {
        if let Some(name) = &self.unrounded {
            tracing::warn!(
                "`quantize` leaves matrices such as `{name}` as they are: their width is no multiple of 32"
            );
        }
        self.weights.finish()?;
        self.weights.adapters.iter().try_for_each(Lora::finish)
    }
}
