//! Takes turns between tenants in reading their prompts.

use std::collections::BTreeMap;

/// Stands for one tenant, or for several that share a cache.
pub(crate) type Tenant = [u8; 32];

/// Counts the prompt tokens that each tenant has had computed. The tenant with the fewest goes first.
#[derive(Default)]
pub(super) struct Shares {
    tenants: BTreeMap<Tenant, Share>,
}

#[derive(Default)]
struct Share {
    tokens: u64,
    /// Whether the tenant had a prompt to read at the last step.
    is_reading: bool,
}

impl Shares {
    /// Notes which tenants have prompts to read now. One that starts to is raised to the lowest count among the
    /// others, so that it earns no credit by being idle.
    pub(super) fn update(&mut self, reading: impl Iterator<Item = Tenant>) {
        let lowest = self.tenants.values().filter(|share| share.is_reading).map(|share| share.tokens).min();
        let Some(lowest) = lowest else {
            self.tenants = reading.map(|tenant| (tenant, Share { tokens: 0, is_reading: true })).collect();
            return;
        };
        self.tenants.values_mut().for_each(|share| share.is_reading = false);
        for tenant in reading {
            let share = self.tenants.entry(tenant).or_default();
            *share = Share { tokens: share.tokens.max(lowest), is_reading: true };
        }
        // An idle tenant is remembered while it is ahead, or it could go first with each new request.
        self.tenants.retain(|_, share| share.is_reading || share.tokens > lowest);
    }

    pub(super) fn tokens(&self, tenant: &Tenant) -> u64 {
        self.tenants.get(tenant).map_or(0, |share| share.tokens)
    }

    pub(super) fn charge(&mut self, tenant: Tenant, tokens: usize) {
        self.tenants.entry(tenant).or_default().tokens += tokens as u64;
    }
}
