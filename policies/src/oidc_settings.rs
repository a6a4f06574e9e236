//! Names the OpenID Connect provider to trust. It is part of the rules, so a reload can change it.

use url::Url;

use crate::store::is_loopback;

/// The provider whose tokens are taken as keys, and the claim of a token that names its tenant.
#[derive(Clone, PartialEq)]
pub struct OidcSettings {
    pub issuer: String,
    pub audience: String,
    pub tenant_claim: String,
    /// `None` asks the issuer.
    pub jwks_url: Option<String>,
}

impl OidcSettings {
    /// Whoever can change the keys on their way can make tokens.
    pub fn is_safe_source(url: &str) -> bool {
        Url::parse(url)
            .is_ok_and(|url| url.scheme() == "https" || (url.scheme() == "http" && is_loopback(&url)))
    }
}
