//! What the parts of a config must agree on.

use std::collections::BTreeMap;

use toml::Spanned;

use super::{Config, ConfigError, oidc, tenants};

const MAX_LISTED: usize = 100;

impl Config {
    pub(super) fn validate(&self) -> Result<(), ConfigError> {
        self.validate_models()?;
        self.validate_access()
    }

    /// For a config that stands for a command line.
    pub fn validate_callers(&self) -> anyhow::Result<()> {
        self.validate_access().map_err(|ConfigError(_, message)| anyhow::anyhow!(message))
    }

    fn validate_access(&self) -> Result<(), ConfigError> {
        self.validate_keys()?;
        let models =
            self.models.iter().map(|(name, model)| (name.clone(), model.get_ref().price.is_some())).collect();
        self.tenants.iter().try_for_each(|(name, entry)| tenants::validate(name, entry, &models))?;
        self.anonymous_tenant.iter().try_for_each(|name| look_up("tenant", name, &self.tenants))?;
        if let Some(entry) = &self.oidc {
            oidc::validate(entry)?;
            if self.tenants.is_empty() && !self.is_managed() {
                return Err(ConfigError::at(entry, "`oidc` needs tenants, for its tokens to name"));
            }
        }
        match self.cors_origins.first() {
            Some(origin) if !self.requires_keys() => Err(ConfigError::at(
                origin,
                "`cors_origins` needs tenants: without keys, those sites could use the models freely",
            )),
            _ => Ok(()),
        }
    }
}

pub(super) fn look_up<T>(
    kind: &str,
    name: &Spanned<String>,
    known: &BTreeMap<String, T>,
) -> Result<(), ConfigError> {
    if known.contains_key(name.get_ref()) {
        return Ok(());
    }
    if let Some(advice) = crate::syntax::suggestion(name.get_ref(), known.keys().map(String::as_str)) {
        return Err(ConfigError::at(name, format!("there is no {kind} `{name}`{advice}")));
    }
    let names = Vec::from_iter(known.keys().take(MAX_LISTED).cloned()).join(", ");
    let known = match known.len() {
        0 => "none".to_owned(),
        count if count > MAX_LISTED => format!("{names} and {} more", count - MAX_LISTED),
        _ => names,
    };
    Err(ConfigError::at(name, format!("there is no {kind} `{name}`; the config has: {known}")))
}
