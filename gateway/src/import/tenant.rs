//! LiteLLM's limits and budgets, which become those of one tenant. Its teams and keys are in its database, and not
//! in its config.

use serde_json::Value;
use toml::Table;

use super::deployments::Deployment;
use super::draft::{Draft, set};
use super::section::{Section, count, number};

const NAME: &str = "default";

pub(super) fn add(
    deployments: &[Deployment],
    general: &mut Section,
    library: &mut Section,
    draft: &mut Draft,
) {
    let mut tenant = Table::new();
    set(&mut tenant, "max_concurrent", general.take("global_max_parallel_requests", count));
    budget(&mut tenant, library, ["max_budget", "budget_duration"], draft);

    let mut for_keys = library.section("default_key_generate_params");
    let mut per_key = Table::new();
    set(&mut per_key, "requests_per_minute", for_keys.take("rpm_limit", count));
    set(&mut per_key, "tokens_per_minute", for_keys.take("tpm_limit", count));
    let at_once = for_keys
        .take("max_parallel_requests", count)
        .or_else(|| general.take("max_parallel_requests", count));
    set(&mut per_key, "max_concurrent", at_once);
    budget(&mut per_key, &mut for_keys, ["max_budget", "budget_duration"], draft);
    draft.finish(for_keys);
    let mut per_member = Table::new();
    budget(&mut per_member, library, ["max_internal_user_budget", "internal_user_budget_duration"], draft);

    let per_model = rates_by_model(deployments, draft);
    for (key, mut table) in [("per_key", per_key), ("per_member", per_member), ("per_model", per_model)] {
        // A budget inside the tenant cannot be above the tenant's.
        for (setting, amount) in table.iter_mut().filter(|_| key != "per_model") {
            if let Some(most) =
                tenant.get(setting).filter(|most| most.is_float() && most.as_float() < amount.as_float())
            {
                *amount = most.clone();
            }
        }
        set(&mut tenant, key, (!table.is_empty()).then_some(table));
    }

    if draft.top.contains_key("admin_key") {
        draft.check(format!(
            "master_key is now admin_key, which calls no model; make keys with `roundhouse keys create --tenant {NAME}`"
        ));
    } else if tenant.is_empty() {
        return;
    } else {
        set(&mut draft.top, "anonymous_tenant", Some(NAME));
    }
    draft.tenants.push((NAME.into(), tenant));
}

/// Carries over an amount and the time after which it is renewed, if that is a day or a month.
fn budget(table: &mut Table, section: &mut Section, [amount, duration]: [&str; 2], draft: &mut Draft) {
    let Some(limit) = section.take(amount, |value| number(value).filter(|limit| (0.0..=1e9).contains(limit)))
    else {
        return;
    };
    let period = |value: &Value| match &*value.as_str()?.trim().to_ascii_lowercase() {
        "1d" | "24h" | "daily" => Some("cost_per_day"),
        "30d" | "1mo" | "monthly" => Some("cost_per_month"),
        _ => None,
    };
    let path = section.path_of(amount);
    if draft.models.iter().any(|(_, model)| !model.contains_key("price")) {
        return draft.not_carried(&path, "a budget of money needs a `price` for every model");
    }
    match section.take(duration, period) {
        Some(setting) => set(table, setting, Some(limit)),
        None => draft.not_carried(&path, "a budget is renewed each day or each calendar month"),
    }
}

/// A model's rate is the sum of its deployments', if each has one.
fn rates_by_model(deployments: &[Deployment], draft: &mut Draft) -> Table {
    let mut per_model = Table::new();
    for name in Vec::from_iter(draft.models.iter().map(|(name, _)| name.clone())) {
        let group = Vec::from_iter(deployments.iter().filter(|deployment| deployment.model_name == name));
        let mut rates = Table::new();
        for (theirs, ours, values) in [
            ("rpm", "requests_per_minute", Vec::from_iter(group.iter().map(|deployment| deployment.rpm))),
            ("tpm", "tokens_per_minute", Vec::from_iter(group.iter().map(|deployment| deployment.tpm))),
        ] {
            match values.iter().copied().sum::<Option<i64>>() {
                Some(sum) => set(&mut rates, ours, Some(sum.min(u32::MAX.into()))),
                None if values.iter().any(Option::is_some) => {
                    draft
                        .not_carried(&format!("{theirs} of {name}"), "only some of its deployments have one");
                }
                None => {}
            }
        }
        set(&mut per_model, &name, (!rates.is_empty()).then_some(rates));
    }
    if !per_model.is_empty() {
        draft.check(format!(
            "rpm and tpm are summed for each model, and limit the tenant {NAME}, and not single backends"
        ));
    }
    per_model
}
