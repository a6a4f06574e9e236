//! The commands that check and time this machine's devices.

use anyhow::{Result, ensure};
use clap::{Arg, Args};

use crate::drivers::NativeSettings;

pub fn doctor() -> Result<()> {
    // It loads dozens of small models, whose log lines would bury the report.
    let _quiet = tracing::subscriber::set_default(tracing::subscriber::NoSubscriber::new());
    ensure!(roundhouse_native::doctor(&mut std::io::stdout())?, "a device failed its checks");
    Ok(())
}

#[derive(Args)]
#[command(mut_args(only_for_a_step))]
pub struct Bench {
    /// llama-3.1-8b, llama-3.2-1b or tiny
    shape: String,
    /// On a GPU, also time each kernel, and each step with one technique left out
    #[arg(long)]
    detail: bool,
    #[command(flatten)]
    engine: NativeSettings,
}

/// Refuses the engine's flags that have no bearing on the time of one step.
fn only_for_a_step(flag: Arg) -> Arg {
    match flag.get_id().as_str() {
        "shape" | "detail" | "device" | "quantize" | "threads" | "isa" | "kv_cache_type" => flag,
        "no_graphs" | "no_early_start" => flag,
        _ => flag.hide(true).conflicts_with("shape"),
    }
}

impl Bench {
    pub fn run(self) -> Result<()> {
        roundhouse_native::bench(&self.shape, self.engine.options(), self.detail, &mut std::io::stdout())
    }
}
