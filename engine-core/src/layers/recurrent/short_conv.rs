//! A short convolution between two gates.

use anyhow::Result;
use roundhouse_kernels::{Activation, Batch, Columns, Device};

use super::RecurrentConfig;
use crate::layers::linear::{Linear, LinearConfig};
use crate::layers::loader::Loader;
use crate::layers::runtime::{Runtime, Widths};

pub(super) struct ShortConv<D: Device> {
    /// The gates before the convolution, those after it, and the values.
    projection: Linear<D>,
    convolution: D::Rows,
    width: usize,
}

impl<D: Device> ShortConv<D> {
    pub(super) fn load(
        load: &mut Loader<D>,
        module: &str,
        config: &RecurrentConfig,
        linear: LinearConfig,
    ) -> Result<Self> {
        let width = config.shape.channels;
        let projection = Linear::whole(load, format!("{module}.in_proj"), 3 * width, linear)?;
        let convolution = config.convolution(load, &format!("{module}.conv"), |channel| channel)?;
        load.reserve(Widths {
            projected: 3 * width,
            inner: width,
            mixed: width,
            gated: width,
            ..Widths::default()
        })?;
        Ok(Self { projection, convolution, width })
    }

    pub(super) fn forward(&self, runtime: &mut Runtime<D>, batch: &Batch, layer: usize) {
        let Runtime { device, rows: x, lora, states, .. } = runtime;
        let states = states.as_mut().expect("a recurrent model has states");
        self.projection.apply(device, lora, &x.normed, &mut x.projected);
        for rows in [&mut x.inner, &mut x.mixed, &mut x.gated] {
            D::set_width(rows, self.width);
        }
        let [before, after, values] = [0, 1, 2].map(|part| Columns(&x.projected, part * self.width));
        device.gated(Activation::Identity, before, values, &mut x.inner);
        device.convolve(&x.inner, &self.convolution, false, batch, states, layer, &mut x.mixed);
        device.gated(Activation::Identity, after, Columns(&x.mixed, 0), &mut x.gated);
    }
}
