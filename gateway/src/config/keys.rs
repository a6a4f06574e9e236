//! The keys in a config: the admin's, and the tenants'.

use std::borrow::Cow;
use std::collections::HashSet;
use std::num::NonZeroU32;

use roundhouse_api::{Money, Quota};
use roundhouse_policies::Key;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::Error;
use serde::{Deserialize, Deserializer};
use toml::Spanned;

use super::tenants::TenantEntry;
use super::{Address, Config, ConfigError, Text};

/// A key with its own name and limits
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct NamedKey {
    /// The secret
    key: Text,
    /// What reports call it
    name: Option<String>,
    /// Requests in a minute
    requests_per_minute: Option<NonZeroU32>,
    /// Prompt and output tokens in a minute
    tokens_per_minute: Option<NonZeroU32>,
    /// Requests open at once
    max_concurrent: Option<NonZeroU32>,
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
    /// Those of the tenant's models that it may use
    models: Option<Vec<String>>,
}

/// The key alone, or a table with its name and its own limits.
pub(super) struct KeyEntry(pub(super) Key);

impl JsonSchema for KeyEntry {
    fn schema_name() -> Cow<'static, str> {
        "KeyEntry".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        json_schema!({"anyOf": [{"type": "string"}, generator.subschema_for::<NamedKey>()]})
    }
}

impl<'de> Deserialize<'de> for KeyEntry {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let table = match toml::Value::deserialize(input)? {
            toml::Value::Table(table) => table,
            key => toml::Table::from_iter([("key".to_owned(), key)]),
        };
        let named: NamedKey =
            table.try_into().map_err(|error| D::Error::custom(ConfigError::from(error).1))?;
        let quota = Quota {
            requests_per_minute: named.requests_per_minute,
            tokens_per_minute: named.tokens_per_minute,
            max_concurrent: named.max_concurrent,
            tokens_per_day: named.tokens_per_day,
            tokens_per_month: named.tokens_per_month,
            cost_per_day: named.cost_per_day,
            cost_per_month: named.cost_per_month,
            models: named.models,
        };
        Ok(Self(Key { secret: named.key.0, name: named.name, quota }))
    }
}

/// One key, or a list of them.
pub(super) struct AdminKeys(pub(super) Vec<String>);

impl JsonSchema for AdminKeys {
    fn schema_name() -> Cow<'static, str> {
        "AdminKeys".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "string"}, "minItems": 1}]})
    }
}

impl<'de> Deserialize<'de> for AdminKeys {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let keys = match toml::Value::deserialize(input)? {
            toml::Value::Array(keys) if keys.is_empty() => {
                return Err(D::Error::custom("the list has no key"));
            }
            toml::Value::Array(keys) => keys,
            key => vec![key],
        };
        let read = |key: toml::Value| match key.try_into::<Text>() {
            Ok(key) => Ok(key.0),
            Err(error) => Err(D::Error::custom(ConfigError::from(error).1)),
        };
        keys.into_iter().map(read).collect::<Result<_, _>>().map(Self)
    }
}

const MIN_KEY_CHARACTERS: usize = 16;
/// Random hexadecimal digits have more, except once in a hundred thousand keys of the least length.
const MIN_DIFFERENT_CHARACTERS: usize = 5;

fn can_be_guessed(key: &str) -> bool {
    key.len() < MIN_KEY_CHARACTERS || HashSet::<u8>::from_iter(key.bytes()).len() < MIN_DIFFERENT_CHARACTERS
}

impl Config {
    /// Refuses a key that could be guessed, if other machines can reach the address that is listened on.
    pub fn check_keys(&self, Address(listen): Address) -> anyhow::Result<()> {
        if listen.ip().is_loopback() {
            return Ok(());
        }
        let is_weak = |keys: &Spanned<AdminKeys>| keys.get_ref().0.iter().any(|key| can_be_guessed(key));
        let has_weak =
            |tenant: &TenantEntry| tenant.keys.iter().any(|key| can_be_guessed(&key.get_ref().0.secret));
        // The anonymous tenant's keys are only the placeholders that clients send.
        let anonymous = self.anonymous_tenant.as_ref().map(Spanned::get_ref);
        let mut needing_a_key = self.tenants.iter().filter(|(name, _)| anonymous != Some(*name));
        let which = match needing_a_key.find(|(_, tenant)| has_weak(tenant.get_ref())) {
            _ if self.admin_key.as_ref().is_some_and(is_weak) => "`admin_key`".to_owned(),
            Some((name, _)) => format!("a key of the tenant `{name}`"),
            None => return Ok(()),
        };
        anyhow::bail!(
            "{which} could be guessed, and other machines can reach {listen}; use at least {MIN_KEY_CHARACTERS} \
             varied characters, such as `openssl rand -hex 16` prints"
        )
    }

    pub(super) fn validate_keys(&self) -> Result<(), ConfigError> {
        let mut seen = HashSet::new();
        let keys = self.tenants.values().flat_map(|tenant| &tenant.get_ref().keys);
        let keys = keys.map(|key| (key.span(), &key.get_ref().0.secret));
        let admin_keys =
            self.admin_key.iter().flat_map(|keys| keys.get_ref().0.iter().map(|key| (keys.span(), key)));
        for (place, key) in admin_keys.chain(keys) {
            if !key.bytes().all(|byte| byte.is_ascii_graphic()) {
                return Err(ConfigError(Some(place), "a key must be printable ASCII, without spaces".into()));
            }
            if !seen.insert(key) {
                return Err(ConfigError(
                    Some(place),
                    "this key is used twice; each must name one caller".into(),
                ));
            }
        }
        Ok(())
    }
}
