//! The arguments of `roundhouse serve`, and the config that they stand for.

mod tgi;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;

pub use self::tgi::TgiFlags;
use crate::config::{Config, UnknownEngine, UrlFlags};
#[cfg(feature = "native")]
use crate::drivers::{Driver, NativeSettings};
use crate::hub;
use crate::serve::ServeOptions;
use crate::syntax::Address;

/// The arguments of `roundhouse serve`.
#[derive(Args)]
pub struct Serve {
    /// A Hugging Face id (owner/name, owner/name@revision, owner/name:Q4_K_M), a folder, a GGUF file, or the http(s) URL of an engine
    model: Option<String>,
    /// Take backends, models and tenants from this file instead
    #[arg(long, value_name = "FILE", conflicts_with_all = ["model", "name", "remote"])]
    #[cfg_attr(feature = "native", arg(conflicts_with = "engine"))]
    config: Option<PathBuf>,
    /// The name that clients ask for [default: the id, the folder's or file's name, or the engine's names]
    #[arg(long)]
    name: Option<String>,
    /// The address to serve on [default: 127.0.0.1:8000]
    #[arg(long, value_name = "ADDRESS")]
    listen: Option<Address>,
    #[command(flatten)]
    pub options: ServeOptions,
    #[cfg(feature = "native")]
    #[command(flatten)]
    engine: NativeSettings,
    #[command(flatten)]
    remote: UrlFlags,
    #[command(flatten)]
    tgi: TgiFlags,
}

impl Serve {
    pub fn tgi(&self) -> TgiFlags {
        let is_launcher = self.model.is_none() && self.config.is_none();
        if is_launcher { self.tgi.clone().with_variables() } else { self.tgi.clone() }
    }

    pub fn config(&self) -> Result<Config> {
        let tgi = self.tgi();
        tgi.get("huggingface-hub-cache").into_iter().for_each(hub::use_cache);
        let mut config = match &self.config {
            Some(path) => Config::read(path)?,
            None => {
                let model = self.model.as_deref().or(tgi.get("model-id"));
                let model =
                    model.context("name a MODEL, or pass --config, or set TGI's --model-id or MODEL_ID")?;
                let mut config = self.one_model(model, &tgi)?;
                tgi.apply(&mut config)?;
                if let (Some(metrics), Some(listen)) = (&mut config.metrics_listen, self.listen) {
                    metrics.0.set_ip(listen.0.ip());
                }
                config
            }
        };
        config.listen = self.listen.unwrap_or(config.listen);
        Ok(config)
    }

    fn one_model(&self, model: &str, tgi: &TgiFlags) -> Result<Config> {
        let revision = tgi.get("revision").filter(|name| *name != "main");
        #[cfg(feature = "native")]
        let settings = tgi.tune(&self.engine)?;
        #[cfg(not(feature = "native"))]
        tgi.refuse_engine_settings()?;
        ensure!(self.name.as_ref().is_none_or(|name| !name.trim().is_empty()), "the model's name is empty");
        if model.contains("://") {
            let misplaced = "the flags under \"Engine\" are for Roundhouse's own, not for a URL";
            #[cfg(feature = "native")]
            ensure!(settings == NativeSettings::default(), misplaced);
            ensure!(revision.is_none(), misplaced);
            let engine = UnknownEngine::new(model.trim(), self.name.clone(), self.remote.clone())?;
            return Ok(Config::of_url(engine));
        }
        ensure!(
            self.remote == UrlFlags::default(),
            "--tokenizer, --driver, --engine-model and --context are for a URL"
        );
        #[cfg(feature = "native")]
        return self.local_model(model, revision, settings);
        #[cfg(not(feature = "native"))]
        anyhow::bail!(crate::drivers::needs_engine("a MODEL that is not a URL"));
    }

    #[cfg(feature = "native")]
    fn local_model(
        &self,
        model: &str,
        revision: Option<&str>,
        mut settings: NativeSettings,
    ) -> Result<Config> {
        let path = std::path::absolute(model).ok().filter(|path| path.exists());
        let own_name = path
            .as_deref()
            .and_then(|path| path.file_name())
            .map(|name| hub::name_of_file(&name.to_string_lossy()).to_owned());
        let name = self.name.clone().or(own_name).unwrap_or_else(|| model.trim_end_matches('/').to_owned());
        ensure!(
            revision.is_none() || path.is_none(),
            "--revision is for a model on the hub, not a folder or a file"
        );
        settings.model =
            crate::syntax::Text(revision.map_or(model.into(), |revision| format!("{model}@{revision}")));
        settings.options().validate()?;
        let mut config = Config::of_one(name, Driver::Native(settings.clone()));
        for name in settings.adapters.iter().map(|adapter| &adapter.name) {
            ensure!(
                config.add_adapter(name),
                "--lora: the name `{name}` is taken by the model or another adapter"
            );
        }
        Ok(config)
    }
}

#[cfg(all(test, feature = "native"))]
mod tests {
    use clap::error::ErrorKind;
    use clap::{Command, Parser};

    use super::*;
    use crate::cli::Cli;

    #[test]
    fn every_engine_flag_is_for_one_model_and_conflicts_with_a_config() {
        let engine = NativeSettings::augment_args(Command::new("engine"));
        assert!(engine.get_arguments().count() >= 10);
        for flag in engine.get_arguments().filter_map(|flag| flag.get_long()) {
            let flag = format!("--{flag}");
            let parse = |before, value: Option<&str>| {
                Cli::try_parse_from(["roundhouse", "serve", before, &flag].into_iter().chain(value))
            };
            let value = ["1", "cpu", "Q8_0", "scalar", "Q8", "name=folder"]
                .map(Some)
                .into_iter()
                .chain([None])
                .find(|value| parse("model", *value).is_ok())
                .expect(&flag);
            assert_eq!(parse("--config=file", value).err().unwrap().kind(), ErrorKind::ArgumentConflict);
        }
        let bench = |flag| Cli::try_parse_from(["roundhouse", "bench", "tiny", flag, "1"]).is_ok();
        assert_eq!([bench("--threads"), bench("--max-queued")], [true, false]);
    }
}
