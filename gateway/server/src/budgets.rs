//! What is left of budgets, by the ledger: for the dashboard, and as metrics.

use std::collections::HashMap;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use prometheus_client::encoding::prometheus_text::encode;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use roundhouse_api::{Error, Money};
use roundhouse_policies::{BUDGETS, Budget, BudgetKind, Day, Dimension, Store, UsageFilter, Viewer};
use tokio::time::timeout;

use crate::PolicyState;

/// A scrape waits this long for the store, and then goes without these series.
const SCRAPE_WAIT: Duration = Duration::from_secs(2);

/// In the order of [`BUDGETS`].
type Spent = [i64; BUDGETS.len()];

/// By tenant.
pub(crate) async fn spent(store: &Store, viewer: Viewer) -> Result<HashMap<String, Spent>, Error> {
    let today = Day::today();
    let mut all = HashMap::<String, Spent>::new();
    for (is_monthly, from, to) in
        [(false, today, today), (true, today.first_of_month(), today.last_of_month())]
    {
        let filter = UsageFilter { from, to, viewer: viewer.clone() };
        for row in store.usage(&filter, &[Dimension::Tenant], &HashMap::new()).await?.rows {
            let [tenant, _requests, prompt, _cached, output, cost, ..] = &row[..] else { continue };
            let [prompt, output, cost] = [prompt, output, cost].map(|cell| cell.integer().unwrap_or(0));
            for (kind, spent) in BUDGETS.iter().zip(all.entry(tenant.text().into()).or_default()) {
                if kind.is_monthly == is_monthly {
                    *spent = if kind.is_money { cost } else { prompt + output };
                }
            }
        }
    }
    Ok(all)
}

/// Each budget that is set, with its limit and what is left, in tokens or in the currency.
pub(crate) fn left(budget: &Budget, spent: Spent) -> impl Iterator<Item = (BudgetKind, f64, f64)> {
    BUDGETS.into_iter().zip(budget.amounts()).zip(spent).filter_map(|((kind, limit), spent)| {
        let number = |amount: i64| if kind.is_money { Money(amount).into() } else { amount as f64 };
        Some((kind, number(limit?), number((limit? - spent).max(0))))
    })
}

/// The series of the tenants' budgets, as Prometheus text.
pub(crate) async fn metrics(state: &PolicyState) -> String {
    let mut tenants = state.rules.tenants();
    tenants.retain(|tenant| tenant.budget.amounts().iter().any(Option::is_some));
    if tenants.is_empty() || !state.store.is_readable() {
        return String::new();
    }
    let Ok(Ok(spent)) = timeout(SCRAPE_WAIT, spent(&state.store, Viewer::default())).await else {
        return String::new();
    };
    let limits = Family::<_, Gauge<f64, AtomicU64>>::default();
    let rests = Family::<_, Gauge<f64, AtomicU64>>::default();
    for tenant in tenants {
        for (kind, limit, left) in left(&tenant.budget, spent.get(&*tenant.name).copied().unwrap_or_default())
        {
            let labels = [("tenant", tenant.name.to_string()), ("budget", kind.setting.to_owned())];
            limits.get_or_create(&labels).set(limit);
            rests.get_or_create(&labels).set(left);
        }
    }
    let mut registry = Registry::with_prefix("roundhouse_budget");
    registry.register("limit", "A tenant's budget, in tokens or in the currency", limits);
    registry.register("left", "What is left of it, over all replicas", rests);
    let mut text = String::new();
    // Writing to a string cannot fail.
    let _ = tokio::task::block_in_place(|| encode(&mut text, &registry));
    text
}
