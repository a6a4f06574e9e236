//! A tenant sees only its own models. One that it may not use looks like one that does not exist.

use std::collections::HashMap;

use roundhouse_api::{Caller, Error, ErrorKind, Request};

use crate::{Policy, Rulebook};

pub struct Access {
    rules: Rulebook,
    all: Vec<String>,
    borrowed: HashMap<String, Vec<(String, Vec<String>)>>,
}

impl Access {
    /// `borrowed` has, for a model, each fallback that is the backend of other models, and their names.
    pub fn new(
        rules: Rulebook,
        models: Vec<String>,
        borrowed: HashMap<String, Vec<(String, Vec<String>)>>,
    ) -> Self {
        Self { rules, all: models, borrowed }
    }

    pub fn models(&self, caller: &Caller) -> Vec<String> {
        let tenant = self.rules.current().tenant(caller);
        tenant.map_or(Vec::new(), |tenant| tenant.models.as_ref().unwrap_or(&self.all).clone())
    }

    /// For a request that names no model.
    pub fn default_model(&self, caller: &Caller) -> Result<String, Error> {
        let model = self.rules.current().tenant(caller)?.default_model.clone();
        model.ok_or_else(|| Error::invalid("model", "is required"))
    }

    pub fn check(&self, caller: &Caller, model: &str) -> Result<(), Error> {
        if self.rules.current().tenant(caller)?.may_use(model) && self.all.iter().any(|known| known == model)
        {
            return Ok(());
        }
        let models = self.models(caller);
        let allowed = if models.is_empty() { "none".to_owned() } else { models.join(", ") };
        let message =
            format!("the model `{model:.200}` does not exist; the models that you may use: {allowed}");
        Err(Error::new(ErrorKind::UnknownModel, message).about("model"))
    }
}

impl Policy for Access {
    type Permit = ();

    async fn admit(&self, request: &mut Request) -> Result<Option<()>, Error> {
        self.check(&request.caller, &request.model)?;
        // A fallback is no way round to a model that the tenant could not ask for.
        if let Some(fallbacks) = self.borrowed.get(&request.model) {
            let tenant = self.rules.current().tenant(&request.caller)?;
            let barred =
                fallbacks.iter().filter(|(_, models)| !models.iter().any(|model| tenant.may_use(model)));
            request.barred_backends = barred.map(|(backend, _)| backend.clone()).collect();
        }
        Ok(None)
    }
}
