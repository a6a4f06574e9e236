//! One record for each request, however it ends. Requests only note it in memory; a task writes it.

mod costs;
mod open_record;
mod writer;

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use foldhash::HashMap;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use roundhouse_api::{Caller, Error, Event, Reply, Request, RequestContext, RequestId, Usage};

use self::costs::CostMetrics;
use self::open_record::{OpenRecord, SharedRecord, failure};
use crate::store::{Batch, Failures, Record, Spending, Totals, TotalsKey};
use crate::tenant::stored_end_user;
use crate::tenant_metrics::{CANCELLED, outcome};
use crate::{Day, OnOutage, PerMinute, Permit, Policy, SharedRules, Store, calendar, locked};

/// Records that may wait for the store. Beyond that, a request is added to the totals alone.
pub(crate) const MAX_WAITING: usize = if cfg!(test) { 6000 } else { 200_000 };
/// The refusals of one tenant that get a record, and as many of the requests without a valid key.
pub(crate) const REFUSALS_PER_MINUTE: u32 = 1000;
/// Rejections that may wait for the store.
const MAX_WAITING_REJECTIONS: usize = 10_000;
/// The outcome of a request that is open, or was when its replica died.
const UNFINISHED: &str = "unfinished";

/// Gives the HTTP status and the code of an error on a route.
type DescribeError = fn(&str, &Error) -> (u16, &'static str);

/// What the ledger is told once.
pub struct LedgerSettings {
    pub on_outage: OnOutage,
    /// Records are deleted once they are older.
    pub retention_days: u32,
    /// What stories call this process.
    pub replica: String,
    pub describe_error: DescribeError,
}

/// A request for a model that was refused before it reached the policies.
pub struct Rejection<'a> {
    pub id: &'a str,
    pub client_request_id: Option<&'a str>,
    pub route: &'a str,
    /// `None` if its key was not accepted.
    pub caller: Option<&'a Caller>,
    pub error: &'a Error,
}

/// The policy that records what each request used, what that cost, and what happened to it.
pub struct Ledger {
    rules: SharedRules,
    store: Arc<Store>,
    settings: LedgerSettings,
    pending: Arc<Mutex<Pending>>,
    costs: CostMetrics,
    /// The last batch, with its contents until the store has confirmed it.
    batch: tokio::sync::Mutex<Batch>,
}

/// The records and totals that have not been written to the store.
#[derive(Default)]
struct Pending {
    open: HashMap<u64, Arc<SharedRecord>>,
    opened: u64,
    ended: VecDeque<Record>,
    rejections: Vec<Record>,
    sums: Sums,
    refusals: PerMinute,
    waiting: Gauge,
    dropped: Counter,
}

/// What is to be added to the store's sums.
#[derive(Default)]
struct Sums {
    totals: HashMap<TotalsKey, Totals>,
    inner_spending: HashMap<(Arc<str>, Day), Spending>,
}

impl Ledger {
    /// Starts writing.
    pub fn open(rules: SharedRules, store: Arc<Store>, settings: LedgerSettings) -> Arc<Self> {
        let ledger = Arc::new(Self {
            rules,
            store,
            settings,
            pending: Arc::default(),
            costs: CostMetrics::default(),
            batch: Default::default(),
        });
        tokio::spawn(writer::keep_writing(Arc::downgrade(&ledger)));
        ledger
    }

    pub fn register(&self, registry: &mut Registry) {
        let Pending { waiting, dropped, .. } = &*locked(&self.pending);
        registry.register("ledger_waiting_records", "Records that wait to be written", waiting.clone());
        registry.register(
            "ledger_dropped_records",
            "Requests that got no record of their own",
            dropped.clone(),
        );
        self.costs.register(registry);
    }

    pub fn reject(&self, Rejection { id, client_request_id, route, caller, error }: Rejection) {
        let Caller { tenant, key, .. } = caller.cloned().unwrap_or_default();
        {
            let mut pending = locked(&self.pending);
            if pending.rejections.len() >= MAX_WAITING_REJECTIONS
                || !pending.refusals.allows(&tenant, REFUSALS_PER_MINUTE)
            {
                pending.dropped.inc();
                return;
            }
        }
        let (status, code) = (self.settings.describe_error)(route, error);
        let time = RequestId::parse(id).map_or_else(calendar::now, RequestId::time);
        let record = Record {
            time,
            id: id.into(),
            client_request_id: client_request_id.map(|id| Record::stored_client_id(id).into()),
            tenant,
            key,
            duration_ms: (calendar::now() - time).max(0),
            outcome: Record::REJECTED,
            status: Some(status),
            failures: Some(Box::new(Failures { error: Some(failure(code, error)), attempts: Vec::new() })),
            ..Record::default()
        };
        locked(&self.pending).rejections.push(record);
    }
}

#[async_trait]
impl Policy for Ledger {
    async fn admit(
        &self,
        request: &mut Request,
        context: &mut RequestContext,
    ) -> Result<Option<Box<dyn Permit>>, Error> {
        let Request { caller, end_user, .. } = &*request;
        let end_user = end_user.as_deref();
        let record = Record {
            time: *context.began.get_or_insert_with(calendar::now),
            id: request.id.clone(),
            client_request_id: context
                .client_request_id
                .as_deref()
                .map(|id| Record::stored_client_id(id).into()),
            tenant: caller.tenant.clone(),
            key: caller.key.clone(),
            end_user: end_user.map(|name| stored_end_user(name).into()),
            model: request.model.as_str().into(),
            outcome: UNFINISHED,
            ..Record::default()
        };
        let rules = self.rules.current();
        let budgets = rules.tenant(caller)?.inner_budgets(caller, end_user);
        let accounts = budgets.iter().map(|(holder, _)| holder.account(&caller.tenant)).collect();
        let open = OpenRecord::new(record, rules, accounts, context.route, self.settings.describe_error);
        let open = Arc::new(SharedRecord(Mutex::new(open)));
        let mut pending = locked(&self.pending);
        if !self.store.is_up() || pending.ended.len() >= MAX_WAITING {
            self.settings.on_outage.tolerate("keys and usage")?;
        }
        pending.opened += 1;
        let number = pending.opened;
        pending.open.insert(number, open.clone());
        drop(pending);
        context.story = Some(open.clone());
        let is_streamed = context.is_streamed;
        Ok(Some(Box::new(LedgerPermit {
            pending: self.pending.clone(),
            number,
            open,
            is_streamed,
            outcome: CANCELLED,
        })))
    }
}

/// Closes a request's record when it is dropped.
struct LedgerPermit {
    pending: Arc<Mutex<Pending>>,
    number: u64,
    open: Arc<SharedRecord>,
    is_streamed: bool,
    outcome: &'static str,
}

#[async_trait]
impl Permit for LedgerPermit {
    fn accepted(&mut self, reply: &Reply) {
        locked(&self.open.0).accepted(reply, self.is_streamed);
    }

    fn observe(&mut self, _: &Event, usage: Usage) {
        locked(&self.open.0).observe(usage);
    }

    async fn end(&mut self, error: Option<&Error>) {
        self.outcome = outcome(error);
        if let Some(error) = error {
            locked(&self.open.0).failed(error);
        }
    }
}

impl Drop for LedgerPermit {
    fn drop(&mut self) {
        let pending = &mut *locked(&self.pending);
        pending.open.remove(&self.number);
        let mut open = locked(&self.open.0);
        // One that the store has as unfinished must be written again.
        let is_in_store = open.has_been_posted();
        let record = open.close(self.outcome, &mut pending.sums);
        if record.is_refused()
            && !is_in_store
            && !pending.refusals.allows(&record.tenant, REFUSALS_PER_MINUTE)
        {
            pending.dropped.inc();
        } else if pending.ended.len() < MAX_WAITING {
            pending.ended.push_back(record);
            pending.waiting.inc();
        } else if pending.dropped.inc().is_multiple_of(MAX_WAITING as u64) {
            tracing::warn!(
                "{MAX_WAITING} records wait for the store; further requests go only into the totals"
            );
        }
    }
}
