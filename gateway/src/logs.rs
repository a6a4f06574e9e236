//! The log, on standard error.

use anyhow::Result;
use clap::ValueEnum;
use roundhouse_server::AUDIT_TARGET;
use tracing::Level;
use tracing_subscriber::Layer;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;

#[derive(Clone, Copy, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

/// Only our own lines: a library's may hold a header or a body.
pub fn start((level, format): (Level, LogFormat)) -> Result<()> {
    let lines =
        tracing_subscriber::fmt::layer().with_ansi(false).with_target(false).with_writer(std::io::stderr);
    let lines = match format {
        LogFormat::Text => lines.boxed(),
        LogFormat::Json => lines.json().flatten_event(true).boxed(),
    };
    let ours = Targets::new().with_target("roundhouse", level).with_target(AUDIT_TARGET, Level::INFO);
    Ok(tracing::subscriber::set_global_default(tracing_subscriber::registry().with(lines).with(ours))?)
}
