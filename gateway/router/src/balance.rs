//! Which of the engines that have a free slot gets a request.

use std::collections::HashMap;
use std::sync::Arc;

use crate::Endpoint;
use crate::affinity::PrefixMatch;

/// About how many of each engine's last requests its share is reckoned over.
const MEMORY: f64 = 16.0;

/// How a model chooses among its endpoints that have a free slot.
#[derive(Clone, Copy, Default, PartialEq, strum::EnumString)]
#[strum(serialize_all = "kebab-case", ascii_case_insensitive)]
#[strum(parse_err_ty = String, parse_err_fn = Balance::unknown_name)]
pub enum Balance {
    /// The engine that has seen most of the prompt, unless it has more than its share of the work.
    #[default]
    Affinity,
    #[strum(serialize = "round-robin", serialize = "round_robin")]
    RoundRobin,
    #[strum(serialize = "least-load", serialize = "least_load")]
    LeastLoad,
}

impl Balance {
    fn unknown_name(_: &str) -> String {
        "`balance` must be \"affinity\", \"round-robin\" or \"least-load\"".into()
    }
}

/// An endpoint that can serve a request, with what the balancer needs to rank it.
#[derive(Clone)]
pub(crate) struct WeightedEndpoint {
    pub(crate) endpoint: Arc<Endpoint>,
    pub(crate) weight: f64,
    pub(crate) prefix_match: PrefixMatch,
}

/// Chooses an endpoint for each of one model's requests, and remembers its recent choices.
#[derive(Default)]
pub(crate) struct Balancer {
    policy: Balance,
    histories: HashMap<u64, History>,
    /// Round-robin's clock, which an engine's turn advances by one over its weight.
    now: f64,
}

/// What one endpoint has been given: a decaying count of its requests, and the time of its next turn.
#[derive(Clone, Copy, Default)]
struct History {
    recent: f64,
    due: f64,
}

impl Balancer {
    pub(crate) fn new(policy: Balance) -> Self {
        Self { policy, ..Self::default() }
    }

    /// `None` if all are full.
    pub(crate) fn pick(&self, all: &[WeightedEndpoint]) -> Option<usize> {
        let free = Vec::from_iter((0..all.len()).filter(|index| all[*index].endpoint.free_slots() > 0));
        if free.len() < 2 {
            return free.first().copied();
        }
        let history =
            |one: &WeightedEndpoint| self.histories.get(&one.endpoint.id).copied().unwrap_or_default();
        let load = |one: &WeightedEndpoint| one.endpoint.load() as f64;
        let recent = |one: &WeightedEndpoint| history(one).recent;
        let weights: f64 = all.iter().map(|one| one.weight).sum();
        let mean_load = all.iter().map(load).sum::<f64>() / weights;
        let mean_recent = all.iter().map(recent).sum::<f64>() / weights;
        // The lowest wins.
        let rank = |one: &WeightedEndpoint| {
            let fair_load = mean_load * one.weight;
            let fair_recent = mean_recent * one.weight;
            let behind = (recent(one) + 1.0) / one.weight;
            match self.policy {
                Balance::RoundRobin => [history(one).due.max(self.now), 0.0, 0.0],
                Balance::LeastLoad => [load(one) / one.weight, behind, 0.0],
                Balance::Affinity => {
                    // A conversation that moves loses all its KV. A popular opening is soon cached everywhere.
                    let PrefixMatch { length, is_private } = one.prefix_match;
                    let excess = (load(one) - fair_load).floor().max(0.0);
                    let has_room =
                        load(one) < 1.25 * fair_load + 2.0 && recent(one) < 1.1 * fair_recent + 0.5;
                    if is_private && load(one) < 1.5 * fair_load + 4.0 {
                        [0.0, -(length as f64), behind]
                    } else if excess == 0.0 && recent(one) + 1.0 < 0.5 * fair_recent {
                        [1.0, 0.0, behind]
                    } else if length > 0 && has_room {
                        [2.0, -(length as f64), behind]
                    } else {
                        [3.0, excess, behind]
                    }
                }
            }
        };
        let ranked = free.into_iter().map(|index| (rank(&all[index]), index));
        ranked.reduce(|best, next| if next.0 < best.0 { next } else { best }).map(|(_, index)| index)
    }

    pub(crate) fn record(&mut self, all: &[WeightedEndpoint], chosen: &WeightedEndpoint) {
        if all.len() < 2 {
            return;
        }
        // Engines of a pool come and go.
        if self.histories.len() > 2 * all.len() + 64 {
            self.histories.retain(|id, _| all.iter().any(|one| one.endpoint.id == *id));
        }
        for one in all {
            self.histories.entry(one.endpoint.id).or_default().recent *=
                1.0 - 1.0 / (MEMORY * all.len() as f64);
        }
        let history = self.histories.entry(chosen.endpoint.id).or_default();
        self.now = self.now.max(history.due);
        *history = History { recent: history.recent + 1.0, due: self.now + 1.0 / chosen.weight };
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::Ordering::Relaxed;

    use super::*;
    use crate::pool::tests::endpoint;

    fn engines(weights: &[f64]) -> Vec<WeightedEndpoint> {
        weights
            .iter()
            .map(|weight| WeightedEndpoint {
                endpoint: endpoint(100),
                weight: *weight,
                prefix_match: PrefixMatch::default(),
            })
            .collect()
    }

    fn served(policy: Balance, all: &[WeightedEndpoint], requests: usize) -> Vec<usize> {
        let mut balancer = Balancer::new(policy);
        let mut counts = vec![0; all.len()];
        for _ in 0..requests {
            let chosen = balancer.pick(all).unwrap();
            balancer.record(all, &all[chosen]);
            counts[chosen] += 1;
        }
        counts
    }

    #[test]
    fn idle_engines_get_requests_by_weight_under_every_policy() {
        for policy in [Balance::Affinity, Balance::RoundRobin, Balance::LeastLoad] {
            let counts = served(policy, &engines(&[6.0, 3.0, 1.0]), 1000);
            assert!(
                counts.iter().zip([600, 300, 100]).all(|(count, fair)| count.abs_diff(fair) < 20),
                "{counts:?}"
            );
        }
    }

    #[test]
    fn a_busy_engine_is_avoided_but_by_round_robin_and_a_full_one_by_all() {
        let all = engines(&[1.0; 3]);
        all[0].endpoint.in_flight.store(100, Relaxed);
        all[1].endpoint.in_flight.store(99, Relaxed);
        assert_eq!(served(Balance::RoundRobin, &all, 10), [0, 5, 5]);
        assert_eq!(served(Balance::LeastLoad, &all, 10), [0, 0, 10]);
        assert_eq!(served(Balance::Affinity, &all, 10), [0, 0, 10]);
    }

    #[test]
    fn a_conversation_stays_until_its_engine_is_far_busier_and_a_popular_prefix_spreads() {
        let mut all = engines(&[1.0; 4]);
        all[2].prefix_match = PrefixMatch { length: 1000, is_private: true };
        all[2].endpoint.in_flight.store(3, Relaxed);
        assert_eq!(served(Balance::Affinity, &all, 200)[2], 200);
        all[2].endpoint.in_flight.store(10, Relaxed);
        assert_eq!(served(Balance::Affinity, &all, 200)[2], 0);
        all[2].endpoint.in_flight.store(0, Relaxed);
        all[2].prefix_match.is_private = false;
        assert!((52..65).contains(&served(Balance::Affinity, &all, 200)[2]));
    }
}
