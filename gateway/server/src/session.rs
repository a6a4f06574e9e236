//! One request and its response on a pingora connection.

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use bytes::Bytes;
use futures::StreamExt;
use http::header::{CACHE_CONTROL, CONTENT_LENGTH, CONTENT_TYPE, TRANSFER_ENCODING};
use http::{Method, Version};
use pingora_core::ErrorType;
use pingora_core::apps::{HttpPersistentSettings, HttpServerApp, HttpServerOptions, ReusedHttpStream};
use pingora_core::protocols::http::ServerSession;
use pingora_core::server::ShutdownWatch;
use pingora_http::ResponseHeader;
use roundhouse_api::{Error, ErrorKind, RequestId, SharedPermit};
use roundhouse_protocols::{ApiFamily, Body, Response};
use tokio::sync::{SetOnce, watch};
use tokio::time::{sleep, timeout};

use crate::admin::Call;
use crate::app::ConfigSnapshot;
use crate::{App, Scope, browser, routes};

/// For an idle connection, and the head of its next request. Longer than load balancers' usual 60 s.
pub(crate) const KEEP_ALIVE: Duration = Duration::from_secs(75);
const CHECK_READING_EVERY: Duration = Duration::from_millis(500);
/// How long the body of a refused request is read and dropped. Most clients send all of it before
/// they look for an answer, and would otherwise see a reset instead of the error.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);
/// A silent stream gets a comment this often, so that proxies keep it open.
const HEARTBEAT: Duration = Duration::from_secs(15);

/// A client's connection, which may carry many requests.
pub(crate) struct Connection {
    pub(crate) app: Arc<App>,
    pub(crate) scope: Scope,
    pub(crate) options: HttpServerOptions,
    /// Known from its first request.
    pub(crate) is_h2: SetOnce<bool>,
    /// Each of its open requests holds a receiver.
    pub(crate) requests: watch::Sender<()>,
}

#[async_trait]
impl HttpServerApp for Connection {
    fn server_options(&self) -> Option<&HttpServerOptions> {
        Some(&self.options)
    }

    async fn process_new_http(
        self: &Arc<Self>,
        mut session: ServerSession,
        stopping: &ShutdownWatch,
    ) -> Option<ReusedHttpStream> {
        match timeout(KEEP_ALIVE, session.read_request()).await.ok()? {
            Ok(true) => {}
            Err(error) if *error.etype() == ErrorType::InvalidHTTPHeader => {
                session.respond_error(400).await.ok()?;
                return None;
            }
            Ok(false) | Err(_) => return None,
        }
        let mut open = self.app.open_requests.subscribe();
        let _on_this_connection = self.requests.subscribe();
        let _ = self.is_h2.set(session.is_http2());
        tokio::select! {
            biased;
            _ = open.wait_for(|is_cut| *is_cut) => return None,
            answered = self.exchange(&mut session, stopping) => answered?,
        }
        let settings = HttpPersistentSettings::for_session(&session);
        // On the heap, since it holds several copies of the session, which every open stream would have room for.
        Some(ReusedHttpStream::from_reusable_stream(Box::pin(session.finish()).await.ok()??, settings))
    }
}

impl Connection {
    async fn exchange(&self, session: &mut ServerSession, stopping: &ShutdownWatch) -> Option<()> {
        let snapshot = self.app.snapshot();
        let keeps_alive = session.get_keepalive().is_some() && !*stopping.borrow();
        session.set_keepalive(keeps_alive.then_some(KEEP_ALIVE.as_secs()));
        session.set_write_timeout(Some(snapshot.http.write_timeout));
        session.set_total_drain_timeout(Some(DRAIN_TIMEOUT));

        let id = RequestId::new(fastrand::u128(..)).to_string();
        // On the heap, so that a stream does not keep all that it took to begin it.
        let answer = Box::pin(self.answer(&snapshot, session, &id)).await?;
        let mut response =
            answer.unwrap_or_else(|error| ApiFamily::of(session.req_header().uri.path()).refusal(&error));
        if let Some(origin) = snapshot.http.cors.allowed_origin(&session.req_header().headers) {
            response = browser::share(response, &origin);
        }
        drop(snapshot);
        if self.scope == Scope::Everything {
            self.app.shared.telemetry.requests.count_response(session.req_header(), response.status.as_u16());
        }
        let request = session.req_header();
        tracing::debug!(id, method = %request.method, path = ?request.uri.path(), status = response.status.as_u16());
        write(session, response.with("x-request-id", id)).await?;
        session.drain_request_body().await.ok()
    }

    /// `None` if the client has left, which cancels the work.
    async fn answer(
        &self,
        snapshot: &ConfigSnapshot,
        session: &mut ServerSession,
        id: &str,
    ) -> Option<Result<Response, Error>> {
        let peer = session.client_addr().and_then(|peer| peer.as_inet()).copied();
        let route = match self.app.route(snapshot, session.req_header(), self.scope, id).await {
            Ok(route) => route,
            Err(error) => {
                if error.kind == ErrorKind::Unauthorized
                    && routes::key(&session.req_header().headers).is_some()
                    && let Some(peer) = peer
                {
                    sleep(self.app.guesses.count(peer.ip(), Instant::now())).await;
                }
                return Some(Err(error));
            }
        };
        let mut call = Call { snapshot, id, peer, body: Vec::new(), body_permit: SharedPermit::default() };
        let Some(owner) = route.body_owner() else { return Some(self.app.respond(route, call).await) };
        (call.body, call.body_permit) = match snapshot.bodies.read(session, &owner).await {
            Ok(read) => read,
            Err(error) => {
                self.app.reject(id, session.req_header(), route.caller(), &error);
                return Some(Err(error));
            }
        };
        tokio::select! {
            biased;
            response = self.app.respond(route, call) => Some(response),
            _ = session.read_body_or_idle(true) => None,
        }
    }
}

/// Notices a client that has stopped reading, which the socket's buffer of megabytes would hide for a long time.
struct ReadingWatch {
    checked: Instant,
    /// The bytes that the client had taken when it was last seen to keep up, and when that was.
    progress: (u64, Instant),
}

impl ReadingWatch {
    fn new() -> Self {
        Self { checked: Instant::now(), progress: (0, Instant::now()) }
    }

    /// How long the client has taken nothing of what waits for it.
    fn stalled_for(&mut self, session: &ServerSession) -> Duration {
        let now = Instant::now();
        if now - self.checked >= CHECK_READING_EVERY {
            self.checked = now;
            match session.digest().and_then(|digest| digest.socket_digest.as_ref()?.tcp_info()) {
                Some(tcp) if tcp.tcpi_notsent_bytes > 0 && tcp.tcpi_bytes_acked == self.progress.0 => {}
                tcp => self.progress = (tcp.map_or(0, |tcp| tcp.tcpi_bytes_acked), now),
            }
        }
        self.checked - self.progress.1.min(self.checked)
    }
}

/// `None` if the client has left or has stopped reading.
async fn write(session: &mut ServerSession, Response { status, headers, body }: Response) -> Option<()> {
    // Lines of JSON have no comments.
    let has_comments = headers.get(CONTENT_TYPE).is_some_and(|kind| kind == "text/event-stream");
    let (mut parts, ()) = http::Response::new(()).into_parts();
    parts.status = status;
    parts.headers = headers;
    let mut head = ResponseHeader::from(parts);
    let mut events = match body {
        Body::Whole(bytes) => {
            head.insert_header(CONTENT_LENGTH, bytes.len()).ok()?;
            session.write_response_header(Box::new(head)).await.ok()?;
            if session.req_header().method != Method::HEAD {
                session.write_response_body(bytes, true).await.ok()?;
            }
            return session.finish_body().await.ok();
        }
        Body::Events(events) => events,
    };
    if session.req_header().version == Version::HTTP_11 {
        head.insert_header(TRANSFER_ENCODING, "chunked").ok()?;
    } else {
        session.set_keepalive(None);
    }
    head.insert_header(CACHE_CONTROL, "no-cache").ok()?;
    head.insert_header("x-accel-buffering", "no").ok()?;
    session.write_response_header(Box::new(head)).await.ok()?;
    let mut reading = ReadingWatch::new();
    let mut heartbeat = pin!(sleep(HEARTBEAT));
    loop {
        let text = tokio::select! {
            text = events.next() => text,
            _ = session.read_body_or_idle(true) => return None,
            () = &mut heartbeat, if has_comments => Some(":\n\n".to_owned()),
        };
        let Some(text) = text else { break };
        session.write_response_body(Bytes::from(text), false).await.ok()?;
        if reading.stalled_for(session) >= session.get_write_timeout().unwrap_or(Duration::MAX) {
            return None;
        }
        heartbeat.as_mut().reset(tokio::time::Instant::now() + HEARTBEAT);
    }
    session.finish_body().await.ok()
}
