//! The policies together, on every store, over a scripted router.

mod budgets;
mod claims;
mod filters;
mod inner_budgets;
mod ledger;
mod rates;

use std::sync::Arc;

use futures::{StreamExt, stream};
use roundhouse_api::{
    Caller, Error, ErrorKind, Event, FinishReason, MeteredEvents, Prompt, Reply, Request, RequestContext,
    RequestSize, Usage,
};
use roundhouse_testkit::store_servers;

use crate::*;

/// Makes each `async fn(Stores)` a test on every kind of store.
macro_rules! on_every_store {
    ($($test:ident),* $(,)?) => {
        mod in_memory {
            $(#[tokio::test]
            async fn $test() { super::$test(crate::tests::Stores::memory()).await })*
        }
        mod on_sqlite {
            $(#[tokio::test]
            async fn $test() { super::$test(crate::tests::Stores::sqlite()).await })*
        }
        mod on_store_servers {
            $(#[tokio::test]
            #[ignore = "needs PostgreSQL and Redis; run .ci/stores"]
            async fn $test() { super::$test(crate::tests::Stores::servers()).await })*
        }
    };
}
pub(crate) use on_every_store;

pub(crate) struct Stores {
    pub(crate) store: StoreUrl,
    limits: LimitsUrl,
    _folder: Option<tempfile::TempDir>,
}

impl Stores {
    pub(crate) fn memory() -> Self {
        Self { store: StoreUrl::Memory, limits: LimitsUrl::default(), _folder: None }
    }

    pub(crate) fn sqlite() -> Self {
        let folder = tempfile::tempdir().unwrap();
        Self {
            store: StoreUrl::Sqlite(folder.path().join("a b?.db")),
            _folder: Some(folder),
            ..Self::memory()
        }
    }

    pub(crate) fn servers() -> Self {
        let (store, limits) = (store_servers::empty_postgres(), store_servers::empty_redis());
        Self { store: store.parse().unwrap(), limits: limits.parse().unwrap(), _folder: None }
    }

    pub(crate) async fn open(&self) -> Arc<Store> {
        Store::open(&self.store).await.unwrap()
    }
}

/// One unit of money buys 1,000 prompt tokens, 10,000 cached ones or 500 of output.
const PRICE: Price = Price {
    input: Money(1_000_000_000_000),
    cached_input: Some(Money(100_000_000_000)),
    output: Money(2_000_000_000_000),
};

struct Replica {
    rules: SharedRules,
    store: Arc<Store>,
    limits: Arc<Limits>,
    ledger: Arc<Ledger>,
    chain: PolicyChain,
}

fn rules(tenant: Tenant) -> Rules {
    let tenants =
        vec![Tenant { name: "a".into(), ..tenant }, Tenant { name: "b".into(), ..Tenant::default() }];
    Rules {
        tenants,
        prices: [("m".into(), Some(PRICE)), ("free".into(), Some(Price::default()))].into(),
        backend_prices: [("engine".into(), Price { input: Money(1_000_000), ..Price::default() })].into(),
        ..Rules::default()
    }
}

fn ledger_settings(on_outage: OnOutage) -> LedgerSettings {
    LedgerSettings {
        on_outage,
        retention_days: 90,
        replica: "here".into(),
        describe_error: |_, _| (500, "code"),
    }
}

impl Replica {
    /// `tenant` is "a"; "b" has no limits.
    async fn new(stores: &Stores, tenant: Tenant) -> Self {
        let (rules, store, on_outage) =
            (SharedRules::new(rules(tenant)), stores.open().await, OnOutage::Refuse);
        let limits = Limits::open(&stores.limits, &store, on_outage).await.unwrap();
        let ledger = Ledger::open(rules.clone(), store.clone(), ledger_settings(on_outage));
        let alerts = Alerts::open(rules.clone(), store.clone(), limits.clone());
        let chain = PolicyChain(vec![
            ledger.clone(),
            Arc::new(RateLimiter { rules: rules.clone(), limits: limits.clone() }),
            Arc::new(Budgets::new(rules.clone(), limits.clone(), store.clone(), alerts, on_outage)),
        ]);
        Self { rules, store, limits, ledger, chain }
    }

    async fn open(&self, request: Request) -> Result<MeteredEvents, Error> {
        serve(&self.chain, request, &mut RequestContext::default()).await
    }

    /// What the caller got, and how each choice finished.
    async fn ask(&self, request: Request) -> Result<(Usage, Vec<FinishReason>), Error> {
        self.ask_in(request, &mut RequestContext::default()).await
    }

    async fn ask_in(
        &self,
        request: Request,
        context: &mut RequestContext,
    ) -> Result<(Usage, Vec<FinishReason>), Error> {
        let mut events = serve(&self.chain, request, context).await?;
        let mut usage = Usage::default();
        let mut reasons = Vec::new();
        loop {
            match events.next().await.unwrap()?.event {
                Event::Done => return Ok((usage, reasons)),
                Event::Finished { reason, .. } => reasons.push(reason),
                event => usage.count(&event),
            }
        }
    }

    /// Requests, prompt, cached and output tokens, cost, refusals, and the backend's cost.
    async fn totals(&self) -> Vec<i64> {
        self.ledger.flush().await.unwrap();
        self.store.usage(&lately(), &[], &Default::default()).await.unwrap().rows[0]
            .iter()
            .map(|sum| sum.integer().unwrap())
            .collect()
    }
}

pub(crate) fn lately() -> UsageFilter {
    UsageFilter { from: Day(Day::today().0 - 1), to: Day::today(), viewer: Viewer::default() }
}

pub(crate) fn ever() -> RecordFilter {
    RecordFilter { times: 0..i64::MAX, ..RecordFilter::default() }
}

/// Of "a" to "m", with no limit of its own, for a reply that stops after `output` tokens.
fn request(prompt: usize, output: usize) -> Request {
    Request {
        id: fastrand::u64(..).to_string(),
        caller: Caller { tenant: "a".into(), ..Caller::default() },
        model: "m".into(),
        prompts: vec![Prompt::Tokens(vec![0; prompt])],
        n: 1,
        min_tokens: output,
        ..Request::default()
    }
}

async fn serve(
    chain: &PolicyChain,
    mut request: Request,
    context: &mut RequestContext,
) -> Result<MeteredEvents, Error> {
    let mut permits = chain.admit(&mut request, context).await?;
    match route(request, &mut permits, context).await {
        Ok(reply) => Ok(permits.meter(reply)),
        Err(error) => {
            permits.end(Some(&error)).await;
            Err(error)
        }
    }
}

/// Each choice has `min_tokens` tokens, and `seed` tokens of each prompt are cached. `stop` picks a mishap.
async fn route(
    request: Request,
    permits: &mut Permits,
    context: &mut RequestContext,
) -> Result<Reply, Error> {
    let (prompts, choices) = (request.prompts.iter().map(Prompt::weight), request.prompts.len() * request.n);
    let max_output_tokens = choices * request.max_tokens.unwrap_or(1 << 20);
    permits.reserve(RequestSize { prompt_tokens: prompts.clone().sum(), max_output_tokens }, context).await?;
    let cached_tokens = request.seed.unwrap_or(0) as usize;
    let mut events =
        Vec::from_iter(prompts.map(|prompt_tokens| Ok(Event::Prefilled { prompt_tokens, cached_tokens })));
    let text = |choice| Ok(Event::Text { choice, text: "x".into(), tokens: 1, logprobs: vec![] });
    events.extend((0..request.min_tokens).flat_map(|_| (0..choices).map(text)));
    let failure = Error::new(ErrorKind::BadBackend, "it failed");
    match request.stop.first().map(String::as_str) {
        Some("refuses") => return Err(failure),
        Some("breaks") => events.push(Err(failure)),
        Some("recounts") => {
            events.push(Ok(Event::Counted(Usage { prompt_tokens: 3, output_tokens: 2, ..Usage::default() })));
        }
        _ => {}
    }
    events.extend((0..choices).map(|choice| Ok(Event::Finished { choice, reason: FinishReason::Stop })));
    let events = stream::iter(events).chain(stream::iter([Ok(Event::Done)])).then(|event| async {
        tokio::task::yield_now().await;
        event
    });
    Ok(Reply { backend: "engine".into(), events: events.boxed(), delays: Default::default() })
}
