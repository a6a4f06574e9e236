//! Requests over TLS or through a proxy, by way of reqwest. It speaks HTTP/2 wherever the server offers that.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Result, anyhow};
use async_stream::try_stream;
use http::header::HOST;
use http::{Request, StatusCode};
use reqwest::redirect::Policy;

use super::{Body, IDLE, SendError, Upstream};

/// One reqwest client puts all its HTTP/2 streams on one connection, and those beyond the server's limit wait
/// for others to end. That limit is seldom under 100, so another client is added before it is reached.
const STREAMS_PER_CLIENT: usize = 64;
/// The bytes of one HTTP/2 reply that may have arrived and not been read.
const STREAM_WINDOW: u32 = 1 << 20;
/// Every stream can fill its own window, so a slow reader pauses no other reply on its connection.
const CONNECTION_WINDOW: u32 = STREAMS_PER_CLIENT as u32 * STREAM_WINDOW;

/// The client for a server that needs more than plain, direct HTTP/1.1.
pub(crate) struct GeneralClient {
    upstream: Arc<Upstream>,
    address: Option<SocketAddr>,
    keep_alive: bool,
    /// Each open request holds a reference to its client, so the reference count tells the client's load.
    clients: Mutex<Vec<Arc<reqwest::Client>>>,
}

impl GeneralClient {
    pub(super) fn new(upstream: Arc<Upstream>, address: Option<SocketAddr>, keep_alive: bool) -> Self {
        Self { upstream, address, keep_alive, clients: Mutex::default() }
    }

    pub(super) async fn send(
        &self,
        request: Request<()>,
        body: Vec<u8>,
    ) -> Result<(StatusCode, Body), SendError> {
        let client = self.client_with_room().map_err(|error| SendError::Connect(root_cause(error)))?;
        let (head, ()) = request.into_parts();
        let mut request = client.request(head.method, head.uri.to_string()).headers(head.headers);
        if !body.is_empty() {
            request = request.body(body);
        }
        let mut response = match request.send().await {
            Ok(response) => response,
            Err(error) if error.is_connect() => return Err(SendError::Connect(root_cause(error))),
            Err(error) => return Err(SendError::Exchange(root_cause(error))),
        };
        let status = response.status();
        let body = try_stream! {
            let _in_use = client;
            while let Some(chunk) = response.chunk().await.map_err(root_cause)? {
                yield chunk;
            }
        };
        Ok((status, Box::pin(body)))
    }

    fn client_with_room(&self) -> reqwest::Result<Arc<reqwest::Client>> {
        let mut clients = self.clients.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(client) = clients.iter().find(|client| Arc::strong_count(client) <= STREAMS_PER_CLIENT) {
            return Ok(client.clone());
        }
        let client = Arc::new(self.build_client()?);
        clients.push(client.clone());
        Ok(client)
    }

    fn build_client(&self) -> reqwest::Result<reqwest::Client> {
        let upstream = &self.upstream;
        let mut tls = upstream.tls.clone();
        tls.alpn_protocols = vec![b"http/1.1".into()];
        // HTTP/2 takes the host from the URL, and forbids a `Host` header that says otherwise.
        if !upstream.headers.contains_key(HOST) {
            tls.alpn_protocols.insert(0, b"h2".into());
        }
        let mut builder = reqwest::Client::builder()
            .tls_backend_preconfigured(tls)
            // A redirect would take the prompt, and the operator's headers, to a server that nobody chose.
            .redirect(Policy::none())
            .connect_timeout(upstream.connect_timeout)
            .pool_idle_timeout(IDLE)
            .http2_initial_stream_window_size(STREAM_WINDOW)
            .http2_initial_connection_window_size(CONNECTION_WINDOW)
            .no_proxy();
        if let Some(proxy) = &upstream.proxy {
            builder = builder.proxy(proxy.settings.clone());
        }
        if let Some(address) = self.address {
            builder = builder.resolve(&upstream.url.host, address);
        }
        if !self.keep_alive {
            builder = builder.pool_max_idle_per_host(0);
        }
        builder.build()
    }
}

/// reqwest's own message names the URL, which callers must not see, and leaves out what went wrong.
fn root_cause(error: reqwest::Error) -> anyhow::Error {
    let error = anyhow::Error::new(error.without_url());
    anyhow!("{}", error.root_cause())
}
