//! The mixers that keep a state of fixed size in place of keys and values. Each starts with a short convolution.

mod delta_net;
mod mamba;
mod short_conv;

use anyhow::{Result, ensure};
use roundhouse_kernels::{Activation, Batch, CONVOLUTION_TAPS, Columns, Device, Recurrence, StateShape};

use self::delta_net::DeltaNet;
use self::mamba::Mamba;
use self::short_conv::ShortConv;
use super::linear::{Linear, LinearConfig};
use super::loader::Loader;
use super::runtime::{Runtime, Widths};
use crate::config::Fields;

/// Which mixer a recurrent layer is.
#[derive(Clone, Copy)]
pub(crate) enum RecurrentKind {
    /// Gated DeltaNet. `keys_in_turns` is as in [`roundhouse_kernels::Recurrence`].
    DeltaNet {
        keys_in_turns: bool,
    },
    Mamba2,
    /// A gated convolution, with no heads.
    ShortConv,
}

/// The sizes and the variant of a recurrent layer.
#[derive(Clone, Copy)]
pub(crate) struct RecurrentConfig {
    pub(crate) kind: RecurrentKind,
    pub(crate) shape: StateShape,
    /// The tokens that the convolution sees.
    pub(crate) taps: usize,
    pub(crate) convolution_bias: bool,
    /// Whether the matrices have biases.
    pub(crate) biased: bool,
}

impl RecurrentConfig {
    /// A mixer without biases. `sizes` names the fields with the numbers of heads and of key heads, and with the
    /// sizes of keys and of values.
    pub(crate) fn with_heads(
        kind: RecurrentKind,
        fields: &Fields,
        sizes: [&str; 4],
        taps: &str,
    ) -> Result<Self> {
        let [heads, key_heads, key_dim, value_dim] = sizes.map(|name| fields.count(name));
        let [heads, key_heads, key_dim, value_dim] = [heads?, key_heads?, key_dim?, value_dim?];
        let taps = fields.count(taps)?;
        // Mamba-2 can keep its steps within limits, which no published model does.
        let limits = fields.value("time_step_limit");
        let is_unlimited =
            limits[0].as_f64() == Some(0.0) && limits[1].as_f64().is_none_or(|most| most > 1e30);
        ensure!(limits.is_null() || is_unlimited, "`time_step_limit` is {limits}, which is not supported");
        ensure!(
            heads.is_multiple_of(key_heads),
            "{heads} recurrent heads cannot share {key_heads} groups of keys"
        );
        let channels = 2 * key_heads * key_dim + heads * value_dim;
        let shape = StateShape { layers: 1, channels, heads, key_heads, key_dim, value_dim };
        Ok(Self { kind, shape, taps, convolution_bias: false, biased: false })
    }

    pub(crate) fn short_conv(channels: usize, taps: usize, biased: bool) -> Self {
        let shape = StateShape { layers: 1, channels, ..StateShape::default() };
        Self { kind: RecurrentKind::ShortConv, shape, taps, convolution_bias: biased, biased }
    }

    /// Loads a convolution's weights as a device wants them. `order` gives each channel's stored index.
    fn convolution<D: Device>(
        &self,
        load: &mut Loader<D>,
        module: &str,
        order: impl Fn(usize) -> usize,
    ) -> Result<D::Rows> {
        let Self { taps, shape: StateShape { channels, .. }, .. } = *self;
        ensure!(
            taps <= CONVOLUTION_TAPS,
            "a convolution over {taps} tokens is not supported; the limit is {CONVOLUTION_TAPS}"
        );
        let stored = load.weights.take(&format!("{module}.weight"), &[channels, taps])?.values()?;
        let mut rows = vec![0.0; (CONVOLUTION_TAPS - taps) * channels];
        for tap in 0..taps {
            rows.extend((0..channels).map(|channel| stored[order(channel) * taps + tap]));
        }
        if self.convolution_bias {
            let biases = load.values(&format!("{module}.bias"), channels)?;
            rows.extend((0..channels).map(|channel| biases[order(channel)]));
        }
        rows.resize((CONVOLUTION_TAPS + 1) * channels, 0.0);
        load.device.upload(&rows, channels)
    }

    /// Loads the heads' rates, biases and skips, as [`Device::recur`] takes them.
    fn parameters<D: Device>(&self, load: &mut Loader<D>, module: &str, has_skips: bool) -> Result<D::Rows> {
        let heads = self.shape.heads;
        let mut values = load.values(&format!("{module}.A_log"), heads)?;
        // GGUF has the rates themselves.
        if !load.weights.is_gguf() {
            values.iter_mut().for_each(|value| *value = -value.exp());
        }
        values.extend(load.values(&format!("{module}.dt_bias"), heads)?);
        if has_skips {
            values.extend(load.values(&format!("{module}.D"), heads)?);
        }
        values.resize(3 * heads, 0.0);
        load.device.upload(&values, heads)
    }
}

/// A recurrent mixer on a device, but for its output matrix.
pub(super) struct Recurrent<D: Device> {
    mixer: Mixer<D>,
    /// Its place among the recurrent layers.
    layer: usize,
}

enum Mixer<D: Device> {
    DeltaNet(DeltaNet<D>),
    Mamba(Mamba<D>),
    ShortConv(ShortConv<D>),
}

impl<D: Device> Recurrent<D> {
    /// Returns the mixer, and its output matrix. `layer_name` is the start of its tensors' names.
    pub(super) fn load(
        load: &mut Loader<D>,
        layer_name: &str,
        config: &RecurrentConfig,
    ) -> Result<(Self, Linear<D>)> {
        let hidden = load.config.hidden;
        let mut linear = LinearConfig::new(hidden, config.biased);
        let (name, width) = match config.kind {
            RecurrentKind::DeltaNet { .. } => ("linear_attn", config.shape.values_width()),
            RecurrentKind::Mamba2 => ("mamba", config.shape.values_width()),
            RecurrentKind::ShortConv => ("conv", hidden),
        };
        let module = format!("{layer_name}.{name}");
        let mixer = match config.kind {
            RecurrentKind::DeltaNet { keys_in_turns } => {
                // GGUF has these matrices cut up and ordered in another way than adapters do.
                linear.takes_adapters = !load.weights.is_gguf();
                Mixer::DeltaNet(DeltaNet::load(load, &module, config, keys_in_turns, linear)?)
            }
            RecurrentKind::Mamba2 => Mixer::Mamba(Mamba::load(load, &module, config, linear)?),
            RecurrentKind::ShortConv => Mixer::ShortConv(ShortConv::load(load, &module, config, linear)?),
        };
        let output = Linear::whole(
            load,
            format!("{module}.out_proj"),
            hidden,
            LinearConfig { inputs: width, ..linear },
        )?;
        let layer = load.recurrent_layers;
        load.recurrent_layers += 1;
        Ok((Self { mixer, layer }, output))
    }

    /// From `normed` to `gated`.
    pub(super) fn forward(&self, runtime: &mut Runtime<D>, batch: &Batch) {
        match &self.mixer {
            Mixer::DeltaNet(mixer) => mixer.forward(runtime, batch, self.layer),
            Mixer::Mamba(mixer) => mixer.forward(runtime, batch, self.layer),
            Mixer::ShortConv(mixer) => mixer.forward(runtime, batch, self.layer),
        }
    }
}

/// What the two mixers with heads share: a projection, its convolution, and the gates of the recurrence.
struct Heads<D: Device> {
    shape: StateShape,
    /// Queries, keys and values, and then a gate for each value of the output.
    projection: Linear<D>,
    convolution: D::Rows,
    gates: Linear<D>,
    parameters: D::Rows,
}

impl<D: Device> Heads<D> {
    fn reserve(self, load: &mut Loader<D>) -> Result<Self> {
        let values = self.shape.values_width();
        load.reserve(Widths {
            projected: self.projection.outputs(),
            inner: self.shape.channels,
            mixed: values,
            gated: values,
            gates: self.gates.outputs(),
            ..Widths::default()
        })?;
        Ok(self)
    }

    /// From `normed` to `mixed`. `key_norms` are for the heads of queries and keys, with their epsilon.
    fn recur(
        &self,
        runtime: &mut Runtime<D>,
        batch: &Batch,
        layer: usize,
        recurrence: Recurrence,
        key_norms: Option<(&D::Rows, f32)>,
    ) {
        let Runtime { device, rows: x, lora, states, .. } = runtime;
        let states = states.as_mut().expect("a recurrent model has states");
        self.projection.apply(device, lora, &x.normed, &mut x.projected);
        self.gates.apply(device, lora, &x.normed, &mut x.gates);
        D::set_width(&mut x.inner, self.shape.channels);
        device.convolve(&x.projected, &self.convolution, true, batch, states, layer, &mut x.inner);
        if let Some((weights, epsilon)) = key_norms {
            device.norm_heads(&mut x.inner, weights, epsilon);
        }
        D::set_width(&mut x.mixed, self.shape.values_width());
        device.recur(recurrence, &x.inner, &x.gates, &self.parameters, batch, states, layer, &mut x.mixed);
    }

    /// From `mixed` to `gated`.
    fn gate(&self, runtime: &mut Runtime<D>) {
        let Runtime { device, rows: x, .. } = runtime;
        D::set_width(&mut x.gated, self.shape.values_width());
        let gates = Columns(&x.projected, self.shape.channels);
        device.gated(Activation::Silu, gates, Columns(&x.mixed, 0), &mut x.gated);
    }
}
