//! Keeps this replica's share of each engine's slots in step with the other replicas'.

use std::collections::HashMap;
use std::sync::Weak;
use std::time::Duration;

use futures::{StreamExt, stream};
use roundhouse_policies::{Limits, SlotGrant, SlotReport};
use roundhouse_router::SharedSlots;
use tokio::time::sleep;

use crate::App;

/// The time between reports while any replica has requests for an engine, and while none has.
const BUSY_INTERVAL: Duration = Duration::from_millis(25);
const IDLE_INTERVAL: Duration = Duration::from_millis(100);
const REPORTS_AT_ONCE: usize = 64;

/// What is remembered of an engine from one report to the next.
#[derive(Clone, Copy)]
struct LastReport {
    grant: SlotGrant,
    sent: u64,
}

/// Runs for as long as the server does.
pub(crate) async fn keep_sharing_slots(app: Weak<App>) {
    let mut last = HashMap::new();
    while let Some(app) = app.upgrade() {
        let engines =
            app.snapshot().gateway().map(|gateway| gateway.router.shared_slots()).unwrap_or_default();
        let limits = app.policy_state.limits.clone();
        drop(app);
        let reports = Vec::from_iter(engines.into_iter().map(|engine| {
            let earlier = last.get(&engine.name).copied();
            report(&limits, engine, earlier)
        }));
        last = stream::iter(reports).buffer_unordered(REPORTS_AT_ONCE).collect().await;
        let is_busy =
            |LastReport { grant, .. }: &LastReport| grant.is_in_demand || grant.granted != grant.fair_share;
        sleep(if last.values().any(is_busy) { BUSY_INTERVAL } else { IDLE_INTERVAL }).await;
    }
}

async fn report(limits: &Limits, engine: SharedSlots, last: Option<LastReport>) -> (String, LastReport) {
    let SharedSlots { slots, wanted, held, sent, .. } = engine;
    let asked = last.map_or(slots, |last| last.grant.fair_share);
    let had_turn = last.is_some_and(|last| last.sent != sent);
    let grant = limits.share_slots(&engine.name, SlotReport { slots, wanted, held, asked, had_turn }).await;
    // What is over the fair share is given up at once, so that the next report can say so.
    engine.set_share(grant.granted.min(grant.fair_share));
    (engine.name, LastReport { grant, sent })
}
