//! The one operation of a limits store. It is atomic: all its counters and buckets agree, or none moves.
//!
//! A claim states what a lease holds and what a process has spent as totals, never as increments, so
//! one that is sent twice or overtaken counts once.

use std::sync::Arc;
use std::time::Duration;

use roundhouse_api::Headroom;
use serde::Serialize;

/// A bucket is measured in these parts of a unit, so that it drains by a whole number each millisecond.
pub(crate) const PARTS: i64 = 60_000;
/// A lease gets at most this fraction of what is left, so that leases shrink as a budget ends.
pub(crate) const SHARE: i64 = 8;

/// A request to take between `least` and `most` from several counters and rate buckets at once.
#[derive(Clone, Default, Serialize)]
pub(crate) struct Claim {
    pub(crate) counters: Vec<Counter>,
    pub(crate) buckets: Vec<Bucket>,
    /// The units that the lease needs, and that it would like.
    pub(crate) least: i64,
    pub(crate) most: i64,
    /// The claim only records what has already happened, and so is never refused.
    pub(crate) forced: bool,
    /// Goes ahead on a counter that lacks the ledger's figures.
    pub(crate) unseeded: bool,
}

/// A concurrency limit or a budget: what is spent and what leases hold stay within `limit` together.
#[derive(Clone, Default, Serialize)]
pub(crate) struct Counter {
    #[serde(skip)]
    pub(crate) name: Arc<str>,
    pub(crate) limit: i64,
    /// The lease is to hold this much, and `each` more for each unit that it is granted.
    pub(crate) fixed: i64,
    pub(crate) each: i64,
    /// Seconds for which it is kept when nobody uses it.
    pub(crate) life: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) own: Option<OwnSpending>,
    /// What the ledger says that other processes have spent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) seed: Option<Vec<(String, i64)>>,
}

/// All that this process has spent of a budget. The highest version stands.
#[derive(Clone, Copy, Default, Serialize)]
pub(crate) struct OwnSpending {
    pub(crate) spent: i64,
    pub(crate) version: i64,
}

/// A leaky bucket: its level is what has been used. It holds `limit`, and drains by as much in a minute.
/// The manual describes the same rule from the other side, as a bucket of what is left.
#[derive(Clone, Serialize)]
pub(crate) struct Bucket {
    #[serde(skip)]
    pub(crate) name: Arc<str>,
    pub(crate) limit: i64,
    /// The room that there must be.
    pub(crate) need: i64,
    /// What goes in. It may overfill the bucket, or be a refund.
    pub(crate) take: i64,
}

/// The verdict on a [`Claim`], with the levels of its counters and buckets.
#[derive(Debug, PartialEq)]
pub(crate) struct Answer {
    pub(crate) verdict: Verdict,
    pub(crate) counters: Vec<CounterLevel>,
    /// How full each is afterwards, in [`PARTS`].
    pub(crate) buckets: Vec<i64>,
}

/// Whether a [`Claim`] was granted, and how much of it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Verdict {
    Granted(i64),
    /// The lease keeps no more than each counter's `fixed`.
    Refused,
    /// The claim is to be made again, with seeds.
    Unseeded,
}

/// How much of a counter is spent, and how much open requests hold.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct CounterLevel {
    pub(crate) spent: i64,
    /// By other leases.
    pub(crate) held: i64,
}

impl Counter {
    pub(crate) fn amount(&self, units: i64) -> i64 {
        self.fixed.saturating_add(self.each.saturating_mul(units))
    }

    /// What costs nothing always fits.
    pub(crate) fn fits(&self, units: i64, taken: i64) -> bool {
        self.amount(units) <= (self.limit - taken).max(0)
    }
}

impl Bucket {
    /// Until it has the room that is needed.
    pub(crate) fn wait(&self, level: i64) -> Duration {
        self.time_to_drain(level + (self.need - self.limit) * PARTS)
    }

    pub(crate) fn headroom(&self, level: i64) -> Headroom {
        let remaining = (self.limit * PARTS - level).max(0) / PARTS;
        Headroom { limit: self.limit as u64, remaining: remaining as u64, reset: self.time_to_drain(level) }
    }

    fn time_to_drain(&self, parts: i64) -> Duration {
        Duration::from_millis((parts.max(0) as u64).div_ceil(self.limit as u64))
    }
}
