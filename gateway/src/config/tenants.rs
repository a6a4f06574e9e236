//! `[tenants.NAME]`: a team's keys, models and limits. The store's tenants are read and checked by this too.

use std::collections::BTreeMap;
use std::num::NonZeroU32;

use roundhouse_api::{Quota, Rates};
use roundhouse_policies::{Budget, Key, Money, OnBudgetEnd, Tenant};
use schemars::JsonSchema;
use serde::Deserialize;
use toml::Spanned;

use super::keys::KeyEntry;
use super::models::Fraction;
use super::validate::look_up;
use super::{Config, ConfigError, Text, parsed};

const MAX_LABELS: usize = 32;
const MAX_LABEL_NAME_BYTES: usize = 64;
const MAX_LABEL_BYTES: usize = 256;

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(description = "A team")]
pub struct TenantEntry {
    /// Literal, or ${NAME} from the environment
    #[schemars(with = "Vec<KeyEntry>")]
    pub(super) keys: Vec<Spanned<KeyEntry>>,
    /// Those that it may use; all by default
    #[schemars(with = "Option<Vec<String>>")]
    models: Option<Vec<Spanned<String>>>,
    /// For a request that names none
    #[schemars(with = "Option<String>")]
    default_model: Option<Spanned<String>>,
    /// Requests in a minute
    requests_per_minute: Option<NonZeroU32>,
    /// Prompt and output tokens in a minute
    tokens_per_minute: Option<NonZeroU32>,
    /// Requests open at once
    max_concurrent: Option<NonZeroU32>,
    /// Limits for each of the tenant's keys that sets none of its own
    per_key: Quota,
    /// Limits for all keys of one person together
    per_member: Quota,
    /// Limits for each end user, as a request's `user` names them
    per_end_user: Quota,
    /// Other limits for single end users
    end_users: BTreeMap<String, Quota>,
    /// What reports can group it by, such as a cost centre
    #[schemars(with = "BTreeMap<String, String>")]
    labels: BTreeMap<String, Spanned<String>>,
    /// Rates for one model
    #[schemars(with = "BTreeMap<String, Rates>")]
    per_model: BTreeMap<Spanned<String>, Rates>,
    /// A budget, by UTC
    tokens_per_day: Option<u64>,
    /// A budget, by UTC
    tokens_per_month: Option<u64>,
    /// A budget, at the models' prices
    #[schemars(with = "Option<f64>", range(min = 0))]
    cost_per_day: Option<Money>,
    /// A budget, at the models' prices
    #[schemars(with = "Option<f64>", range(min = 0))]
    cost_per_month: Option<Money>,
    /// What becomes of a reply that a budget may not cover
    #[serde(deserialize_with = "parsed")]
    #[schemars(with = "Option<String>", extend("examples" = ["truncate", "refuse", "warn"]))]
    on_budget_end: Option<OnBudgetEnd>,
    /// Tenants of one group share cached prefixes
    cache_group: Option<String>,
    /// Its share of full backends
    weight: Option<NonZeroU32>,
    /// Its requests that may wait
    max_queued: Option<u32>,
    /// How long they may
    queue_timeout_seconds: Option<NonZeroU32>,
    /// Writes a sample of its prompts to a file
    pub capture: Option<CaptureEntry>,
}

/// A file that gets a sample of a tenant's requests
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CaptureEntry {
    /// Appended to
    pub file: Text,
    /// Of its requests
    pub share: Option<Fraction>,
    /// The file's largest size
    pub max_bytes: Option<u64>,
}

impl TenantEntry {
    pub(super) fn tenant(&self, name: &str) -> Tenant {
        let Self { requests_per_minute, tokens_per_minute, max_concurrent, .. } = *self;
        let Self { tokens_per_day, tokens_per_month, cost_per_day, cost_per_month, .. } = *self;
        let plain = |name: &Spanned<String>| name.get_ref().clone();
        let on_end = self.on_budget_end.unwrap_or_default();
        Tenant {
            name: name.into(),
            keys: self.keys.iter().map(|key| key.get_ref().0.clone()).collect(),
            models: self.models.as_ref().map(|models| models.iter().map(plain).collect()),
            default_model: self.default_model.as_ref().map(plain),
            rates: Rates { requests_per_minute, tokens_per_minute, max_concurrent },
            per_key: self.per_key.clone(),
            per_member: self.per_member.clone(),
            per_end_user: self.per_end_user.clone(),
            end_users: self.end_users.clone(),
            labels: self.labels.iter().map(|(label, text)| (label.clone(), plain(text))).collect(),
            is_stored: false,
            per_model: self.per_model.iter().map(|(model, rates)| (plain(model), *rates)).collect(),
            budget: Budget { tokens_per_day, tokens_per_month, cost_per_day, cost_per_month, on_end },
            cache_group: self.cache_group.clone(),
            weight: self.weight,
            max_queued: self.max_queued,
            queue_timeout_seconds: self.queue_timeout_seconds,
        }
    }
}

impl Config {
    /// One with a key, and no limits.
    pub fn add_tenant(&mut self, name: &str, secret: String) {
        let key = KeyEntry(Key { secret, name: None, quota: Quota::default() });
        let entry = TenantEntry { keys: vec![Spanned::new(0..0, key)], ..TenantEntry::default() };
        self.tenants.insert(name.into(), Spanned::new(0..0, entry));
    }

    pub fn tenants(&self) -> Vec<Tenant> {
        self.tenants.iter().map(|(name, entry)| entry.get_ref().tenant(name)).collect()
    }
}

/// `models` are all that there are, each with whether it has a price.
pub(super) fn validate(
    name: &str,
    place: &Spanned<TenantEntry>,
    models: &BTreeMap<String, bool>,
) -> Result<(), ConfigError> {
    let entry = place.get_ref();
    let tenant = entry.tenant(name);
    for model in entry.models.iter().flatten().chain(&entry.default_model).chain(entry.per_model.keys()) {
        look_up("model", model, models)?;
        if !tenant.may_use(model.get_ref()) {
            return Err(ConfigError::at(model, format!("`{model}` is not among the tenant's `models`")));
        }
    }
    if tenant.budget.has_money()
        && let Some((model, _)) =
            models.iter().find(|(model, has_price)| tenant.may_use(model) && !**has_price)
    {
        let problem =
            format!("`{name}` has a budget of money, but its model `{model}` has no `price`; it may be 0");
        return Err(ConfigError::at(place, problem));
    }
    for key in &entry.keys {
        let checked = tenant.check_quota(&key.get_ref().0.quota, models);
        checked.map_err(|error| ConfigError::at(key, format!("in this key, {error}")))?;
    }
    let defaults = [
        ("per_key", &entry.per_key),
        ("per_member", &entry.per_member),
        ("per_end_user", &entry.per_end_user),
    ];
    for (setting, quota) in
        defaults.into_iter().chain(entry.end_users.values().map(|quota| ("end_users", quota)))
    {
        let checked = tenant.check_quota(quota, models);
        checked.map_err(|error| ConfigError::at(place, format!("in `{setting}` of `{name}`, {error}")))?;
    }
    if entry.labels.len() > MAX_LABELS {
        return Err(ConfigError::at(place, format!("`{name}` may have at most {MAX_LABELS} `labels`")));
    }
    for (label, text) in &entry.labels {
        let is_word = label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte));
        if !is_word || !(1..=MAX_LABEL_NAME_BYTES).contains(&label.len()) {
            let problem = format!(
                "a label's name must be 1 to {MAX_LABEL_NAME_BYTES} ASCII letters, digits, `_` or `-`"
            );
            return Err(ConfigError::at(text, problem));
        }
        if text.get_ref().len() > MAX_LABEL_BYTES || text.get_ref().contains(char::is_control) {
            return Err(ConfigError::at(
                text,
                format!("a label must be one line of at most {MAX_LABEL_BYTES} bytes"),
            ));
        }
    }
    Ok(())
}
