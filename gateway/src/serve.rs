//! `roundhouse serve`: listen, load, say where, and reload or stop when told to.

use std::collections::BTreeSet;
use std::io::Write;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use roundhouse_api::Task;
use serde_json::json;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::watch;

use crate::config::Config;
use crate::gateway::Gateway;
use crate::routing::Router;
use crate::server::{App, Scope, listen};
use crate::teams::Teams;

pub async fn serve(config: Config, no_auth: bool) -> Result<()> {
    let open = config.tenants.is_empty();
    ensure!(open || !no_auth, "--no-auth contradicts the config's tenants");
    ensure!(
        !open || no_auth || config.listen.0.ip().is_loopback(),
        "{} can be reached from other machines, and there are no keys; add tenants in a config file, or pass {}--no-auth",
        config.listen.0,
        if config.file.is_some() { "" } else { "--api-key or " }
    );
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    // Without a file to read again, SIGHUP ends the process as it does any other.
    let hangups = config.file.as_ref().map(|_| signal(SignalKind::hangup())).transpose()?;

    // Listening comes before loading: a port in use fails at once, and `/health` can say "loading".
    let app = Arc::new(App::new(&config, Teams::open(&config).await?, open && !no_auth));
    let (stop, stopping) = watch::channel(false);
    let address = listen(config.listen.0, app.clone(), Scope::Everything, stopping.clone())?;
    if let Some(address) = config.metrics_listen {
        tracing::info!(
            "metrics are at http://{}/metrics",
            listen(address.0, app.clone(), Scope::Metrics, stopping)?
        );
    }
    let run = async {
        let gateway = app.open(Gateway::new(Router::load(&config).await?, &config, &app.teams)?);
        // Nobody may be reading.
        let _ = writeln!(std::io::stdout(), "{}", greeting(address, gateway, open));
        if let Some(hangups) = hangups {
            reload_on(hangups, &config, gateway, &app.teams).await;
        }
        std::future::pending::<Result<()>>().await
    };
    let drain = tokio::select! {
        failure = run => return failure,
        _ = interrupt.recv() => false,
        _ = terminate.recv() => true,
    };

    stop.send_replace(true);
    if drain {
        tracing::info!("stopping once the open requests have ended");
        tokio::select! {
            () = app.idle() => {}
            () = tokio::time::sleep(Duration::from_secs(config.drain_seconds.into())) => tracing::warn!("cutting the requests that are still open"),
            _ = interrupt.recv() => {}
        }
    }
    app.cut_requests().await;
    tokio::select! {
        closed = app.teams.close() => closed,
        _ = interrupt.recv() => Err(anyhow!("stopped before the last usage was written")),
    }
}

async fn reload_on(mut hangups: Signal, running: &Config, gateway: &Gateway, teams: &Teams) {
    while hangups.recv().await.is_some() {
        let outcome = tokio::task::block_in_place(|| reload(running, gateway, teams));
        match &outcome {
            Ok(()) => tracing::info!("reloaded the tenants, keys, limits and prices"),
            Err(error) => tracing::error!("nothing was reloaded: {error:#}"),
        }
        teams.count_reload(outcome.is_ok());
    }
}

fn reload(running: &Config, gateway: &Gateway, teams: &Teams) -> Result<()> {
    let config = Config::read(running.file.as_deref().context("there is no config file")?)?;
    ensure!(
        config.tenants.is_empty() == running.tenants.is_empty(),
        "adding the first tenant, or removing the last, takes a restart"
    );
    teams.check_reload(&config)?;
    gateway.apply(&config)?;
    let keys = BTreeSet::from_iter(running.fixed.keys().chain(config.fixed.keys()));
    for key in keys.into_iter().filter(|key| running.fixed.get(*key) != config.fixed.get(*key)) {
        tracing::warn!("the change to `{key}` takes a restart");
    }
    Ok(())
}

fn greeting(address: SocketAddr, gateway: &Gateway, open: bool) -> String {
    let routes = &gateway.router.routes;
    let reachable =
        if address.ip().is_unspecified() { (Ipv4Addr::LOCALHOST, address.port()).into() } else { address };
    let (path, body) = match routes.first_key_value() {
        Some((model, route)) if route.facts().task == Some(Task::Embed) => {
            ("embeddings", json!({"model": model, "input": "Hello!"}))
        }
        Some((model, route)) if route.facts().task == Some(Task::Rerank) => (
            "rerank",
            json!({"model": model, "query": "Which is a colour?", "documents": ["Tuesday", "Green"]}),
        ),
        Some((model, route)) if route.can_chat() => {
            ("chat/completions", json!({"model": model, "messages": [{"role": "user", "content": "Hello!"}]}))
        }
        first => {
            ("completions", json!({"model": first.map(|(model, _)| model), "prompt": "Once upon a time"}))
        }
    };
    let key = if open { "" } else { " -H \"Authorization: Bearer $KEY\"" };
    format!(
        "Serving {} at http://{address}\nTry it:\n  curl http://{reachable}/v1/{path}{key} -H 'Content-Type: application/json' -d '{}'",
        Vec::from_iter(routes.keys().cloned()).join(", "),
        body.to_string().replace('\'', r"'\''"),
    )
}
