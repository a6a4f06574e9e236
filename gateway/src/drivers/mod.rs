//! The one place that names drivers: their settings, and how each becomes a backend.

mod devices;
mod native;
mod remote;

use std::collections::BTreeMap;
use std::num::{NonZeroU32, NonZeroUsize};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use roundhouse_adapt::{Deadlines, Model, Settings};
use roundhouse_api::{Backend, Level};
pub use roundhouse_native::MAX_STEP_TOKENS;
use roundhouse_native::{Options, PreviousDevice};
use roundhouse_plugin::Plugin;
use roundhouse_remote::{DIALECTS, Dialect};
use roundhouse_router::{BackendFactory, PoolSettings};
use serde::Deserialize;
use toml::Spanned;
use toml::de::ValueDeserializer;

use self::devices::DeviceClaim;
pub use self::devices::{DeviceUse, DevicesInUse};
pub use self::native::NativeSettings;
pub use self::remote::RemoteSettings;
use crate::hub::Source;
use crate::syntax::{ConfigError, Text, suggestion};

/// A backend that is ready to become a pool of the router.
pub struct OpenedBackend {
    pub settings: PoolSettings,
    pub factory: BackendFactory,
    /// The device that its successor has to keep to.
    pub device: Option<DeviceUse>,
}

/// A backend of the config: its kind of driver, and that driver's settings.
#[derive(Clone)]
pub enum Driver {
    Native(NativeSettings),
    Remote(&'static Dialect, Box<RemoteSettings>),
    Plugin(PluginSettings),
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PluginSettings {
    library: Text,
    #[serde(default)]
    options: BTreeMap<String, Scalar>,
    max_concurrent: Option<NonZeroUsize>,
    first_token_timeout_seconds: Option<NonZeroU32>,
    next_token_timeout_seconds: Option<NonZeroU32>,
}

/// A plugin's option, as the text that it gets.
#[derive(Clone, Deserialize)]
#[serde(try_from = "toml::Value")]
struct Scalar(String);

impl TryFrom<toml::Value> for Scalar {
    type Error = String;

    fn try_from(value: toml::Value) -> Result<Self, String> {
        match value {
            toml::Value::String(text) => Text::try_from(text).map(|text| Self(text.0)),
            toml::Value::Array(_) | toml::Value::Table(_) => {
                Err("an option must be a string, a number or a boolean".into())
            }
            other => Ok(Self(other.to_string())),
        }
    }
}

pub fn dialect(name: &str) -> Option<&'static Dialect> {
    DIALECTS.into_iter().find(|dialect| dialect.name.eq_ignore_ascii_case(name))
}

pub fn dialect_names() -> String {
    let mut names = DIALECTS.map(|dialect| dialect.name);
    names.sort_unstable();
    names.join(", ")
}

impl Driver {
    pub fn from_config(name: &Spanned<String>, settings: ValueDeserializer) -> Result<Self, ConfigError> {
        Ok(match name.get_ref().to_ascii_lowercase().as_str() {
            "native" => {
                let settings = NativeSettings::deserialize(settings)?;
                settings
                    .options()
                    .validate()
                    .map_err(|error| ConfigError::at(name, format!("in this backend, {error}")))?;
                Self::Native(settings)
            }
            "plugin" => Self::Plugin(PluginSettings::deserialize(settings)?),
            other => {
                let unknown = || {
                    let known = DIALECTS.iter().map(|dialect| dialect.name).chain(["native", "plugin"]);
                    let all = format!("; use one of native, {}, plugin", dialect_names());
                    ConfigError::at(
                        name,
                        format!("there is no driver `{name}`{}", suggestion(other, known).unwrap_or(all)),
                    )
                };
                Self::Remote(dialect(other).ok_or_else(unknown)?, Deserialize::deserialize(settings)?)
            }
        })
    }

    /// A local backend runs in this process, brings its own tokenizer, and is part of `/health`.
    pub fn is_local(&self) -> bool {
        matches!(self, Self::Native(_))
    }

    /// Whether it is sent JSON, and so can take fields by name.
    pub fn is_remote(&self) -> bool {
        matches!(self, Self::Remote(..))
    }

    /// A remote engine may yet load any.
    pub fn may_have_adapter(&self, name: &str) -> bool {
        match self {
            Self::Native(settings) => settings.adapters.iter().any(|adapter| adapter.name == name),
            other => other.is_remote(),
        }
    }

    pub fn offers(&self, level: Level) -> bool {
        match self {
            Self::Remote(dialect, _) => dialect.offers(level),
            _ => level == Level::Tokens,
        }
    }

    /// Whether it is left to apply its own chat template, even where the model has one.
    pub fn is_hosted(&self) -> bool {
        matches!(self, Self::Remote(dialect, _) if dialect.is_hosted())
    }

    /// Where a local backend's model is.
    pub fn source(&self, base: &Path) -> Result<Option<Source>> {
        let Self::Native(settings) = self else { return Ok(None) };
        Source::find(&settings.model.0, base).map(Some)
    }

    /// For a backend that runs in this process, checks what takes no download and no loading, and says what it will load.
    pub fn check(&self, base: &Path) -> Result<Option<String>> {
        Ok(Some(match (self, self.source(base)?) {
            (Self::Native(settings), Some(source)) => {
                let path = source.local_model()?;
                settings.options().check(path.as_deref())?;
                for (name, folder) in settings.local_adapters(base)? {
                    roundhouse_native::check_adapter(&name, &folder)?;
                }
                path.map_or(format!("{} from the hub or its cache", settings.model.0), |path| {
                    path.display().to_string()
                })
            }
            (Self::Plugin(PluginSettings { library, .. }), _) => {
                Plugin::check(&base.join(&library.0)).map(|()| library.0.clone())?
            }
            _ => return Ok(None),
        }))
    }

    /// Downloads a local backend's model if need be, and returns its folder or GGUF file.
    pub async fn fetch(&self, base: &Path) -> Result<Option<PathBuf>> {
        let (Self::Native(settings), Some(source)) = (self, self.source(base)?) else { return Ok(None) };
        settings.fetch_adapters(base).await?;
        source.model(roundhouse_native::check_config).await.map(Some)
    }

    /// What a native backend of this name, with its model in `folder`, asks of the devices.
    pub fn claim<'a>(&self, name: &'a str, folder: &'a Path) -> Option<DeviceClaim<'a>> {
        let Self::Native(settings) = self else { return None };
        Some(DeviceClaim {
            backend: name,
            model: folder,
            device: settings.options().device.unwrap_or_default(),
        })
    }

    /// `folder` is what [`Driver::fetch`] returned, and `previous_device` what [`DevicesInUse::assign_to_successors`] did.
    /// This blocks while a model loads.
    pub fn open(
        self,
        name: &str,
        base: &Path,
        folder: Option<&Path>,
        previous_device: Option<PreviousDevice>,
    ) -> Result<OpenedBackend> {
        let is_local = self.is_local();
        let claim = folder.and_then(|folder| self.claim(name, folder));
        let mut device = None;
        let (backend, max_concurrent): (Arc<dyn Backend>, _) = match self {
            Self::Remote(dialect, settings) => return settings.open(dialect, base),
            Self::Native(settings) => {
                let folder = folder.context("the model has not been fetched")?;
                let options = Options { previous_device, ..settings.options() };
                let (native, chosen) =
                    roundhouse_native::load(folder, options, &settings.local_adapters(base)?)?;
                device = claim.and_then(|claim| DeviceUse::new(&claim, chosen));
                (native, settings.max_concurrent)
            }
            Self::Plugin(settings) => {
                let options =
                    Vec::from_iter(settings.options.into_iter().map(|(name, value)| (name, value.0)));
                let plugin = Arc::new(Plugin::open(&base.join(&settings.library.0), &options)?);
                let waits = [settings.first_token_timeout_seconds, settings.next_token_timeout_seconds];
                (with_deadlines(plugin, waits), settings.max_concurrent)
            }
        };
        let max_concurrent = max_concurrent.map(NonZeroUsize::get);
        let settings =
            PoolSettings { host: None, max_concurrent, probe_every: Duration::from_secs(2), is_local };
        Ok(OpenedBackend { settings, factory: Box::new(move |_| backend.clone()), device })
    }
}

/// `tokenizer` is a folder or a GGUF file. This blocks.
pub fn load_model(tokenizer: Option<&Path>, settings: Settings) -> Result<Model> {
    match tokenizer.filter(|path| path.is_file()) {
        Some(file) => Model::of_texts(file, roundhouse_native::gguf_files(file)?, settings),
        None => Model::load(tokenizer, settings),
    }
}

fn with_deadlines(backend: Arc<dyn Backend>, waits: [Option<NonZeroU32>; 2]) -> Arc<dyn Backend> {
    let [first_token, next_token] = waits.map(|wait| seconds(wait, 600));
    Arc::new(Deadlines { backend, first_token, next_token })
}

fn seconds(given: Option<NonZeroU32>, default: u32) -> Duration {
    Duration::from_secs(given.map_or(default, NonZeroU32::get).into())
}
