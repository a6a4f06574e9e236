//! `roundhouse serve`: listen, load, say where, and reload, upgrade or stop when told to.

mod greeting;
mod reload;
mod upgrade;

use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use clap::Args;
use sd_notify::NotifyState;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::sleep;

use self::reload::Reloads;
use self::upgrade::Heir;
use crate::config::Config;
use crate::drivers::DevicesInUse;
use crate::routing::Router;
use crate::server::{App, Listeners, Scope};
use crate::teams::Teams;

/// Nothing waits for a process that has been replaced, so its streams may take long.
const UPGRADE_DRAIN: Duration = Duration::from_secs(3600);

#[derive(Args, Clone, Copy)]
pub struct Manner {
    /// Serve callers from other machines although there are no keys
    #[arg(long)]
    no_auth: bool,
    /// Reload the config file only on SIGHUP, and not whenever it changes
    #[arg(long)]
    no_watch: bool,
}

pub async fn serve(config: Config, Manner { no_auth, no_watch }: Manner) -> Result<()> {
    let open = config.tenants.is_empty();
    ensure!(open || !no_auth, "--no-auth contradicts the config's tenants");
    ensure!(
        !open || no_auth || config.listen.0.ip().is_loopback(),
        "{} can be reached from other machines, and there are no keys; add tenants in a config file, or pass {}--no-auth",
        config.listen.0,
        if config.file.is_some() { "" } else { "--api-key or " }
    );
    // Each stream takes two descriptors, and the usual limit is 1,024.
    let _ = rlimit::increase_nofile_limit(u64::MAX);
    let mut reloads = Reloads::new(&config, !no_watch)?;

    // An heir loads while the old process serves. Any other listens first: a port in use then fails at
    // once, and `/health` can say "loading".
    let heir = Heir::of_this_process();
    let loaded = match &heir {
        Some(heir) => Some(Router::load(&config, None, heir.devices_in_use()).await?),
        None => None,
    };
    let app = Arc::new(App::new(&config, Teams::open(&config).await?, open && !no_auth)?);
    loaded.into_iter().try_for_each(|router| app.serve(router, &config))?;
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let upgrades = signal(SignalKind::user_defined2())?;
    let mut listeners = Listeners::new(app.clone(), heir.as_ref().map(Heir::inherit).transpose()?);
    let address = listeners.listen(config.listen.0, Scope::Everything, config.h2c)?;
    if let Some(address) = config.metrics_listen {
        tracing::info!(
            "metrics are at http://{}/metrics",
            listeners.listen(address.0, Scope::Metrics, false)?
        );
    }
    listeners.close_unclaimed();

    let run = async {
        if heir.is_none() {
            app.serve(Router::load(&config, None, DevicesInUse::Known(Vec::new())).await?, &config)?;
        }
        let _ = sd_notify::notify(&[NotifyState::MainPid(std::process::id()), NotifyState::Ready]);
        heir.iter().try_for_each(Heir::confirm)?;
        let scheme = if config.tls.is_some() { "https" } else { "http" };
        // Nobody may be reading.
        let _ =
            writeln!(std::io::stdout(), "{}", greeting::greeting(scheme, address, &*app.gateway()?, open));
        reloads.follow(&config, &app).await
    };
    let patience = tokio::select! {
        failure = run => return failure,
        _ = interrupt.recv() => Duration::ZERO,
        _ = terminate.recv() => app.resign(),
        () = upgrade::hand_over_on(upgrades, &listeners, &app) => {
            listeners.stop(Scope::Metrics);
            UPGRADE_DRAIN
        }
    };

    listeners.stop(Scope::Everything);
    if !patience.is_zero() {
        tracing::info!("stopping once the open requests have ended");
        let hastened = async {
            terminate.recv().await;
            sleep(app.resign()).await;
        };
        tokio::select! {
            () = app.idle() => {}
            () = sleep(patience) => tracing::warn!("cutting the requests that are still open"),
            () = hastened => tracing::warn!("cutting the requests that are still open"),
            _ = interrupt.recv() => {}
        }
    }
    app.cut_requests().await;
    tokio::select! {
        (closed, ()) = async { tokio::join!(app.teams.close(), app.shared.traces.flush()) } => closed,
        _ = interrupt.recv() => Err(anyhow!("stopped before the last usage was written")),
    }
}
