//! Gives the few sequences that draft at once a place each in the drafter's own caches.

use super::FULL_BATCH;
use crate::scheduler::Scheduler;

/// The id of the sequence that has each lane.
#[derive(Default)]
pub(super) struct Lanes([u64; FULL_BATCH]);

impl Lanes {
    pub(super) fn of(&self, sequence: u64) -> Option<usize> {
        self.0.iter().position(|owner| *owner == sequence)
    }

    /// Gives a sequence a lane that it keeps for as long as it lives. `None` if all are taken.
    pub(super) fn claim<T>(&mut self, scheduler: &Scheduler<T>, sequence: u64) -> Option<usize> {
        let lane = self.0.iter().position(|owner| scheduler.find(*owner).is_none())?;
        self.0[lane] = sequence;
        Some(lane)
    }
}
