//! The one place that names drivers: their settings, and how each becomes a backend.

mod devices;
#[cfg(feature = "native")]
mod native;
mod plugin;
mod remote;

use std::borrow::Cow;
use std::num::{NonZeroU32, NonZeroUsize};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use roundhouse_adapt::{Deadlines, Model, Settings};
use roundhouse_api::{Backend, Level};
#[cfg(feature = "native")]
pub use roundhouse_native::MAX_STEP_TOKENS;
use roundhouse_policies::Price;
use roundhouse_remote::{DIALECTS, Dialect};
use roundhouse_router::{BackendFactory, PoolSettings};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::Deserialize;
use serde_json::{Value, json};
use toml::Spanned;
use toml::de::ValueDeserializer;

pub use self::devices::{DeviceUse, DevicesInUse};
#[cfg(feature = "native")]
pub use self::native::{NativeSettings, keep_devices};
use self::plugin::PluginSettings;
pub use self::remote::RemoteSettings;
use crate::hub::Source;
use crate::syntax::{ConfigError, suggestion};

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
    #[cfg(feature = "native")]
    Native(NativeSettings),
    Remote(&'static Dialect, Box<RemoteSettings>),
    Plugin(PluginSettings),
}

impl JsonSchema for Driver {
    fn schema_name() -> Cow<'static, str> {
        "Driver".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        let dialects = json!({"enum": Vec::from_iter(DIALECTS.map(|dialect| dialect.name))});
        let drivers = [
            #[cfg(feature = "native")]
            with_driver_key(generator.subschema_for::<NativeSettings>(), json!({"const": "native"})),
            with_driver_key(generator.subschema_for::<RemoteSettings>(), dialects),
            with_driver_key(generator.subschema_for::<PluginSettings>(), json!({"const": "plugin"})),
        ];
        let mut price = generator.subschema_for::<Price>().to_value();
        price["description"] = "What a million tokens cost us, for `backend_cost` in reports".into();
        let drivers = drivers.map(|mut driver| {
            driver["properties"]["price"] = price.clone();
            driver
        });
        json_schema!({"anyOf": drivers})
    }
}

/// Adds the key that selects a driver to the schema of its settings, which are read without it.
fn with_driver_key(settings: Schema, driver: Value) -> Value {
    let mut schema = settings.to_value();
    schema["properties"]["driver"] = driver;
    if let Some(required) = schema["required"].as_array_mut() {
        required.insert(0, "driver".into());
    }
    schema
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
            #[cfg(not(feature = "native"))]
            "native" => return Err(ConfigError::at(name, needs_engine("`driver = \"native\"`"))),
            #[cfg(feature = "native")]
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
        !matches!(self, Self::Remote(..) | Self::Plugin(_))
    }

    /// Whether it is sent JSON, and so can take fields by name.
    pub fn is_remote(&self) -> bool {
        matches!(self, Self::Remote(..))
    }

    /// A remote engine may yet load any.
    pub fn may_have_adapter(&self, name: &str) -> bool {
        match self {
            #[cfg(feature = "native")]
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
        match self {
            #[cfg(feature = "native")]
            Self::Native(settings) => settings.source(base).map(Some),
            Self::Remote(..) | Self::Plugin(_) => Ok(None),
        }
    }

    /// For a backend that runs in this process, checks what takes no download and no loading, and says what
    /// it will load.
    pub fn check(&self, base: &Path) -> Result<Option<String>> {
        match self {
            #[cfg(feature = "native")]
            Self::Native(settings) => settings.check(base).map(Some),
            Self::Plugin(settings) => settings.check(base).map(Some),
            Self::Remote(..) => Ok(None),
        }
    }

    /// Downloads a local backend's model if need be, and returns its folder or GGUF file.
    /// `settings` are those of a model that will use the backend's own tokenizer, if there is one.
    #[cfg_attr(not(feature = "native"), expect(unused_variables))]
    pub async fn fetch(&self, base: &Path, settings: Option<Settings>) -> Result<Option<PathBuf>> {
        match self {
            #[cfg(feature = "native")]
            Self::Native(native) => native.fetch(base, settings).await.map(Some),
            Self::Remote(..) | Self::Plugin(_) => Ok(None),
        }
    }

    /// `folder` is what [`Driver::fetch`] returned. This blocks while a model loads.
    pub fn open(self, name: &str, base: &Path, folder: Option<&Path>) -> Result<OpenedBackend> {
        match self {
            #[cfg(feature = "native")]
            Self::Native(settings) => settings.open(name, base, folder),
            Self::Remote(dialect, settings) => settings.open(dialect, base),
            Self::Plugin(settings) => settings.open(base),
        }
    }
}

impl OpenedBackend {
    /// For a backend that is one engine in this process.
    fn single(backend: Arc<dyn Backend>, max_concurrent: Option<NonZeroUsize>) -> Self {
        let settings = PoolSettings {
            host: None,
            max_concurrent: max_concurrent.map(NonZeroUsize::get),
            probe_every: Duration::from_secs(2),
            is_local: false,
            is_service: false,
            location: None,
        };
        Self { settings, factory: Box::new(move |_| backend.clone()), device: None }
    }
}

/// `tokenizer` is a folder or a GGUF file. This blocks.
pub fn load_model(tokenizer: Option<&Path>, settings: Settings) -> Result<Model> {
    match tokenizer.filter(|path| path.is_file()) {
        #[cfg(feature = "native")]
        Some(file) => Model::of_texts(file, roundhouse_native::gguf_files(file)?, settings),
        #[cfg(not(feature = "native"))]
        Some(_) => Err(anyhow::anyhow!(needs_engine("a tokenizer in a GGUF file"))),
        None => Model::load(tokenizer, settings),
    }
}

/// The message for something that this build lacks.
#[cfg(not(feature = "native"))]
pub fn needs_engine(what: &str) -> String {
    format!("{what} needs Roundhouse's own engine, which this build lacks; build with the `native` feature")
}

fn with_deadlines(backend: Arc<dyn Backend>, waits: [Option<NonZeroU32>; 2]) -> Arc<dyn Backend> {
    let [first_token, next_token] = waits.map(|wait| seconds(wait, 600));
    Arc::new(Deadlines { backend, first_token, next_token })
}

fn seconds(given: Option<NonZeroU32>, default: u32) -> Duration {
    Duration::from_secs(given.map_or(default, NonZeroU32::get).into())
}
