//! What web pages may do. A server without keys must not be usable by whatever site its user has open.

use std::net::IpAddr;

use http::header::{ACCESS_CONTROL_REQUEST_HEADERS, HOST, ORIGIN};
use http::request::Parts;
use http::{HeaderMap, HeaderValue, Uri};
use roundhouse_api::{Error, ErrorKind};
use roundhouse_protocols::Response;

/// Refuses a name that was rebound to loopback (its `Host`), and a page from elsewhere (its `Origin`).
pub(crate) fn require_local(request: &Parts) -> Result<(), Error> {
    let foreign =
        [HOST, ORIGIN].into_iter().find(|name| !request.headers.get_all(name).iter().all(is_loopback));
    // HTTP/2 has the host in the URI.
    match foreign.or(request.uri.host().filter(|host| !is_own_machine(host)).map(|_| HOST)) {
        Some(name) => {
            let message = format!(
                "without keys only local callers are served, and the `{name}` header names another machine"
            );
            Err(Error::new(ErrorKind::Forbidden, message))
        }
        None => Ok(()),
    }
}

/// Passes the dashboard, under whichever name this server was reached, and refuses any other site's page.
pub(crate) fn require_own_origin(request: &Parts) -> Result<(), Error> {
    let text = |name| request.headers.get(name)?.to_str().ok();
    let host = request.uri.authority().map(|authority| authority.as_str()).or(text(HOST));
    match text(ORIGIN).and_then(|origin| origin.split_once("://")).zip(host) {
        Some(((_, site), host)) if site.eq_ignore_ascii_case(host) => Ok(()),
        _ => require_no_foreign_origin(&request.headers, "a call to the admin API"),
    }
}

/// Refuses a page from elsewhere, for the sake of `what`.
pub(crate) fn require_no_foreign_origin(headers: &HeaderMap, what: &str) -> Result<(), Error> {
    if headers.get_all(ORIGIN).iter().all(is_loopback) {
        return Ok(());
    }
    Err(Error::new(
        ErrorKind::Forbidden,
        format!("{what} cannot come from the site that the `origin` header names"),
    ))
}

fn is_loopback(value: &HeaderValue) -> bool {
    Uri::try_from(value.as_bytes()).is_ok_and(|uri| uri.host().is_some_and(is_own_machine))
}

fn is_own_machine(host: &str) -> bool {
    let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
    host.eq_ignore_ascii_case("localhost") || address.is_ok_and(|address| address.is_loopback())
}

/// The origins that the operator lets call from a browser.
pub struct Cors(pub Vec<String>);

impl Cors {
    pub(crate) fn allowed_origin(&self, headers: &HeaderMap) -> Option<String> {
        let origin = headers.get(ORIGIN)?.to_str().ok()?;
        let matches =
            |allowed: &String| allowed == "*" || allowed.trim_end_matches('/').eq_ignore_ascii_case(origin);
        self.0.iter().any(matches).then(|| origin.to_owned())
    }
}

pub(crate) fn preflight(headers: &HeaderMap) -> Response {
    let asked = headers.get(ACCESS_CONTROL_REQUEST_HEADERS).and_then(|asked| asked.to_str().ok());
    Response::empty("text/plain")
        .with("access-control-allow-methods", "GET, POST")
        .with("access-control-allow-headers", asked.unwrap_or("authorization"))
        .with("access-control-max-age", "600")
}

pub(crate) fn share(response: Response, origin: &str) -> Response {
    response
        .with("access-control-allow-origin", origin)
        .with("access-control-expose-headers", "*")
        .with("vary", "origin")
}
