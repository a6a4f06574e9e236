//! Which of the engines that have a free seat gets a request.

use std::collections::HashMap;
use std::sync::Arc;

use super::Member;
use super::affinity::Match;

/// About how many of each engine's last requests its share is reckoned over.
const MEMORY: f64 = 16.0;

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Balance {
    /// The engine that has seen most of the prompt, unless it has more than its share of the work.
    #[default]
    Affinity,
    RoundRobin,
    LeastLoad,
}

impl std::str::FromStr for Balance {
    type Err = &'static str;

    fn from_str(word: &str) -> Result<Self, Self::Err> {
        match word.to_ascii_lowercase().replace('_', "-").as_str() {
            "affinity" => Ok(Self::Affinity),
            "round-robin" => Ok(Self::RoundRobin),
            "least-load" => Ok(Self::LeastLoad),
            _ => Err("`balance` must be \"affinity\", \"round-robin\" or \"least-load\""),
        }
    }
}

/// An engine that can serve a request.
#[derive(Clone)]
pub(super) struct Candidate {
    pub(super) member: Arc<Member>,
    pub(super) weight: f64,
    pub(super) seen: Match,
}

/// One model's history with its engines.
#[derive(Default)]
pub(super) struct Balancer {
    policy: Balance,
    shares: HashMap<u64, Share>,
    /// Round-robin's clock, which an engine's turn advances by one over its weight.
    now: f64,
}

#[derive(Clone, Copy, Default)]
struct Share {
    recent: f64,
    due: f64,
}

impl Balancer {
    pub(super) fn new(policy: Balance) -> Self {
        Self { policy, ..Self::default() }
    }

    /// `None` if all are full.
    pub(super) fn pick(&self, all: &[Candidate]) -> Option<usize> {
        let free = Vec::from_iter((0..all.len()).filter(|index| all[*index].member.free_seats() > 0));
        if free.len() < 2 {
            return free.first().copied();
        }
        let share = |one: &Candidate| self.shares.get(&one.member.id).copied().unwrap_or_default();
        let (load, recent) =
            (|one: &Candidate| one.member.load() as f64, |one: &Candidate| share(one).recent);
        let weights: f64 = all.iter().map(|one| one.weight).sum();
        let [mean_load, mean_recent] =
            [all.iter().map(load).sum::<f64>(), all.iter().map(recent).sum()].map(|sum| sum / weights);
        // The lowest wins.
        let rank = |one: &Candidate| {
            let (fair_load, fair_recent) = (mean_load * one.weight, mean_recent * one.weight);
            let behind = (recent(one) + 1.0) / one.weight;
            match self.policy {
                Balance::RoundRobin => [share(one).due.max(self.now), 0.0, 0.0],
                Balance::LeastLoad => [load(one) / one.weight, behind, 0.0],
                Balance::Affinity => {
                    // A conversation that moves loses all its KV. A popular opening is soon cached everywhere.
                    let (Match { length, is_private }, excess) =
                        (one.seen, (load(one) - fair_load).floor().max(0.0));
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

    pub(super) fn record(&mut self, all: &[Candidate], chosen: &Candidate) {
        if all.len() < 2 {
            return;
        }
        // Engines of a pool come and go.
        if self.shares.len() > 2 * all.len() + 64 {
            self.shares.retain(|id, _| all.iter().any(|one| one.member.id == *id));
        }
        for one in all {
            self.shares.entry(one.member.id).or_default().recent *= 1.0 - 1.0 / (MEMORY * all.len() as f64);
        }
        let share = self.shares.entry(chosen.member.id).or_default();
        self.now = self.now.max(share.due);
        *share = Share { recent: share.recent + 1.0, due: self.now + 1.0 / chosen.weight };
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::Ordering::Relaxed;

    use super::*;
    use crate::routing::pool::tests::member;

    fn engines(weights: &[f64]) -> Vec<Candidate> {
        weights
            .iter()
            .map(|weight| Candidate { member: member(100), weight: *weight, seen: Match::default() })
            .collect()
    }

    fn served(policy: Balance, all: &[Candidate], requests: usize) -> Vec<usize> {
        let (mut balancer, mut counts) = (Balancer::new(policy), vec![0; all.len()]);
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
        all[0].member.seated.store(100, Relaxed);
        all[1].member.seated.store(99, Relaxed);
        assert_eq!(served(Balance::RoundRobin, &all, 10), [0, 5, 5]);
        assert_eq!(served(Balance::LeastLoad, &all, 10), [0, 0, 10]);
        assert_eq!(served(Balance::Affinity, &all, 10), [0, 0, 10]);
    }

    #[test]
    fn a_conversation_stays_until_its_engine_is_far_busier_and_a_popular_prefix_spreads() {
        let mut all = engines(&[1.0; 4]);
        all[2].seen = Match { length: 1000, is_private: true };
        all[2].member.seated.store(3, Relaxed);
        assert_eq!(served(Balance::Affinity, &all, 200)[2], 200);
        all[2].member.seated.store(10, Relaxed);
        assert_eq!(served(Balance::Affinity, &all, 200)[2], 0);
        all[2].member.seated.store(0, Relaxed);
        all[2].seen.is_private = false;
        assert!((52..65).contains(&served(Balance::Affinity, &all, 200)[2]));
    }
}
