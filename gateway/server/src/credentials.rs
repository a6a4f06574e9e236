//! What the identity stage reads from a request's head, so that it can refuse before the body is read.

use http::request::Parts;
use roundhouse_api::{Error, ErrorKind};
use roundhouse_protocols::canonical_path;

use crate::browser;

/// What a request's head shows of who sent it.
pub(crate) struct Credentials<'a> {
    pub(crate) key: Option<&'a str>,
    pub(crate) head: &'a Parts,
    /// It comes from a web page that `cors_origins` lists.
    pub(crate) is_allowed_origin: bool,
}

impl Credentials<'_> {
    /// Refuses what a caller without a key may not do in the name of the anonymous tenant.
    pub(crate) fn check_anonymous_use(&self) -> Result<(), Error> {
        // That tenant would otherwise be open to every site that a user visits.
        if !self.is_allowed_origin {
            browser::require_no_foreign_origin(&self.head.headers, "a request without a key")?;
        }
        if canonical_path(self.head.uri.path()) == "/v1/usage" {
            return Err(Error::new(
                ErrorKind::Unauthorized,
                "no key was sent, and usage is shown only for one",
            ));
        }
        Ok(())
    }
}
