//! A mixture of experts as one operation: route, multiply by expert, and combine.
//!
//! With few rows, a GPU does all of it without the host, so that the step replays as a graph. Otherwise the host
//! routes, and each expert runs once on all the rows that chose it. A row's sum is then in the order of its experts,
//! whatever the batch.

use anyhow::Result;

use crate::{Activation, Columns, Device, RoutedToken, Router};

/// A matrix, and what is added to its product.
pub struct Projection<D: Device> {
    pub matrix: D::Matrix,
    pub outputs: usize,
    pub bias: Option<D::Rows>,
}

impl<D: Device> Projection<D> {
    pub fn apply(&self, device: &mut D, x: &D::Rows, out: &mut D::Rows) {
        D::set_width(out, self.outputs);
        device.matmul(x, &self.matrix, out);
        if let Some(bias) = &self.bias {
            device.add_bias(out, bias);
        }
    }
}

/// A feed-forward network. The outputs of `up` are the gates and then the values, or one half that is both.
pub struct Expert<D: Device> {
    pub up: Projection<D>,
    pub down: Projection<D>,
}

/// One layer's experts, which all have the same sizes.
pub struct Experts<D: Device> {
    pub(crate) router: Router,
    pub(crate) activation: Activation,
    pub(crate) intermediate: usize,
    pub(crate) experts: Vec<Expert<D>>,
    table: Option<D::ExpertTable>,
}

/// Working space for [`Experts::apply`], with room for a step's rows at each stage of an expert.
pub struct ExpertRows<'a, D: Device> {
    pub gathered: &'a mut D::Rows,
    pub projected: &'a mut D::Rows,
    pub gated: &'a mut D::Rows,
}

/// The host's choices for a step's rows, in buffers that all layers share.
pub struct Routing<D: Device> {
    logits: Vec<f32>,
    ranking: Vec<u32>,
    /// Each chosen expert with the token that chose it, sorted by expert and then by row.
    routes: Vec<(u32, RoutedToken)>,
    routed: D::RoutedTokens,
}

impl<D: Device> Default for Routing<D> {
    fn default() -> Self {
        Self {
            logits: Vec::new(),
            ranking: Vec::new(),
            routes: Vec::new(),
            routed: D::RoutedTokens::default(),
        }
    }
}

impl<D: Device> Experts<D> {
    pub fn new(
        device: &mut D,
        router: Router,
        activation: Activation,
        intermediate: usize,
        experts: Vec<Expert<D>>,
    ) -> Result<Self> {
        let mut all = Self { router, activation, intermediate, experts, table: None };
        all.table = device.expert_table(&all)?;
        Ok(all)
    }

    /// Writes the weighted sum of each row's experts to `sum`. The rows of `logits` are float32, are `logits_width`
    /// wide, and start with a value for each expert.
    pub fn apply(
        &self,
        device: &mut D,
        x: &D::Rows,
        (logits, logits_width): (&D::Rows, usize),
        routing: &mut Routing<D>,
        ExpertRows { gathered, projected, gated }: ExpertRows<D>,
        sum: &mut D::Rows,
    ) {
        let width = self.experts[0].down.outputs;
        D::set_width(sum, width);
        if self.table.as_ref().is_some_and(|table| device.route_and_mix(table, x, logits, sum)) {
            return;
        }
        let Routing { logits: scores, ranking, routes, routed } = routing;
        device.read(logits, scores);
        routes.clear();
        for (row, scores) in (0..).zip(scores.chunks_exact_mut(logits_width)) {
            self.router.choose(row, scores, ranking, routes);
        }
        routes.sort_unstable_by_key(|(expert, routed_token)| (*expert, routed_token.row));
        device.set_routed_tokens(routes.iter().map(|(_, routed_token)| *routed_token), routed);

        device.zeros(x, sum);
        D::set_width(gathered, width);
        D::set_width(gated, self.intermediate);
        let mut end = 0;
        for routes in routes.chunk_by(|a, b| a.0 == b.0) {
            let Expert { up, down } = &self.experts[routes[0].0 as usize];
            let own = end..end + routes.len();
            end = own.end;
            device.gather(x, routed, own.clone(), gathered);
            up.apply(device, gathered, projected);
            let values = Columns(&*projected, up.outputs - self.intermediate);
            device.gated(self.activation, Columns(projected, 0), values, gated);
            down.apply(device, gated, gathered);
            device.scatter_add(gathered, routed, own, sum);
        }
    }
}
