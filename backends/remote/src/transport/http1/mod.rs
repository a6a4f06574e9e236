//! Plain HTTP/1.1 connections to one engine.
//!
//! The task that wants a reply drives its connection. hyper's client, which reqwest uses, would add a task,
//! two channels and 40 KiB to each open stream.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, bail, ensure};
use async_stream::try_stream;
use bytes::{Buf, BytesMut};
use futures::FutureExt;
use futures::future::BoxFuture;

use http::header::CONTENT_LENGTH;
use http::{Request, StatusCode, Uri};

use hyper_util::client::legacy::connect::{HttpConnector, dns::Name};

use tokio::io::{AsyncReadExt, AsyncWrite};
use tokio::net::TcpStream;
use tokio_util::io::{poll_read_buf, poll_write_buf};
use tower::ServiceExt;
use ureq_proto::client::state::{RecvBody, RecvResponse};
use ureq_proto::client::{Call, RecvBodyResult, RecvResponseResult, SendRequestResult};

use super::{Body, IDLE, Upstream};

/// A server may close a connection just as a request is sent on it, as llama-server does after each stream. If a
/// reused connection ends this soon and with no reply, the request is sent once more, on a new one.
const STALE_WINDOW: Duration = Duration::from_secs(1);
const MAX_HEAD_BYTES: usize = 64 << 10;
/// A read asks for twice what the last one brought, within these.
const READ_BYTES: [usize; 2] = [512, 64 << 10];

/// A pool of connections to one server.
pub(crate) struct Connections {
    connector: HttpConnector<Resolver>,
    /// The oldest first. The probes come often enough to close those that have expired.
    idle: Mutex<VecDeque<(Instant, Box<Connection>)>>,
    keep_alive: bool,
}

/// One socket, and the bytes that have been read from it and not yet parsed.
pub(crate) struct Connection {
    socket: TcpStream,
    input: BytesMut,
    last_read: usize,
}

impl Connections {
    /// With `address`, the URL's host is only what the engine is called.
    pub(crate) fn new(upstream: &Upstream, address: Option<SocketAddr>, keep_alive: bool) -> Self {
        let mut tcp = HttpConnector::new_with_resolver(Resolver(address));

        tcp.set_nodelay(true);
        tcp.set_connect_timeout(Some(upstream.connect_timeout));
        Self { connector: tcp, idle: Mutex::default(), keep_alive }
    }

    fn idle(&self) -> MutexGuard<'_, VecDeque<(Instant, Box<Connection>)>> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn latest(&self) -> Option<Box<Connection>> {
        let mut idle = self.idle();
        while idle.pop_front_if(|(since, _)| since.elapsed() > IDLE).is_some() {}
        idle.pop_back().map(|(_, connection)| connection)
    }

    pub(crate) async fn open(&self, uri: &Uri) -> Result<Box<Connection>> {
        while let Some(mut connection) = self.latest() {
            // One that has anything to say is closed, or out of step.
            if tokio::task::unconstrained(connection.socket.read(&mut [0])).now_or_never().is_none() {
                return Ok(connection);
            }
        }
        self.connect(uri).await
    }

    async fn connect(&self, uri: &Uri) -> Result<Box<Connection>> {
        let socket = Box::pin(self.connector.clone().oneshot(uri.clone())).await;
        let socket = socket?.into_inner();
        Ok(Box::new(Connection { socket, input: BytesMut::new(), last_read: 0 }))
    }

    /// Dropping the body before its end closes the connection, which cancels the engine's work.
    pub(crate) async fn exchange(
        self: &Arc<Self>,
        mut connection: Box<Connection>,
        request: Request<()>,
        body: &[u8],
    ) -> Result<(StatusCode, Body)> {
        let uri = request.uri().clone();
        let (head, mut call) = head(request, body.len())?;
        let mut unsent = Buf::chain(&head[..], body);
        // Only a connection that has been used before can have been closed without our knowing.
        let mut may_be_stale_until = (connection.last_read > 0).then(|| Instant::now() + STALE_WINDOW);
        let status = loop {
            let (used, response) = call.try_response(&connection.input, false)?;
            connection.input.advance(used);
            match response {
                Some(response) => break response.status(),
                None if used > 0 => {}
                None => {
                    let received = connection.receive(&mut unsent).await;
                    let may_be_stale = may_be_stale_until.take().is_some_and(|until| Instant::now() < until);
                    if may_be_stale
                        && !matches!(received, Ok(true))
                        && let Ok(fresh) = self.connect(&uri).await
                    {
                        connection = fresh;
                        unsent = Buf::chain(&head[..], body);
                        continue;
                    }
                    ensure!(received?, "it closed the connection");
                }
            }
        };
        let is_reusable = self.keep_alive && !unsent.has_remaining();
        let pool = is_reusable.then(|| self.clone());
        match call.proceed() {
            Some(RecvResponseResult::RecvBody(call)) => {
                return Ok((status, read(connection, call.into(), pool)));
            }
            Some(RecvResponseResult::Cleanup(call)) if !call.must_close_connection() => {
                connection.release(pool)
            }
            _ => {}
        }
        Ok((status, Box::pin(futures::stream::empty())))
    }
}

impl Connection {
    /// Adds to the input, and returns false at its end. It sends meanwhile, since an engine may refuse a
    /// request that it has not read whole. For that reason too, a failed write is left for the read to report.
    async fn receive(&mut self, unsent: &mut impl Buf) -> Result<bool> {
        ensure!(self.input.len() <= MAX_HEAD_BYTES, "it sent a head of over {MAX_HEAD_BYTES} bytes");
        self.input.reserve((2 * self.last_read).clamp(READ_BYTES[0], READ_BYTES[1]));
        let turn = |context: &mut Context| {
            let mut socket = Pin::new(&mut self.socket);
            while let Poll::Ready(Ok(1..)) = poll_write_buf(socket.as_mut(), context, unsent) {}
            let _ = socket.as_mut().poll_flush(context);
            poll_read_buf(socket, context, &mut self.input)
        };
        self.last_read = poll_fn(turn).await?;
        Ok(self.last_read > 0)
    }

    /// Returns the connection to its pool, unless the server has sent more than the reply.
    fn release(self: Box<Self>, pool: Option<Arc<Connections>>) {
        if let Some(pool) = pool
            && self.input.is_empty()
        {
            pool.idle().push_back((Instant::now(), self));
        }
    }
}

fn head(mut request: Request<()>, length: usize) -> Result<(Vec<u8>, Box<Call<RecvResponse>>)> {
    if length > 0 {
        request.headers_mut().insert(CONTENT_LENGTH, length.into());
    }
    let lines = request.headers().iter().map(|(name, value)| name.as_str().len() + value.len() + 4);
    let target = request.uri().path_and_query().map_or(0, |target| target.as_str().len());
    // The rest is the method, the version and the host.
    let mut head = vec![0; lines.sum::<usize>() + target + 384];
    let mut call = Call::new(request)?.proceed();
    let written = call.write(&mut head)?;
    head.truncate(written);
    let call = match call.proceed()? {
        Some(SendRequestResult::RecvResponse(call)) => Some(call),
        Some(SendRequestResult::SendBody(mut call)) => {
            call.consume_direct_write(length)?;
            call.proceed()
        }
        _ => None,
    };
    Ok((head, call.context("the request's headers cannot be sent")?.into()))
}

fn read(
    mut connection: Box<Connection>,
    mut call: Box<Call<RecvBody>>,
    pool: Option<Arc<Connections>>,
) -> Body {
    let ends_by_closing = call.body_mode() == ureq_proto::BodyMode::CloseDelimited;
    Box::pin(try_stream! {
        let last = loop {
            let mut part = vec![0; connection.input.len()];
            let (used, made) = call.read(&connection.input, &mut part)?;
            connection.input.advance(used);
            part.truncate(made);
            if call.can_proceed() && !ends_by_closing {
                break part;
            } else if made > 0 {
                yield part.into();
            } else if used == 0 && !connection.receive(&mut &[][..]).await? {
                break closed(ends_by_closing)?;
            }
        };
        if matches!(call.proceed(), Some(RecvBodyResult::Cleanup(call)) if !call.must_close_connection()) {
            connection.release(pool);
        }
        yield last.into();
    })
}

fn closed(is_the_end: bool) -> Result<Vec<u8>> {
    if !is_the_end {
        bail!("the connection closed in the middle of the reply");
    }
    Ok(Vec::new())
}

/// Resolves a host's name, or gives the one address that this engine is pinned to.
#[derive(Clone)]
struct Resolver(Option<SocketAddr>);

impl tower::Service<Name> for Resolver {
    type Response = std::vec::IntoIter<SocketAddr>;
    type Error = std::io::Error;
    type Future = BoxFuture<'static, std::io::Result<Self::Response>>;

    fn poll_ready(&mut self, _: &mut Context) -> Poll<std::io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, name: Name) -> Self::Future {
        let pinned = self.0;
        Box::pin(async move {
            let found = match pinned {
                Some(address) => vec![address],
                None => tokio::net::lookup_host((name.as_str(), 0)).await?.collect(),
            };
            Ok(found.into_iter())
        })
    }
}

#[cfg(test)]
mod tests;
