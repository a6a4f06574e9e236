//! From memory to the store, in batches.

use std::sync::Weak;
use std::time::Duration;

use anyhow::Result;
use tokio::time::{Instant, MissedTickBehavior, interval};

use super::{Ledger, Pending, Sums};
use crate::store::Batch;
use crate::{Day, locked};

/// Ended requests are written at each tick, and what open ones have used at every second one.
const TICK: Duration = Duration::from_millis(250);
const BATCH_RECORDS: usize = 5000;
const PRUNE_EVERY: Duration = Duration::from_secs(3600);

pub(super) async fn keep_writing(ledger: Weak<Ledger>) {
    let mut ticks = interval(TICK);
    let mut next_pruning = Instant::now();
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    for with_open in [false, true].into_iter().cycle() {
        ticks.tick().await;
        let Some(ledger) = ledger.upgrade() else { return };
        if ledger.write(with_open).await.is_ok() && Instant::now() >= next_pruning {
            let has_more =
                ledger.store.prune(Day(Day::today().0 - i64::from(ledger.settings.retention_days))).await;
            if !has_more
                .inspect_err(|error| tracing::warn!("cannot delete old records: {error:#}"))
                .unwrap_or(false)
            {
                next_pruning = Instant::now() + PRUNE_EVERY;
            }
        }
    }
}

impl Ledger {
    /// Writes all that has been used so far.
    pub async fn flush(&self) -> Result<()> {
        self.write(true).await
    }

    async fn write(&self, mut with_open: bool) -> Result<()> {
        let mut batch = self.batch.lock().await;
        self.send(&mut batch).await?;
        loop {
            *batch = locked(&self.pending).take(batch.number + 1, std::mem::take(&mut with_open));
            self.costs.count(&batch);
            let is_last = batch.records.len() < BATCH_RECORDS;
            self.send(&mut batch).await?;
            if is_last {
                return Ok(());
            }
        }
    }

    /// A batch that fails stays as it is, since the store may have taken it after all.
    async fn send(&self, batch: &mut Batch) -> Result<()> {
        if !batch.is_empty() {
            self.store.write(batch, &self.settings.replica).await?;
            *batch = Batch { number: batch.number, ..Batch::default() };
        }
        Ok(())
    }
}

impl Pending {
    fn take(&mut self, number: i64, with_open: bool) -> Batch {
        let mut records = Vec::from_iter(self.ended.drain(..self.ended.len().min(BATCH_RECORDS)));
        self.waiting.set(self.ended.len() as i64);
        if with_open {
            records.extend(self.open.values().filter_map(|open| locked(&open.0).progress(&mut self.sums)));
        }
        let Sums { totals, inner_spending } = std::mem::take(&mut self.sums);
        Batch { number, records, rejections: std::mem::take(&mut self.rejections), totals, inner_spending }
    }
}
