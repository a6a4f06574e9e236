//! A tenant sees only its own models. One that it may not use looks like one that does not exist.

use std::collections::HashMap;
use std::sync::Arc;

use roundhouse_api::{Caller, Error, ErrorKind, Request};

use crate::tenant::by_name;
use crate::{Policy, Tenant};

pub struct Access {
    all: Vec<String>,
    restricted: HashMap<Arc<str>, Vec<String>>,
}

impl Access {
    pub fn new(models: Vec<String>, tenants: &[Tenant]) -> Self {
        Self { all: models, restricted: by_name(tenants, |tenant| tenant.models.clone()) }
    }

    pub fn models(&self, caller: &Caller) -> &[String] {
        self.restricted.get(&caller.tenant).unwrap_or(&self.all)
    }

    pub fn check(&self, caller: &Caller, model: &str) -> Result<(), Error> {
        let models = self.models(caller);
        if models.iter().any(|allowed| allowed == model) {
            return Ok(());
        }
        let allowed = if models.is_empty() { "none".to_owned() } else { models.join(", ") };
        let message =
            format!("the model `{model:.200}` does not exist; the models that you may use: {allowed}");
        Err(Error::new(ErrorKind::UnknownModel, message).about("model"))
    }
}

impl Policy for Access {
    type Permit = ();

    fn admit(&self, request: &Request) -> Result<(), Error> {
        self.check(&request.caller, &request.model)
    }
}
