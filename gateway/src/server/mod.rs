//! HTTP: the listener, one exchange on a connection, and the routes.

mod admin;
mod browser;
mod response;
mod routes;
mod session;

use std::net::{SocketAddr, TcpListener};
use std::os::fd::IntoRawFd;
use std::sync::Arc;

use anyhow::{Context, Result};
use pingora_core::server::{Fds, ShutdownWatch};
use pingora_core::services::Service as _;
use pingora_core::services::listening::Service;

pub use self::response::{Body, Response, header_text};
pub use self::routes::{App, Scope};
use self::session::Listener;

/// Starts serving `app`, and returns the address, whose port the system may have chosen.
pub fn listen(
    address: SocketAddr,
    app: Arc<App>,
    scope: Scope,
    stopping: ShutdownWatch,
) -> Result<SocketAddr> {
    // Pingora would retry a port in use for half a minute, so it is handed a socket that is bound.
    let socket = TcpListener::bind(address).with_context(|| format!("cannot listen on {address}"))?;
    socket.set_nonblocking(true)?;
    let (address, mut sockets) = (socket.local_addr()?, Fds::new());
    sockets.add(address.to_string(), socket.into_raw_fd());
    let mut service = Service::new("http".into(), Listener { app, scope });
    service.add_tcp(&address.to_string());
    tokio::spawn(async move { service.start_service(Some(Arc::new(sockets.into())), stopping, 1).await });
    Ok(address)
}
