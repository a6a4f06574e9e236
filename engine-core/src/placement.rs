//! Which device a model runs on.

use std::str::FromStr;

use anyhow::{Context, Result, bail};
use roundhouse_kernels::check::{self, Scope};
use roundhouse_kernels::{Api, Dtype, Gpu, NoGpu};

use crate::Options;
use crate::config::Config;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Placement {
    /// The first GPU that passes a self-test and takes the model, or else the CPU.
    #[default]
    Auto,
    Cpu,
    Cuda,
    Hip,
}

impl FromStr for Placement {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name.to_ascii_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            "cuda" => Ok(Self::Cuda),
            "hip" => Ok(Self::Hip),
            _ => Err("`device` must be auto, cpu, cuda or hip"),
        }
    }
}

impl Placement {
    /// Fails if a GPU that is asked for by name is not there.
    pub(crate) fn check(self) -> Result<()> {
        match self {
            Self::Auto | Self::Cpu => Ok(()),
            Self::Cuda => Api::Cuda.devices().map(drop),
            Self::Hip => Api::Hip.devices().map(drop),
        }
    }
}

impl Options {
    /// Calls `run` with the GPU that these options choose, or with `None` for the CPU.
    pub(crate) fn place<T>(
        self,
        config: &Config,
        weights: Dtype,
        mut run: impl FnMut(Option<Gpu>) -> Result<T>,
    ) -> Result<T> {
        // Float8 needs the range of bfloat16 around it.
        let weights = if self.quantize.is_some() { Dtype::Bf16 } else { weights };
        let placement = self.device.unwrap_or_default();
        let mut on_gpu = |api: Api| {
            let mut gpu = Gpu::open(api, 0, weights)?;
            // Before the self-test, which the technique that is switched off may well fail.
            if self.no_graphs {
                gpu.disable_graphs();
            }
            if self.no_early_start {
                gpu.disable_early_start();
            }
            if placement == Placement::Auto {
                self_test(&mut gpu, weights, config).context("its self-test failed")?;
                tracing::info!("device auto: {api} has passed its self-test");
            }
            tracing::info!("using {api}: {gpu}");
            if self.threads.is_some() || self.isa.is_some() {
                tracing::warn!("`threads` and `isa` are for the CPU, and have no effect on a GPU");
            }
            run(Some(gpu))
        };
        let mut reasons = Vec::new();
        match placement {
            Placement::Cpu => return run(None),
            Placement::Cuda => return on_gpu(Api::Cuda).context("cannot use the device cuda"),
            Placement::Hip => return on_gpu(Api::Hip).context("cannot use the device hip"),
            Placement::Auto => {}
        }
        for api in Api::ALL {
            match api.devices().and_then(|_| on_gpu(api)) {
                Ok(done) => return Ok(done),
                Err(absent) if absent.is::<NoGpu>() => reasons.push(format!("{api}: {absent:#}")),
                Err(unfit) => {
                    tracing::warn!("device auto: a {api} GPU is here, but cannot be used: {unfit:#}");
                    reasons.push(format!("{api}: it cannot be used"));
                }
            }
        }
        tracing::info!("device auto: chose the CPU; {}", reasons.join("; "));
        run(None)
    }
}

/// No GPU back end has yet run on hardware, so none is chosen unasked without this.
fn self_test(gpu: &mut Gpu, weights: Dtype, config: &Config) -> Result<()> {
    let findings = check::operations(gpu, &Scope { weights, head_dims: &[config.kv.head_dim] })?;
    match findings.iter().find(|finding| !finding.passed()) {
        Some(finding) => bail!("{finding}"),
        None => Ok(()),
    }
}
