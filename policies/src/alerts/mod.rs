//! Tells a webhook when a budget nears its end, and when something is down.
//!
//! An alert goes through the store, where its id makes it one row however many replicas raise it, and where it
//! waits until it has been delivered.

mod delivery;
mod store_outage;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::Result;
use serde_json::{Value, json};

use crate::{Limits, SharedRules, Store, calendar, locked};

/// A condition is told once it has lasted this long.
const CONFIRMED_AFTER: Duration = Duration::from_secs(2);
/// It is over, and can be told again, once no replica has seen it for this long.
const OVER_AFTER: Duration = Duration::from_secs(10);
/// Alerts that may wait in memory while the store is down.
const MAX_UNSAVED: usize = 10_000;

/// Where alerts go.
#[derive(Clone)]
pub struct AlertSettings {
    pub webhook: String,
    /// Whether end users' budgets raise alerts too.
    pub end_users: bool,
}

/// One message to the webhook.
#[derive(Clone)]
pub struct Alert {
    pub(crate) id: String,
    pub(crate) body: String,
}

impl Alert {
    /// Alerts of one `kind` and `subject` are the same alert. `fields` is an object, for programs to read.
    pub fn new(kind: &str, subject: &str, text: &str, fields: Value) -> Self {
        // Slack would take a name such as `<!channel>` for a mention, and `*a*` for bold.
        let text = text
            .replace('&', "&amp;")
            .replace('<', "&lt;")
            .replace('>', "&gt;")
            .replace(char::is_control, " ");
        let mut body = json!({"text": text, "mrkdwn": false, "kind": kind});
        for (name, value) in fields.as_object().into_iter().flatten() {
            body[name] = value.clone();
        }
        Self { id: format!("{kind}:{subject}"), body: body.to_string() }
    }
}

/// Takes this replica's alerts, and delivers those of all.
pub struct Alerts {
    rules: SharedRules,
    store: Arc<Store>,
    limits: Arc<Limits>,
    unsaved: Mutex<Vec<Alert>>,
    /// Since when this replica has seen each of the present conditions.
    since: Mutex<HashMap<String, Instant>>,
}

impl Alerts {
    pub fn open(rules: SharedRules, store: Arc<Store>, limits: Arc<Limits>) -> Arc<Self> {
        let alerts =
            Arc::new(Self { rules, store, limits, unsaved: Mutex::default(), since: Mutex::default() });
        tokio::spawn(delivery::keep_delivering(Arc::downgrade(&alerts)));
        tokio::spawn(store_outage::keep_watching(Arc::downgrade(&alerts)));
        alerts
    }

    fn settings(&self) -> Option<AlertSettings> {
        self.rules.current().config.alerts.clone()
    }

    pub(crate) fn covers_end_users(&self) -> bool {
        self.settings().is_some_and(|settings| settings.end_users)
    }

    /// For something that has happened. It never waits.
    pub(crate) fn raise(&self, alert: Alert) {
        let mut unsaved = locked(&self.unsaved);
        if self.settings().is_some() && unsaved.len() < MAX_UNSAVED {
            unsaved.push(alert);
        }
    }

    /// Writes the alerts that have been raised here.
    pub async fn save(&self) -> Result<()> {
        let unsaved = locked(&self.unsaved).clone();
        if !unsaved.is_empty() {
            self.store.add_alerts(&unsaved, false).await?;
            locked(&self.unsaved).retain(|alert| unsaved.iter().all(|saved| saved.id != alert.id));
        }
        Ok(())
    }

    /// Takes all that is wrong on this replica now, to which it adds the limits store. Call it once a second.
    pub async fn report(&self, mut conditions: Vec<Alert>) -> Result<()> {
        if self.settings().is_none() || !self.store.is_readable() {
            return Ok(());
        }
        if !self.limits.is_up() {
            let text = "The limits store (Redis or Valkey) is down. The gateway's log says why.";
            conditions.push(Alert::new("store_down", "limits", text, json!({"store": "limits"})));
        }
        let confirmed = {
            let mut since = locked(&self.since);
            since.retain(|id, _| conditions.iter().any(|alert| alert.id == *id));
            let has_lasted = |alert: &&Alert| {
                since.entry(alert.id.clone()).or_insert_with(Instant::now).elapsed() >= CONFIRMED_AFTER
            };
            Vec::from_iter(conditions.iter().filter(has_lasted).cloned())
        };
        if !confirmed.is_empty() {
            self.store.add_alerts(&confirmed, true).await?;
        }
        self.store.close_alerts(calendar::now() - OVER_AFTER.as_millis() as i64, &conditions).await
    }
}
