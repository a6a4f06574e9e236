//! The alert that the store is down, which cannot go through the store. Replicas agree in Redis on who sends it.

use std::sync::Weak;
use std::time::{Duration, Instant};

use serde_json::json;
use tokio::time::sleep;

use super::delivery::{GIVE_UP_AFTER, pause, post};
use super::{Alert, Alerts, CONFIRMED_AFTER, OVER_AFTER};

pub(super) async fn keep_watching(alerts: Weak<Alerts>) {
    let mut last_up = Instant::now();
    let mut last_down: Option<Instant> = None;
    loop {
        sleep(Duration::from_secs(1)).await;
        let Some(alerts) = alerts.upgrade() else { return };
        if alerts.store.is_up() {
            last_up = Instant::now();
        } else if last_up.elapsed() > CONFIRMED_AFTER
            && let Some(settings) = alerts.settings()
        {
            let is_first = alerts.limits.is_first_to_mark("alert:store_down", OVER_AFTER).await;
            let is_new = last_down.replace(Instant::now()).is_none_or(|last| last.elapsed() > OVER_AFTER);
            if is_first && is_new {
                tokio::spawn(tell(settings.webhook));
            }
        }
    }
}

async fn tell(webhook: String) {
    let text = "The store of keys and usage is down. The gateway's log says why.";
    let alert = Alert::new("store_down", "store", text, json!({"store": "store"}));
    let began = Instant::now();
    let mut tries = 0;
    while !post(&webhook, &alert.body).await && began.elapsed() < GIVE_UP_AFTER {
        sleep(pause(tries)).await;
        tries += 1;
    }
}
