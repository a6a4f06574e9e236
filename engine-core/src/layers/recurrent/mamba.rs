//! Mamba-2. Its `C`, `B` and `x` are the queries, keys and values of a recurrence without the delta rule.

use anyhow::{Result, ensure};
use roundhouse_kernels::{Batch, Device, Recurrence, StateShape};

use super::{Heads, RecurrentConfig};
use crate::layers::linear::{Linear, LinearConfig, Part};
use crate::layers::loader::Loader;
use crate::layers::runtime::Runtime;

pub(super) struct Mamba<D: Device> {
    heads: Heads<D>,
    /// A row for each group of heads.
    output_norms: D::Rows,
}

impl<D: Device> Mamba<D> {
    pub(super) fn load(
        load: &mut Loader<D>,
        module: &str,
        config: &RecurrentConfig,
        linear: LinearConfig,
    ) -> Result<Self> {
        let shape = config.shape;
        let StateShape { channels, heads, key_heads, .. } = shape;
        let keys = shape.keys_width();
        let values = shape.values_width();
        let group = values / key_heads;
        ensure!(
            group.is_multiple_of(D::ALIGNMENT),
            "this device cannot run groups of recurrent heads of {group}"
        );
        let gates_are_aligned = !config.biased || heads.is_multiple_of(D::ALIGNMENT);
        ensure!(gates_are_aligned, "this device cannot run {heads} recurrent heads with biases");

        // The stored outputs are the gates of the output, the values, the keys, the queries, and the steps.
        let stored_channel = move |channel: usize| match channel / keys {
            0 => values + keys + channel,
            1 => values + channel - keys,
            _ => channel - 2 * keys,
        };
        let stored = || Part::new(format!("{module}.in_proj"), values + channels + heads);
        let projection = [
            stored().select(channels, move |channel| values + stored_channel(channel)),
            stored().select(values, |output| output),
        ];
        let steps = stored().select(heads, move |head| values + channels + head);
        let loaded = Heads {
            shape,
            projection: Linear::load(load, &projection, linear)?,
            convolution: config.convolution(load, &format!("{module}.conv1d"), stored_channel)?,
            gates: Linear::load(load, &[steps], LinearConfig { may_be_rounded: false, ..linear })?,
            parameters: config.parameters(load, module, true)?,
        };
        let output_norms = load.values(&format!("{module}.norm.weight"), values)?;
        Ok(Self { heads: loaded.reserve(load)?, output_norms: load.device.upload(&output_norms, group)? })
    }

    pub(super) fn forward(&self, runtime: &mut Runtime<D>, batch: &Batch, layer: usize) {
        self.heads.recur(runtime, batch, layer, Recurrence { delta_rule: false, keys_in_turns: false }, None);
        self.heads.gate(runtime);
        runtime.device.norm_heads(&mut runtime.rows.gated, &self.output_norms, runtime.epsilon);
    }
}
