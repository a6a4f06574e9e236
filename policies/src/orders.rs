//! An operator's standing orders: which tenants are suspended, and which backends drained.
//!
//! They are kept in the store, so they outlive a restart and reach every replica. An order takes effect on the
//! replica that gets it at once, also while the store is down, and is written as soon as that can be done.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::Result;
use tokio::sync::watch;

use crate::Store;
use crate::store::{Order, OrderKind};

const POLL: Duration = Duration::from_secs(1);

/// This replica's copy of the orders.
pub struct Orders {
    store: Arc<Store>,
    state: watch::Sender<State>,
    /// Held while the store is written and read, so that an older reading cannot replace a newer one.
    syncing: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct State {
    stored: BTreeSet<Order>,
    /// What has been switched on or off here, and is not in the store yet.
    unsaved: BTreeMap<Order, bool>,
}

impl Orders {
    /// Reads the orders, and keeps up with them from then on.
    pub async fn open(store: Arc<Store>) -> Result<Arc<Self>> {
        let orders = Arc::new(Self { store, state: watch::Sender::default(), syncing: Default::default() });
        orders.sync().await?;
        tokio::spawn(follow(Arc::downgrade(&orders)));
        Ok(orders)
    }

    pub fn is_on(&self, kind: OrderKind, name: &str) -> bool {
        let State { stored, unsaved } = &*self.state.borrow();
        if stored.is_empty() && unsaved.is_empty() {
            return false;
        }
        let order = Order { kind, name: name.to_owned() };
        unsaved.get(&order).copied().unwrap_or_else(|| stored.contains(&order))
    }

    /// It holds on this replica from now on. [`Self::sync`] or the next second's poll stores it.
    pub fn set(&self, kind: OrderKind, name: &str, is_on: bool) {
        self.state.send_modify(|state| {
            state.unsaved.insert(Order { kind, name: name.to_owned() }, is_on);
        });
    }

    /// Writes this replica's orders to the store, and reads those of all.
    pub async fn sync(&self) -> Result<()> {
        let _syncing = self.syncing.lock().await;
        let unsaved = self.state.borrow().unsaved.clone();
        for (order, is_on) in &unsaved {
            self.store.set_order(order, *is_on).await?;
        }
        let stored = self.store.orders().await?;
        self.state.send_if_modified(|state| {
            state.unsaved.retain(|order, is_on| unsaved.get(order) != Some(is_on));
            std::mem::replace(&mut state.stored, stored) != state.stored || !unsaved.is_empty()
        });
        Ok(())
    }

    /// Calls `changed` each time that the orders may have changed, for as long as they exist.
    pub fn on_change(&self, mut changed: impl FnMut() + Send + 'static) {
        let mut state = self.state.subscribe();
        tokio::spawn(async move {
            while state.changed().await.is_ok() {
                changed();
            }
        });
    }
}

async fn follow(orders: Weak<Orders>) {
    loop {
        tokio::time::sleep(POLL).await;
        let Some(orders) = orders.upgrade() else { return };
        // The store logs its own outages.
        drop(orders.sync().await);
    }
}
