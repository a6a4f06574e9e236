//! What the parts of a config must agree on.

use std::collections::{BTreeMap, HashSet};

use toml::Spanned;

use super::{Config, Fault, ModelEntry};

impl Config {
    pub(super) fn validate(&self) -> Result<(), Fault> {
        if self.models.is_empty() {
            return Err(Fault(
                None,
                "there is no model; add [models.NAME] with `backends = [\"...\"]`".into(),
            ));
        }
        for (name, entry) in &self.models {
            self.validate_model(name, entry)?;
        }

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

    fn validate_model(&self, name: &str, entry: &Spanned<ModelEntry>) -> Result<(), Fault> {
        let model = entry.get_ref();
        let fault = |problem: String| Err(Fault::at(entry, format!("the model `{name}` {problem}")));
        if model.backends.is_empty() {
            return fault("has no `backends`".into());
        }
        for backend in model.backends.iter().chain(&model.fallbacks) {
            look_up("backend", backend, &self.backends)?;
        }
        let is_local = |backend: &Spanned<String>| self.backends[backend.get_ref()].is_local();
        let has_tokenizer = model.tokenizer.is_some() || model.backends.iter().any(is_local);
        for backend in model.backends.iter().chain(&model.fallbacks) {
            if !is_local(backend) && !has_tokenizer {
                return fault(format!(
                    "needs a `tokenizer` (a Hugging Face id or a folder), since `{backend}` is sent token ids"
                ));
            }
            if is_local(backend) && !model.forward_fields.is_empty() {
                return fault(format!(
                    "has `forward_fields`, which the native backend `{backend}` cannot take"
                ));
            }
        }
        Ok(())
    }
}

fn look_up<T>(kind: &str, name: &Spanned<String>, known: &BTreeMap<String, T>) -> Result<(), Fault> {
    if known.contains_key(name.get_ref()) {
        return Ok(());
    }
    let known =
        if known.is_empty() { "none".to_owned() } else { Vec::from_iter(known.keys().cloned()).join(", ") };
    Err(Fault::at(name, format!("there is no {kind} `{name}`; the config has: {known}")))
}
