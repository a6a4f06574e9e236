//! Chooses a few experts for each token, and the weight of each.

use roundhouse_kernels::{Device, RoutedToken};

/// How a router's logits become weights.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Scoring {
    Softmax,
    /// The choice is then by the weights plus a stored bias for each expert.
    Sigmoid,
}

/// One layer's rule for choosing.
pub(super) struct Router {
    /// The number of experts that each token is routed to.
    pub(super) chosen: usize,
    pub(super) scoring: Scoring,
    /// Whether the weights of the chosen are made to add up to one.
    pub(super) normalised: bool,
    /// For each expert, what is added to its score for the choice.
    pub(super) biases: Vec<f32>,
    /// For each expert, what its weight is multiplied by in the end.
    pub(super) scales: Vec<f32>,
    /// Whether each row of logits ends with a gate for the shared expert.
    pub(super) has_shared_gate: bool,
}

/// The choices for a step's rows, in buffers that all layers share.
pub(super) struct Routing<D: Device> {
    pub(super) logits: Vec<f32>,
    ranking: Vec<u32>,
    /// Each chosen expert with the token that chose it, sorted by expert and then by row. A gated shared expert
    /// comes last.
    pub(super) routes: Vec<(u32, RoutedToken)>,
    pub(super) routed: D::RoutedTokens,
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

fn sigmoid(x: f32) -> f32 {
    (1.0 + (-x).exp()).recip()
}

impl Router {
    /// Turns the logits in `routing` into its routes.
    pub(super) fn choose<D: Device>(&self, routing: &mut Routing<D>) {
        let Routing { logits, ranking, routes, .. } = routing;
        let count = self.scales.len();
        routes.clear();
        for (row, logits) in (0..).zip(logits.chunks_exact_mut(count + usize::from(self.has_shared_gate))) {
            let (scores, shared_gate) = logits.split_at_mut(count);
            if self.scoring == Scoring::Sigmoid {
                scores.iter_mut().for_each(|score| *score = sigmoid(*score));
            }
            let biased = |expert: &u32| scores[*expert as usize] + self.biases[*expert as usize];
            let better = |a: &u32, b: &u32| biased(b).total_cmp(&biased(a)).then(a.cmp(b));
            ranking.clear();
            ranking.extend(0..count as u32);
            ranking.select_nth_unstable_by(self.chosen - 1, better);
            let best = &mut ranking[..self.chosen];
            best.sort_unstable_by(better);

            let highest = scores[best[0] as usize];
            let mass =
                |score: f32| if self.scoring == Scoring::Softmax { (score - highest).exp() } else { score };
            let total: f32 = match (self.normalised, self.scoring) {
                (true, _) => best.iter().map(|expert| mass(scores[*expert as usize])).sum::<f32>() + 1e-20,
                (false, Scoring::Softmax) => scores.iter().copied().map(mass).sum(),
                (false, Scoring::Sigmoid) => 1.0,
            };
            for &expert in &*best {
                let weight = mass(scores[expert as usize]) / total * self.scales[expert as usize];
                routes.push((expert, RoutedToken { row, weight }));
            }
            routes.extend(
                shared_gate.first().map(|gate| (count as u32, RoutedToken { row, weight: sigmoid(*gate) })),
            );
        }
        routes.sort_unstable_by_key(|(expert, routed_token)| (*expert, routed_token.row));
    }
}
