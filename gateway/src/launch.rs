//! The arguments of `roundhouse serve`, and the config that they stand for.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use clap::Args;
use roundhouse_native::{Isa, Placement, Quantize};

use crate::config::{Address, Config, Text};
use crate::drivers::{Driver, NativeSettings, UnknownEngine, UrlFlags};

#[derive(Args)]
pub struct Serve {
    /// A Hugging Face id (owner/name, or owner/name@revision), a folder, or the http(s) URL of an engine
    #[arg(required_unless_present = "config")]
    model: Option<String>,
    /// Take backends, models and tenants from this file instead
    #[arg(long, value_name = "FILE", conflicts_with_all = ["model", "name", "engine", "remote"])]
    config: Option<PathBuf>,
    /// The name that clients ask for [default: the id, the folder's name, or the engine's names]
    #[arg(long)]
    name: Option<String>,
    /// The address to serve on [default: 127.0.0.1:8000]
    #[arg(long, value_name = "ADDRESS")]
    listen: Option<Address>,
    /// Serve callers from other machines although there are no keys
    #[arg(long)]
    pub no_auth: bool,
    #[command(flatten)]
    engine: Engine,
    #[command(flatten)]
    remote: UrlFlags,
}

#[derive(Args, Default, PartialEq)]
#[group(id = "engine")]
#[command(next_help_heading = "Engine")]
struct Engine {
    /// Where the model runs: auto, cpu, cuda or hip [default: auto]
    #[arg(long)]
    device: Option<Placement>,
    /// Round the weights as they load: fp8, on NVIDIA GPUs from Ada on
    #[arg(long, value_name = "FORMAT")]
    quantize: Option<Quantize>,
    /// Threads for the CPU kernels [default: all cores]
    #[arg(long, value_name = "N")]
    threads: Option<NonZeroUsize>,
    /// Force an instruction set: scalar, avx2, avx512 or avx512bf16 [default: the fastest here]
    #[arg(long)]
    isa: Option<Isa>,
    /// Tokens that the KV pool holds, over all requests [default: 1 to 4 GiB's worth; on a GPU, what is free]
    #[arg(long, value_name = "N")]
    kv_cache_tokens: Option<NonZeroUsize>,
    /// Tokens computed in one step [default: 256; on a GPU, 2048]
    #[arg(long, value_name = "N")]
    step_tokens: Option<NonZeroUsize>,
    /// Sequences that run at once [default: 64; on a GPU, 256]
    #[arg(long, value_name = "N")]
    max_running: Option<NonZeroUsize>,
    /// Sequences that may wait beyond those; more get a 429 [default: 512]
    #[arg(long, value_name = "N")]
    max_queued: Option<usize>,
}

impl Serve {
    pub fn config(&self) -> Result<Config> {
        let mut config = match &self.config {
            Some(path) => Config::read(path)?,
            None => self.one_model(self.model.clone().unwrap_or_default())?,
        };
        config.listen = self.listen.unwrap_or(config.listen);
        Ok(config)
    }

    fn one_model(&self, model: String) -> Result<Config> {
        ensure!(self.name.as_ref().is_none_or(|name| !name.trim().is_empty()), "the model's name is empty");
        if model.contains("://") {
            ensure!(
                self.engine == Engine::default(),
                "the flags under \"Engine\" are for Roundhouse's own, not for a URL"
            );
            let engine = UnknownEngine::new(model.trim(), self.name.clone(), self.remote.clone())?;
            return Ok(Config::of_url(engine));
        }
        ensure!(
            self.remote == UrlFlags::default(),
            "--tokenizer, --driver, --engine-model and --context are for a URL"
        );
        let folder = std::path::absolute(&model).ok().filter(|path| path.is_dir());
        let folder_name =
            folder.as_deref().and_then(Path::file_name).map(|name| name.to_string_lossy().into_owned());
        let name =
            self.name.clone().or(folder_name).unwrap_or_else(|| model.trim_end_matches('/').to_owned());
        let Engine { device, quantize, threads, isa, kv_cache_tokens, step_tokens, max_running, max_queued } =
            self.engine;
        let model = Text(model);
        let settings = NativeSettings {
            model,
            device,
            quantize,
            threads,
            isa,
            kv_cache_tokens,
            step_tokens,
            max_running,
            max_queued,
            max_concurrent: None,
        };
        Ok(Config::of_one(name, Driver::Native(settings)))
    }
}
