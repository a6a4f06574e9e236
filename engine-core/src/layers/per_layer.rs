//! Embeddings for each layer: every layer gets a small embedding of the token of its own, and gates it into the
//! residual.

use anyhow::Result;
use roundhouse_kernels::{Activation, Batch, Columns, Device};

use super::linear::{Linear, LinearConfig};
use super::loader::Loader;
use super::runtime::{Runtime, Widths};

/// Makes all layers' embeddings at the start of a step: half from a table, and half from the main embedding.
pub(super) struct PerLayerEmbedding<D: Device> {
    table: D::Matrix,
    projection: Linear<D>,
    /// A row for each layer.
    norms: D::Rows,
    width: usize,
    hidden: usize,
}

impl<D: Device> PerLayerEmbedding<D> {
    pub(super) fn load(load: &mut Loader<D>, width: usize) -> Result<Self> {
        let hidden = load.config.hidden;
        let layers = load.config.layers.len();
        let all = layers * width;
        let table = load.table("model.embed_tokens_per_layer", all)?;
        let linear = LinearConfig::new(hidden, false);
        let projection = Linear::whole(load, "model.per_layer_model_projection".into(), all, linear)?;
        let norm =
            load.norm_values("model.per_layer_projection_norm", width, std::f32::consts::FRAC_1_SQRT_2)?;
        load.reserve(Widths { projected: all, per_layer: all, ..Widths::default() })?;
        Ok(Self { table, projection, norms: load.device.upload(&norm.repeat(layers), width)?, width, hidden })
    }

    /// From `residual` to `per_layer`.
    pub(super) fn forward(&self, runtime: &mut Runtime<D>, batch: &Batch) {
        let Runtime { device, rows: x, lora, epsilon, .. } = runtime;
        device.copy(&x.residual, &mut x.normed);
        self.projection.apply(device, lora, &x.normed, &mut x.per_layer);
        // The model first divides the projection by the root of `hidden`, which only the epsilon would notice.
        device.norm_heads(&mut x.per_layer, &self.norms, *epsilon * self.hidden as f32);
        D::set_width(&mut x.projected, self.projection.outputs());
        device.embed(&self.table, batch, &mut x.projected);
        device.add_scaled(&mut x.per_layer, &x.projected, (self.width as f32 / 2.0).sqrt());
    }
}

/// What one layer does with its embedding, but for the matrix back to the residual.
pub(super) struct PerLayerGate<D: Device> {
    gate: Linear<D>,
    layer: usize,
}

impl<D: Device> PerLayerGate<D> {
    pub(super) fn load(load: &mut Loader<D>, module: String, layer: usize, width: usize) -> Result<Self> {
        let gate = Linear::whole(load, module, width, LinearConfig::new(load.config.hidden, false))?;
        load.reserve(Widths { projected: width, gated: width, ..Widths::default() })?;
        Ok(Self { gate, layer })
    }

    /// From `normed` to `gated`.
    pub(super) fn forward(&self, runtime: &mut Runtime<D>) {
        let Runtime { device, rows: x, lora, .. } = runtime;
        self.gate.apply(device, lora, &x.normed, &mut x.projected);
        D::set_width(&mut x.gated, self.gate.outputs());
        let embedding = Columns(&x.per_layer, self.layer * self.gate.outputs());
        device.gated(Activation::Gelu, Columns(&x.projected, 0), embedding, &mut x.gated);
    }
}
