//! Gets a request to one server and its reply back, by whichever of two clients suits the server.
//!
//! TLS, HTTP/2 and proxies are left to reqwest, in `general`. Plain, direct HTTP/1.1 is how a gateway reaches
//! its own engines, with thousands of streams open, and `http1` does that in less memory.

mod general;
mod http1;
mod proxy;
#[cfg(test)]
mod tests;
mod upstream;
mod url;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::stream::BoxStream;
use http::{Request, StatusCode};

use self::general::GeneralClient;
use self::http1::Connections;
pub use self::upstream::{Upstream, UpstreamOptions};
pub use self::url::Url;

/// How long an unused connection is kept. Under the five seconds after which uvicorn closes it.
const IDLE: Duration = Duration::from_secs(3);

/// The body of a reply. Dropping it before its end cancels the engine's work.
pub(crate) type Body = BoxStream<'static, anyhow::Result<Bytes>>;

/// Why a request got no reply.
#[derive(Debug)]
pub(crate) enum SendError {
    /// No connection could be made, so the engine never saw the request.
    Connect(anyhow::Error),
    /// The engine may have begun to work on the request.
    Exchange(anyhow::Error),
}

/// The connections to one server.
#[derive(Clone)]
pub(crate) enum Transport {
    Http1(Arc<Connections>),
    General(Arc<GeneralClient>),
}

impl Transport {
    /// With `address`, the URL's host is not resolved, and only names the server.
    pub(crate) fn new(upstream: &Arc<Upstream>, address: Option<SocketAddr>, keep_alive: bool) -> Self {
        if upstream.url.is_secure() || upstream.is_proxied() {
            Self::General(GeneralClient::new(upstream.clone(), address, keep_alive).into())
        } else {
            Self::Http1(Connections::new(upstream, address, keep_alive).into())
        }
    }

    pub(crate) async fn send(
        &self,
        request: Request<()>,
        body: Vec<u8>,
    ) -> Result<(StatusCode, Body), SendError> {
        match self {
            Self::Http1(connections) => {
                let connection = connections.open(request.uri()).await.map_err(SendError::Connect)?;
                connections.exchange(connection, request, &body).await.map_err(SendError::Exchange)
            }
            // Boxed, so that its large future takes no room in each request over plain HTTP.
            Self::General(client) => Box::pin(client.send(request, body)).await,
        }
    }
}
