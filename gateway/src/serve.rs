//! `roundhouse serve`: listen, load, say where, and stop when told to.

use std::io::Write;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

use crate::config::Config;
use crate::gateway::Gateway;
use crate::routing::Router;
use crate::server::{App, Scope, listen};

/// How long open requests may go on after SIGTERM.
const DRAIN: Duration = Duration::from_secs(30);

pub async fn serve(config: Config, no_auth: bool) -> Result<()> {
    let open = config.tenants.is_empty();
    ensure!(open || !no_auth, "--no-auth contradicts the config's tenants");
    ensure!(
        !open || no_auth || config.listen.0.ip().is_loopback(),
        "{} can be reached from other machines, and there are no keys; add tenants in a config file, or pass --no-auth",
        config.listen.0
    );
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);

    // Listening comes first: a port in use fails at once, and `/health` can say "loading".
    let (app, (stop, stopping)) = (Arc::new(App::new(&config, open && !no_auth)), watch::channel(false));
    let address = listen(config.listen.0, app.clone(), Scope::Everything, stopping.clone())?;
    if let Some(address) = config.metrics_listen {
        tracing::info!(
            "metrics are at http://{}/metrics",
            listen(address.0, app.clone(), Scope::Metrics, stopping)?
        );
    }
    let run = async {
        let gateway = Gateway::new(Router::load(&config).await?, &config.tenants());
        let greeting = greeting(address, &gateway, open);
        app.open(gateway);
        // Nobody may be reading.
        let _ = writeln!(std::io::stdout(), "{greeting}");
        std::future::pending().await
    };
    tokio::select! {
        failure = run => return failure,
        _ = interrupt.recv() => return Ok(()),
        _ = terminate.recv() => {}
    }

    tracing::info!("stopping once the open requests have ended");
    stop.send_replace(true);
    tokio::select! {
        () = app.idle() => {}
        () = tokio::time::sleep(DRAIN) => tracing::warn!("cutting the requests that are still open"),
        _ = interrupt.recv() => {}
    }
    Ok(())
}

fn greeting(address: SocketAddr, gateway: &Gateway, open: bool) -> String {
    let routes = &gateway.router.routes;
    let reachable =
        if address.ip().is_unspecified() { (Ipv4Addr::LOCALHOST, address.port()).into() } else { address };
    let (path, body) = match routes.first_key_value() {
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
