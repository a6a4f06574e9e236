//! A key's and a tenant's settings as JSON, in which the admin API and the command line both take and show them.

use roundhouse_api::{Error, ErrorKind, Quota};
use roundhouse_policies::{KeySettings, Tenant};
use serde_json::{Map, Value, json};

/// Changes the settings that `fields` names. A `null` takes one away.
pub fn change_key_settings(settings: &mut KeySettings, fields: &Map<String, Value>) -> Result<(), Error> {
    for (name, value) in fields {
        match &**name {
            "name" => settings.name = optional_text(name, value)?.unwrap_or_default().into(),
            "expires" => {
                settings.expires = optional_text(name, value)?.map(KeySettings::expiry).transpose()?
            }
            _ => {
                let mut quota = json!(settings.quota);
                let Some(place) = quota.get_mut(name) else {
                    let known =
                        Vec::from_iter(quota.as_object().into_iter().flatten().map(|(name, _)| &**name));
                    let message =
                        format!("unknown field `{name:.100}`; a key has name, expires, {}", known.join(", "));
                    return Err(Error::new(ErrorKind::Invalid, message));
                };
                *place = value.clone();
                settings.quota = serde_json::from_value(quota)
                    .map_err(|error| Error::invalid(name, format!("is wrong: {:.200}", error.to_string())))?;
            }
        }
    }
    Ok(())
}

pub(crate) fn optional_text<'a>(name: &str, value: &'a Value) -> Result<Option<&'a str>, Error> {
    match value {
        Value::Null => Ok(None),
        Value::String(text) => Ok(Some(text)),
        _ => Err(Error::invalid(name, "must be a string")),
    }
}

/// Its rates, budgets and models are always there, as `null` where there is no limit. The rest is there if it is set.
pub fn describe_tenant(tenant: &Tenant) -> Value {
    let Tenant { rates, budget, .. } = tenant;
    let mut described = json!({
        "name": tenant.name, "source": if tenant.is_stored { "store" } else { "config" }, "models": tenant.models,
        "requests_per_minute": rates.requests_per_minute, "tokens_per_minute": rates.tokens_per_minute,
        "max_concurrent": rates.max_concurrent,
        "tokens_per_day": budget.tokens_per_day, "tokens_per_month": budget.tokens_per_month,
        "cost_per_day": budget.cost_per_day, "cost_per_month": budget.cost_per_month,
    });
    let on_end = (budget.on_end != Default::default()).then(|| <&str>::from(budget.on_end));
    let per_model =
        tenant.per_model.iter().map(|(model, rates)| (model.clone(), without_nulls(json!(rates))));
    let end_users = tenant.end_users.iter().map(|(name, quota)| (name.clone(), describe_quota(quota)));
    for (name, value) in [
        ("default_model", json!(tenant.default_model)),
        ("on_budget_end", json!(on_end)),
        ("labels", json!(tenant.labels)),
        ("per_key", describe_quota(&tenant.per_key)),
        ("per_member", describe_quota(&tenant.per_member)),
        ("per_end_user", describe_quota(&tenant.per_end_user)),
        ("end_users", Map::from_iter(end_users).into()),
        ("per_model", Map::from_iter(per_model).into()),
        ("cache_group", json!(tenant.cache_group)),
        ("weight", json!(tenant.weight)),
        ("max_queued", json!(tenant.max_queued)),
        ("queue_timeout_seconds", json!(tenant.queue_timeout_seconds)),
    ] {
        if !value.is_null() && !value.as_object().is_some_and(Map::is_empty) {
            described[name] = value;
        }
    }
    described
}

pub(crate) fn describe_quota(quota: &Quota) -> Value {
    if quota == Quota::NONE { json!({}) } else { without_nulls(json!(quota)) }
}

fn without_nulls(mut object: Value) -> Value {
    if let Some(fields) = object.as_object_mut() {
        fields.retain(|_, value| !value.is_null());
    }
    object
}
