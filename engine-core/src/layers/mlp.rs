//! A feed-forward network: a matrix up, an activation with or without a gate, and a matrix down.

use anyhow::{Result, bail};
use roundhouse_kernels::{Activation, Columns, Device, Expert};

use super::adapters::LoraBatch;
use super::linear::{Linear, LinearConfig, Part};
use super::loader::Loader;
use super::runtime::Widths;
use crate::config::Fields;

/// The size and the variant of a feed-forward network, or of one expert.
#[derive(Clone, Copy)]
pub(crate) struct MlpConfig {
    /// Its name within a layer.
    pub(crate) module: &'static str,
    pub(crate) intermediate: usize,
    /// With [`Activation::Relu`] there is no gate: a value is its own, which squares it.
    pub(crate) activation: Activation,
    pub(crate) biased: bool,
    /// Whether a stored matrix with both gates and values has them in turns, and a float one is transposed.
    pub(crate) interleaved: bool,
}

impl MlpConfig {
    /// `size` is the name of the field with its width.
    pub(crate) fn read(fields: &Fields, size: &str) -> Result<Self> {
        let activation = match fields.get::<String>("hidden_act")?.as_deref() {
            None | Some("silu" | "swish") => Activation::Silu,
            Some("gelu_pytorch_tanh" | "gelu_new") => Activation::Gelu,
            Some("relu2") => Activation::Relu,
            Some(other) => {
                bail!("the activation `{other}` is not supported; silu, gelu_pytorch_tanh and relu2 are")
            }
        };
        let biased = fields.flag("mlp_bias")?;
        Ok(Self { module: "mlp", intermediate: fields.size(size)?, activation, biased, interleaved: false })
    }
}

/// A feed-forward network on a device.
pub(super) struct Mlp<D: Device> {
    activation: Activation,
    intermediate: usize,
    /// The gates, if there are any, and then the values.
    up: Linear<D>,
    down: Linear<D>,
}

impl<D: Device> Mlp<D> {
    /// `linear` is for the first matrix.
    pub(super) fn load(
        load: &mut Loader<D>,
        module: &str,
        config: &MlpConfig,
        linear: LinearConfig,
    ) -> Result<Self> {
        let MlpConfig { intermediate, activation, biased, interleaved, .. } = *config;
        let is_fused = load.has(&format!("{module}.gate_up_proj"));
        let part = |name: &str, outputs| {
            let mut part = Part::new(format!("{module}.{name}"), outputs);
            part.transposed = interleaved && is_fused;
            part
        };
        let parts = if activation == Activation::Relu {
            vec![part("up_proj", intermediate)]
        } else if !is_fused {
            vec![part("gate_proj", intermediate), part("up_proj", intermediate)]
        } else if interleaved {
            let order = move |output| output % intermediate * 2 + output / intermediate;
            vec![part("gate_up_proj", 2 * intermediate).select(2 * intermediate, order)]
        } else {
            vec![part("gate_up_proj", 2 * intermediate)]
        };
        let up = Linear::load(load, &parts, LinearConfig { biased, ..linear })?;
        let down = [part("down_proj", linear.inputs)];
        let down = Linear::load(load, &down, LinearConfig { biased, inputs: intermediate, ..linear })?;
        load.reserve(Widths { projected: up.outputs(), gated: intermediate, ..Widths::default() })?;
        Ok(Self { activation, intermediate, up, down })
    }

    pub(super) fn into_expert(self) -> Expert<D> {
        Expert { up: self.up.projection, down: self.down.projection }
    }

    /// The two buffers are working space.
    pub(super) fn apply(
        &self,
        device: &mut D,
        lora: &mut LoraBatch<D>,
        x: &D::Rows,
        [projected, gated]: [&mut D::Rows; 2],
        out: &mut D::Rows,
    ) {
        self.up.apply(device, lora, x, projected);
        D::set_width(gated, self.intermediate);
        let values = Columns(&*projected, self.up.outputs() - self.intermediate);
        device.gated(self.activation, Columns(projected, 0), values, gated);
        self.down.apply(device, lora, gated, out);
    }
}
