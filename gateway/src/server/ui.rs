//! The dashboard's files. They hold no data: the page asks the admin API for that.

use super::{Body, Response};

const FILES: [(&str, &str, &str); 1] = [("/ui", "text/html; charset=utf-8", "")];
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

pub(super) fn file(path: &str) -> Option<Response> {
    let (_, kind, text) = FILES.into_iter().find(|(known, ..)| *known == path)?;
    let response = Response::new(kind, Body::Whole(text.into())).with("content-security-policy", POLICY);
    Some(response.with("x-content-type-options", "nosniff").with("cache-control", "no-cache"))
}
