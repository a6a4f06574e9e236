//! A tenant's settings, as the policies read them.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::sync::Arc;

use roundhouse_api::{Caller, Error, KeyProfile, Money, Quota, Rates};

use crate::budget::Holder;

/// A tenant's labels by name, such as its cost centre.
pub type Labels = BTreeMap<String, String>;

/// One of the four budgets that a tenant, a key, a member or an end user can have.
#[derive(Clone, Copy)]
pub struct BudgetKind {
    pub setting: &'static str,
    pub is_monthly: bool,
    pub is_money: bool,
}

/// The monthly ones come first, so that a refusal names the budget that is renewed last.
pub const BUDGETS: [BudgetKind; 4] = [
    BudgetKind { setting: "tokens_per_month", is_monthly: true, is_money: false },
    BudgetKind { setting: "cost_per_month", is_monthly: true, is_money: true },
    BudgetKind { setting: "tokens_per_day", is_monthly: false, is_money: false },
    BudgetKind { setting: "cost_per_day", is_monthly: false, is_money: true },
];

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
    pub per_key: Quota,
    /// For all keys of one person together.
    pub per_member: Quota,
    /// For each end user, where `end_users` does not say otherwise.
    pub per_end_user: Quota,
    pub end_users: BTreeMap<String, Quota>,
    pub labels: Labels,
    /// It was made through the admin API or the command line, and is not in the config.
    pub is_stored: bool,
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
    pub quota: Quota,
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

impl Budget {
    pub fn of(quota: &Quota) -> Self {
        Layered(quota, Quota::NONE).budget()
    }

    /// In the order of [`BUDGETS`].
    pub fn amounts(&self) -> [Option<i64>; 4] {
        let tokens = |limit: Option<u64>| limit.map(|limit| limit.min(i64::MAX as u64) as i64);
        let money = |limit: Option<Money>| limit.map(|limit| limit.0);
        [
            tokens(self.tokens_per_month),
            money(self.cost_per_month),
            tokens(self.tokens_per_day),
            money(self.cost_per_day),
        ]
    }

    pub fn has_money(&self) -> bool {
        self.cost_per_day.or(self.cost_per_month).is_some()
    }
}

/// Somebody's own limits, and those that hold where they have none.
#[derive(Clone, Copy)]
pub(crate) struct Layered<'a>(&'a Quota, &'a Quota);

impl Layered<'_> {
    pub(crate) fn rates(self) -> Rates {
        let Self(own, default) = self;
        Rates {
            requests_per_minute: own.requests_per_minute.or(default.requests_per_minute),
            tokens_per_minute: own.tokens_per_minute.or(default.tokens_per_minute),
            max_concurrent: own.max_concurrent.or(default.max_concurrent),
        }
    }

    fn budget(self) -> Budget {
        let Self(own, default) = self;
        Budget {
            tokens_per_day: own.tokens_per_day.or(default.tokens_per_day),
            tokens_per_month: own.tokens_per_month.or(default.tokens_per_month),
            cost_per_day: own.cost_per_day.or(default.cost_per_day),
            cost_per_month: own.cost_per_month.or(default.cost_per_month),
            on_end: OnBudgetEnd::default(),
        }
    }

    fn may_use(self, model: &str) -> bool {
        let Self(own, default) = self;
        lists(own.models.as_ref().or(default.models.as_ref()), model)
    }
}

fn lists(models: Option<&Vec<String>>, model: &str) -> bool {
    models.is_none_or(|models| models.iter().any(|allowed| allowed == model))
}

/// What becomes of a reply that the rest of a budget may not cover.
#[derive(Clone, Copy, Default, PartialEq, strum::EnumString, strum::IntoStaticStr)]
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
        lists(self.models.as_ref(), model)
    }

    /// Checks that a quota lies inside this tenant's. `models` are all that there are, each with whether it has a
    /// price.
    pub fn check_quota(&self, quota: &Quota, models: &BTreeMap<String, bool>) -> Result<(), Error> {
        for model in quota.models.iter().flatten() {
            if !models.contains_key(model) || !self.may_use(model) {
                let problem = format!("has `{model:.200}`, which is not among the tenant's models");
                return Err(Error::invalid("models", problem));
            }
        }
        let own = Layered(quota, Quota::NONE);
        if let Some(setting) = first_above(own.budget().amounts(), self.budget.amounts()) {
            return Err(Error::invalid(setting, "is above the tenant's own"));
        }
        let mut usable = models.iter().filter(|(model, _)| self.may_use(model) && own.may_use(model));
        match usable.find(|(_, has_price)| !**has_price) {
            Some((model, _)) if own.budget().has_money() => {
                let setting = if quota.cost_per_day.is_some() { "cost_per_day" } else { "cost_per_month" };
                Err(Error::invalid(setting, format!("needs a `price` for the model `{model}`; it may be 0")))
            }
            _ => Ok(()),
        }
    }

    /// Checks that a member's own key would have no more than `per_key` gives it.
    pub fn check_members_quota(&self, quota: &Quota) -> Result<(), Error> {
        let [own, default] = [quota, &self.per_key].map(|quota| Layered(quota, Quota::NONE));
        let rates = [
            ("requests_per_minute", quota.requests_per_minute, self.per_key.requests_per_minute),
            ("tokens_per_minute", quota.tokens_per_minute, self.per_key.tokens_per_minute),
            ("max_concurrent", quota.max_concurrent, self.per_key.max_concurrent),
        ];
        let rate =
            rates.into_iter().find(|(_, own, most)| most.is_some() && own > most).map(|(name, ..)| name);
        let has_other_model = quota.models.iter().flatten().any(|model| !default.may_use(model));
        let above = first_above(own.budget().amounts(), default.budget().amounts());
        match rate.or(above).or(has_other_model.then_some("models")) {
            Some(setting) => {
                Err(Error::invalid(setting, "is more than the tenant's `per_key` gives a member's key"))
            }
            None => Ok(()),
        }
    }

    pub(crate) fn quota_of_key<'a>(&'a self, caller: &'a Caller) -> Layered<'a> {
        Layered(caller.profile.as_ref().map_or(Quota::NONE, |profile| &profile.quota), &self.per_key)
    }

    pub(crate) fn quota_of_member(&self, caller: &Caller) -> Layered<'_> {
        Layered(if caller.owner().is_some() { &self.per_member } else { Quota::NONE }, Quota::NONE)
    }

    pub(crate) fn quota_of_end_user(&self, end_user: Option<&str>) -> Layered<'_> {
        match end_user {
            Some(name) => Layered(self.end_users.get(name).unwrap_or(Quota::NONE), &self.per_end_user),
            None => Layered(Quota::NONE, Quota::NONE),
        }
    }

    /// Whether the tenant, the key, its owner and the end user may all use the model.
    pub fn permits(&self, caller: &Caller, end_user: Option<&str>, model: &str) -> bool {
        let quotas =
            [self.quota_of_key(caller), self.quota_of_member(caller), self.quota_of_end_user(end_user)];
        self.may_use(model) && quotas.iter().all(|quota| quota.may_use(model))
    }

    /// Those inside the tenant whose budgets a request spends from. Usually there are none.
    pub(crate) fn inner_budgets(&self, caller: &Caller, end_user: Option<&str>) -> Vec<(Holder, Budget)> {
        let is_set = |budget: &Budget| *budget != Budget::default();
        let mut budgets = Vec::new();
        let of_key = self.quota_of_key(caller).budget();
        if is_set(&of_key) {
            budgets.push((Holder::Key(caller.key.clone()), of_key));
        }
        let of_member = self.quota_of_member(caller).budget();
        if is_set(&of_member)
            && let Some(owner) = caller.owner()
        {
            budgets.push((Holder::Member(owner.clone()), of_member));
        }
        let of_end_user = self.quota_of_end_user(end_user).budget();
        if is_set(&of_end_user)
            && let Some(name) = end_user
        {
            budgets.push((Holder::EndUser(stored_end_user(name).into()), of_end_user));
        }
        budgets
    }

    pub(crate) fn caller(&self, key: Arc<str>, profile: Option<Arc<KeyProfile>>) -> Caller {
        Caller { tenant: self.name.clone(), cache_salt: self.cache_salt(), key, profile }
    }
}

fn first_above(amounts: [Option<i64>; 4], limits: [Option<i64>; 4]) -> Option<&'static str> {
    let index = (0..BUDGETS.len()).find(|&index| limits[index].is_some() && amounts[index] > limits[index]);
    index.map(|index| BUDGETS[index].setting)
}

/// As much of an end user's name as the ledger and the limits keep. PostgreSQL takes no NUL, and names that differ
/// only once they are stored would make it refuse a whole batch.
pub(crate) fn stored_end_user(name: &str) -> Cow<'_, str> {
    let name = first_characters(name, 256);
    if name.contains('\0') { name.replace('\0', "\u{fffd}").into() } else { name.into() }
}

pub(crate) fn first_characters(text: &str, count: usize) -> &str {
    text.char_indices().nth(count).map_or(text, |(end, _)| &text[..end])
}
