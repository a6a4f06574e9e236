//! The listening sockets, and a connection up to its first request.

use std::collections::HashSet;
use std::future::pending;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::IntoRawFd;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use async_trait::async_trait;
use pingora_core::apps::{HttpServerOptions, ServerApp};
use pingora_core::listeners::ListenerConfig;
use pingora_core::listeners::tls::TlsSettings;
use pingora_core::protocols::Stream;
use pingora_core::protocols::l4::stream::L4BufferSettings;
use pingora_core::server::{Fds, ShutdownWatch};
use pingora_core::services::Service as _;
use pingora_core::services::listening::Service;
use tokio::sync::{SetOnce, watch};
use tokio::time::{sleep, timeout};

use crate::session::{Connection, KEEP_ALIVE};
use crate::{App, Scope};

/// For writes; larger ones bypass it. Reads have none, since pingora's 64 KiB would double what a stream costs.
const BUFFER_BYTES: usize = 2048;
/// A stop waits so long for the first request of a connection that has just been accepted.
const NEWCOMER: Duration = Duration::from_secs(1);
/// In HTTP/2 the last frames may be unsent when the last request ends, and a stop waits so long for them.
const LAST_FRAMES: Duration = Duration::from_secs(2);

/// The sockets that this process listens on. An upgrade hands them to the next process.
pub struct Listeners {
    app: Arc<App>,
    /// Each by its scope, the address that was asked for and the one that it has, apart by `|`.
    sockets: Fds,
    claimed: HashSet<String>,
    stops: [watch::Sender<bool>; 2],
}

impl Listeners {
    /// `inherited` are those of the process that this one replaces.
    pub fn new(app: Arc<App>, inherited: Option<Fds>) -> Self {
        let (claimed, stops) = Default::default();
        Self { app, sockets: inherited.unwrap_or_else(Fds::new), claimed, stops }
    }

    /// Starts serving, and returns the address, whose port the system may have chosen.
    pub fn listen(&mut self, wanted: SocketAddr, scope: Scope, h2c: bool) -> Result<SocketAddr> {
        let role = format!("{scope:?}|{wanted}|");
        let (names, sockets) = self.sockets.serialize();
        let inherited = names
            .iter()
            .zip(sockets)
            .find_map(|(name, socket)| Some((name.strip_prefix(&role)?.parse().ok()?, socket)));
        let (address, socket): (SocketAddr, _) = match inherited {
            Some(inherited) => inherited,
            None => {
                // Pingora would retry a port in use for half a minute, so it is handed a socket that is bound.
                let socket =
                    TcpListener::bind(wanted).with_context(|| format!("cannot listen on {wanted}"))?;
                socket.set_nonblocking(true)?;
                (socket.local_addr()?, socket.into_raw_fd())
            }
        };
        self.sockets.add(format!("{role}{address}"), socket);
        self.claimed.insert(format!("{role}{address}"));

        let mut endpoint =
            ListenerConfig::tcp(address.to_string()).l4_buffer(L4BufferSettings::new(0, BUFFER_BYTES));
        if scope == Scope::Everything && self.app.certificate.get().is_some() {
            let mut tls = TlsSettings::intermediate("", "")?;
            tls.set_cert_resolver(self.app.certificate.clone());
            tls.enable_h2();
            endpoint = endpoint.tls(tls);
        }
        let mut options = HttpServerOptions::default();
        options.h2c = h2c;
        options.h2_idle_timeout = Some(KEEP_ALIVE);
        let mut service = Service::new("http".into(), Acceptor { app: self.app.clone(), scope, options });
        service.add_listener(endpoint);
        let stopping = self.stops[scope as usize].subscribe();
        let mut own = Fds::new();
        own.add(address.to_string(), socket);
        tokio::spawn(async move { service.start_service(Some(Arc::new(own.into())), stopping, 1).await });
        Ok(address)
    }

    /// Those that were inherited for an address that the config no longer has.
    pub fn close_unclaimed(&mut self) {
        self.sockets.close_unclaimed(&self.claimed);
    }

    pub fn sockets(&self) -> &Fds {
        &self.sockets
    }

    /// Accepts no more connections, and closes each that is open after its requests.
    pub fn stop(&self, scope: Scope) {
        self.stops[scope as usize].send_replace(true);
    }
}

/// Takes each new connection of one listener, and closes it if it stays silent or the server stops.
struct Acceptor {
    app: Arc<App>,
    scope: Scope,
    options: HttpServerOptions,
}

#[async_trait]
impl ServerApp for Acceptor {
    async fn process_new(self: &Arc<Self>, stream: Stream, stopping: &ShutdownWatch) -> Option<Stream> {
        let scope = self.scope;
        let connection = Arc::new(Connection {
            app: self.app.clone(),
            scope,
            options: self.options.clone(),
            is_h2: SetOnce::new(),
            requests: watch::Sender::new(()),
        });
        let is_h2 = &connection.is_h2;
        let newcomer = self.app.open_requests.subscribe();
        // Pingora would wait for HTTP/2's preface without end.
        let supervise = async {
            let _ = timeout(NEWCOMER, is_h2.wait()).await;
            drop(newcomer);
            match timeout(KEEP_ALIVE, is_h2.wait()).await {
                Ok(true) if scope == Scope::Everything => {
                    let mut open = self.app.open_requests.subscribe();
                    tokio::select! {
                        _ = open.wait_for(|is_cut| *is_cut) => {}
                        () = idle_while_stopping(&connection, stopping.clone()) => {}
                    }
                }
                Ok(_) => pending().await,
                Err(_) => {}
            }
        };
        tokio::select! {
            biased;
            _ = connection.process_new(stream, stopping) => None,
            () = supervise => None,
        }
    }
}

/// Returns when the server is stopping, and the connection has no more to say. Its client may never close it.
async fn idle_while_stopping(connection: &Connection, mut stopping: ShutdownWatch) {
    drop(stopping.wait_for(|is_stopping| *is_stopping).await);
    loop {
        connection.requests.closed().await;
        sleep(LAST_FRAMES).await;
        if connection.requests.is_closed() {
            return;
        }
    }
}
