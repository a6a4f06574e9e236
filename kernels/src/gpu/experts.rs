//! Experts with no wait for the host: a kernel routes each row, and each route then finds its matrices in a table.
//!
//! An expert is read once for each row that chose it. So this is for steps whose routes are no more than the experts.

use anyhow::Result;

use super::arena::Allocation;
use super::driver::Kernel;
use super::matmul::matvec_grid;
use super::{Gpu, Rows, column_blocks};
use crate::{Activation, Experts, Projection, Scoring};

/// The size of the kernels' `Route`.
const ROUTE_BYTES: usize = 8;

/// One of the two matrices, for all of a layer's experts.
struct Stage {
    kernel: Kernel,
    /// The kernels' `ExpertMatrix` for each expert.
    matrices: Allocation,
    inputs: usize,
    outputs: usize,
}

/// A layer's router, and where its experts are on the device.
pub struct ExpertTable {
    count: usize,
    chosen: usize,
    scoring: Scoring,
    normalised: bool,
    /// The router's three lists.
    values: Allocation,
    activation: Activation,
    up: Stage,
    down: Stage,
}

impl ExpertTable {
    pub(super) fn takes(&self, x: &Rows) -> bool {
        x.padded() * self.chosen <= self.count
    }

    /// Where the routes start in the working space, then their rows after each stage, and where those end.
    fn offsets(&self) -> [usize; 5] {
        let mut end = 0;
        [0, ROUTE_BYTES, 2 * self.up.outputs, 2 * self.down.inputs, 2 * self.down.outputs].map(|bytes| {
            end += (self.count * bytes).next_multiple_of(256);
            end
        })
    }
}

impl Gpu {
    fn upload_table<T: bytemuck::Pod>(&mut self, values: &[T]) -> Result<Allocation> {
        let memory = self.arena.allocate(&mut self.queue, size_of_val(values))?;
        self.staging.send_slice(&self.queue, memory.handle, values)?;
        Ok(memory)
    }

    /// `None` unless each matrix is in one piece, and all have the same format.
    fn stage<'a>(
        &mut self,
        projections: impl Iterator<Item = &'a Projection<Self>>,
    ) -> Result<Option<Stage>> {
        let mut first = None;
        let mut addresses = Vec::new();
        for Projection { matrix, bias, .. } in projections {
            let kernel = match &matrix.blocks[..] {
                [] => self.products.matvec_routed,
                [part] => self.blocks.matvec_routed(part),
                _ => return Ok(None),
            };
            if first.get_or_insert((kernel, matrix.inputs, matrix.outputs)).0 != kernel {
                return Ok(None);
            }
            let scales = matrix.scales.as_ref().map_or(0, |scales| scales.handle);
            addresses.extend([
                matrix.data.handle,
                scales,
                bias.as_ref().map_or(0, |bias| bias.memory.handle),
            ]);
        }
        let Some((kernel, inputs, outputs)) = first else { return Ok(None) };
        Ok(Some(Stage { kernel, matrices: self.upload_table(&addresses)?, inputs, outputs }))
    }

    pub(super) fn new_expert_table(&mut self, all: &Experts<Self>) -> Result<Option<ExpertTable>> {
        let up = self.stage(all.experts.iter().map(|expert| &expert.up))?;
        let down = self.stage(all.experts.iter().map(|expert| &expert.down))?;
        let Some((up, down)) = up.zip(down) else { return Ok(None) };
        let router = &all.router;
        let table = ExpertTable {
            count: all.experts.len(),
            chosen: router.chosen,
            scoring: router.scoring,
            normalised: router.normalised,
            values: self
                .upload_table(&[&router.logit_biases[..], &router.choice_biases, &router.scales].concat())?,
            activation: all.activation,
            up,
            down,
        };
        // Now, before the KV pool takes what is left.
        self.routes.reserve(&mut self.queue, table.offsets()[4])?;
        Ok(Some(table))
    }

    fn multiply_routes(&mut self, stage: &Stage, routes: u64, count: usize, x: u64, share: usize, out: u64) {
        let [blocks, _] = matvec_grid(self.queue.driver().info(), stage.outputs, 1);
        let [share, inputs, outputs] = [share, stage.inputs, stage.outputs].map(|size| size as u64);
        self.queue.launch(
            stage.kernel,
            [blocks, count],
            &[stage.matrices.handle, routes, x, share, inputs, outputs, out],
        );
    }

    pub(super) fn launch_experts(
        &mut self,
        table: &ExpertTable,
        x: &Rows,
        logits: &Rows,
        sum: &Rows,
    ) -> Result<()> {
        let ExpertTable { chosen, ref up, ref down, .. } = *table;
        assert!(
            logits.wide && logits.width >= table.count && [x.width, sum.width] == [up.inputs, down.outputs]
        );
        let offsets = table.offsets();
        let space = self.routes.reserve(&mut self.queue, offsets[4])?;
        let [routes, projected, gated, results, _] = offsets.map(|offset| space + offset as u64);
        let count = x.padded() * chosen;

        let arguments = [
            logits.memory.handle,
            logits.width as u64,
            table.values.handle,
            table.count as u64,
            chosen as u64,
            (table.scoring == Scoring::Sigmoid).into(),
            table.normalised.into(),
            routes,
        ];
        self.queue.launch(self.kernels.route, [x.padded(), 1], &arguments);
        self.multiply_routes(up, routes, count, x.view(), chosen, projected);
        let [gates, values] =
            [0, up.outputs - down.inputs].map(|column| [projected + 2 * column as u64, up.outputs as u64]);
        self.launch_gated(table.activation, gates, values, [count, down.inputs], gated);
        self.multiply_routes(down, routes, count, gated, 1, results);
        let arguments = [results, routes, chosen as u64, sum.width as u64, sum.view()];
        self.queue.launch(self.kernels.combine, [x.padded(), column_blocks(sum.width)], &arguments);
        Ok(())
    }
}
