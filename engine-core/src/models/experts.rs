//! A feed-forward that is a mixture of experts, of which a router chooses a few for each token.
//!
//! The choice is made on the host, and each expert then runs on the rows that chose it. So experts are
//! ordinary matrices, in any format, and a row's sum is in the order of its experts whatever the batch.

use anyhow::Result;
use roundhouse_kernels::{Device, RoutedToken};

use super::loader::Loader;
use crate::config::MoeConfig;

/// The router and the experts of one layer.
pub(super) struct Experts<D: Device> {
    router: D::Matrix,
    /// Each expert's stacked gate and up matrices, and its down matrix.
    matrices: Vec<[D::Matrix; 2]>,
}

/// The buffers for routing tokens to experts, which all layers share.
pub(super) struct Routing<D: Device> {
    chosen: usize,
    normalised: bool,
    logits: D::Rows,
    scores: Vec<f32>,
    ranking: Vec<u32>,
    /// Each chosen expert with the token that chose it, sorted by expert and then by row.
    routes: Vec<(u32, RoutedToken)>,
    routed: D::RoutedTokens,
    hidden: D::Rows,
    gate_up: D::Rows,
    gated: D::Rows,
}

impl<D: Device> Experts<D> {
    pub(super) fn load(load: &mut Loader<D>, mlp: &str, moe: &MoeConfig, hidden: usize) -> Result<Self> {
        let router = load.exact(&format!("{mlp}.gate"), moe.count, hidden)?;
        let width = moe.intermediate;
        let matrices = (0..moe.count).map(|index| {
            let expert = format!("{mlp}.experts.{index}");
            let gate_up = load.matrix(&expert, &[("gate_proj", width), ("up_proj", width)], hidden)?;
            Ok([gate_up, load.matrix(&expert, &[("down_proj", hidden)], width)?])
        });
        Ok(Self { router, matrices: matrices.collect::<Result<_>>()? })
    }

    /// Adds to `residual` what the experts make of `x`.
    pub(super) fn add(&self, device: &mut D, work: &mut Routing<D>, x: &D::Rows, residual: &mut D::Rows) {
        device.logits(x, &self.router, &mut work.logits);
        device.read(&work.logits, &mut work.scores);
        work.choose();
        device.set_routed_tokens(work.routes.iter().map(|(_, routed_token)| *routed_token), &mut work.routed);
        let mut end = 0;
        for routes in work.routes.chunk_by(|a, b| a.0 == b.0) {
            let [gate_up, down] = &self.matrices[routes[0].0 as usize];
            let own = end..end + routes.len();
            end = own.end;
            device.gather(x, &work.routed, own.clone(), &mut work.hidden);
            device.matmul(&work.hidden, gate_up, &mut work.gate_up);
            device.gated_silu(&work.gate_up, &mut work.gated);
            device.matmul(&work.gated, down, &mut work.hidden);
            device.scatter_add(&work.hidden, &work.routed, own, residual);
        }
    }
}

impl<D: Device> Routing<D> {
    pub(super) fn new(device: &mut D, moe: &MoeConfig, hidden: usize, tokens: usize) -> Result<Self> {
        Ok(Self {
            chosen: moe.chosen,
            normalised: moe.normalised,
            logits: device.rows(tokens, moe.count)?,
            scores: Vec::with_capacity(tokens * moe.count),
            ranking: (0..moe.count as u32).collect(),
            routes: Vec::with_capacity(tokens * moe.chosen),
            routed: D::RoutedTokens::default(),
            hidden: device.narrow_rows(tokens, hidden)?,
            gate_up: device.narrow_rows(tokens, 2 * moe.intermediate)?,
            gated: device.narrow_rows(tokens, moe.intermediate)?,
        })
    }

    /// Routes each row to its best experts, weighted by the softmax of their scores.
    fn choose(&mut self) {
        self.routes.clear();
        for (row, scores) in (0..).zip(self.scores.chunks_exact(self.ranking.len())) {
            let score = |expert: &u32| scores[*expert as usize];
            let better = |a: &u32, b: &u32| score(b).total_cmp(&score(a)).then(a.cmp(b));
            self.ranking.select_nth_unstable_by(self.chosen - 1, better);
            let best = &mut self.ranking[..self.chosen];
            best.sort_unstable_by(better);
            let mass = |logit: f32| (logit - score(&best[0])).exp();
            let total: f32 = match self.normalised {
                true => best.iter().map(score).map(mass).sum(),
                false => scores.iter().copied().map(mass).sum(),
            };
            self.routes.extend(
                best.iter().map(|expert| (*expert, RoutedToken { row, weight: mass(score(expert)) / total })),
            );
        }
        self.routes.sort_unstable_by_key(|(expert, routed_token)| (*expert, routed_token.row));
    }
}
