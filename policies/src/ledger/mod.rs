//! One record for each request, however it ends. Requests only note it in memory; a task writes it.

mod writer;

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use async_trait::async_trait;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use roundhouse_api::{Error, Event, Reply, Request, RequestContext, Usage};

use crate::store::{Batch, Record, Totals, TotalsKey};
use crate::tenant_metrics::{CANCELLED, outcome};
use crate::{Day, OnOutage, Permit, Policy, Price, SharedRules, Store, calendar, locked};

/// Records that may wait for the store. Beyond that, a request is added to the totals alone.
pub(crate) const MAX_WAITING: usize = if cfg!(test) { 6000 } else { 200_000 };
const MAX_END_USER_CHARACTERS: usize = 256;
/// The outcome of a request that is open, or was when its replica died.
const UNFINISHED: &str = "unfinished";

/// The policy that records what each request used, and what that cost.
pub struct Ledger {
    rules: SharedRules,
    store: Arc<Store>,
    on_outage: OnOutage,
    pending: Arc<Mutex<Pending>>,
    /// The last batch, with its contents until the store has confirmed it.
    batch: tokio::sync::Mutex<Batch>,
}

/// The records and totals that have not been written to the store.
#[derive(Default)]
struct Pending {
    open: foldhash::HashMap<u64, Arc<Mutex<OpenRecord>>>,
    opened: u64,
    ended: VecDeque<Record>,
    totals: BTreeMap<TotalsKey, Totals>,
    waiting: Gauge,
    dropped: Counter,
}

/// The record of a running request. The writer reads it too, so that a long reply's usage is stored as it
/// grows.
struct OpenRecord {
    record: Record,
    price: Price,
    began: Instant,
    /// The part of the record that has gone into totals.
    added: Totals,
}

impl Ledger {
    /// Starts writing. Records are deleted once they are over `retention_days` old.
    pub fn open(
        rules: SharedRules,
        store: Arc<Store>,
        on_outage: OnOutage,
        retention_days: u32,
    ) -> Arc<Self> {
        let ledger =
            Arc::new(Self { rules, store, on_outage, pending: Arc::default(), batch: Default::default() });
        tokio::spawn(writer::keep_writing(Arc::downgrade(&ledger), retention_days));
        ledger
    }

    pub fn register(&self, registry: &mut Registry) {
        let Pending { waiting, dropped, .. } = &*locked(&self.pending);
        registry.register("ledger_waiting_records", "Records that wait to be written", waiting.clone());
        registry.register("ledger_dropped_records", "Requests that are only in the totals", dropped.clone());
    }
}

#[async_trait]
impl Policy for Ledger {
    async fn admit(
        &self,
        request: &mut Request,
        context: &mut RequestContext,
    ) -> Result<Option<Box<dyn Permit>>, Error> {
        let record = Record {
            time: *context.began.get_or_insert_with(calendar::now),
            id: request.id.clone(),
            tenant: request.caller.tenant.clone(),
            key: request.caller.key.clone(),
            end_user: request
                .end_user
                .as_ref()
                .map(|user| user.chars().take(MAX_END_USER_CHARACTERS).collect()),
            model: request.model.as_str().into(),
            outcome: UNFINISHED,
            ..Record::default()
        };
        let price = self.rules.current().price(&request.model);
        let open_record = Arc::new(Mutex::new(OpenRecord {
            record,
            price,
            began: Instant::now(),
            added: Totals::default(),
        }));
        let mut pending = locked(&self.pending);
        if !self.store.is_up() || pending.ended.len() >= MAX_WAITING {
            self.on_outage.tolerate("keys and usage")?;
        }
        pending.opened += 1;
        let number = pending.opened;
        pending.open.insert(number, open_record.clone());
        Ok(Some(Box::new(LedgerPermit {
            pending: self.pending.clone(),
            number,
            open_record,
            outcome: CANCELLED,
        })))
    }
}

impl OpenRecord {
    /// Brings the record up to date, and adds what is new in it to `totals`.
    fn post(&mut self, totals: &mut BTreeMap<TotalsKey, Totals>) {
        let record = &mut self.record;
        record.cost = self.price.of(record.usage);
        record.duration_ms = self.began.elapsed().as_millis() as i64;
        let mut place =
            (Day::of(record.time), record.tenant.clone(), record.key.clone(), record.model.clone());
        // Tokens' subjects make keys without end; tenants and models are in the config.
        if totals.len() >= MAX_WAITING && !totals.contains_key(&place) {
            place.2 = "".into();
        }
        *totals.entry(place).or_default() +=
            record.totals() - std::mem::replace(&mut self.added, record.totals());
    }
}

/// Closes a request's record when it is dropped.
struct LedgerPermit {
    pending: Arc<Mutex<Pending>>,
    number: u64,
    open_record: Arc<Mutex<OpenRecord>>,
    outcome: &'static str,
}

#[async_trait]
impl Permit for LedgerPermit {
    fn accepted(&mut self, reply: &Reply) {
        locked(&self.open_record).record.backend = Some(reply.backend.clone());
    }

    fn observe(&mut self, _: &Event, usage: Usage) {
        let OpenRecord { record, began, .. } = &mut *locked(&self.open_record);
        record.usage = usage;
        if record.usage.output_tokens > 0 {
            record.first_token_ms.get_or_insert_with(|| began.elapsed().as_millis() as i64);
        }
    }

    async fn end(&mut self, error: Option<&Error>) {
        self.outcome = outcome(error);
    }
}

impl Drop for LedgerPermit {
    fn drop(&mut self) {
        let mut pending = locked(&self.pending);
        let mut open_record = locked(&self.open_record);
        pending.open.remove(&self.number);
        open_record.record.outcome = self.outcome;
        open_record.post(&mut pending.totals);
        if pending.ended.len() < MAX_WAITING {
            pending.ended.push_back(std::mem::take(&mut open_record.record));
            pending.waiting.inc();
        } else if pending.dropped.inc().is_multiple_of(MAX_WAITING as u64) {
            tracing::warn!(
                "{MAX_WAITING} records wait for the store; further requests go only into the totals"
            );
        }
    }
}
