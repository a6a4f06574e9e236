//! `[models.NAME]`: a name that clients ask for, and the backends behind it.

use std::collections::{BTreeMap, HashSet};
use std::num::{NonZeroU32, NonZeroUsize};
use std::path::Path;

use roundhouse_adapt::{CallFormat, Defaults, Settings};
use roundhouse_api::Level;
use roundhouse_router::Balance;
use schemars::JsonSchema;
use serde::Deserialize;
use toml::Spanned;

use super::rules::validate_price;
use super::validate::look_up;
use super::{Config, ConfigError, Text, UnknownEngine, parsed};
#[cfg(feature = "native")]
use crate::drivers::Driver;

const MAX_RETRIES: u32 = 100;

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(description = "A name that clients ask for", extend("required" = ["backends"]))]
pub struct ModelEntry {
    /// Other names that clients may ask for it by
    #[schemars(with = "Vec<String>")]
    pub aliases: Vec<Spanned<String>>,
    /// They share the load
    #[schemars(with = "Vec<String>")]
    pub backends: Vec<Spanned<String>>,
    /// Used in order when those fail
    #[schemars(with = "Vec<String>")]
    pub fallbacks: Vec<Spanned<String>>,
    /// Each backend's share
    #[schemars(with = "BTreeMap<String, NonZeroU32>")]
    pub weights: BTreeMap<Spanned<String>, NonZeroU32>,
    /// How a backend is chosen
    #[serde(deserialize_with = "parsed")]
    #[schemars(with = "Option<String>")]
    pub balance: Option<Balance>,
    /// Further attempts
    #[schemars(range(max = 100))]
    pub retries: Option<u32>,
    /// How often another engine may take over a reply
    #[schemars(range(max = 100))]
    pub continuations: Option<u32>,
    /// Other backends that have the same weights
    #[schemars(with = "Vec<String>")]
    pub same_model: Vec<Spanned<String>>,
    /// Mirrors requests
    pub shadow: Option<ShadowEntry>,
    /// A backend on trial
    pub canary: Option<CanaryEntry>,
    /// A folder, a GGUF file or a Hugging Face id
    pub tokenizer: Option<Text>,
    /// A Jinja file to use instead of the model's
    pub chat_template: Option<Text>,
    /// What engines are sent
    #[serde(deserialize_with = "parsed")]
    #[schemars(with = "Option<String>", extend("examples" = ["tokens", "text", "chat"]))]
    pub level: Option<Level>,
    /// A LoRA adapter's name
    pub adapter: Option<String>,
    /// Lets messages spell control tokens
    pub allow_control_tokens: bool,
    /// Takes ids as the input of embeddings
    pub allow_token_ids: bool,
    /// How the model writes calls
    #[serde(deserialize_with = "parsed")]
    #[schemars(with = "Option<String>")]
    #[schemars(extend("examples" = ["hermes", "qwen_xml", "llama3", "mistral", "harmony", "plain"]))]
    pub tool_format: Option<CallFormat>,
    /// False leaves reasoning in the content
    pub separate_reasoning: Option<bool>,
    /// Lowers the context
    pub max_total_tokens: Option<NonZeroUsize>,
    /// The longest prompt
    pub max_input_tokens: Option<NonZeroUsize>,
    #[serde(deserialize_with = "crate::syntax::defaults")]
    #[schemars(with = "super::schema::DefaultsSchema")]
    pub defaults: Option<Defaults>,
    /// Unknown request fields to pass to the engine
    pub forward_fields: Vec<String>,
    /// For a million tokens
    pub price: Option<super::Price>,
}

/// A backend that gets a copy of some of a model's requests, and whose replies no client sees
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ShadowEntry {
    /// Where to
    #[schemars(with = "String")]
    pub backend: Spanned<String>,
    /// Of the requests
    pub share: Fraction,
}

/// A backend on trial, which serves a share of a model's requests
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CanaryEntry {
    /// Its name
    #[schemars(with = "String")]
    pub backend: Spanned<String>,
    /// Its share of conversations
    pub weight: Fraction,
    /// Above this it is withdrawn
    pub max_error_rate: Option<Fraction>,
}

/// A number from 0 to 1
#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(try_from = "f64")]
#[schemars(extend("minimum" = 0, "maximum" = 1))]
pub struct Fraction(pub f64);

impl TryFrom<f64> for Fraction {
    type Error = &'static str;

    fn try_from(number: f64) -> Result<Self, Self::Error> {
        (0.0..=1.0)
            .contains(&number)
            .then_some(Self(number))
            .ok_or("the value must be from 0 to 1; 5% is 0.05")
    }
}

impl ModelEntry {
    pub fn all_backends(&self) -> impl Iterator<Item = &Spanned<String>> {
        let on_trial = self
            .canary
            .iter()
            .map(|canary| &canary.backend)
            .chain(self.shadow.iter().map(|shadow| &shadow.backend));
        self.backends.iter().chain(&self.fallbacks).chain(on_trial)
    }

    /// Relative paths start from `base`.
    pub fn settings(&self, base: &Path) -> Settings {
        Settings {
            chat_template: self.chat_template.as_ref().map(|file| base.join(&file.0)),
            defaults: self.defaults.unwrap_or_default(),
            level: self.level,
            adapter: self.adapter.as_deref().map(Into::into),
            allow_control_tokens: self.allow_control_tokens,
            allow_token_ids: self.allow_token_ids,
            tool_format: self.tool_format,
            keeps_reasoning: self.separate_reasoning == Some(false),
            max_total_tokens: self.max_total_tokens.map(NonZeroUsize::get),
            max_input_tokens: self.max_input_tokens.map(NonZeroUsize::get),
        }
    }
}

impl Config {
    /// One model on one backend, open to local callers.
    #[cfg(feature = "native")]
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

    /// Serves an adapter of the backends under its own name. False if a model has that name.
    #[cfg(feature = "native")]
    pub fn add_adapter(&mut self, name: &str) -> bool {
        let backends = self.backends.keys().map(|backend| Spanned::new(0..0, backend.clone())).collect();
        let entry = ModelEntry { backends, adapter: Some(name.to_owned()), ..ModelEntry::default() };
        self.models.insert(name.to_owned(), Spanned::new(0..0, entry)).is_none()
    }

    pub fn of_url(engine: UnknownEngine) -> Self {
        Self { engine: Some(engine), ..Self::default() }
    }

    pub(super) fn validate_models(&self) -> Result<(), ConfigError> {
        if self.models.is_empty() {
            return Err(ConfigError(
                None,
                "there is no model; add [models.NAME] with `backends = [\"...\"]`".into(),
            ));
        }
        let mut names = HashSet::<&String>::from_iter(self.models.keys());
        for (name, entry) in &self.models {
            self.validate_model(name, entry)?;
            validate_price(entry.get_ref().price, entry, &format!("the model `{name}`"))?;
            for alias in &entry.get_ref().aliases {
                if alias.get_ref().is_empty() || !names.insert(alias.get_ref()) {
                    let problem = format!(
                        "the alias `{alias}` is empty, or is already the name of a model or an alias"
                    );
                    return Err(ConfigError::at(alias, problem));
                }
            }
        }
        Ok(())
    }

    fn validate_model(&self, name: &str, entry: &Spanned<ModelEntry>) -> Result<(), ConfigError> {
        let model = entry.get_ref();
        let fault = |problem: String| Err(ConfigError::at(entry, format!("the model `{name}` {problem}")));
        if model.backends.is_empty() {
            return fault("has no `backends`".into());
        }
        for backend in model.all_backends() {
            look_up("backend", backend, &self.backends)?;
        }
        if let Some(stray) = model.weights.keys().find(|name| !model.backends.contains(name)) {
            return Err(ConfigError::at(
                stray,
                format!("`{stray}` has a weight, and is not among the model's `backends`"),
            ));
        }
        if let Some(stray) =
            model.same_model.iter().find(|name| model.all_backends().all(|used| used != *name))
        {
            return Err(ConfigError::at(
                stray,
                format!("`same_model` names `{stray}`, which the model does not use"),
            ));
        }
        if let Some(canary) = model.canary.as_ref().filter(|canary| model.backends.contains(&canary.backend))
        {
            return Err(ConfigError::at(
                &canary.backend,
                "a canary cannot also be among the model's `backends`",
            ));
        }
        if model.retries.max(model.continuations) > Some(MAX_RETRIES) {
            return fault(format!("may have at most {MAX_RETRIES} `retries` and `continuations`"));
        }

        let driver = |backend: &Spanned<String>| &self.backends[backend.get_ref()];
        let has_tokenizer =
            model.tokenizer.is_some() || model.backends.iter().any(|backend| driver(backend).is_local());
        let needs =
            |why: String| fault(format!("needs a `tokenizer` (a Hugging Face id or a folder), since {why}"));
        match model.level {
            Some(level @ (Level::Tokens | Level::Text)) if !has_tokenizer => {
                return needs(format!("its `level` is {}", level.name()));
            }
            _ if model.chat_template.is_some() && !has_tokenizer => {
                return needs("it has a `chat_template`".into());
            }
            _ if matches!(model.defaults, Some(Defaults::Model)) && !has_tokenizer => {
                return needs("its `defaults` are the model's".into());
            }
            _ => {}
        }
        let counted = [
            ("tool_format", model.tool_format.is_some()),
            ("allow_token_ids", model.allow_token_ids),
            ("max_total_tokens", model.max_total_tokens.is_some()),
            ("max_input_tokens", model.max_input_tokens.is_some()),
        ];
        if let Some((key, _)) = counted.into_iter().find(|(_, is_set)| *is_set && !has_tokenizer) {
            return needs(format!("it has `{key}`"));
        }
        for backend in model.all_backends() {
            let driver = driver(backend);
            if !has_tokenizer && !driver.is_remote() && !driver.is_local() {
                return needs(format!("`{backend}` is sent token ids"));
            }
            if !model.forward_fields.is_empty() && !driver.is_remote() {
                return fault(format!("has `forward_fields`, which the backend `{backend}` cannot take"));
            }
            if let Some(adapter) = model.adapter.as_deref().filter(|name| !driver.may_have_adapter(name)) {
                return fault(format!(
                    "has the `adapter` `{adapter}`, which the backend `{backend}` cannot take: it is not among its `adapters`"
                ));
            }
        }
        for (backend, driver) in model.backends.iter().map(|backend| (backend, driver(backend))) {
            if let Some(level) = model.level.filter(|level| !driver.offers(*level)) {
                return fault(format!(
                    "has the `level` {}, which the backend `{backend}` does not offer",
                    level.name()
                ));
            }
            if model.chat_template.is_some()
                && model.level.map_or(driver.is_hosted(), |level| level == Level::Chat)
            {
                return fault(format!(
                    "has a `chat_template`, and `{backend}` would apply its own; set `level = \"text\"`"
                ));
            }
        }
        Ok(())
    }
}
