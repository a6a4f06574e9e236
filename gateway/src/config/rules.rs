//! Turns the config into the policies' rules: who may call, what things cost, and where alerts go.

use roundhouse_policies::{BorrowedFallbacks, Price, Rules};
use toml::Spanned;

use super::{Config, ConfigError};

impl Config {
    /// Whether tenants can be made through the admin API while the server runs.
    pub fn is_managed(&self) -> bool {
        self.admin_key.is_some() || self.oidc.as_ref().is_some_and(|oidc| oidc.get_ref().has_sign_in())
    }

    /// Whether callers need keys even while the store has no tenant.
    pub fn requires_keys(&self) -> bool {
        !self.tenants.is_empty()
            || self.oidc.is_some()
            || (self.is_managed() && !self.cors_origins.is_empty())
    }

    pub fn rules(&self) -> Rules {
        Rules {
            tenants: self.tenants(),
            requires_keys: self.requires_keys(),
            admin_keys: self.admin_key.iter().flat_map(|keys| keys.get_ref().0.clone()).collect(),
            anonymous: self.anonymous_tenant.as_ref().map(|name| name.get_ref().clone()),
            oidc: self.oidc.as_ref().map(|entry| entry.get_ref().settings()),
            alerts: self.alerts.as_ref().map(|entry| entry.settings()),
            prices: self.models.iter().map(|(name, model)| (name.clone(), model.get_ref().price)).collect(),
            backend_prices: self.backend_prices.clone(),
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
}

pub(super) fn validate_price<T>(
    price: Option<Price>,
    place: &Spanned<T>,
    whose: &str,
) -> Result<(), ConfigError> {
    if price.is_some_and(|price| price.cached_input > Some(price.input)) {
        return Err(ConfigError::at(place, format!("{whose} has a `cached_input` above its `input`")));
    }
    Ok(())
}
