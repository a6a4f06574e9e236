//! The commands that check and time this machine's devices.

use anyhow::{Result, ensure};
use clap::{Arg, Args};
use roundhouse_native::{Depth, Placement};

use crate::drivers::NativeSettings;

/// The arguments of `roundhouse doctor`.
#[derive(Args)]
pub struct Doctor {
    /// Check only this device: cpu, cuda or hip, or one GPU of several, such as cuda:1 [default: all]
    #[arg(long)]
    device: Option<Placement>,
    /// Skip a GPU's checks at the sizes of real models
    #[arg(long)]
    quick: bool,
    /// Run only those checks of a GPU, at small sizes: it tests them on a simulated one
    #[arg(long, hide = true, conflicts_with = "quick")]
    rehearse: bool,
}

impl Doctor {
    pub fn run(self) -> Result<()> {
        // It loads dozens of small models, whose log lines would bury the report.
        let _quiet = tracing::subscriber::set_default(tracing::subscriber::NoSubscriber::new());
        let depth = match (self.quick, self.rehearse) {
            (true, _) => Depth::Quick,
            (_, true) => Depth::Rehearsal,
            _ => Depth::Full,
        };
        let healthy =
            roundhouse_native::doctor(self.device.unwrap_or_default(), depth, &mut std::io::stdout())?;
        ensure!(healthy, "a device failed its checks");
        Ok(())
    }
}

/// The arguments of `roundhouse bench`.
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
