//! Lets replicas of the gateway divide one engine's slots. The router only reports what it needs and takes what it
//! is given: the caller talks to the other replicas.

use std::sync::Arc;

use crate::{Endpoint, Router};

/// An endpoint whose slots all replicas draw on.
pub struct SharedSlots {
    /// What every replica calls the engine.
    pub name: String,
    pub slots: usize,
    /// The sequences that run or wait here.
    pub wanted: usize,
    /// The slots that this replica may be using until [`SharedSlots::set_share`].
    pub held: usize,
    /// How many sequences this replica has ever sent.
    pub sent: u64,
    endpoint: Arc<Endpoint>,
}

impl SharedSlots {
    pub fn set_share(&self, slots: usize) {
        self.endpoint.set_share(slots);
    }
}

impl Router {
    /// From now on, a remote engine with a known number of slots gets no more sequences than this replica's share.
    pub fn share_slots(&self) {
        self.queue.share_slots();
    }

    pub fn shared_slots(&self) -> Vec<SharedSlots> {
        let mut all = Vec::new();
        for pool in self.pools.values() {
            let Some(location) = &pool.settings.location else { continue };
            for endpoint in pool.endpoints().unwrap_or_default().iter() {
                let Some(slots) = endpoint.stated_capacity() else { continue };
                let address = endpoint.address.map(|address| address.ip().to_string()).unwrap_or_default();
                all.push(SharedSlots {
                    name: format!("{}:{location}:{address}", pool.name),
                    slots,
                    wanted: endpoint.in_flight() + endpoint.queued(),
                    held: endpoint.in_flight().max(endpoint.share()),
                    sent: endpoint.sent(),
                    endpoint: endpoint.clone(),
                });
            }
        }
        all
    }
}
