//! The commands that check and time this machine's devices.

use std::num::NonZeroUsize;

use anyhow::{Result, ensure};
use clap::Args;
use roundhouse_native::{Options, Placement, Quantize};

pub fn doctor() -> Result<()> {
    // It loads dozens of small models, whose log lines would bury the report.
    let _quiet = tracing::subscriber::set_default(tracing::subscriber::NoSubscriber::new());
    ensure!(roundhouse_native::doctor(&mut std::io::stdout())?, "a device failed its checks");
    Ok(())
}

#[derive(Args)]
pub struct Bench {
    /// llama-3.1-8b, llama-3.2-1b or tiny
    shape: String,
    /// Where the model runs: auto, cpu, cuda or hip [default: auto]
    #[arg(long)]
    device: Option<Placement>,
    /// Round the weights as they load: fp8
    #[arg(long, value_name = "FORMAT")]
    quantize: Option<Quantize>,
    /// Threads for the CPU kernels [default: all cores]
    #[arg(long, value_name = "N")]
    threads: Option<NonZeroUsize>,
    /// On a GPU, also time each kernel, and each step with one technique left out
    #[arg(long)]
    detail: bool,
}

impl Bench {
    pub fn run(self) -> Result<()> {
        let Self { shape, device, quantize, threads, detail } = self;
        let options = Options { device, quantize, threads, ..Options::default() };
        roundhouse_native::bench(&shape, options, detail, &mut std::io::stdout())
    }
}
