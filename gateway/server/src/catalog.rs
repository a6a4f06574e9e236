//! Shows the router's models to the wire APIs, which know neither the router nor the tenants.

use std::sync::Arc;

use roundhouse_api::{Caller, Error, Prompt, SamplingOverrides};
use roundhouse_protocols::{Catalog, ModelInfo, ServedModel};
use roundhouse_router::Route;

use crate::gateway::Gateway;

/// A gateway's models, as one caller sees them.
pub(crate) struct CallerCatalog<'a> {
    pub(crate) gateway: &'a Gateway,
    pub(crate) caller: &'a Caller,
}

impl Catalog for CallerCatalog<'_> {
    fn allowed_models(&self) -> Vec<String> {
        self.gateway.access.models(self.caller, None)
    }

    fn find(&self, name: &str) -> Option<Arc<dyn ServedModel>> {
        self.gateway.router.routes.get(self.gateway.model_name(name)).cloned().map(served_model)
    }

    fn authorize(&self, name: &str) -> Result<Arc<dyn ServedModel>, Error> {
        let name = self.gateway.model_name(name);
        self.gateway.access.check(self.caller, None, name)?;
        Ok(served_model(self.gateway.router.routes[name].clone()))
    }

    fn default_model(&self) -> Result<String, Error> {
        self.gateway.access.default_model(self.caller)
    }

    fn started(&self) -> u64 {
        self.gateway.shared.started
    }
}

pub(crate) fn served_model(route: Arc<Route>) -> Arc<dyn ServedModel> {
    Arc::new(RoutedModel(route))
}

/// Presents one of the router's routes to the wire APIs as a [`ServedModel`].
struct RoutedModel(Arc<Route>);

impl ServedModel for RoutedModel {
    fn info_for(&self, prompt: &Prompt) -> ModelInfo {
        let features = self.0.features_for(prompt);
        ModelInfo {
            task: features.task,
            context: features.context,
            max_prompt: features.max_prompt,
            slots: features.slots,
            images: features.images,
            is_adapter: features.is_adapter,
            thinks: features.thinks,
            has_thinking_switch: features.has_thinking_switch,
            has_reasoning_effort: features.has_reasoning_effort,
        }
    }

    fn sampling_defaults(&self) -> SamplingOverrides {
        self.0.sampling_defaults()
    }

    fn can_chat(&self) -> bool {
        self.0.can_chat()
    }

    fn template(&self) -> Option<&str> {
        self.0.template()
    }

    fn forward_fields(&self) -> &[String] {
        &self.0.forward_fields
    }
}
