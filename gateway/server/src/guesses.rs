//! Slows down an address that keeps sending wrong keys. A right key is never slowed, so callers that share an
//! address with a guesser, as they do behind a load balancer, notice nothing.

use std::hash::{BuildHasher, RandomState};
use std::net::IpAddr;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::lock;

/// Addresses share this many counters, so that many of them cannot fill the memory.
const COUNTERS: usize = 4096;
/// Each wrong key adds this much to its address's debt, which passes with time.
const COST: Duration = Duration::from_secs(1);
/// The debt that delays nothing, for a client that is only set up wrongly.
const FREE: Duration = Duration::from_secs(30);
const LONGEST_DELAY: Duration = Duration::from_secs(10);

/// For each address, when the wrong keys that it has sent will be forgotten.
pub(crate) struct Guesses {
    hasher: RandomState,
    paid_off: Mutex<Vec<Instant>>,
}

impl Guesses {
    pub(crate) fn new() -> Self {
        Self { hasher: RandomState::new(), paid_off: Mutex::new(vec![Instant::now(); COUNTERS]) }
    }

    /// Counts a wrong key, and returns how long its refusal is to wait.
    pub(crate) fn count(&self, address: IpAddr, now: Instant) -> Duration {
        // One IPv6 host has a whole network of addresses.
        let network = match address.to_canonical() {
            IpAddr::V4(address) => u128::from(address.to_bits()),
            IpAddr::V6(address) => address.to_bits() & !u128::from(u64::MAX),
        };
        let paid_off = &mut lock(&self.paid_off)[self.hasher.hash_one(network) as usize % COUNTERS];
        let debt = (paid_off.saturating_duration_since(now) + COST).min(FREE + LONGEST_DELAY);
        *paid_off = now + debt;
        debt.saturating_sub(FREE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_few_wrong_keys_are_refused_at_once_and_then_one_a_second() {
        let guesses = Guesses::new();
        let mut now = Instant::now();
        let start = now;
        for guess in 0..100u16 {
            let delay = guesses.count([0x2001, 0xdb8, 0, 0, 0, 0, 0, guess].into(), now);
            assert_eq!(delay.is_zero(), guess < 30);
            now += delay;
        }
        assert_eq!(now - start, Duration::from_secs(70));
        assert!(guesses.count([0x2001, 0xdb8, 0, 0, 0, 0, 0, 0].into(), now + FREE).is_zero());
    }
}
