//! Bounds the memory that requests take, for each tenant and for all: as bodies, and once they are decoded.
//!
//! A body holds its room from its first byte until its request has been tokenized. One that finds no room is not
//! read yet, so its bytes wait in the client. A large request then holds other room until its reply ends.

use std::sync::Arc;
use std::time::Duration;

use http::header::{CONTENT_LENGTH, EXPECT};
use pingora_core::protocols::http::ServerSession;
use roundhouse_api::{Error, ErrorKind, Request, SharedLimit, SharedPermit};
use tokio::task::{block_in_place, yield_now};
use tokio::time::{Instant, timeout_at};

const BODY_TIMEOUT: Duration = Duration::from_secs(120);
/// The room of one tenant, in bodies of the largest size. A config that allows only small ones has as much.
const BODIES_OF_A_TENANT: usize = 4;
const USUAL_MAX_BYTES: usize = 16 << 20;
/// All tenants together have the room of this many.
const TENANTS_AT_THEIR_LIMIT: usize = 4;
/// Bodies up to this size have room of their own, so that uploads cannot delay them. They are decoded in place.
const SMALL_BYTES: usize = 256 << 10;
/// A body up to this size is decoded in less time than it took to receive, so it waits for no turn.
const TINY_BYTES: usize = 16 << 10;
/// An open request up to this size is limited only by the queue and the engines' slots.
const SMALL_REQUEST_BYTES: usize = 512 << 10;
/// Room is counted in these.
const UNIT_BYTES: usize = 4096;

/// The room for requests. It outlives a reload that leaves its limits as they are.
pub(crate) struct Bodies {
    pub(crate) limits: BodyLimits,
    small: SharedLimit,
    large: SharedLimit,
    /// Parsed, a body can take many times its size, so few large ones are decoded at once.
    decoding_large: SharedLimit,
    /// A flood of small ones leaves half of the threads to other tenants.
    decoding_small: SharedLimit,
    open: SharedLimit,
}

/// The config's limits on the memory that requests take.
#[derive(Clone, Copy, PartialEq)]
pub struct BodyLimits {
    pub max_body_bytes: usize,
    /// Of one tenant's large open requests. `None` if there are no tenants.
    pub max_tenant_bytes: Option<usize>,
}

impl Bodies {
    pub(crate) fn new(limits: BodyLimits) -> Self {
        let room = |bytes: usize| {
            SharedLimit::new(units(bytes), units(bytes).saturating_mul(TENANTS_AT_THEIR_LIMIT))
        };
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Self {
            limits,
            small: SharedLimit::new(units(USUAL_MAX_BYTES), usize::MAX),
            large: room(limits.max_body_bytes.max(USUAL_MAX_BYTES).saturating_mul(BODIES_OF_A_TENANT)),
            decoding_large: SharedLimit::new(1, 2),
            decoding_small: SharedLimit::new(cores.div_ceil(2), usize::MAX),
            open: room(limits.max_tenant_bytes.unwrap_or(usize::MAX)),
        }
    }

    pub(crate) async fn read(
        &self,
        session: &mut ServerSession,
        tenant: &Arc<str>,
    ) -> Result<(Vec<u8>, SharedPermit), Error> {
        let max_bytes = self.limits.max_body_bytes;
        let deadline = Instant::now() + BODY_TIMEOUT;
        let too_large = || {
            Error::new(
                ErrorKind::TooLarge,
                format!("the request's body is over the limit of {max_bytes} bytes"),
            )
        };
        let broken =
            |_| Error::new(ErrorKind::Invalid, "the request's body broke off, or its framing is wrong");
        let late = |_| {
            Error::new(
                ErrorKind::Invalid,
                format!("the request's body took over {} s", BODY_TIMEOUT.as_secs()),
            )
        };
        let announced =
            session.get_header(CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse::<usize>().ok());
        let mut room = announced.unwrap_or(SMALL_BYTES.min(max_bytes));
        if room > max_bytes {
            return Err(too_large());
        }
        let mut permit = self.reserve(tenant, room, deadline).await?;
        if session.get_header_bytes(EXPECT).eq_ignore_ascii_case(b"100-continue") {
            // Pingora would take this for an early answer, and close the connection afterwards.
            session.set_close_on_response_before_downstream_finish(false);
            session.write_continue_response().await.map_err(broken)?;
        }
        let mut body = Vec::with_capacity(announced.unwrap_or(0));
        while let Some(part) =
            timeout_at(deadline, session.read_request_body()).await.map_err(late)?.map_err(broken)?
        {
            if body.len() + part.len() > max_bytes {
                return Err(too_large());
            }
            if body.len() + part.len() > room {
                room = max_bytes;
                permit = self.reserve(tenant, room, deadline).await?;
            }
            body.extend_from_slice(&part);
        }
        permit.shrink_to(units(body.len()));
        Ok((body, permit))
    }

    async fn reserve(
        &self,
        tenant: &Arc<str>,
        bytes: usize,
        deadline: Instant,
    ) -> Result<SharedPermit, Error> {
        let room = if bytes > SMALL_BYTES { &self.large } else { &self.small };
        let permit = timeout_at(deadline, room.acquire(tenant, units(bytes))).await;
        permit.map_err(|_| try_again("too many request bodies are being read at once"))
    }

    /// Runs `decode` on a body of this size, in its tenant's turn. A large one holds up no stream.
    pub(crate) async fn decode<T>(&self, tenant: &Arc<str>, bytes: usize, decode: impl FnOnce() -> T) -> T {
        if bytes <= TINY_BYTES {
            return decode();
        }
        if bytes <= SMALL_BYTES {
            let _turn = self.decoding_small.acquire(tenant, 1).await;
            // Whatever else is ready on this thread goes first.
            yield_now().await;
            return decode();
        }
        let _turn = self.decoding_large.acquire(tenant, 1).await;
        block_in_place(decode)
    }

    /// Takes the room that a decoded request needs until its reply ends.
    pub(crate) fn hold(&self, request: &Request) -> Result<SharedPermit, Error> {
        let bytes = request.memory_bytes()?;
        if bytes <= SMALL_REQUEST_BYTES {
            return Ok(SharedPermit::default());
        }
        let permit = self.open.try_acquire(&request.caller.tenant, units(bytes));
        permit.ok_or_else(|| try_again("large open requests hold too much memory (`max_tenant_bytes`)"))
    }
}

fn try_again(problem: &str) -> Error {
    Error::new(ErrorKind::RateLimited, format!("{problem}; try again in 1 s"))
        .retry_after(Duration::from_secs(1))
}

fn units(bytes: usize) -> usize {
    bytes.div_ceil(UNIT_BYTES)
}
