//! A tenant sees only its own models. One that it may not use looks like one that does not exist.

use std::collections::HashMap;

use roundhouse_api::{Caller, Error, ErrorKind};

use crate::SharedRules;

/// For each model, its fallbacks that are also the backends of other models, each with those models' names.
pub type BorrowedFallbacks = HashMap<String, Vec<(String, Vec<String>)>>;

/// Decides which models a caller may use.
pub struct Access {
    rules: SharedRules,
    all: Vec<String>,
    borrowed: BorrowedFallbacks,
}

impl Access {
    pub fn new(rules: SharedRules, models: Vec<String>, borrowed: BorrowedFallbacks) -> Self {
        Self { rules, all: models, borrowed }
    }

    pub fn models(&self, caller: &Caller, end_user: Option<&str>) -> Vec<String> {
        let rules = self.rules.current();
        let Ok(tenant) = rules.tenant(caller) else { return Vec::new() };
        // A stored tenant may list a model that a reload has removed.
        let is_usable = |model: &&String| tenant.permits(caller, end_user, model) && self.all.contains(model);
        tenant.models.as_ref().unwrap_or(&self.all).iter().filter(is_usable).cloned().collect()
    }

    /// For a request that names no model.
    pub fn default_model(&self, caller: &Caller) -> Result<String, Error> {
        let rules = self.rules.current();
        let tenant = rules.tenant(caller)?;
        let model = tenant.default_model.clone().filter(|model| tenant.permits(caller, None, model));
        model.ok_or_else(|| Error::invalid("model", "is required"))
    }

    /// Refuses a model that does not exist, or that the caller or its end user may not use.
    pub fn check(&self, caller: &Caller, end_user: Option<&str>, model: &str) -> Result<(), Error> {
        let rules = self.rules.current();
        if rules.tenant(caller)?.permits(caller, end_user, model)
            && self.all.iter().any(|known| known == model)
        {
            return Ok(());
        }
        let models = self.models(caller, end_user);
        let allowed = if models.is_empty() { "none".to_owned() } else { models.join(", ") };
        let message =
            format!("the model `{model:.200}` does not exist; the models that you may use: {allowed}");
        Err(Error::new(ErrorKind::UnknownModel, message).about("model"))
    }

    /// The fallbacks of `model` that would lead the caller to a model that it could not ask for.
    pub fn barred_fallbacks(
        &self,
        caller: &Caller,
        end_user: Option<&str>,
        model: &str,
    ) -> Result<Vec<String>, Error> {
        let Some(fallbacks) = self.borrowed.get(model) else { return Ok(Vec::new()) };
        let rules = self.rules.current();
        let tenant = rules.tenant(caller)?;
        let is_permitted = |model: &String| tenant.permits(caller, end_user, model);
        let barred = fallbacks.iter().filter(|(_, models)| !models.iter().any(is_permitted));
        Ok(barred.map(|(backend, _)| backend.clone()).collect())
    }
}
