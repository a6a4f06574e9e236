//! What the webhook is told, and that it is told once.

use std::io::Write;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use super::*;

pub(super) struct Webhook {
    /// The line of the config.
    pub(super) setting: String,
    taken: Arc<Mutex<Vec<Value>>>,
    /// It fails this many more times.
    failures: Arc<AtomicUsize>,
}

impl Webhook {
    pub(super) fn start() -> Self {
        let (taken, failures) = (Arc::<Mutex<Vec<Value>>>::default(), Arc::<AtomicUsize>::default());
        let (noted, left) = (taken.clone(), failures.clone());
        let url = Fake::listen(move |_, body, socket| {
            let fails = left.fetch_update(SeqCst, SeqCst, |left| left.checked_sub(1)).is_ok();
            if !fails {
                noted.lock().unwrap().push(serde_json::from_slice(body)?);
            }
            write!(
                socket,
                "HTTP/1.1 {} Scripted\r\nconnection: close\r\n\r\nok",
                if fails { 500 } else { 200 }
            )
        });
        Self { setting: format!("alerts.webhook = '{url}/canary'\n"), taken, failures }
    }

    /// Waits for an alert whose text has `words`, and returns all so far.
    #[track_caller]
    pub(super) fn until(&self, words: &str) -> Vec<Value> {
        eventually(words, || {
            self.taken.lock().unwrap().iter().any(|alert| alert["text"].as_str().unwrap().contains(words))
        });
        self.taken.lock().unwrap().clone()
    }
}

/// `stores` goes at the top of the config.
pub(super) fn a_budget_is_told_once_over_replicas_and_restarts(stores: &str) {
    let webhook = Webhook::start();
    let site = Site::new(&format!(
        "{stores}{}tenants.last = {{ keys = ['last'], tokens_per_day = 0 }}",
        webhook.setting
    ));
    let replicas = [site.serve(), site.serve()];
    let name = "<!channel> & co";
    replicas[0].with("admin", "POST", "/admin/tenants", json!({"name": name, "tokens_per_day": 100}));
    let [_, key] = replicas[1].new_key(json!({"tenant": name}));
    replicas[0].ask(&key, 69, json!({})).ok();
    webhook.failures.store(2, SeqCst);
    replicas[0].ask(&key, 1, json!({})).ok();
    let first = webhook.until("80%").remove(0);
    assert!(
        first["text"].as_str().unwrap().starts_with("The tenant &lt;!channel&gt; &amp; co has used 80%"),
        "{first}"
    );
    assert_eq!(
        merged(
            first.clone(),
            json!({"tenant": name, "budget": "tokens_per_day", "threshold": 0.8, "spent": 90})
        ),
        first
    );
    assert!(replicas.iter().all(|replica| !replica.log().contains("canary")));

    // Ten tokens are left, and a request needs eleven.
    replicas[0].admin("/admin/usage").ok();
    for replica in replicas {
        replica.ask(&key, 1, json!({})).error(429, "has 10 tokens left");
        assert!(replica.stop("-TERM").success());
    }
    let restarted = site.serve();
    restarted.ask(&key, 1, json!({})).error(429, "budget");
    webhook.until("the end");
    restarted
        .with("admin", "PATCH", "/admin/tenants/%3C!channel%3E%20&%20co", json!({"tokens_per_day": 200}))
        .ok();
    assert_eq!(restarted.rest(&key), 110);
    webhook.until("end of the budget tokens_per_day: 200 tokens");
    restarted.ask("last", 1, json!({})).error(429, "budget");
    let mut all = webhook.until("tenant last");
    all.retain(|alert| alert["tenant"] == name);
    let told = |alert: &Value| (alert["limit"].as_u64().unwrap(), alert["threshold"].as_f64().unwrap());
    assert_eq!(Vec::from_iter(all.iter().map(told)), [(100, 0.8), (100, 1.0), (200, 0.8), (200, 1.0)]);
}

#[test]
fn a_budgets_alerts_are_retried_and_come_once() {
    a_budget_is_told_once_over_replicas_and_restarts("");
}

#[test]
fn a_keys_alert_names_it_and_an_end_users_comes_only_if_asked_for() {
    let webhook = Webhook::start();
    let site = Site::new(&format!("{}tenants.a.per_end_user.tokens_per_day = 20", webhook.setting));
    let server = site.serve();
    let [id, key] =
        server.new_key(json!({"tenant": "a", "name": "laptop", "owner": "ann", "tokens_per_day": 60}));
    server.ask(&key, 99, json!({"user": "quiet"})).ok();
    site.edit("alerts.webhook", "alerts.end_users = true\nalerts.webhook");
    server.reload();
    server.ask(&key, 99, json!({"user": "told"})).ok();
    server.rest(&key);
    webhook.until("The end user told of the tenant a has reached the end");
    let all = webhook.until(&format!("The key {id} (laptop, ann) of the tenant a has reached the end"));
    assert!(all.iter().all(|alert| alert["key"] == id || alert["end_user"] == "told"), "{all:?}");
}

#[test]
fn a_backend_that_is_down_and_a_withdrawn_canary_are_told_once() {
    let webhook = Webhook::start();
    let failing = Fake::llama_server(Script::Status(500, "{}".into()));
    let dead = Fake::listen(|_, _, _| Ok(()));
    let site = Site::new(&format!(
        "{}tenants.a.keys = ['key-a']\nbackends.dead = {{ driver = 'llamacpp', url = '{dead}' }}\n{}",
        webhook.setting,
        failing.backend("new")
    ));
    site.edit(
        "[models.m]",
        "[models.m]\ncanary = { backend = 'new', weight = 1.0, max_error_rate = 0.01 }\nsame_model = ['new']",
    );
    let first = [site.serve(), site.serve()];
    assert_eq!(webhook.until("The backend dead is down")[0]["backend"], "dead");
    drop(first);
    let second = [site.serve(), site.serve()];
    for replica in &second {
        replica.ask("key-a", 1, json!({})).ok();
    }
    let all = webhook.until("The canary new of the model m is withdrawn");
    assert_eq!(Vec::from_iter(all.iter().map(|alert| &alert["kind"])), ["backend_down", "canary_withdrawn"]);
}
