//! The [`Backend`] over any dialect.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use async_trait::async_trait;
use roundhouse_api::{
    Backend, Capabilities, Constraint, Encoding, EngineDefaults, Error, ErrorKind, Generation, Grammar,
    Input, Level, Outputs, Sampling, Status, Vectors,
};
use serde_json::json;
use tokio::time::timeout;

use crate::dialect::body::BodyWriter;
use crate::dialect::client::{Client, Origin};
use crate::dialect::hosts::Host;
use crate::dialect::probe::{self, ModelCard};
use crate::dialect::{Dialect, FieldNames, encode, enforcement, stream, with_model};
use crate::transport::Upstream;

/// An engine may take long to compile its first grammar.
const TRIAL_TIMEOUT: Duration = Duration::from_secs(30);

/// What the operator says of an engine, where the engine may not.
#[derive(Clone, Default)]
pub struct Settings {
    pub model: Option<String>,
    pub context: Option<usize>,
    pub images: Option<bool>,
    pub adapters: Vec<String>,
    /// Our name for a setting, and the engine's if it has one.
    pub fields: Vec<(String, Option<String>)>,
}

/// A backend that reaches one engine over HTTP, in that engine's dialect.
pub struct Remote {
    client: Client,
    settings: Settings,
    /// The field names for each of the dialect's routes.
    names: Vec<FieldNames>,
    /// Saves describing a model again that the engine says is unchanged.
    described: Mutex<Option<(ModelCard, Arc<Capabilities>)>>,
}

impl Remote {
    /// `address` picks one of the machines that the URL's host stands for.
    pub fn new(
        dialect: &'static Dialect,
        upstream: Arc<Upstream>,
        address: Option<SocketAddr>,
        settings: Settings,
    ) -> Self {
        let names = dialect.routes.iter().map(|route| {
            let host = if route.level == Level::Chat { Host::at(&upstream.url) } else { None };
            FieldNames::new(route, host, &settings.fields)
        });
        let names = names.collect();
        Self { client: Client::new(upstream, dialect, address), settings, names, described: Mutex::default() }
    }

    async fn capabilities(&self) -> Result<Arc<Capabilities>, Error> {
        let client = &self.client;
        let dialect = self.client.dialect;
        let settings = &self.settings;
        let cards = (dialect.list)(client).await?;
        let named = settings.model.as_deref();
        let unlisted = ModelCard { name: named.unwrap_or_default().into(), ..ModelCard::default() };
        let card = match probe::choose(dialect, &cards, named) {
            // Hosted APIs answer to more names than they list.
            Err(_) if named.is_some() && dialect.is_hosted() => &unlisted,
            Err(_) if named.is_some() && !dialect.checks_names && !cards.is_empty() => &cards[0],
            chosen => chosen?,
        };
        let described = || self.described.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, capabilities)) =
            described().as_ref().filter(|(known, _)| known == card && card.version.is_some())
        {
            return Ok(capabilities.clone());
        }

        let base = cards.iter().find(|base| Some(&base.name) == card.base.as_ref()).unwrap_or(card);
        let adapters = cards.iter().filter(|other| other.base.is_some()).map(|adapter| adapter.name.clone());
        let chat_lacks = |name| {
            self.names.iter().any(|names| names.route.level == Level::Chat && names.get(name).is_none())
        };
        let mut capabilities = Capabilities {
            model: card.name.clone(),
            adapters: adapters.chain(settings.adapters.clone()).collect(),
            levels: dialect.routes.iter().map(|route| route.level).collect(),
            context: base.context,
            vocabulary: base.vocabulary,
            cache_salt: dialect.routes[0].fields.iter().any(|fields| fields.contains("cache_salt")),
            reports_every_id: dialect.reports_every_id,
            lacks_top_k: self.names.iter().any(|names| names.get("top_k").is_none()),
            lacks_reasoning_effort: chat_lacks("reasoning_effort"),
            lacks_template_kwargs: chat_lacks("chat_template_kwargs"),
            ..Capabilities::default()
        };
        (dialect.describe)(client, &mut capabilities).await?;
        capabilities.context = capabilities.context.into_iter().chain(settings.context).min();
        // The operator may know that the engine was started so that it applies one.
        let is_vouched_for =
            |name: &str| settings.fields.iter().any(|(ours, theirs)| ours == name && theirs.is_some());
        capabilities.ignored_settings.retain(|name| !is_vouched_for(name));
        capabilities.images = settings.images.unwrap_or(capabilities.images);
        Ok(described().insert((card.clone(), Arc::new(capabilities))).1.clone())
    }

    /// Has the engine continue `text` under a grammar, and returns the dialect's advice if it does not keep to it.
    async fn ignores_grammars(&self, capabilities: &Capabilities, text: &str) -> Option<&'static str> {
        let advice = self.client.dialect.grammar_advice?;
        let schema = json!({"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]});
        let job = Generation {
            max_tokens: Some(8),
            sampling: Sampling { temperature: 0.0, ..Sampling::default() },
            constraint: Some(Constraint::new(Grammar::Schema(schema), "response_format")),
            ..Generation::new(Arc::new(capabilities.clone()), Input::Text(text.into()))
        };
        self.accepts(&job).ok()?;
        let error = timeout(TRIAL_TIMEOUT, self.generate(job)).await.ok()?.err()?;
        (error.kind == ErrorKind::Unsupported).then_some(advice)
    }

    fn writer<'a>(&'a self, job: &'a Generation) -> Result<BodyWriter<'a>, Error> {
        let names = self.names.iter().find(|names| names.route.level == job.input.level());
        let names = names.ok_or_else(|| Error::new(ErrorKind::Internal, "the engine has no such level"))?;
        Ok(BodyWriter { names, job })
    }
}

#[async_trait]
impl Backend for Remote {
    async fn probe(&self) -> Result<Status, Error> {
        let client = &self.client;
        let dialect = self.client.dialect;
        let health = async {
            let Some(path) = dialect.health else { return Ok(()) };
            client.fetch(path, None).await.map(drop)
        };
        let load = async { Ok(async { probe::load(client, dialect.load_metrics.as_ref()?).await }.await) };
        let (capabilities, (), load) =
            futures::try_join!(self.capabilities(), health, load).map_err(|error| match error.kind {
                // Whatever an engine makes of a probe, no caller is to blame or should slow down.
                ErrorKind::Overloaded => Error { kind: ErrorKind::Unavailable, ..error },
                kind if kind.is_callers_fault() => Error { kind: ErrorKind::BadBackend, ..error },
                _ => error,
            })?;
        Ok(Status { capabilities, load })
    }

    fn accepts(&self, job: &Generation) -> Result<(), Error> {
        self.writer(job)?.check()
    }

    async fn generate(&self, job: Generation) -> Result<Outputs, Error> {
        let writer = self.writer(&job)?;
        let route = writer.names.route;
        let lines = self
            .client
            .lines(
                &with_model(route.path, &job.capabilities.model),
                writer.body()?,
                Origin { id: job.id, trace: job.trace.as_deref() },
            )
            .await?;
        match self.client.dialect.grammar_advice {
            Some(advice) if job.constraint.is_some() => {
                let outputs = stream::outputs(self.client.clone(), route, job.clone(), lines).await?;
                enforcement::check_start(&job, outputs, advice).await
            }
            _ => stream::outputs(self.client.clone(), route, job, lines).await,
        }
    }

    async fn encode(&self, job: Encoding) -> Result<Vectors, Error> {
        encode::encode(&self.client, &job).await
    }

    async fn engine_defaults(&self, capabilities: &Capabilities, greeting: &str) -> EngineDefaults {
        let chat = json!({"model": capabilities.model, "messages": [{"role": "user", "content": greeting}]});
        let defaults = (self.client.dialect.engine_defaults)(&self.client, capabilities, chat).await;
        EngineDefaults { ignores_grammars: self.ignores_grammars(capabilities, greeting).await, ..defaults }
    }
}
