//! What the layers share while a step runs: the device, the buffers and the caches.

use anyhow::Result;
use roundhouse_kernels::{Batch, Device, ExpertRows, KvShape, ROPE_AXES};

use super::adapters::LoraBatch;
use crate::config::Rope;

/// The widths that the buffers of those names must have room for. A layer sets each to the width that it needs.
#[derive(Clone, Copy, Default)]
pub(super) struct Widths {
    pub(super) projected: usize,
    pub(super) inner: usize,
    pub(super) mixed: usize,
    pub(super) gated: usize,
    pub(super) gates: usize,
    pub(super) branches: usize,
    pub(super) post_normed: usize,
    pub(super) per_layer: usize,
    pub(super) experts: [usize; 3],
    /// Not a width: the number of experts that a token is routed to.
    pub(super) chosen: usize,
}

impl Widths {
    pub(super) fn each(&mut self) -> [&mut usize; 12] {
        let Self { projected, inner, mixed, gated, gates, branches, post_normed, per_layer, experts, chosen } =
            self;
        let [expert_projected, expert_gated, expert_results] = experts;
        [
            projected,
            inner,
            mixed,
            gated,
            gates,
            branches,
            post_normed,
            per_layer,
            expert_projected,
            expert_gated,
            expert_results,
            chosen,
        ]
    }
}

/// The buffers that a step's activations pass through, allocated once.
pub(super) struct Activations<D: Device> {
    /// In float32, as is `gates`.
    pub(super) residual: D::Rows,
    /// The input of a block.
    pub(super) normed: D::Rows,
    /// The result of a block's first matrix.
    pub(super) projected: D::Rows,
    /// With `mixed`, the stages between that and `gated`.
    pub(super) inner: D::Rows,
    pub(super) mixed: D::Rows,
    /// The input of a block's last matrix.
    pub(super) gated: D::Rows,
    /// The result of that matrix.
    pub(super) delta: D::Rows,
    /// The same after a norm.
    pub(super) post_normed: D::Rows,
    /// The logits of a router, or the gates of a recurrence.
    pub(super) gates: D::Rows,
    pub(super) experts: ExpertRows<D>,
    /// The sum of a block's branches.
    pub(super) branches: D::Rows,
    /// Every layer's own embedding of each token.
    pub(super) per_layer: D::Rows,
}

impl<D: Device> Activations<D> {
    pub(super) fn new(device: &mut D, tokens: usize, hidden: usize, widths: Widths) -> Result<Self> {
        Ok(Self {
            residual: device.rows(tokens, hidden)?,
            normed: device.narrow_rows(tokens, hidden)?,
            projected: device.narrow_rows(tokens, widths.projected)?,
            inner: device.narrow_rows(tokens, widths.inner)?,
            mixed: device.narrow_rows(tokens, widths.mixed)?,
            gated: device.narrow_rows(tokens, widths.gated)?,
            delta: device.narrow_rows(tokens, hidden)?,
            post_normed: device.narrow_rows(tokens, widths.post_normed)?,
            gates: device.rows(tokens, widths.gates)?,
            experts: ExpertRows::new(device, tokens, widths.chosen, widths.experts)?,
            branches: device.narrow_rows(tokens, widths.branches)?,
            per_layer: device.narrow_rows(tokens, widths.per_layer)?,
        })
    }
}

/// One set of rotary frequencies, and their rotations for the current step.
pub(super) struct Rotations<D: Device> {
    pub(super) frequencies: D::Rows,
    pub(super) magnitudes: Option<D::Rows>,
    pub(super) rows: D::Rows,
}

impl<D: Device> Rotations<D> {
    pub(super) fn new(device: &mut D, rope: &Rope, head_dim: usize, tokens: usize) -> Result<Self> {
        let half = head_dim / 2;
        let axes = if rope.sections.is_some() { ROPE_AXES } else { 1 };
        let mut frequencies = vec![0.0; axes * half];
        for (pair, frequency) in rope.frequencies.iter().enumerate() {
            frequencies[rope.axis(pair) * half + pair] = *frequency;
        }
        let magnitudes = rope.magnitude.map(|magnitude| {
            let mut magnitudes = vec![1.0; half];
            magnitudes[..rope.frequencies.len()].fill(magnitude);
            device.upload(&magnitudes, half)
        });
        Ok(Self {
            magnitudes: magnitudes.transpose()?,
            frequencies: device.upload(&frequencies, half)?,
            rows: device.rows(tokens, head_dim)?,
        })
    }
}

/// The parts of a [`Runtime`] that a model and its draft head each have their own of.
pub(super) struct Workspace<D: Device> {
    pub(super) rows: Activations<D>,
    pub(super) lora: LoraBatch<D>,
    pub(super) rotations: Vec<Rotations<D>>,
    pub(super) epsilon: f32,
}

/// All that a step changes. The weights are not part of it.
pub(super) struct Runtime<D: Device> {
    pub(super) device: D,
    pub(super) rows: Activations<D>,
    pub(super) lora: LoraBatch<D>,
    pub(super) rotations: Vec<Rotations<D>>,
    /// One for each shape of layer.
    pub(super) kv_pools: Vec<D::KvPool>,
    pub(super) kv_shapes: Vec<KvShape>,
    pub(super) states: Option<D::StatePool>,
    pub(super) epsilon: f32,
}

impl<D: Device> Runtime<D> {
    pub(super) fn trade(&mut self, other: &mut Workspace<D>) {
        std::mem::swap(&mut self.rows, &mut other.rows);
        std::mem::swap(&mut self.lora, &mut other.lora);
        std::mem::swap(&mut self.rotations, &mut other.rotations);
        std::mem::swap(&mut self.epsilon, &mut other.epsilon);
    }

    /// Prepares what every layer needs to know of a batch.
    pub(super) fn begin(&mut self, batch: &Batch) {
        self.device.begin(batch);
        self.lora.begin(&mut self.device, batch);
        for Rotations { frequencies, magnitudes, rows } in &mut self.rotations {
            self.device.rotations(frequencies, magnitudes.as_ref(), batch, rows);
        }
    }
}
