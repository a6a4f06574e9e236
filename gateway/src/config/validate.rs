//! What the parts of a config must agree on.

use std::collections::{BTreeMap, HashSet};

use toml::Spanned;

use super::{Config, Fault};

impl Config {
    pub(super) fn validate(&self) -> Result<(), Fault> {
        self.validate_models()?;

        let mut keys = HashSet::new();
        let tenant_keys = self.tenants.values().flat_map(|tenant| &tenant.get_ref().keys);
        for key in self.admin_key.iter().chain(tenant_keys) {
            if !key.get_ref().0.bytes().all(|byte| byte.is_ascii_graphic()) {
                return Err(Fault::at(key, "a key must be printable ASCII, without spaces"));
            }
            if !keys.insert(&key.get_ref().0) {
                return Err(Fault::at(key, "this key is used twice; each must name one caller"));
            }
        }
        for model in self.tenants.values().flat_map(|tenant| tenant.get_ref().models.iter().flatten()) {
            look_up("model", model, &self.models)?;
        }
        match self.cors_origins.first() {
            Some(origin) if self.tenants.is_empty() => Err(Fault::at(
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
) -> Result<(), Fault> {
    if known.contains_key(name.get_ref()) {
        return Ok(());
    }
    let known =
        if known.is_empty() { "none".to_owned() } else { Vec::from_iter(known.keys().cloned()).join(", ") };
    Err(Fault::at(name, format!("there is no {kind} `{name}`; the config has: {known}")))
}
