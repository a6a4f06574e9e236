//! `[models.NAME]`: a name that clients ask for, and the backends behind it.

use roundhouse_adapt::Defaults;
use serde::Deserialize;
use toml::Spanned;

use super::validate::look_up;
use super::{Config, Fault, Text, values};
use crate::drivers::Driver;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ModelEntry {
    pub backends: Vec<Spanned<String>>,
    pub fallbacks: Vec<Spanned<String>>,
    pub tokenizer: Option<Text>,
    pub chat_template: Option<Text>,
    #[serde(deserialize_with = "values::defaults")]
    pub defaults: Option<Defaults>,
    pub forward_fields: Vec<String>,
    pub price: Option<super::Price>,
}

impl Config {
    /// One model on one backend, open to local callers.
    pub fn of_one(model: String, driver: Driver) -> Self {
        let backend = "local".to_owned();
        let entry =
            ModelEntry { backends: vec![Spanned::new(0..0, backend.clone())], ..ModelEntry::default() };
        Self {
            backends: [(backend, driver)].into(),
            models: [(model, Spanned::new(0..0, entry))].into(),
            ..Self::default()
        }
    }

    pub(super) fn validate_models(&self) -> Result<(), Fault> {
        if self.models.is_empty() {
            return Err(Fault(
                None,
                "there is no model; add [models.NAME] with `backends = [\"...\"]`".into(),
            ));
        }
        for (name, entry) in &self.models {
            self.validate_model(name, entry)?;
        }

        Ok(())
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
