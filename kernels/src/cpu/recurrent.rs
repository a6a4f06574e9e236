//! Recurrent layers: a short convolution, and heads whose matrices take in one token after another.
//!
//! Every token goes through the same operations in the same order, so the results do not depend on how a
//! sequence is cut into steps. Channels, and the columns of a head's matrix, do not affect each other. They
//! are shared out in strips that stay in the first-level cache while a span's tokens pass.

use anyhow::{Context, Result};
use memmap2::MmapMut;

use super::pool::Disjoint;
use super::rowwise::times_sigmoid;
use super::simd::{LANES, Simd, vectorised};
use super::{Cpu, Rows, lock, memory, scratch};
use crate::router::sigmoid;
use crate::{Batch, CONVOLUTION_TAPS, Recurrence, Span, StateShape};

const HISTORY: usize = CONVOLUTION_TAPS - 1;
/// The channels of a convolution that one thread takes at a time.
const CHANNEL_STRIP: usize = 256;
const STRIP_VECTORS: usize = 4;
/// The columns of a matrix that lie together, key after key.
const STRIP: usize = STRIP_VECTORS * LANES;

/// The slots for recurrent states. Their memory is touched only as they are used.
pub struct StatePool {
    shape: StateShape,
    data: MmapMut,
}

/// One layer's part of every slot: the history of its convolution, and then its strips.
pub(super) struct Layer<'a> {
    shape: StateShape,
    start: usize,
    data: Disjoint<'a, f32>,
}

fn history_len(shape: StateShape) -> usize {
    shape.history_len().next_multiple_of(LANES)
}

fn strips_in_head(shape: StateShape) -> usize {
    shape.value_dim.div_ceil(STRIP)
}

fn layer_len(shape: StateShape) -> usize {
    history_len(shape) + shape.heads * strips_in_head(shape) * shape.key_dim * STRIP
}

fn slot_bytes(shape: StateShape) -> usize {
    shape.layers * layer_len(shape) * size_of::<f32>()
}

impl StatePool {
    pub(super) fn new(shape: StateShape, slots: usize) -> Result<Self> {
        let bytes = slots.checked_mul(slot_bytes(shape));
        let data = memory::map(bytes.context("the recurrent states are too large")?)?;
        // Advice only: a system without huge pages refuses it.
        #[cfg(target_os = "linux")]
        let _ = data.advise(memmap2::Advice::HugePage);
        Ok(Self { shape, data })
    }

    pub(super) fn slot(&self, slot: u32) -> &[u8] {
        let bytes = slot_bytes(self.shape);
        &self.data[slot as usize * bytes..][..bytes]
    }

    pub(super) fn slot_mut(&mut self, slot: u32) -> &mut [u8] {
        let bytes = slot_bytes(self.shape);
        &mut self.data[slot as usize * bytes..][..bytes]
    }

    pub(super) fn layer(&mut self, layer: usize) -> Layer<'_> {
        let shape = self.shape;
        assert!(layer < shape.layers);
        Layer {
            shape,
            start: layer * layer_len(shape),
            data: Disjoint::new(bytemuck::cast_slice_mut(&mut self.data)),
        }
    }
}

impl Layer<'_> {
    /// # Safety
    /// No other thread writes these values, and none reads them if this one writes them.
    #[expect(clippy::mut_from_ref)]
    unsafe fn part(&self, slot: u32, start: usize, len: usize) -> &mut [f32] {
        let slot_start = slot as usize * self.shape.layers * layer_len(self.shape);
        // SAFETY: the caller's promise.
        unsafe { self.data.slice(slot_start + self.start + start, len) }
    }

    /// Copies a part of the state that a span starts from. Several spans may read one slot, and then none writes it.
    fn load(&self, span: &Span, start: usize, out: &mut [f32]) {
        let Some(slot) = span.state else { return out.fill(0.0) };
        let first = slot as usize * self.shape.layers * layer_len(self.shape) + self.start + start;
        // SAFETY: if this span writes the slot, this thread does so, and later.
        out.copy_from_slice(unsafe { self.data.read(first, out.len()) });
    }
}

pub(super) fn convolve(
    cpu: &mut Cpu,
    x: &Rows,
    weights: &Rows,
    silu: bool,
    batch: &Batch,
    states: Layer,
    out: &mut Rows,
) {
    let isa = cpu.isa;
    let channels = states.shape.channels;
    assert!([out.width, weights.width] == [channels; 2] && weights.len == CONVOLUTION_TAPS + 1);
    let out = Disjoint::new(out.resize(x.len));
    let strips = channels.div_ceil(CHANNEL_STRIP);
    cpu.pool.run(batch.spans.len() * strips, |items, _| {
        for item in items {
            let span = &batch.spans[item / strips];
            let first = item % strips * CHANNEL_STRIP;
            let len = CHANNEL_STRIP.min(channels - first);
            let mut history = [[0.0; CHANNEL_STRIP]; HISTORY];
            for (age, history) in history.iter_mut().enumerate() {
                states.load(span, age * channels + first, &mut history[..len]);
            }
            let weights = std::array::from_fn(|tap| &weights.row(tap)[first..][..len]);
            for row in span.rows.clone() {
                let inputs: [&[f32]; CONVOLUTION_TAPS] =
                    std::array::from_fn(|tap| match (row - span.rows.start + tap).checked_sub(HISTORY) {
                        Some(index) => &x.row(span.rows.start + index)[first..][..len],
                        None => &history[row - span.rows.start + tap][..len],
                    });
                // SAFETY: each item has its own columns of its own rows, and of the slots that those are saved in.
                unsafe {
                    convolve_row(isa, inputs, weights, silu, out.slice(row * channels + first, len));
                    if let Some(slot) = batch.saved_states[row] {
                        for (age, input) in inputs[1..].iter().enumerate() {
                            states.part(slot, age * channels + first, len).copy_from_slice(input);
                        }
                    }
                }
            }
        }
    });
}

vectorised! {
    fn convolve_row<S>(inputs: [&[f32]; CONVOLUTION_TAPS], weights: [&[f32]; CONVOLUTION_TAPS + 1], silu: bool, out: &mut [f32]) {
        for (index, out) in out.chunks_mut(LANES).enumerate() {
            let at = index * LANES;
            let mut sum = S::read(&weights[CONVOLUTION_TAPS][at..], 0.0);
            for tap in 0..CONVOLUTION_TAPS {
                sum = sum.fma(S::read(&inputs[tap][at..], 0.0), S::read(&weights[tap][at..], 0.0));
            }
            if silu { times_sigmoid(sum, sum) } else { sum }.write(out);
        }
    }
}

/// The operands of [`recur`], as [`Device::recur`](crate::Device::recur) describes them.
pub(super) struct Inputs<'a> {
    pub(super) recurrence: Recurrence,
    pub(super) qkv: &'a Rows,
    pub(super) gates: &'a Rows,
    pub(super) parameters: &'a Rows,
    pub(super) batch: &'a Batch,
}

/// What one strip of a head's matrix takes in of one token.
struct Token<'a> {
    query: &'a [f32],
    key: &'a [f32],
    values: &'a [f32],
    decay: f32,
    /// What the update is multiplied by.
    strength: f32,
    skip: f32,
    delta_rule: bool,
}

impl Inputs<'_> {
    fn token(&self, shape: StateShape, row: usize, head: usize, first_column: usize) -> Token<'_> {
        let Recurrence { delta_rule, keys_in_turns } = self.recurrence;
        let key_head =
            if keys_in_turns { head % shape.key_heads } else { head / (shape.heads / shape.key_heads) };
        let (queries, rest) = self.qkv.row(row).split_at(shape.keys_width());
        let (keys, values) = rest.split_at(shape.keys_width());
        let [rate, bias, skip] = [0, 1, 2].map(|parameter| self.parameters.row(parameter)[head]);
        let gates = self.gates.row(row);
        let gate = gates[head] + bias;
        let step = if gate > 20.0 { gate } else { gate.exp().ln_1p() };
        Token {
            query: &queries[key_head * shape.key_dim..][..shape.key_dim],
            key: &keys[key_head * shape.key_dim..][..shape.key_dim],
            values: &values[head * shape.value_dim + first_column..]
                [..STRIP.min(shape.value_dim - first_column)],
            // Smaller factors would make numbers so small that processors are slow on them.
            decay: if rate * step < -40.0 { 0.0 } else { (rate * step).exp() },
            strength: if delta_rule { sigmoid(gates[shape.heads + head]) } else { step },
            skip,
            delta_rule,
        }
    }
}

pub(super) fn recur(cpu: &mut Cpu, inputs: &Inputs, states: Layer, out: &mut Rows) {
    let Cpu { isa, pool, buffers, .. } = cpu;
    let isa = *isa;
    let shape = states.shape;
    let batch = inputs.batch;
    assert_eq!(out.width, shape.values_width());
    let out = Disjoint::new(out.resize(inputs.qkv.len));
    let strips = shape.heads * strips_in_head(shape);
    let len = shape.key_dim * STRIP;
    pool.stream(batch.spans.len() * strips, |items, thread| {
        let mut buffer = lock(&buffers[thread]);
        let spare = scratch(&mut buffer, len);
        for item in items {
            let span = &batch.spans[item / strips];
            let strip = item % strips;
            let head = strip / strips_in_head(shape);
            let first_column = strip % strips_in_head(shape) * STRIP;
            let start = history_len(shape) + strip * len;
            let in_place = span.state.filter(|slot| batch.saved_states[span.rows.clone()] == [Some(*slot)]);
            let matrix = match in_place {
                // SAFETY: a slot that is written belongs to one span, and each strip of it to one item.
                Some(slot) => unsafe { states.part(slot, start, len) },
                None => {
                    states.load(span, start, spare);
                    &mut *spare
                }
            };
            for row in span.rows.clone() {
                let token = inputs.token(shape, row, head, first_column);
                let first = row * shape.values_width() + head * shape.value_dim + first_column;
                // SAFETY: each item has its own columns of its own rows.
                take_in(isa, &token, matrix.as_chunks_mut().0, unsafe {
                    out.slice(first, token.values.len())
                });
                if in_place.is_none()
                    && let Some(slot) = batch.saved_states[row]
                {
                    // SAFETY: as above.
                    unsafe { states.part(slot, start, len) }.copy_from_slice(matrix);
                }
            }
        }
    });
}

#[inline(always)]
fn vectors<S: Simd>(values: &[f32]) -> [S; STRIP_VECTORS] {
    let mut vectors = [S::splat(0.0); STRIP_VECTORS];
    for (vector, part) in vectors.iter_mut().zip(values.chunks(LANES)) {
        *vector = S::read(part, 0.0);
    }
    vectors
}

vectorised! {
    fn take_in<S>(token: &Token, matrix: &mut [[f32; STRIP]], out: &mut [f32]) {
        let values = vectors::<S>(token.values);
        let decay = S::splat(token.decay);
        let mut updates = [S::splat(0.0); STRIP_VECTORS];
        if token.delta_rule {
            for (line, key) in matrix.iter().zip(token.key) {
                for v in 0..STRIP_VECTORS {
                    updates[v] = updates[v].fma(S::read(&line[v * LANES..], 0.0), S::splat(*key));
                }
            }
        }
        let mut sums = values;
        for v in 0..STRIP_VECTORS {
            updates[v] = values[v].sub(updates[v].mul(decay)).mul(S::splat(token.strength));
            sums[v] = values[v].mul(S::splat(token.skip));
        }
        for ((line, key), query) in matrix.iter_mut().zip(token.key).zip(token.query) {
            for v in 0..STRIP_VECTORS {
                let updated = S::read(&line[v * LANES..], 0.0).mul(decay).fma(updates[v], S::splat(*key));
                updated.write(&mut line[v * LANES..]);
                sums[v] = sums[v].fma(updated, S::splat(*query));
            }
        }
        for (sum, out) in sums.into_iter().zip(out.chunks_mut(LANES)) {
            sum.write(out);
        }
    }
}
