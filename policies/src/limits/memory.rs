//! Limits in this process. `claim.lua` does the same in Redis.

use std::sync::Arc;

use foldhash::HashMap;
use tokio::time::Instant;

use super::claim::{Answer, Claim, Counter, CounterLevel, OwnSpending, PARTS, SHARE, Verdict};

/// How long the ledger's figures are trusted. Other processes may be adding to them.
const SEED_LIFE_MS: i64 = 60_000;

/// The counters and rate buckets of a gateway that shares them with no other.
pub(crate) struct Memory {
    started: Instant,
    counters: HashMap<Arc<str>, CounterState>,
    buckets: HashMap<Arc<str>, BucketState>,
}

/// What has been spent of one counter, and what each lease holds of it.
#[derive(Default)]
struct CounterState {
    own: OwnSpending,
    others: i64,
    held: i64,
    leases: HashMap<u64, i64>,
    seeded_until: i64,
    kept_until: i64,
}

/// The level of one rate bucket, and when that was last computed.
#[derive(Clone, Copy, Default)]
struct BucketState {
    level: i64,
    at: i64,
    empty_at: i64,
}

impl Default for Memory {
    fn default() -> Self {
        Self { started: Instant::now(), counters: HashMap::default(), buckets: HashMap::default() }
    }
}

impl Memory {
    pub(crate) fn claim(&mut self, lease: u64, claim: &Claim) -> Answer {
        let now = self.now();
        let mut fits = true;
        let mut seeded = true;
        let mut units = claim.most;
        let counters = Vec::from_iter(claim.counters.iter().map(|counter| {
            let tally = self.counters.entry(counter.name.clone()).or_default();
            tally.learn(counter, now);
            seeded &= counter.own.is_none() || now < tally.seeded_until;
            let held = tally.held - tally.leases.get(&lease).unwrap_or(&0);
            let level = CounterLevel { spent: tally.own.spent + tally.others, held };
            fits &= counter.fits(claim.least, level.spent + held);
            if counter.each > 0 {
                units =
                    units.min((counter.limit - level.spent - held - counter.fixed) / counter.each / SHARE);
            }
            level
        }));
        let mut buckets = Vec::from_iter(claim.buckets.iter().map(|bucket| {
            let fill = self.buckets.get(&bucket.name).copied().unwrap_or_default();
            let level = (fill.level - (now - fill.at).saturating_mul(bucket.limit)).max(0);
            fits &= bucket.wait(level).is_zero();
            level
        }));

        let verdict = match claim.forced {
            false if !seeded && !claim.unseeded => {
                return Answer { verdict: Verdict::Unseeded, counters, buckets };
            }
            false if !fits => Verdict::Refused,
            _ => Verdict::Granted(units.max(claim.least)),
        };
        for counter in &claim.counters {
            self.counters
                .get_mut(&counter.name)
                .into_iter()
                .for_each(|tally| tally.hold(lease, counter, verdict));
        }
        if verdict != Verdict::Refused {
            for (bucket, level) in claim.buckets.iter().zip(&mut buckets) {
                *level = (*level + bucket.take * PARTS).max(0);
                let state = BucketState { level: *level, at: now, empty_at: now + *level / bucket.limit + 1 };
                self.buckets.insert(bucket.name.clone(), state);
            }
        }
        Answer { verdict, counters, buckets }
    }

    /// Rates are kept, so that a shared store which keeps coming and going does not refill them.
    pub(super) fn forget_counters(&mut self) {
        self.counters.clear();
    }

    /// Forgets what no longer limits anybody.
    pub(super) fn sweep(&mut self) {
        let now = self.now();
        self.counters.retain(|_, tally| now < tally.kept_until || !tally.leases.is_empty());
        self.buckets.retain(|_, fill| now < fill.empty_at);
    }

    fn now(&self) -> i64 {
        self.started.elapsed().as_millis() as i64
    }
}

impl CounterState {
    fn learn(&mut self, counter: &Counter, now: i64) {
        self.kept_until = now + i64::from(counter.life) * 1000;
        self.own = counter.own.filter(|own| own.version >= self.own.version).unwrap_or(self.own);
        if let Some(seed) = &counter.seed {
            self.others = self.others.max(seed.iter().map(|(_, spent)| spent).sum());
            self.seeded_until = now + SEED_LIFE_MS;
        }
    }

    fn hold(&mut self, lease: u64, counter: &Counter, verdict: Verdict) {
        let before = self.leases.remove(&lease).unwrap_or(0);
        let after = match verdict {
            Verdict::Granted(units) => counter.amount(units),
            _ => before.min(counter.fixed),
        };
        self.held += after - before;
        self.leases.extend((after > 0).then_some((lease, after)));
    }
}
