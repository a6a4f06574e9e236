//! Reads the config again, on SIGHUP or when its files change. All of it takes effect, or none.

use std::future::pending;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use roundhouse_policies::AuditRecord;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::task::block_in_place;
use tokio::time::sleep;

use super::running::RunningServer;
use super::writers::Writers;
use crate::config::{Config, Digests};
use crate::deployment::Deployment;
use crate::drivers::DevicesInUse;

/// Contents are compared, since Kubernetes replaces a file by moving a link above it.
const LOOK_EVERY: Duration = Duration::from_secs(1);
const TAKE_A_RESTART: [&str; 8] = [
    "listen",
    "metrics_listen",
    "h2c",
    "store",
    "limits",
    "on_store_outage",
    "usage_retention_days",
    "traces",
];

/// Watches for SIGHUP and for changes to the config's files.
pub(super) struct Reloads {
    /// Without a file to read again, SIGHUP ends the process as it does any other.
    hangups: Option<Signal>,
    /// `None` if the files are not watched.
    writers: Option<Writers>,
    files: Vec<PathBuf>,
    /// What they held when they were last read, whatever came of that.
    read: blake3::Hash,
    /// The settings in force.
    digests: Digests,
}

impl Reloads {
    pub(super) fn new(config: &Config, watches: bool) -> Result<Self> {
        let hangups = config.file.as_ref().map(|_| signal(SignalKind::hangup())).transpose()?;
        let files = files(config);
        let mut writers = None;
        if watches && hangups.is_some() {
            let started = Writers::new().context(
                "cannot watch the config; raise `fs.inotify.max_user_instances`, or pass --no-watch",
            )?;
            writers.insert(started).are_busy(&files);
        }
        Ok(Self { hangups, writers, read: contents(&files), files, digests: config.digests.clone() })
    }

    /// `first` is the config that the process began with. This never returns.
    pub(super) async fn follow(&mut self, first: &Config, server: &RunningServer) -> Result<()> {
        let (Some(hangups), Some(path)) = (&mut self.hangups, &first.file) else { return pending().await };
        loop {
            tokio::select! {
                _ = hangups.recv() => {}
                () = change(&self.files, self.read, self.writers.as_mut()) => {}
            }
            self.read = contents(&self.files);
            let outcome = reload(path, first, server).await;
            server.app.count_reload(outcome.is_ok());
            match outcome {
                Ok(config) => {
                    tracing::info!("reloaded the config");
                    let changes = config.digests.changes_since(&self.digests);
                    if !changes.is_empty() {
                        server.app.audit(AuditRecord {
                            actor: "config".into(),
                            action: "reload",
                            subject: changes,
                            result: "done",
                            ..AuditRecord::default()
                        });
                    }
                    self.digests = config.digests.clone();
                    self.files = files(&config);
                }
                Err(error) => {
                    tracing::error!("nothing was reloaded: {}", format!("{error:#}").replace('\n', "; "))
                }
            }
        }
    }
}

fn files(config: &Config) -> Vec<PathBuf> {
    let secrets = config.tls.iter().flat_map(|tls| [&tls.certificate, &tls.key]);
    config.file.iter().cloned().chain(secrets.map(|file| config.folder.join(&file.0))).collect()
}

fn contents(files: &[PathBuf]) -> blake3::Hash {
    let read = |file| std::fs::read(file).unwrap_or_default();
    blake3::hash(&block_in_place(|| Vec::from_iter(files.iter().map(read))).concat())
}

/// A file that is half written may well be valid. So its writer must have closed it, and it has to stay the
/// same for a while, since a script may open it once for each part.
async fn change(files: &[PathBuf], read: blake3::Hash, writers: Option<&mut Writers>) {
    let Some(writers) = writers else { return pending().await };
    let mut last = read;
    loop {
        sleep(LOOK_EVERY).await;
        let now = contents(files);
        let is_settled = std::mem::replace(&mut last, now) == now;
        if !writers.are_busy(files) && is_settled && now != read {
            return;
        }
    }
}

async fn reload(path: &Path, first: &Config, server: &RunningServer) -> Result<Config> {
    let config = block_in_place(|| Config::read(path))?;
    ensure!(
        config.tenants.is_empty() == first.tenants.is_empty(),
        "adding the first tenant, or removing the last, takes a restart"
    );
    ensure!(config.tls.is_some() == first.tls.is_some(), "adding or removing `tls` takes a restart");
    config.check_keys(first.listen)?;
    server.store.check(&config)?;
    let old = server.deployment().context("the models are loading")?;
    let deployment = Deployment::load(&config, Some(&old), DevicesInUse::Known(old.devices())).await?;
    drop(old);
    block_in_place(|| server.apply(deployment, &config))?;
    for key in TAKE_A_RESTART.into_iter().filter(|key| first.written.get(*key) != config.written.get(*key)) {
        tracing::warn!("the change to `{key}` takes a restart");
    }
    Ok(config)
}
