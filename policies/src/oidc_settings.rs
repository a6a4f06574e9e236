//! Names the OpenID Connect provider to trust. It is part of the rules, so a reload can change it.

use std::str::FromStr;
use std::time::Duration;

use url::Url;

use crate::store::is_loopback;

/// The provider whose tokens are taken as keys, and the claim of a token that names its tenant.
#[derive(Clone, PartialEq)]
pub struct OidcSettings {
    pub issuer: String,
    /// What a token must be for, to be taken as a key. With `None`, no token is.
    pub audience: Option<String>,
    pub tenant_claim: String,
    pub member_role: RolePattern,
    pub sign_in: Option<SignInSettings>,
    /// `None` asks the issuer.
    pub jwks_url: Option<String>,
}

/// How people sign in to the dashboard, and which values of the claim give them more than a member's rights.
#[derive(Clone, PartialEq)]
pub struct SignInSettings {
    pub client_id: String,
    pub client_secret: Option<String>,
    pub scopes: Vec<String>,
    /// `None` takes the address by which the browser has come.
    pub redirect_url: Option<String>,
    pub operator_role: Option<String>,
    pub admin_role: RolePattern,
    pub session_life: Duration,
}

/// A value of the claim, with `{tenant}` where a tenant's name stands.
#[derive(Clone, Default, PartialEq)]
pub struct RolePattern {
    prefix: String,
    suffix: String,
}

impl FromStr for RolePattern {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match Vec::from_iter(text.split("{tenant}"))[..] {
            [prefix, suffix] => Ok(Self { prefix: prefix.into(), suffix: suffix.into() }),
            _ => Err("the role must have `{tenant}` in it once, such as \"llm-{tenant}\""),
        }
    }
}

impl RolePattern {
    /// `{tenant}:admin`.
    pub fn default_for_admins() -> Self {
        Self { prefix: String::new(), suffix: ":admin".into() }
    }

    pub(crate) fn tenant_in<'a>(&self, value: &'a str) -> Option<&'a str> {
        value.strip_prefix(&self.prefix)?.strip_suffix(&self.suffix)
    }
}

impl OidcSettings {
    /// Whoever can change the keys on their way can make tokens.
    pub fn is_safe_source(url: &str) -> bool {
        Url::parse(url)
            .is_ok_and(|url| url.scheme() == "https" || (url.scheme() == "http" && is_loopback(&url)))
    }
}
