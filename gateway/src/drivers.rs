//! The one place that names drivers: their settings, and how each becomes a backend.

use std::num::{NonZeroU32, NonZeroUsize};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use roundhouse_api::Backend;
use roundhouse_native::{Isa, Native, Options, Placement, Quantize};
use roundhouse_remote::{Client, LlamaCpp, Url};
use serde::Deserialize;
use toml::Spanned;
use toml::de::ValueDeserializer;

use crate::config::{Fault, Text, parsed};
use crate::hub::Source;

#[derive(Clone)]
pub enum Driver {
    Native(NativeSettings),
    LlamaCpp(RemoteSettings),
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NativeSettings {
    pub model: Text,
    #[serde(default, deserialize_with = "parsed")]
    pub device: Option<Placement>,
    #[serde(default, deserialize_with = "parsed")]
    pub quantize: Option<Quantize>,
    pub threads: Option<NonZeroUsize>,
    #[serde(default, deserialize_with = "parsed")]
    pub isa: Option<Isa>,
    pub kv_cache_tokens: Option<NonZeroUsize>,
    pub step_tokens: Option<NonZeroUsize>,
    pub max_running: Option<NonZeroUsize>,
    pub max_queued: Option<usize>,
}

impl NativeSettings {
    fn options(&self) -> Options {
        Options {
            device: self.device,
            quantize: self.quantize,
            threads: self.threads,
            isa: self.isa,
            kv_cache_tokens: self.kv_cache_tokens,
            step_tokens: self.step_tokens,
            max_running: self.max_running,
            max_queued: self.max_queued,
        }
    }
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RemoteSettings {
    #[serde(deserialize_with = "url")]
    url: Url,
    model: Option<Text>,
    api_key: Option<Text>,
    timeout_seconds: Option<NonZeroU32>,
}

fn url<'de, D: serde::Deserializer<'de>>(input: D) -> Result<Url, D::Error> {
    Text::deserialize(input)?.0.parse().map_err(serde::de::Error::custom)
}

impl Driver {
    pub fn from_config(name: &Spanned<String>, settings: ValueDeserializer) -> Result<Self, Fault> {
        Ok(match name.get_ref().to_ascii_lowercase().as_str() {
            "native" => {
                let settings = NativeSettings::deserialize(settings)?;
                settings
                    .options()
                    .validate()
                    .map_err(|error| Fault::at(name, format!("in this backend, {error}")))?;
                Self::Native(settings)
            }
            "llamacpp" => Self::LlamaCpp(RemoteSettings::deserialize(settings)?),
            _ => {
                return Err(Fault::at(
                    name,
                    format!("there is no driver `{name}`; use one of native, llamacpp"),
                ));
            }
        })
    }

    /// A local backend runs in this process, brings its own tokenizer, and is part of `/health`.
    pub fn is_local(&self) -> bool {
        matches!(self, Self::Native(_))
    }

    /// Where a local backend's model is.
    pub fn source(&self, base: &Path) -> Result<Option<Source>> {
        match self {
            Self::Native(settings) => Source::find(&settings.model.0, base).map(Some),
            Self::LlamaCpp(_) => Ok(None),
        }
    }

    /// Checks what a local backend needs, as far as that takes no download and no loading.
    pub fn check(&self, folder: Option<&Path>) -> Result<()> {
        match self {
            Self::Native(settings) => settings.options().check(folder),
            Self::LlamaCpp(_) => Ok(()),
        }
    }

    /// Downloads a local backend's model if need be, and returns its folder.
    pub async fn fetch(&self, base: &Path) -> Result<Option<PathBuf>> {
        let Some(source) = self.source(base)? else { return Ok(None) };
        source.model(roundhouse_native::check_config).await.map(Some)
    }

    /// `folder` is what [`Driver::fetch`] returned. This blocks while a model loads.
    pub fn open(self, folder: Option<&Path>) -> Result<Arc<dyn Backend>> {
        match (self, folder) {
            (Self::Native(settings), Some(folder)) => Ok(Arc::new(Native::load(folder, settings.options())?)),
            (Self::Native(_), None) => bail!("the model has not been fetched"),
            (Self::LlamaCpp(RemoteSettings { url, model, api_key, timeout_seconds }), _) => {
                let silence = Duration::from_secs(timeout_seconds.map_or(600, NonZeroU32::get).into());
                let client = Client::new(url, api_key.as_ref().map(|key| key.0.as_str()), silence)?;
                Ok(Arc::new(LlamaCpp::new(client, model.map(|model| model.0))))
            }
        }
    }
}
