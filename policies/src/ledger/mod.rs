//! One record for each request, however it ends. Requests only note it in memory; a task writes it.

mod writer;

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use roundhouse_api::{Error, Event, Reply, Request};

use crate::meter::{CANCELLED, outcome};
use crate::store::{Batch, Record, Totals, TotalsKey};
use crate::{Day, Flow, OnOutage, Permit, Policy, Price, Rulebook, Store, calendar, locked};

/// Records that may wait for the store. Beyond that, a request is added to the totals alone.
pub(crate) const MAX_WAITING: usize = if cfg!(test) { 6000 } else { 200_000 };
const MAX_END_USER_CHARACTERS: usize = 256;
/// The outcome of a request that is open, or was when its replica died.
const UNFINISHED: &str = "unfinished";

pub struct Ledger {
    rules: Rulebook,
    store: Arc<Store>,
    on_outage: OnOutage,
    pending: Arc<Mutex<Pending>>,
    /// The last batch, with its contents until the store has confirmed it.
    batch: tokio::sync::Mutex<Batch>,
}

#[derive(Default)]
struct Pending {
    open: foldhash::HashMap<u64, Arc<Mutex<Line>>>,
    opened: u64,
    ended: VecDeque<Record>,
    totals: BTreeMap<TotalsKey, Totals>,
    waiting: Gauge,
    dropped: Counter,
}

struct Line {
    record: Record,
    price: Price,
    began: Instant,
    /// The part of the record that has gone into totals.
    added: Totals,
}

impl Ledger {
    /// Starts writing. Records are deleted once they are over `retention_days` old.
    pub fn open(rules: Rulebook, store: Arc<Store>, on_outage: OnOutage, retention_days: u32) -> Arc<Self> {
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

impl Policy for Ledger {
    type Permit = Entry;

    async fn admit(&self, request: &mut Request) -> Result<Option<Entry>, Error> {
        let record = Record {
            time: *request.began.get_or_insert_with(calendar::now),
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
        let line =
            Arc::new(Mutex::new(Line { record, price, began: Instant::now(), added: Totals::default() }));
        let mut pending = locked(&self.pending);
        if !self.store.is_up() || pending.ended.len() >= MAX_WAITING {
            self.on_outage.tolerate("keys and usage")?;
        }
        pending.opened += 1;
        let number = pending.opened;
        pending.open.insert(number, line.clone());
        Ok(Some(Entry { pending: self.pending.clone(), number, line, outcome: CANCELLED }))
    }
}

impl Line {
    /// Brings the record up to date, and adds what is new in it to `totals`.
    fn post(&mut self, totals: &mut BTreeMap<TotalsKey, Totals>) {
        let record = &mut self.record;
        (record.cost, record.duration_ms) =
            (self.price.of(record.usage), self.began.elapsed().as_millis() as i64);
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

pub struct Entry {
    pending: Arc<Mutex<Pending>>,
    number: u64,
    line: Arc<Mutex<Line>>,
    outcome: &'static str,
}

impl Permit for Entry {
    fn accepted(&mut self, reply: &Reply) {
        locked(&self.line).record.backend = Some(reply.backend.clone());
    }

    async fn observe(&mut self, event: &Event) -> Result<Flow, Error> {
        let Line { record, began, .. } = &mut *locked(&self.line);
        record.usage.count(event);
        if record.usage.output_tokens > 0 {
            record.first_token_ms.get_or_insert_with(|| began.elapsed().as_millis() as i64);
        }
        Ok(Flow::Pass)
    }

    async fn end(mut self, error: Option<&Error>) {
        self.outcome = outcome(error);
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        let (mut pending, mut line) = (locked(&self.pending), locked(&self.line));
        pending.open.remove(&self.number);
        line.post(&mut pending.totals);
        if pending.ended.len() < MAX_WAITING {
            pending.ended.push_back(Record { outcome: self.outcome, ..std::mem::take(&mut line.record) });
            pending.waiting.inc();
        } else if pending.dropped.inc() % MAX_WAITING as u64 == 0 {
            tracing::warn!(
                "{MAX_WAITING} records wait for the store; further requests go only into the totals"
            );
        }
    }
}
