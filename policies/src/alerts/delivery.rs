//! Posts the store's alerts to the webhook, and tries again until it takes them.

use std::sync::Weak;
use std::time::Duration;

use anyhow::Result;
use reqwest::Method;
use reqwest::header::CONTENT_TYPE;

use super::Alerts;
use crate::calendar::now;
use crate::http_client;

const POLL: Duration = Duration::from_secs(1);
/// If a replica dies during a try, another makes the next one after this long.
const TRY_MS: i64 = 30_000;
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
pub(super) const GIVE_UP_AFTER: Duration = Duration::from_secs(86_400);

pub(super) async fn keep_delivering(alerts: Weak<Alerts>) {
    loop {
        tokio::time::sleep(POLL).await;
        let Some(alerts) = alerts.upgrade() else { return };
        if let Some(settings) = alerts.settings()
            && alerts.store.is_readable()
            && let Err(error) = deliver(&alerts, &settings.webhook).await
        {
            tracing::debug!("alerts wait for the store: {error:#}");
        }
    }
}

async fn deliver(alerts: &Alerts, webhook: &str) -> Result<()> {
    alerts.save().await?;
    for alert in alerts.store.due_alerts().await? {
        // The replica that has the oldest sends the rest too, so that they come in their order.
        if !alerts.store.take_alert(&alert, now() + TRY_MS).await? {
            break;
        }
        let is_sent = post(webhook, &alert.body).await;
        let is_too_old = now() - alert.time > GIVE_UP_AFTER.as_millis() as i64;
        if !is_sent && is_too_old {
            tracing::error!("an alert is given up, since the webhook has not taken it for a day");
        }
        let next_try = (!is_sent && !is_too_old).then(|| now() + pause(alert.tries).as_millis() as i64);
        alerts.store.schedule_alert(&alert, next_try).await?;
    }
    Ok(())
}

/// The wait after a failed try, of which there had been `earlier` before.
pub(super) fn pause(earlier: i64) -> Duration {
    Duration::from_secs(1 << earlier.clamp(0, 16)).min(LONGEST_PAUSE)
}

/// Returns whether the webhook has taken it.
pub(super) async fn post(webhook: &str, body: &str) -> bool {
    let sent = async {
        let request = http_client::request(Method::POST, webhook)?;
        http_client::send(request.header(CONTENT_TYPE, "application/json").body(body.to_owned())).await
    };
    sent.await
        .inspect_err(|error| tracing::warn!("the alerts' webhook did not take an alert: {error:#}"))
        .is_ok()
}
