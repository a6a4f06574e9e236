//! The [`Backend`] over any dialect.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex, PoisonError};

use async_trait::async_trait;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use roundhouse_api::{
    Backend, Encoding, Error, ErrorKind, Generation, Habits, Level, Offer, Outputs, Status, Vectors,
};
use serde_json::json;

use crate::body::Writer;
use crate::client::Client;
use crate::dialect::Names;
use crate::probe::{self, Card};
use crate::{Dialect, Endpoint, encode, stream};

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

pub struct Remote {
    client: Client,
    settings: Settings,
    /// For each form.
    names: Vec<Names>,
    /// Saves describing a model again that the engine says is unchanged.
    described: Mutex<Option<(Card, Arc<Offer>)>>,
}

impl Remote {
    /// `address` picks one of the machines that the URL's host stands for.
    pub fn new(
        dialect: &'static Dialect,
        endpoint: Arc<Endpoint>,
        address: Option<SocketAddr>,
        settings: Settings,
    ) -> Self {
        let names = dialect.forms.iter().map(|form| Names::new(form, &settings.fields)).collect();
        Self { client: Client::new(endpoint, dialect, address), settings, names, described: Mutex::default() }
    }

    async fn offer(&self) -> Result<Arc<Offer>, Error> {
        let (client, dialect, settings) = (&self.client, self.client.dialect, &self.settings);
        let (cards, named) = ((dialect.list)(client).await?, settings.model.as_deref());
        let unlisted = Card { name: named.unwrap_or_default().into(), ..Card::default() };
        let card = match probe::choose(dialect, &cards, named) {
            // Hosted APIs answer to more names than they list.
            Err(_) if named.is_some() && dialect.is_hosted() => &unlisted,
            Err(_) if named.is_some() && !dialect.checks_names && !cards.is_empty() => &cards[0],
            chosen => chosen?,
        };
        let described = || self.described.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, offer)) =
            described().as_ref().filter(|(known, _)| known == card && card.version.is_some())
        {
            return Ok(offer.clone());
        }

        let base = cards.iter().find(|base| Some(&base.name) == card.base.as_ref()).unwrap_or(card);
        let adapters = cards.iter().filter(|other| other.base.is_some()).map(|adapter| adapter.name.clone());
        let chat_lacks = |name| {
            self.names.iter().any(|names| names.form.level == Level::Chat && names.get(name).is_none())
        };
        let mut offer = Offer {
            model: card.name.clone(),
            adapters: adapters.chain(settings.adapters.clone()).collect(),
            levels: dialect.forms.iter().map(|form| form.level).collect(),
            context: base.context,
            vocabulary: base.vocabulary,
            cache_salt: dialect.forms[0].fields.iter().any(|fields| fields.contains("cache_salt")),
            every_id: dialect.every_id,
            lacks_top_k: self.names.iter().any(|names| names.get("top_k").is_none()),
            lacks_effort: chat_lacks("reasoning_effort"),
            lacks_variables: chat_lacks("chat_template_kwargs"),
            ..Offer::default()
        };
        (dialect.describe)(client, &mut offer).await?;
        offer.context = offer.context.into_iter().chain(settings.context).min();
        offer.images = settings.images.unwrap_or(offer.images);
        Ok(described().insert((card.clone(), Arc::new(offer))).1.clone())
    }

    fn writer<'a>(&'a self, job: &'a Generation) -> Result<Writer<'a>, Error> {
        let names = self.names.iter().find(|names| names.form.level == job.input.level());
        let names = names.ok_or_else(|| Error::new(ErrorKind::Internal, "the engine has no such level"))?;
        Ok(Writer { names, job })
    }
}

#[async_trait]
impl Backend for Remote {
    async fn probe(&self) -> Result<Status, Error> {
        let (client, dialect) = (&self.client, self.client.dialect);
        let health = async {
            let Some(path) = dialect.health else { return Ok(()) };
            client.ask(path, None).await.map(drop)
        };
        let load = async { Ok(async { probe::load(client, dialect.gauges.as_ref()?).await }.await) };
        let (offer, (), load) =
            futures::try_join!(self.offer(), health, load).map_err(|error| match error.kind {
                // Whatever an engine makes of a probe, no caller is to blame or should slow down.
                ErrorKind::Overloaded => Error { kind: ErrorKind::Unavailable, ..error },
                kind if kind.is_callers_fault() => Error { kind: ErrorKind::BadBackend, ..error },
                _ => error,
            })?;
        Ok(Status { offer, load })
    }

    fn accepts(&self, job: &Generation) -> Result<(), Error> {
        self.writer(job)?.check()
    }

    async fn generate(&self, job: Generation) -> Result<Outputs, Error> {
        let writer = self.writer(&job)?;
        let form = writer.names.form;
        let lines = self
            .client
            .lines(&with_model(form.path, &job.offer.model), writer.body()?, job.trace.as_deref())
            .await?;
        stream::outputs(self.client.clone(), form, job, lines).await
    }

    async fn encode(&self, job: Encoding) -> Result<Vectors, Error> {
        encode::encode(&self.client, &job).await
    }

    async fn habits(&self, offer: &Offer, greeting: &str) -> Habits {
        let chat = json!({"model": offer.model, "messages": [{"role": "user", "content": greeting}]});
        (self.client.dialect.habits)(&self.client, offer, chat).await
    }
}

pub(crate) fn with_model(path: &str, model: &str) -> String {
    const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
    match path.split_once("{model}") {
        Some((before, after)) => format!("{before}{}{after}", utf8_percent_encode(model, RESERVED)),
        None => path.into(),
    }
}
