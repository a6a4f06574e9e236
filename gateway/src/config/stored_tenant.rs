//! Reads a stored tenant's JSON as the `[tenants.NAME]` that it stands for, so that both pass the same checks.

use std::collections::BTreeMap;

use roundhouse_api::{Error, ErrorKind};
use roundhouse_policies::Tenant;
use serde_json::{Map, Value};
use toml::Spanned;

use super::ConfigError;
use super::tenants::{self, TenantEntry};

/// They hold secrets or name files, which whoever may call the admin API is not to choose.
const ONLY_IN_THE_CONFIG: [(&str, &str); 2] = [
    ("keys", "make a key with `POST /admin/keys` or `roundhouse keys create`"),
    ("capture", "it names a file"),
];

/// A [`roundhouse_policies::TenantReader`].
pub fn read_stored_tenant(
    name: &str,
    settings: &Map<String, Value>,
    models: Option<&BTreeMap<String, bool>>,
) -> Result<Tenant, Error> {
    if let Some((key, advice)) = ONLY_IN_THE_CONFIG.into_iter().find(|(key, _)| settings.contains_key(*key)) {
        return Err(Error::invalid(key, format!("can be set only in the config file; {advice}")));
    }
    // Each setting is one line, so that an error's place tells which it is in.
    let mut lines = Vec::new();
    for (key, value) in settings {
        let key_shown = format!("{key:.100}");
        if value.to_string().contains("${") {
            return Err(Error::invalid(
                &key_shown,
                "has `${`, and variables are read only in the config file",
            ));
        }
        let value = toml::Value::try_from(value)
            .map_err(|_| Error::invalid(&key_shown, "has a null in a list, or a number that is too large"))?;
        lines.push((key_shown, format!("{} = {value}\n", Value::from(&**key))));
    }
    let text = String::from_iter(lines.iter().map(|(_, line)| &**line));
    let explain = |ConfigError(place, message): ConfigError| {
        let mut end = 0;
        let line = lines.iter().find(|(_, line)| {
            end += line.len();
            place.as_ref().is_some_and(|place| !place.is_empty() && place.start < end)
        });
        match line {
            Some((key, _)) if !message.contains(&format!("`{key}`")) => {
                Error::invalid(key, format!("is wrong: {message:.500}"))
            }
            Some((key, _)) => Error::new(ErrorKind::Invalid, format!("{message:.500}")).about(key),
            None => Error::new(ErrorKind::Invalid, message),
        }
    };
    let entry = toml::from_str::<TenantEntry>(&text).map_err(|error| explain(error.into()))?;
    let entry = Spanned::new(0..0, entry);
    models.map_or(Ok(()), |models| tenants::validate(name, &entry, models)).map_err(explain)?;
    Ok(entry.get_ref().tenant(name))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn read(settings: Value) -> Result<Tenant, Error> {
        let models = [("chat".to_owned(), true), ("free".to_owned(), false)].into();
        read_stored_tenant("a", settings.as_object().unwrap(), Some(&models))
    }

    #[test]
    fn a_fault_names_its_setting() {
        for (settings, cause) in [
            (json!({"weight": 2, "tokens_per_dy": 1}), "did you mean `tokens_per_day`?"),
            (json!({"weight": 2, "tokens_per_day": "many"}), "`tokens_per_day` is wrong"),
            (json!({"max_concurrent": 0}), "`max_concurrent` is wrong"),
            (json!({"tokens_per_day": u64::MAX}), "too large"),
            (json!({"models": ["chta"]}), "did you mean `chat`?"),
            (json!({"cost_per_day": 1}), "`free` has no `price`"),
            (
                json!({"models": ["chat"], "per_key": {"models": ["free"]}}),
                "in `per_key` of `a`, `models` has `free`",
            ),
            (json!({"tokens_per_day": 5, "per_end_user": {"tokens_per_day": 6}}), "above the tenant's"),
            (json!({"labels": {"cost centre": "1"}}), "a label's name"),
            (json!({"keys": ["secret"]}), "only in the config"),
            (json!({"capture": {"file": "a.jsonl"}}), "only in the config"),
            (json!({"on_budget_end": "${CARGO_PKG_NAME}"}), "only in the config"),
        ] {
            let error = read(settings.clone()).err().unwrap_or_else(|| panic!("{settings}"));
            assert!(error.message.contains(cause), "{settings}: {error}");
        }
    }

    #[test]
    fn any_text_stays_one_value() {
        let mut rng = fastrand::Rng::with_seed(1);
        let pieces =
            ["\n", "\r", "\"", "'", "\\", "\u{7f}", "\0", "é", "#", "}", "]", "capture.file = 'a'", " "];
        for _ in 0..500 {
            let text = String::from_iter((0..rng.usize(..6)).map(|_| rng.choice(pieces).unwrap()));
            let tenant =
                read(json!({"cache_group": text, "end_users": {&text: {"tokens_per_day": 1}}})).unwrap();
            assert_eq!(tenant.cache_group.as_ref(), Some(&text));
            assert_eq!(Vec::from_iter(tenant.end_users.keys()), [&text]);
            assert!(read(json!({&text: 1})).is_err());
        }
    }
}
