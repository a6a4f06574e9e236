//! A tenant's settings, as the policies read them.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::sync::Arc;

use roundhouse_api::{Caller, Rates};

use crate::Money;

/// A team, its keys and its limits. `None` is no limit.
#[derive(Clone, Default)]
pub struct Tenant {
    pub name: Arc<str>,
    pub keys: Vec<Key>,
    pub models: Option<Vec<String>>,
    /// For a request that names none.
    pub default_model: Option<String>,
    pub rates: Rates,
    /// For each key, where it has none of its own.
    pub per_key: Rates,
    pub per_model: BTreeMap<String, Rates>,
    pub budget: Budget,
    /// Tenants that name the same group share cached prefixes.
    pub cache_group: Option<String>,
    /// Its share of full backends, and how many of its requests may wait for them, how long. For these
    /// three, `None` is the queue's default.
    pub weight: Option<NonZeroU32>,
    pub max_queued: Option<u32>,
    pub queue_timeout_seconds: Option<NonZeroU32>,
}

/// A key from the config.
#[derive(Clone, Default)]
pub struct Key {
    pub secret: String,
    pub name: Option<String>,
    pub rates: Rates,
}

/// What a tenant may spend in a day and in a month. `None` is no limit.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Budget {
    pub tokens_per_day: Option<u64>,
    pub tokens_per_month: Option<u64>,
    pub cost_per_day: Option<Money>,
    pub cost_per_month: Option<Money>,
    pub on_end: OnBudgetEnd,
}

/// What becomes of a reply that the rest of a budget may not cover.
#[derive(Clone, Copy, Default, PartialEq, strum::EnumString)]
#[strum(serialize_all = "kebab-case", ascii_case_insensitive)]
#[strum(parse_err_ty = String, parse_err_fn = OnBudgetEnd::unknown_name)]
pub enum OnBudgetEnd {
    #[default]
    Truncate,
    Refuse,
    Warn,
}

impl OnBudgetEnd {
    fn unknown_name(_: &str) -> String {
        "`on_budget_end` must be \"truncate\", \"refuse\" or \"warn\"".into()
    }
}

impl Tenant {
    pub fn cache_salt(&self) -> Arc<str> {
        match &self.cache_group {
            Some(group) => format!("group {group}").into(),
            None => format!("tenant {}", self.name).into(),
        }
    }

    pub fn may_use(&self, model: &str) -> bool {
        self.models.as_ref().is_none_or(|models| models.iter().any(|allowed| allowed == model))
    }

    /// One of `models` whose use its budget of money would not count.
    pub fn unpriced<'a>(
        &self,
        models: impl IntoIterator<Item = &'a String>,
        has_price: impl Fn(&String) -> bool,
    ) -> Option<&'a String> {
        self.budget.cost_per_day.or(self.budget.cost_per_month)?;
        models.into_iter().find(|model| self.may_use(model) && !has_price(model))
    }

    pub(crate) fn caller(&self, key: Arc<str>, own: Rates) -> Caller {
        let rates = Rates {
            requests_per_minute: own.requests_per_minute.or(self.per_key.requests_per_minute),
            tokens_per_minute: own.tokens_per_minute.or(self.per_key.tokens_per_minute),
            max_concurrent: own.max_concurrent.or(self.per_key.max_concurrent),
        };
        Caller { tenant: self.name.clone(), cache_salt: self.cache_salt(), key, rates }
    }
}
