//! The pool of recurrent states, and the launches of `source/recurrent.cu`.

use anyhow::{Context, Result, ensure};

use super::driver::Handle;
use super::queue::Owned;
use super::transfer::Pieces;
use super::{Gpu, ROW_THREADS, Rows, column_blocks, padded};
use crate::{Batch, CONVOLUTION_TAPS, Recurrence, StateShape};

pub(super) const MAX_KEY_DIM: usize = 256;
/// The lanes that share the keys of one value.
pub(super) const KEY_TEAM: usize = 16;
/// The bits of each size in the kernels' `Heads`.
const SIZE_BITS: usize = 14;

/// The slots for recurrent states, on the device.
pub struct StatePool {
    shape: StateShape,
    data: Owned,
}

/// One layer's part of every slot.
pub(super) struct Layer {
    shape: StateShape,
    /// Where it is in the first slot.
    start: Handle,
}

impl StatePool {
    pub(super) fn slot(&self, slot: u32) -> Pieces {
        let len = self.shape.bytes();
        Pieces { start: self.data.handle + (slot as usize * len) as u64, len, stride: len, count: 1 }
    }

    pub(super) fn layer(&self, layer: usize) -> Layer {
        let shape = self.shape;
        assert!(layer < shape.layers);
        Layer { shape, start: self.data.handle + (layer * shape.bytes() / shape.layers) as u64 }
    }
}

impl Layer {
    fn slot_len(&self) -> u64 {
        (self.shape.bytes() / size_of::<f32>()) as u64
    }
}

impl Gpu {
    pub(super) fn new_state_pool(&mut self, shape: StateShape, slots: usize) -> Result<StatePool> {
        let StateShape { channels, heads, key_dim, value_dim, .. } = shape;
        ensure!(
            (channels | key_dim).is_multiple_of(8)
                && key_dim <= MAX_KEY_DIM
                && (heads | value_dim) >> SIZE_BITS == 0,
            "a GPU needs recurrent layers whose width is a multiple of 8, and whose keys are one up to \
             {MAX_KEY_DIM}; these are {channels} and {key_dim}"
        );
        let bytes = slots.checked_mul(shape.bytes()).context("the recurrent states are too large")?;
        let data = self.queue.allocate(bytes).context("there is no room for the recurrent states")?;
        Ok(StatePool { shape, data })
    }

    pub(super) fn launch_convolution(
        &mut self,
        x: &Rows,
        weights: &Rows,
        silu: bool,
        batch: &Batch,
        states: Layer,
        out: &Rows,
    ) {
        let channels = states.shape.channels;
        assert!([out.width, weights.width] == [channels; 2] && weights.len == CONVOLUTION_TAPS + 1);
        assert!(x.width >= channels && x.width.is_multiple_of(8) && batch.saved_states.len() == x.len);
        let arguments = [
            x.view(),
            weights.view(),
            silu.into(),
            self.step.spans,
            self.step.saved_states,
            states.start,
            states.slot_len(),
            (x.width << 32 | channels) as u64,
            out.view(),
        ];
        self.queue.launch(
            self.kernels.convolve,
            [padded(batch.spans.len()), column_blocks(channels)],
            &arguments,
        );
    }

    pub(super) fn launch_recurrence(
        &mut self,
        recurrence: Recurrence,
        [qkv, gates, parameters]: [&Rows; 3],
        batch: &Batch,
        states: Layer,
        out: &Rows,
    ) {
        let shape = states.shape;
        assert_eq!(
            [qkv.width, out.width],
            [2 * shape.keys_width() + shape.values_width(), shape.values_width()]
        );
        assert!(gates.wide && gates.width == shape.heads * (1 + usize::from(recurrence.delta_rule)));
        assert_eq!(batch.saved_states.len(), qkv.len);
        let flags = usize::from(recurrence.delta_rule) | usize::from(recurrence.keys_in_turns) << 1;
        let fields = [flags, shape.value_dim, shape.key_dim, shape.key_heads, shape.heads];
        let arguments = [
            qkv.view(),
            gates.memory.handle,
            parameters.memory.handle,
            self.step.spans,
            self.step.saved_states,
            states.start + (shape.history_len() * size_of::<f32>()) as u64,
            states.slot_len(),
            fields.into_iter().fold(0, |all, field| all << SIZE_BITS | field as u64),
            out.view(),
        ];
        let grid = [padded(batch.spans.len()), (shape.values_width() * KEY_TEAM).div_ceil(ROW_THREADS)];
        self.queue.launch(self.kernels.recur, grid, &arguments);
    }
}
