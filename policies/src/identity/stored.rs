//! A copy of the store's keys. It follows the store by the clock, so use never extends a key's life.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use roundhouse_api::{Caller, Error, ErrorKind};

use super::refused;
use crate::rules::RulesSnapshot;
use crate::store::{StoredKey, outage};
use crate::{OnOutage, Store, Table, calendar, locked};

const POLL: Duration = Duration::from_secs(1);

/// The keys that were made with `keys create` or the admin API, cached by their digests.
pub(super) struct StoredKeys {
    store: Arc<Store>,
    on_outage: OnOutage,
    keys: Mutex<HashMap<blake3::Hash, StoredKey>>,
    /// The ids of the keys that were revoked here, and that the store does not have as revoked yet.
    unsaved_revocations: Mutex<HashSet<Arc<str>>>,
    /// The revision that `keys` has reached, and when the last attempt to read began.
    read: tokio::sync::Mutex<(i64, Instant)>,
}

impl StoredKeys {
    pub(super) async fn open(store: Arc<Store>, on_outage: OnOutage) -> anyhow::Result<Arc<Self>> {
        let keys = Arc::new(Self {
            store,
            on_outage,
            keys: Mutex::default(),
            unsaved_revocations: Mutex::default(),
            read: (0, Instant::now()).into(),
        });
        keys.refresh().await?;
        tokio::spawn(follow(Arc::downgrade(&keys)));
        Ok(keys)
    }

    /// `None` for a key that was never made, or whose tenant is gone.
    pub(super) async fn caller(
        &self,
        digest: blake3::Hash,
        rules: &RulesSnapshot,
    ) -> Result<Option<Caller>, Error> {
        if !locked(&self.keys).contains_key(&digest) {
            // It may have been made a moment ago, by another process.
            if !self.store.is_readable() || self.refresh().await.is_err() || !self.store.is_readable() {
                return Err(outage("keys"));
            }
        } else if !self.store.is_readable() {
            self.on_outage.tolerate("keys")?;
        }
        match locked(&self.keys).get(&digest) {
            Some(key) if key.is_revoked || locked(&self.unsaved_revocations).contains(&key.id) => {
                Err(refused("the key has been revoked"))
            }
            Some(key) if key.expires.is_some_and(|expiry| expiry <= calendar::now()) => {
                Err(refused("the key has expired"))
            }
            key => Ok(key.and_then(|key| {
                Some(rules.tenants.get(&*key.tenant)?.caller(key.id.clone(), Some(key.profile.clone())))
            })),
        }
    }

    pub(super) async fn revoke(&self, id: &str) -> Result<Table, Error> {
        let known = locked(&self.keys).values().find(|key| *key.id == *id).map(|key| key.id.clone());
        let Some(id) = known else {
            // Another process may have made it a moment ago.
            let row = self.store.revoke_key(id).await?;
            drop(self.refresh().await);
            return Ok(row);
        };
        locked(&self.unsaved_revocations).insert(id.clone());
        self.save_revocation(&id).await.map_err(|error| {
            let message = "this replica refuses the key from now on, but the revocation is not stored yet, since \
                the store cannot be written; it is tried again each second until this replica stops";
            if error.kind == ErrorKind::StoreDown { Error { message: message.into(), ..error } } else { error }
        })
    }

    async fn save_revocation(&self, id: &str) -> Result<Table, Error> {
        let row = self.store.revoke_key(id).await?;
        if self.refresh().await.is_ok() && self.store.is_readable() {
            locked(&self.unsaved_revocations).remove(id);
        }
        Ok(row)
    }

    /// Callers that ask at once share one read, so a flood of wrong keys is one query at a time.
    pub(super) async fn refresh(&self) -> anyhow::Result<()> {
        let asked = Instant::now();
        let mut read = self.read.lock().await;
        if read.1 > asked {
            return Ok(());
        }
        let began = Instant::now();
        let revision = self.catch_up(read.0).await;
        *read = (*revision.as_ref().unwrap_or(&read.0), began);
        revision.map(drop)
    }

    async fn catch_up(&self, known: i64) -> anyhow::Result<i64> {
        let revision = self.store.revision().await?;
        if revision > known {
            let changed = self.store.keys_after(known).await?;
            locked(&self.keys).extend(changed);
        } else if revision < known {
            // The store has been put back from a backup.
            let all = self.store.keys_after(0).await?.into_iter().collect();
            *locked(&self.keys) = all;
        }
        Ok(revision)
    }
}

async fn follow(keys: Weak<StoredKeys>) {
    loop {
        tokio::time::sleep(POLL).await;
        let Some(keys) = keys.upgrade() else { return };
        // The store logs its own outages.
        drop(keys.refresh().await);
        let unsaved = locked(&keys.unsaved_revocations).clone();
        for id in unsaved {
            drop(keys.save_revocation(&id).await);
        }
    }
}
