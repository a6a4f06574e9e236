//! Keeps the audit trail in the store. A line waits in memory while that is down.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use serde_json::Value;

use crate::{Store, calendar, locked};

const RETRY_EVERY: Duration = Duration::from_secs(1);
/// Lines that may wait for the store. Further ones are only in the log.
const MAX_WAITING: usize = 10_000;

/// One thing that somebody did.
#[derive(Clone, Default)]
pub struct AuditRecord {
    pub actor: String,
    pub action: &'static str,
    /// The tenant that it concerns, whose admins may read it.
    pub tenant: Option<String>,
    pub subject: String,
    pub result: &'static str,
    /// The settings that were given.
    pub changes: Option<Value>,
    /// The caller's address and the request's id, if it came through the admin API.
    pub peer: Option<String>,
    pub request_id: Option<String>,
}

/// The lines that this process has still to store.
pub struct AuditTrail {
    store: Arc<Store>,
    waiting: Mutex<Waiting>,
}

#[derive(Default)]
struct Waiting {
    /// Each with its time and its number.
    lines: VecDeque<(i64, u64, AuditRecord)>,
    last_number: u64,
}

impl AuditTrail {
    pub fn open(store: Arc<Store>) -> Arc<Self> {
        let trail = Arc::new(Self { store, waiting: Mutex::default() });
        let weak = Arc::downgrade(&trail);
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(RETRY_EVERY).await;
                let Some(trail) = weak.upgrade() else { return };
                // The store logs its own outages.
                drop(trail.flush().await);
            }
        });
        trail
    }

    /// It is stored within a second, or by [`Self::flush`].
    pub fn add(&self, record: AuditRecord) {
        let mut waiting = locked(&self.waiting);
        if waiting.lines.len() < MAX_WAITING {
            waiting.last_number += 1;
            let number = waiting.last_number;
            waiting.lines.push_back((calendar::now(), number, record));
        }
    }

    pub async fn flush(&self) -> Result<()> {
        let lines = Vec::from(locked(&self.waiting).lines.clone());
        if let Some((_, last, _)) = lines.last() {
            self.store.write_audit(&lines).await?;
            locked(&self.waiting).lines.retain(|(_, number, _)| number > last);
        }
        Ok(())
    }
}
