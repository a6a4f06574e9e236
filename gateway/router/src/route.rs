//! A model's name, and the backends behind it.

use std::sync::{Arc, Mutex};

use futures::{StreamExt, stream};
use roundhouse_adapt::{Model, ModelFeatures};
use roundhouse_api::{
    Capabilities, Delays, Error, Event, Prompt, Reply, Request, RequestContext, RequestKind,
    SamplingOverrides, Task,
};
use serde_json::{Value, json};

use crate::Pool;
use crate::balance::{Balance, Balancer};
use crate::canary::Canary;
use crate::shadow_results::ShadowResults;

/// Where the requests for one model may go, and how often they may be sent again.
pub struct RouteSettings {
    /// These share the load. There is at least one.
    pub backends: Vec<Target>,
    /// These are tried in order, when those fail.
    pub fallbacks: Vec<Target>,
    pub canary: Option<(Target, Canary)>,
    /// The backend that requests are mirrored to, and the share of them that it sees.
    pub shadow: Option<(Target, f64)>,
    pub balance: Balance,
    pub retries: RetryLimits,
    pub forward_fields: Vec<String>,
}

/// How many more attempts a request may make.
#[derive(Clone, Copy)]
pub struct RetryLimits {
    pub total: u32,
    /// How many of those may follow an engine's failure, which the request itself may have caused.
    pub after_failure: u32,
    /// How many of those may go on with a reply that has begun.
    pub continuations: u32,
    /// Whether the last retries are kept for the fallbacks, one each, so that a large pool cannot use them up.
    pub are_kept_for_fallbacks: bool,
}

/// One model's backends, and the state of its balancer and its canary.
pub struct Route {
    backends: Vec<Target>,
    fallbacks: Vec<Target>,
    pub(crate) canary: Option<(Target, Arc<Canary>)>,
    pub(crate) shadow: Option<(Target, Arc<ShadowResults>)>,
    pub(crate) balancer: Arc<Mutex<Balancer>>,
    pub(crate) follows_prefixes: bool,
    pub(crate) retries: RetryLimits,
    pub forward_fields: Vec<String>,
}

/// A backend of a model, with the tokenizer and template that go with it.
#[derive(Clone)]
pub struct Target {
    pub(crate) pool: Arc<Pool>,
    pub(crate) model: Arc<Model>,
    pub(crate) weight: f64,
    /// It is known to run the weights that the model's name stands for. A fallback may run any.
    pub(crate) has_same_weights: bool,
    /// Takes the place of `model` unless the engine is known to run the same one.
    other_model: Arc<Model>,
    /// Whatever a canary refuses, the backends that it is to replace may serve.
    pub(crate) is_canary: bool,
}

impl Target {
    pub fn new(pool: Arc<Pool>, model: Arc<Model>, weight: f64, has_same_weights: bool) -> Self {
        let other_model = Arc::new(model.without_tokenizer());
        Self { pool, model, weight, has_same_weights, other_model, is_canary: false }
    }

    /// Those of the first of its engines that has ever answered.
    fn capabilities(&self) -> Option<Arc<Capabilities>> {
        self.pool.endpoints().ok()?.iter().find_map(|endpoint| endpoint.capabilities().ok())
    }
}

impl Route {
    pub fn new(settings: RouteSettings) -> Self {
        let RouteSettings { backends, fallbacks, canary, shadow, balance, retries, forward_fields } =
            settings;
        Self {
            backends,
            fallbacks,
            canary: canary.map(|(target, canary)| (Target { is_canary: true, ..target }, Arc::new(canary))),
            shadow: shadow.map(|(target, share)| (target, Arc::new(ShadowResults::new(share)))),
            balancer: Arc::new(Mutex::new(Balancer::new(balance))),
            follows_prefixes: balance == Balance::Affinity,
            retries,
            forward_fields,
        }
    }

    /// The backends that a request may use, in order of preference. Those of one tier share the load.
    pub(crate) fn tiers(&self, request: &Request, context: &RequestContext) -> Vec<Vec<Target>> {
        if let Some(name) = &context.pinned_backend {
            let pinned = self.targets().filter(|target| *target.pool.name == **name).take(1);
            return pinned
                .map(|target| vec![Target { is_canary: false, ..self.with_its_model(target) }])
                .collect();
        }
        let suits = |target: &Target| request.kind != RequestKind::Embed || self.is_alike(target);
        let mut tiers = Vec::new();
        if let Some((target, canary)) = &self.canary
            && suits(target)
            && canary.takes(request)
        {
            tiers.push(vec![self.with_its_model(target)]);
        }
        tiers.push(self.backends.clone());
        for target in &self.fallbacks {
            let is_barred = context.barred_backends.iter().any(|barred| **barred == *target.pool.name);
            if !is_barred && suits(target) {
                tiers.push(vec![self.with_its_model(target)]);
            }
        }
        tiers
    }

    /// An engine that may run another model is left to its own tokenizer and template. Ours would send it nonsense.
    fn with_its_model(&self, target: &Target) -> Target {
        let is_shadow =
            self.shadow.as_ref().is_some_and(|(shadow, _)| Arc::ptr_eq(&shadow.pool, &target.pool));
        if target.has_same_weights || is_shadow || self.is_namesake(target) {
            return target.clone();
        }
        Target { model: target.other_model.clone(), ..target.clone() }
    }

    /// Whether its engine calls the model what one of the backends' engines does.
    fn is_namesake(&self, target: &Target) -> bool {
        let Some(theirs) = target.capabilities() else { return false };
        let mut ours = self.backends.iter().filter_map(Target::capabilities);
        !theirs.model.is_empty() && ours.any(|ours| ours.model == theirs.model)
    }

    /// Call this after a reload that left the model's entry as it was. A trial goes on if the backends that it
    /// compares are unchanged too. A canary that has been withdrawn stays so in any case.
    pub fn keep_trials(&mut self, old: &Self) {
        let is_same = |ours: &Target, theirs: &Target| Arc::ptr_eq(&ours.pool, &theirs.pool);
        let keeps_backends =
            self.backends.iter().zip(&old.backends).all(|(ours, theirs)| is_same(ours, theirs));
        if let (Some((target, canary)), Some((old_target, old_canary))) = (&mut self.canary, &old.canary)
            && (old_canary.is_withdrawn() || (keeps_backends && is_same(target, old_target)))
        {
            *canary = old_canary.clone();
        }
        if let (Some((target, results)), Some((old_target, old_results))) = (&mut self.shadow, &old.shadow)
            && keeps_backends
            && is_same(target, old_target)
        {
            *results = old_results.clone();
        }
    }

    /// Whether `target` is one of `backends`, and not a fallback or on trial.
    pub(crate) fn is_backend(&self, target: &Target) -> bool {
        self.backends.iter().any(|backend| Arc::ptr_eq(&backend.pool, &target.pool))
    }

    pub(crate) fn backends(&self) -> &[Target] {
        &self.backends
    }

    pub(crate) fn targets(&self) -> impl Iterator<Item = &Target> {
        let on_trial =
            self.canary.iter().map(|(target, _)| target).chain(self.shadow.iter().map(|(target, _)| target));
        self.backends.iter().chain(&self.fallbacks).chain(on_trial)
    }

    pub fn uses(&self, backend: &str) -> bool {
        self.targets().any(|target| *target.pool.name == *backend)
    }

    /// For the admin API.
    pub fn describe(&self, name: &str) -> Value {
        let names = |targets: &[Target]| Value::from_iter(targets.iter().map(|target| &*target.pool.name));
        let canary = |(target, canary): &(Target, Arc<Canary>)| {
            let compared = [target].into_iter().chain(&self.backends);
            let results = Value::from_iter(compared.map(|target| canary.results.describe(&target.pool.name)));
            json!({
                "backend": target.pool.name, "weight": canary.weight, "withdrawn": canary.is_withdrawn(),
                "started": canary.results.started, "results": results,
            })
        };
        json!({
            "name": name, "backends": names(&self.backends), "fallbacks": names(&self.fallbacks),
            "can_chat": self.can_chat() && self.features().task.is_none_or(|task| task == Task::Generate),
            "shadow": self.shadow.as_ref().map(|(target, results)| results.describe(&target.pool.name)),
            "canary": self.canary.as_ref().map(canary),
        })
    }

    pub fn can_chat(&self) -> bool {
        self.backends.iter().chain(&self.fallbacks).any(|target| target.model.can_chat())
    }

    /// The model's limits and abilities, according to the first of its backends that has ever answered.
    pub fn features(&self) -> ModelFeatures {
        self.features_for(&Prompt::Chat(Default::default()))
    }

    /// A prompt with images may go at another level than one without.
    pub fn features_for(&self, prompt: &Prompt) -> ModelFeatures {
        let mut probed = self.backends.iter().filter_map(|target| Some((target, target.capabilities()?)));
        let (target, capabilities) = probed.next().unwrap_or_else(|| (&self.backends[0], Arc::default()));
        target.model.model_features(&capabilities, prompt)
    }

    pub fn sampling_defaults(&self) -> SamplingOverrides {
        self.backends[0].model.defaults
    }

    pub fn template(&self) -> Option<&str> {
        self.backends[0].model.template()
    }

    /// Answers with the first backend's tokenizer. No engine is asked.
    pub async fn tokenize(&self, request: Request) -> Result<Reply, Error> {
        let target @ Target { model, pool, .. } = &self.backends[0];
        let image_reader = target.capabilities().and_then(|capabilities| capabilities.image_reader.clone());
        let events = [
            Event::Tokenized(model.clone().inspect(request.into(), image_reader).await?.into()),
            Event::Done,
        ];
        Ok(Reply {
            backend: pool.name.clone(),
            events: stream::iter(events.map(Ok)).boxed(),
            delays: Delays::default(),
        })
    }

    /// Whether `target` is known to have the weights of the backends. Another model's vectors would not fit theirs.
    fn is_alike(&self, target: &Target) -> bool {
        target.has_same_weights && Arc::ptr_eq(&target.model, &self.backends[0].model)
    }

    /// The backend of a canary that has been withdrawn.
    pub fn withdrawn_canary(&self) -> Option<&str> {
        let (target, canary) = self.canary.as_ref()?;
        canary.is_withdrawn().then_some(&target.pool.name)
    }

    /// `None` if there is no canary.
    pub fn has_withdrawn_its_canary(&self) -> Option<bool> {
        self.canary.as_ref().map(|(_, canary)| canary.is_withdrawn())
    }
}
