//! `roundhouse serve URL`: finds out which engine that is, and makes the config that serves its models.

use std::num::{NonZeroU32, NonZeroUsize};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use roundhouse_api::{ErrorKind, Level};
use roundhouse_remote::{Dialect, ModelCard, recognise};
use toml::Spanned;

use super::{Config, ModelEntry};
use crate::drivers::{Driver, RemoteSettings, dialect, dialect_names};
use crate::syntax::Text;

/// The flags of `roundhouse serve` that apply only if the model is an engine's URL.
#[derive(Args, Clone, Default, PartialEq)]
#[group(id = "remote")]
#[command(next_help_heading = "With a URL (ROUNDHOUSE_ENGINE_KEY is the engine's key)")]
pub struct UrlFlags {
    /// The model's Hugging Face id or folder. With it, Roundhouse applies the template and counts tokens itself
    #[arg(long, value_name = "MODEL")]
    tokenizer: Option<String>,
    /// The kind of engine, such as vllm or openai [default: as it is recognised]
    #[arg(long, value_name = "NAME")]
    driver: Option<String>,
    /// Serve only the model that has this name on the engine
    #[arg(long, value_name = "NAME")]
    engine_model: Option<String>,
    /// The most tokens in a prompt and its reply [default: the engine's, or the model's window]
    #[arg(long, value_name = "N")]
    context: Option<NonZeroUsize>,
}

/// An engine of which only the URL is known, until it answers.
pub struct UnknownEngine {
    settings: RemoteSettings,
    dialect: Option<&'static Dialect>,
    tokenizer: Option<Text>,
    name: Option<String>,
}

impl UnknownEngine {
    pub fn new(url: &str, name: Option<String>, flags: UrlFlags) -> Result<Self> {
        let mut settings = RemoteSettings::at(url.parse()?);
        let key = std::env::var("ROUNDHOUSE_ENGINE_KEY").ok().filter(|key| !key.trim().is_empty());
        settings.api_key = key.map(|key| Text(key.trim().into()));
        (settings.model, settings.context) = (flags.engine_model.map(Text), flags.context);
        let named = |name: String| {
            dialect(&name).with_context(|| {
                format!("there is no driver `{name}` for a URL; use one of {}", dialect_names())
            })
        };
        Ok(Self {
            settings,
            dialect: flags.driver.map(named).transpose()?,
            tokenizer: flags.tokenizer.map(Text),
            name,
        })
    }

    /// Waits for as long as the engine is down.
    pub async fn discover(&self) -> Result<Config> {
        let endpoint = self.settings.upstream(Path::new(""))?;
        let mut said = None;
        loop {
            let error = match recognise(endpoint.clone(), self.dialect).await {
                Ok((dialect, cards)) => return self.config(dialect, cards),
                Err(error) => error,
            };
            use ErrorKind::*;
            if !matches!(error.kind, Unreachable | Unavailable | Overloaded | Timeout) {
                bail!(
                    "cannot serve that URL: {}",
                    error.message.replace("the backend's `api_key`", "ROUNDHOUSE_ENGINE_KEY")
                );
            }
            if said.replace(error.clone()).as_ref() != Some(&error) {
                tracing::warn!("waiting for the engine: {error}");
            }
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
    }

    fn config(&self, dialect: &'static Dialect, mut cards: Vec<ModelCard>) -> Result<Config> {
        let all = Vec::from_iter(cards.iter().map(|card| card.name.clone())).join(", ");
        if let Some(Text(wanted)) = &self.settings.model {
            cards.retain(|card| card.is_called(wanted));
            ensure!(!cards.is_empty(), "the engine has no model `{wanted}`; it has {all}");
        }
        let is_one = dialect.one_model || cards.len() == 1;
        ensure!(
            is_one || (self.name.is_none() && self.tokenizer.is_none()),
            "--name and --tokenizer are for one model; choose it with --engine-model, among {all}"
        );
        tracing::info!(
            driver = dialect.name,
            "found {}",
            if dialect.is_hosted() { "an OpenAI-style server" } else { dialect.title }
        );
        if self.tokenizer.is_none() && !dialect.is_hosted() {
            let loss = if dialect.offers(Level::Chat) {
                "applies its own chat template and counts its own tokens"
            } else {
                "takes no chats"
            };
            tracing::warn!("without --tokenizer, {} {loss}", dialect.title);
        }

        let mut config = Config::default();
        for (index, card) in cards.iter().enumerate() {
            let backend =
                if is_one { dialect.name.to_owned() } else { format!("{}-{}", dialect.name, card.name) };
            let mut settings = self.settings.clone();
            settings.model = Some(Text(card.base.clone().unwrap_or_else(|| card.name.clone())));
            // Each model is probed by itself.
            settings.probe_seconds =
                NonZeroU32::new(cards.len() as u32).filter(|count| count.get() > 2 && !is_one);
            config.backends.entry(backend.clone()).or_insert(Driver::Remote(dialect, settings.into()));
            let names = match self.name.as_deref() {
                Some(name) if index == 0 => vec![name],
                // Ollama's clients leave this tag out.
                _ => [&*card.name].into_iter().chain(card.name.strip_suffix(":latest")).collect(),
            };
            for name in names {
                let entry = ModelEntry {
                    backends: vec![Spanned::new(0..0, backend.clone())],
                    tokenizer: self.tokenizer.clone(),
                    adapter: card.base.as_ref().map(|_| card.name.clone()),
                    ..ModelEntry::default()
                };
                config.models.insert(name.to_owned(), Spanned::new(0..0, entry));
            }
        }
        Ok(config)
    }
}
