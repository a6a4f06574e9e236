//! `[tenants.NAME]` and `[oidc]`: who may call, and how much.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashSet};
use std::num::NonZeroU32;

use roundhouse_api::Rates;
use roundhouse_policies::{BorrowedFallbacks, Budget, Key, Money, OidcSettings, OnBudgetEnd, Rules, Tenant};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::Error;
use serde::{Deserialize, Deserializer};
use toml::Spanned;

use super::models::Fraction;
use super::validate::look_up;
use super::{Address, Config, ConfigError, Text, parsed};

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(description = "A team")]
pub struct TenantEntry {
    /// Literal, or ${NAME} from the environment
    #[schemars(with = "Vec<KeyEntry>")]
    keys: Vec<Spanned<KeyEntry>>,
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
    /// Rates for each of the tenant's keys on its own
    per_key: Rates,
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

/// A key with its own name and rates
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
}

/// The key alone, or a table with its name and its own rates.
struct KeyEntry(Key);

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
        let NamedKey { key, name, requests_per_minute, tokens_per_minute, max_concurrent } =
            table.try_into().map_err(|error| D::Error::custom(ConfigError::from(error).1))?;
        Ok(Self(Key {
            secret: key.0,
            name,
            rates: Rates { requests_per_minute, tokens_per_minute, max_concurrent },
        }))
    }
}

/// One key, or a list of them.
pub(super) struct AdminKeys(Vec<String>);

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

/// An OpenID Connect provider whose tokens are taken as keys
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct OidcEntry {
    /// Its URL
    #[schemars(with = "String")]
    issuer: Spanned<Text>,
    /// What tokens must be for
    audience: Text,
    /// The claim that names the tenant
    tenant_claim: Option<String>,
    /// Where its keys are
    #[schemars(with = "Option<String>")]
    jwks_url: Option<Spanned<Text>>,
}

impl TenantEntry {
    fn tenant(&self, name: &str) -> Tenant {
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
            per_key: self.per_key,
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
        let key = KeyEntry(Key { secret, name: None, rates: Rates::default() });
        let entry = TenantEntry { keys: vec![Spanned::new(0..0, key)], ..TenantEntry::default() };
        self.tenants.insert(name.into(), Spanned::new(0..0, entry));
    }

    pub fn tenants(&self) -> Vec<Tenant> {
        self.tenants.iter().map(|(name, entry)| entry.get_ref().tenant(name)).collect()
    }

    pub fn rules(&self) -> Rules {
        let text = |text: &Spanned<Text>| text.get_ref().0.clone();
        let oidc = self.oidc.as_ref().map(Spanned::get_ref).map(|entry| OidcSettings {
            issuer: text(&entry.issuer),
            audience: entry.audience.0.clone(),
            tenant_claim: entry.tenant_claim.clone().unwrap_or("tenant".into()),
            jwks_url: entry.jwks_url.as_ref().map(text),
        });
        let prices =
            self.models.iter().filter_map(|(name, model)| Some((name.clone(), model.get_ref().price?)));
        Rules {
            tenants: self.tenants(),
            admin_keys: self.admin_key.iter().flat_map(|keys| keys.get_ref().0.clone()).collect(),
            anonymous: self.anonymous_tenant.as_ref().map(|name| name.get_ref().clone()),
            oidc,
            prices: prices.collect(),
        }
    }

    /// For each model, its fallbacks outside `same_model` that also back other models, with those models' names.
    pub fn borrowed_fallbacks(&self) -> BorrowedFallbacks {
        let borrowed = |fallback: &Spanned<String>| {
            let owners = self.models.iter().filter(|(_, model)| model.get_ref().backends.contains(fallback));
            let owners = Vec::from_iter(owners.map(|(name, _)| name.clone()));
            (!owners.is_empty()).then(|| (fallback.get_ref().clone(), owners))
        };
        let models = self.models.iter();
        models
            .map(|(name, model)| {
                let model = model.get_ref();
                let others = model.fallbacks.iter().filter(|fallback| !model.same_model.contains(fallback));
                (name.clone(), others.filter_map(borrowed).collect())
            })
            .collect()
    }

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

    pub(super) fn validate_tenants(&self) -> Result<(), ConfigError> {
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
        for (name, model) in &self.models {
            if model.get_ref().price.is_some_and(|price| price.cached_input > Some(price.input)) {
                return Err(ConfigError::at(
                    model,
                    format!("the model `{name}` has a `cached_input` above its `input`"),
                ));
            }
        }
        self.tenants.iter().try_for_each(|(name, entry)| self.validate_tenant(name, entry))?;
        self.anonymous_tenant.iter().try_for_each(|name| look_up("tenant", name, &self.tenants))?;

        let Some(oidc) = &self.oidc else { return Ok(()) };
        let source = oidc.get_ref().jwks_url.as_ref().unwrap_or(&oidc.get_ref().issuer);
        if self.tenants.is_empty() {
            Err(ConfigError::at(oidc, "`oidc` needs tenants, for its tokens to name"))
        } else if !OidcSettings::is_safe_source(&source.get_ref().0) {
            Err(ConfigError::at(
                source,
                "the issuer's keys must come from an https:// URL, or from this machine",
            ))
        } else {
            Ok(())
        }
    }

    fn validate_tenant(&self, name: &str, place: &Spanned<TenantEntry>) -> Result<(), ConfigError> {
        let entry = place.get_ref();
        let tenant = place.get_ref().tenant(name);
        for model in entry.models.iter().flatten().chain(&entry.default_model).chain(entry.per_model.keys()) {
            look_up("model", model, &self.models)?;
            if !tenant.may_use(model.get_ref()) {
                return Err(ConfigError::at(model, format!("`{model}` is not among the tenant's `models`")));
            }
        }
        tenant.unpriced(self.models.keys(), |model| self.models[model].get_ref().price.is_some()).map_or(
            Ok(()),
            |model| {
                let problem = format!(
                    "`{name}` has a budget of money, but its model `{model}` has no `price`; it may be 0"
                );
                Err(ConfigError::at(place, problem))
            },
        )
    }
}
