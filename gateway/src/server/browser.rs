//! What web pages may do. A server without keys must not be usable by whatever site its user has open.

use std::net::IpAddr;

use http::header::{ACCESS_CONTROL_REQUEST_HEADERS, HOST, ORIGIN};
use http::{HeaderMap, HeaderValue, Uri};
use roundhouse_api::{Error, ErrorKind};

use super::Response;

/// Refuses a name that was rebound to loopback (its `Host`), and a page from elsewhere (its `Origin`).
pub(super) fn require_local(headers: &HeaderMap) -> Result<(), Error> {
    match [HOST, ORIGIN].into_iter().find(|name| !headers.get_all(name).iter().all(is_loopback)) {
        Some(name) => {
            let message = format!(
                "without keys only local callers are served, and the `{name}` header names another machine"
            );
            Err(Error::new(ErrorKind::Forbidden, message))
        }
        None => Ok(()),
    }
}

/// Refuses a page from elsewhere, for the sake of `what`.
pub(super) fn require_no_foreign_origin(headers: &HeaderMap, what: &str) -> Result<(), Error> {
    if headers.get_all(ORIGIN).iter().all(is_loopback) {
        return Ok(());
    }
    Err(Error::new(
        ErrorKind::Forbidden,
        format!("{what} cannot come from the site that the `origin` header names"),
    ))
}

fn is_loopback(value: &HeaderValue) -> bool {
    let uri = Uri::try_from(value.as_bytes()).ok();
    uri.as_ref().and_then(Uri::host).is_some_and(|host| {
        let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
        host.eq_ignore_ascii_case("localhost") || address.is_ok_and(|address| address.is_loopback())
    })
}

/// The origins that the operator lets call from a browser.
pub(super) struct Cors(pub(super) Vec<String>);

impl Cors {
    pub(super) fn allowed_origin(&self, headers: &HeaderMap) -> Option<String> {
        let origin = headers.get(ORIGIN)?.to_str().ok()?;
        let matches =
            |allowed: &String| allowed == "*" || allowed.trim_end_matches('/').eq_ignore_ascii_case(origin);
        self.0.iter().any(matches).then(|| origin.to_owned())
    }
}

pub(super) fn preflight(headers: &HeaderMap) -> Response {
    let asked = headers.get(ACCESS_CONTROL_REQUEST_HEADERS).and_then(|asked| asked.to_str().ok());
    Response::empty("text/plain")
        .with("access-control-allow-methods", "GET, POST")
        .with("access-control-allow-headers", asked.unwrap_or("authorization"))
        .with("access-control-max-age", "600")
}

pub(super) fn share(response: Response, origin: &str) -> Response {
    response
        .with("access-control-allow-origin", origin)
        .with("access-control-expose-headers", "*")
        .with("vary", "origin")
}
