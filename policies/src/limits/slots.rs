//! Divides an engine's slots between replicas, through Redis.
//!
//! Each replica owns some of the slots, so a request need not ask Redis. It reports its needs several times a
//! second, works out its fair share from the others' reports, and is granted as much of that as they have let go.

use std::sync::atomic::Ordering::Relaxed;

use super::Limits;

/// The name under which replicas announce themselves.
const REPLICAS: &str = "replicas";

/// What a replica tells the others of one engine.
#[derive(Clone, Copy, Default)]
pub struct SlotReport {
    /// All that the engine has.
    pub slots: usize,
    pub wanted: usize,
    /// What it uses, or may use until it has the answer.
    pub held: usize,
    /// The share to ask for: [`SlotGrant::fair_share`] of the last answer.
    pub asked: usize,
    /// Whether it has sent the engine a sequence since its last report.
    pub had_turn: bool,
}

/// The answer to a [`SlotReport`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SlotGrant {
    /// What the replica may use from now on.
    pub granted: usize,
    pub fair_share: usize,
    /// Whether any replica wants a slot.
    pub is_in_demand: bool,
}

/// One replica's need, as the others see it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Demand {
    pub(super) wanted: usize,
    /// When it last sent a sequence.
    pub(super) last_turn: i64,
}

impl Limits {
    /// Whether there is a store through which replicas agree.
    pub fn is_shared(&self) -> bool {
        self.shared.is_some()
    }

    /// While the store is down, the replicas that were last seen take equal parts.
    pub async fn share_slots(&self, name: &str, report: SlotReport) -> SlotGrant {
        if let Some(redis) = &self.shared
            && let Ok((granted, demands)) =
                redis.report_slots(&self.process, &format!("slots:{name}"), report).await
        {
            let is_in_demand = demands.iter().any(|demand| demand.wanted > 0);
            return SlotGrant { granted, fair_share: fair_share(report.slots, &demands), is_in_demand };
        }
        let part = (report.slots / self.replicas.load(Relaxed)).max(1);
        SlotGrant { granted: part, fair_share: part, is_in_demand: false }
    }

    /// Announces this replica, and notes how many there are.
    pub(super) async fn count_replicas(&self) {
        if let Some(redis) = &self.shared
            && let Ok((_, demands)) = redis.report_slots(&self.process, REPLICAS, SlotReport::default()).await
        {
            self.replicas.store(demands.len(), Relaxed);
        }
    }
}

/// The first replica's share. Each gets what it wants, up to an equal part, and what nobody wants is divided equally.
/// The slots that do not divide go to those whose last turn was longest ago.
fn fair_share(slots: usize, demands: &[Demand]) -> usize {
    let own = demands[0];
    let taken_at = |level: usize| demands.iter().map(|demand| demand.wanted.min(level)).sum::<usize>();
    let wanted = taken_at(usize::MAX);
    if wanted <= slots {
        let spare = slots - wanted;
        let newer = demands.iter().filter(|demand| demand.last_turn > own.last_turn).count();
        // Spare slots that do not divide stay where requests came last.
        return own.wanted + spare / demands.len() + usize::from(newer < spare % demands.len());
    }
    let level = (0..=slots).take_while(|level| taken_at(*level) <= slots).last().unwrap_or(0);
    let older =
        demands.iter().filter(|demand| demand.wanted > level && demand.last_turn < own.last_turn).count();
    own.wanted.min(level + usize::from(older < slots - taken_at(level)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_add_up_to_the_slots_and_nobody_who_wants_more_has_two_fewer_than_another() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let slots = rng.usize(1..40);
            let mut demands = Vec::from_iter(
                (0..rng.i64(1..6)).map(|last_turn| Demand { wanted: rng.usize(..20), last_turn }),
            );
            let mut shares = Vec::new();
            for _ in 0..demands.len() {
                shares.push(fair_share(slots, &demands));
                demands.rotate_left(1);
            }
            assert_eq!(shares.iter().sum::<usize>(), slots, "{demands:?}");
            let most = shares.iter().max().unwrap();
            for (share, demand) in shares.iter().zip(&demands) {
                assert!(*share >= demand.wanted || share + 1 >= *most, "{demands:?}: {shares:?}");
            }
        }
    }

    #[test]
    fn a_single_slot_goes_to_the_replica_that_has_waited_longest() {
        let flooded = Demand { wanted: 100, last_turn: 2 };
        let waiting = Demand { wanted: 1, last_turn: 1 };
        assert_eq!([fair_share(1, &[flooded, waiting]), fair_share(1, &[waiting, flooded])], [0, 1]);
    }
}
