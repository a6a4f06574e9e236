//! One tenant's waiting requests, in a lane for each key. The lanes take turns, so that one colleague's batch does
//! not keep the others waiting.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use super::Fit;

/// How far into a lane a better fit is looked for, and how often a request is passed over for one.
pub(super) const LOOKAHEAD: usize = 32;

/// The lane whose turn it is comes first. None is empty.
pub(super) struct Lanes<T>(VecDeque<Lane<T>>);

struct Lane<T> {
    key: Arc<str>,
    /// By arrival, each with the times that it was passed over.
    waiting: BTreeMap<u64, (T, usize)>,
}

impl<T> Default for Lanes<T> {
    fn default() -> Self {
        Self(VecDeque::new())
    }
}

impl<T> Lanes<T> {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn len(&self) -> usize {
        self.0.iter().map(|lane| lane.waiting.len()).sum()
    }

    pub(super) fn len_of(&self, key: &str) -> usize {
        self.0.iter().find(|lane| *lane.key == *key).map_or(0, |lane| lane.waiting.len())
    }

    pub(super) fn requests(&self) -> impl Iterator<Item = &T> {
        self.0.iter().flat_map(|lane| lane.waiting.values().map(|(request, _)| request))
    }

    pub(super) fn push(&mut self, key: &Arc<str>, arrival: u64, request: T) {
        match self.0.iter_mut().find(|lane| lane.key == *key) {
            Some(lane) => drop(lane.waiting.insert(arrival, (request, 0))),
            None => self.0.push_back(Lane { key: key.clone(), waiting: [(arrival, (request, 0))].into() }),
        }
    }

    pub(super) fn remove(&mut self, arrival: u64) -> Option<T> {
        let index = self.0.iter().position(|lane| lane.waiting.contains_key(&arrival))?;
        let (request, _) = self.0[index].waiting.remove(&arrival)?;
        if self.0[index].waiting.is_empty() {
            self.0.remove(index);
        }
        Some(request)
    }

    /// Returns the arrival of the request whose turn it is, among those that fit, and sends its lane to the back.
    pub(super) fn next(&mut self, fit: impl Fn(&T) -> Fit) -> Option<u64> {
        let can_use = |(request, _): &(T, usize)| fit(request) != Fit::No;
        let index = self.0.iter().position(|lane| lane.waiting.values().any(can_use))?;
        let lane = self.0.remove(index)?;
        self.0.push_back(lane);
        let able = self.0.back_mut()?.waiting.iter_mut().filter(|(_, waiting)| can_use(waiting));
        let mut able = Vec::from_iter(able.take(LOOKAHEAD));
        let place = able
            .iter()
            .position(|(_, (request, passed))| *passed >= LOOKAHEAD || fit(request) == Fit::Good)
            .unwrap_or(0);
        able[..place].iter_mut().for_each(|(_, (_, passed))| *passed += 1);
        Some(*able[place].0)
    }

    /// What to shed: the total size of the lane that has most, and its newest request of any size.
    pub(super) fn heaviest(&self, size: impl Fn(&T) -> usize) -> Option<(usize, u64)> {
        let weigh = |lane: &Lane<T>| {
            let sizes = lane.waiting.iter().map(|(arrival, (request, _))| (*arrival, size(request)));
            let (newest, _) = sizes.clone().rfind(|(_, size)| *size > 0)?;
            Some((sizes.map(|(_, size)| size).sum(), newest))
        };
        self.0.iter().filter_map(weigh).max()
    }
}
