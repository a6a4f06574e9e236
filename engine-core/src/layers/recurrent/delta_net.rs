//! Gated DeltaNet: each head is a memory from keys to values, which decays, and is corrected by the delta rule.

use anyhow::{Result, ensure};
use roundhouse_kernels::{Batch, Device, Recurrence, StateShape};

use super::{Heads, RecurrentConfig};
use crate::layers::linear::{Linear, LinearConfig, Part};
use crate::layers::loader::Loader;
use crate::layers::runtime::Runtime;

/// The epsilon of the L2 norm of queries and keys.
const L2_EPSILON: f32 = 1e-6;

pub(super) struct DeltaNet<D: Device> {
    heads: Heads<D>,
    keys_in_turns: bool,
    /// With these weights an RMS norm is the L2 norm, and also divides the queries by the root of their size.
    key_norms: D::Rows,
    output_norms: D::Rows,
}

/// The outputs of a matrix that has them key head by key head, each with `sizes` of every kind in turn.
fn ungrouped<const N: usize>(module: &str, key_heads: usize, sizes: [usize; N]) -> [Part; N] {
    let group: usize = sizes.iter().sum();
    std::array::from_fn(|kind| {
        let size = sizes[kind];
        let start: usize = sizes[..kind].iter().sum();
        let order = move |output| output / size * group + start + output % size;
        Part::new(module.to_owned(), key_heads * group).select(key_heads * size, order)
    })
}

impl<D: Device> DeltaNet<D> {
    pub(super) fn load(
        load: &mut Loader<D>,
        module: &str,
        config: &RecurrentConfig,
        keys_in_turns: bool,
        linear: LinearConfig,
    ) -> Result<Self> {
        let shape = config.shape;
        let StateShape { channels, heads, key_heads, key_dim, value_dim, .. } = shape;
        ensure!(
            value_dim.is_multiple_of(D::ALIGNMENT),
            "this device cannot run recurrent heads of {value_dim}"
        );
        let values = shape.values_width();
        let name = |name: &str| format!("{module}.in_proj_{name}");

        // Files have the same matrices apart, stacked, or grouped by key head.
        let projection = if load.has(&name("qkvz")) {
            ungrouped(&name("qkvz"), key_heads, [key_dim, key_dim, values / key_heads, values / key_heads])
                .into()
        } else if load.has(&name("qkv_z")) {
            vec![Part::new(name("qkv_z"), channels + values)]
        } else {
            vec![Part::new(name("qkv"), channels), Part::new(name("z"), values)]
        };
        let [strengths, steps] = if load.has(&name("ba")) {
            ungrouped(&name("ba"), key_heads, [heads / key_heads; 2])
        } else if load.has(&name("b_a")) {
            ungrouped(&name("b_a"), 1, [heads; 2])
        } else {
            ["b", "a"].map(|gate| Part::new(name(gate), heads))
        };
        let loaded = Heads {
            shape,
            projection: Linear::load(load, &projection, linear)?,
            convolution: config.convolution(load, &format!("{module}.conv1d"), |channel| channel)?,
            gates: Linear::load(load, &[steps, strengths], LinearConfig { may_be_rounded: false, ..linear })?,
            parameters: config.parameters(load, module, false)?,
        };
        let size = key_dim as f32;
        let key_norms =
            [size.recip(), size.sqrt().recip()].map(|weight| vec![weight; shape.keys_width()]).concat();
        let output_norm = load.values(&format!("{module}.norm.weight"), value_dim)?;
        Ok(Self {
            heads: loaded.reserve(load)?,
            keys_in_turns,
            key_norms: load.device.upload(&key_norms, key_dim)?,
            output_norms: load.device.upload(&output_norm.repeat(heads), value_dim)?,
        })
    }

    pub(super) fn forward(&self, runtime: &mut Runtime<D>, batch: &Batch, layer: usize) {
        let recurrence = Recurrence { delta_rule: true, keys_in_turns: self.keys_in_turns };
        let key_norms = (&self.key_norms, L2_EPSILON / self.heads.shape.key_dim as f32);
        self.heads.recur(runtime, batch, layer, recurrence, Some(key_norms));
        runtime.device.norm_heads(&mut runtime.rows.mixed, &self.output_norms, runtime.epsilon);
        self.heads.gate(runtime);
    }
}
