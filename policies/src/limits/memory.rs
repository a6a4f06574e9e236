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
    division: Division,
    counters: HashMap<Arc<str>, CounterState>,
    buckets: HashMap<Arc<str>, BucketState>,
}

/// How the limits are divided with other processes that cannot be asked. Each takes an equal part.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Division {
    pub(super) processes: i64,
    /// Whether rates and concurrency are divided, and not only what is left of budgets.
    pub(super) has_rates: bool,
}

/// What has been spent of one counter, and what each lease holds of it.
#[derive(Default)]
struct CounterState {
    own: OwnSpending,
    others: i64,
    limit: i64,
    /// While a budget is divided, the most that this process may have spent of it.
    own_limit: Option<i64>,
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
        let division = Division { processes: 1, has_rates: false };
        Self { started: Instant::now(), division, counters: HashMap::default(), buckets: HashMap::default() }
    }
}

impl Memory {
    pub(crate) fn claim(&mut self, lease: u64, claim: &Claim) -> Answer {
        let now = self.now();
        let Division { processes, has_rates } = self.division;
        let rate_divisor = if has_rates { processes } else { 1 };
        let mut fits = true;
        let mut seeded = true;
        let mut units = claim.most;
        let counters = Vec::from_iter(claim.counters.iter().map(|counter| {
            let tally = self.counters.entry(counter.name.clone()).or_default();
            tally.learn(counter, now);
            seeded &= counter.own.is_none() || now < tally.seeded_until;
            let left_to_others = match counter.own {
                Some(_) => tally.left_to_others(counter.limit, processes, now),
                None => counter.limit - (counter.limit / rate_divisor).max(1).min(counter.limit),
            };
            let held = tally.held - tally.leases.get(&lease).unwrap_or(&0) + left_to_others;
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
                *level = (*level + bucket.take * PARTS * rate_divisor).max(0);
                let state = BucketState { level: *level, at: now, empty_at: now + *level / bucket.limit + 1 };
                self.buckets.insert(bucket.name.clone(), state);
            }
        }
        Answer { verdict, counters, buckets }
    }

    /// What is left of each budget now is divided. Once a division ends, the ledger is read again.
    pub(super) fn divide(&mut self, division: Division) {
        if std::mem::replace(&mut self.division, division) == division {
            return;
        }
        for tally in self.counters.values_mut() {
            let is_divided = division.processes > 1 && tally.seeded_until > 0;
            tally.own_limit = is_divided.then(|| tally.own_part(division.processes));
            if !is_divided {
                tally.seeded_until = 0;
            }
        }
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
        // A renewal names no limit.
        if counter.limit > 0 {
            self.limit = counter.limit;
        }
        self.kept_until = now + i64::from(counter.life) * 1000;
        self.own = counter.own.filter(|own| own.version >= self.own.version).unwrap_or(self.own);
        if let Some(seed) = &counter.seed {
            self.others = self.others.max(seed.iter().map(|(_, spent)| spent).sum());
            self.seeded_until = now + SEED_LIFE_MS;
        }
    }

    /// The part of a budget that is not spent, as far as is known, and that only other processes may spend.
    fn left_to_others(&mut self, limit: i64, processes: i64, now: i64) -> i64 {
        if processes == 1 {
            return 0;
        }
        let part = self.own_part(processes);
        // The part is fixed only once the ledger has said what the others had spent.
        let own_limit = if now < self.seeded_until {
            *self.own_limit.get_or_insert(part)
        } else {
            self.own_limit.unwrap_or(part)
        };
        (limit - self.others - own_limit).max(0)
    }

    /// What this process has spent, and its part of what is left.
    fn own_part(&self, processes: i64) -> i64 {
        self.own.spent + (self.limit - self.own.spent - self.others).max(0) / processes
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
