//! `roundhouse serve`: listen, load, say where, and reload, upgrade or stop when told to.

mod greeting;
mod reload;
mod running;
mod upgrade;
mod writers;

use std::io::Write;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use clap::Args;
use roundhouse_server::{Listeners, Scope};
use sd_notify::NotifyState;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::sleep;

use self::reload::Reloads;
use self::running::RunningServer;
use self::upgrade::UpgradeHandoff;
use crate::config::Config;
use crate::deployment::Deployment;
use crate::drivers::DevicesInUse;

/// Nothing waits for a process that has been replaced, so its streams may take long.
const UPGRADE_DRAIN: Duration = Duration::from_secs(3600);

#[derive(Args, Clone, Copy)]
pub struct ServeOptions {
    /// Serve callers from other machines although there are no keys
    #[arg(long)]
    no_auth: bool,
    /// Reload the config file only on SIGHUP, and not whenever it changes
    #[arg(long)]
    no_watch: bool,
}

pub async fn serve(config: Config, ServeOptions { no_auth, no_watch }: ServeOptions) -> Result<()> {
    let is_exposed = !config.listen.0.ip().is_loopback() && !no_auth;
    // With an admin key, it serves nobody until the store has a tenant.
    let open = !(config.requires_keys() || (is_exposed && config.is_managed()));
    ensure!(open || !no_auth, "--no-auth contradicts the config's tenants");
    ensure!(
        !open || !is_exposed,
        "{} can be reached from other machines, and there are no keys; add tenants in a config file, or pass {}--no-auth",
        config.listen.0,
        if config.file.is_some() { "" } else { "--api-key or " }
    );
    config.check_keys(config.listen)?;
    // Each stream takes two descriptors, and the usual limit is 1,024.
    let _ = rlimit::increase_nofile_limit(u64::MAX);
    let mut reloads = Reloads::new(&config, !no_watch)?;

    // In an upgrade, this process loads while the old one serves. Otherwise it listens first: a port in use
    // then fails at once, and `/health` can say "loading".
    let handoff = UpgradeHandoff::of_this_process();
    let loaded = match &handoff {
        Some(handoff) => Some(Deployment::load(&config, None, handoff.devices_in_use()).await?),
        None => None,
    };
    let server = RunningServer::open(&config, open, no_auth).await?;
    let app = &server.app;
    if let Some(deployment) = loaded {
        server.apply(deployment, &config)?;
    }
    if let Some(handoff) = &handoff {
        handoff.overlap(app.clone()).await;
    }
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let upgrades = signal(SignalKind::user_defined2())?;
    let mut listeners =
        Listeners::new(app.clone(), handoff.as_ref().map(UpgradeHandoff::inherit).transpose()?);
    let address = listeners.listen(config.listen.0, Scope::Everything, config.h2c)?;
    if let Some(address) = config.metrics_listen {
        tracing::info!(
            "metrics are at http://{}/metrics",
            listeners.listen(address.0, Scope::Metrics, false)?
        );
    }
    listeners.close_unclaimed();

    let run = async {
        if handoff.is_none() {
            server.apply(Deployment::load(&config, None, DevicesInUse::Known(Vec::new())).await?, &config)?;
        }
        let _ = sd_notify::notify(&[NotifyState::MainPid(std::process::id()), NotifyState::Ready]);
        handoff.iter().try_for_each(UpgradeHandoff::confirm)?;
        let scheme = if config.tls.is_some() { "https" } else { "http" };
        if let Some(deployment) = server.deployment() {
            // Nobody may be reading.
            let _ = writeln!(
                std::io::stdout(),
                "{}",
                greeting::greeting(scheme, address, &deployment.router, app.is_open())
            );
        }
        reloads.follow(&config, &server).await
    };
    let drain_timeout = tokio::select! {
        failure = run => return failure,
        _ = interrupt.recv() => Duration::ZERO,
        _ = terminate.recv() => app.begin_drain(),
        () = upgrade::hand_over_on(upgrades, &listeners, &server) => {
            listeners.stop(Scope::Metrics);
            UPGRADE_DRAIN
        }
    };

    listeners.stop(Scope::Everything);
    if !drain_timeout.is_zero() {
        tracing::info!("stopping once the open requests have ended");
        let hastened = async {
            terminate.recv().await;
            sleep(app.begin_drain()).await;
        };
        tokio::select! {
            () = app.idle() => {}
            () = sleep(drain_timeout) => tracing::warn!("cutting the requests that are still open"),
            () = hastened => tracing::warn!("cutting the requests that are still open"),
            _ = interrupt.recv() => {}
        }
    }
    app.cut_requests().await;
    tokio::select! {
        closed = app.close() => closed,
        _ = interrupt.recv() => Err(anyhow!("stopped before the last usage was written")),
    }
}
