//! `[oidc]`: the provider whose tokens are taken as keys, and through which people sign in.

use std::time::Duration;

use roundhouse_policies::{OidcSettings, RolePattern, SignInSettings};
use schemars::JsonSchema;
use serde::Deserialize;
use toml::Spanned;

use super::clients::Within;
use super::{ConfigError, Text, parsed};

const DEFAULT_SESSION_HOURS: usize = 8;

/// An OpenID Connect provider
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct OidcEntry {
    /// Its URL
    #[schemars(with = "String")]
    issuer: Spanned<Text>,
    /// What tokens must be for, to be taken as keys
    audience: Option<Text>,
    /// The claim that names tenants and roles
    tenant_claim: Option<String>,
    /// Where its keys are
    #[schemars(with = "Option<String>")]
    jwks_url: Option<Spanned<Text>>,
    /// The dashboard's client there; it switches sign-in on
    client_id: Option<Text>,
    /// Unless the client is a public one
    client_secret: Option<Text>,
    /// To ask for, beside openid
    scopes: Option<Vec<String>>,
    /// The gateway's /ui/callback, as browsers reach it
    #[schemars(with = "Option<String>")]
    redirect_url: Option<Spanned<Text>>,
    /// The claim's value for operators
    operator_role: Option<String>,
    /// The claim's value for a tenant's admins, with {tenant} for its name
    #[serde(default, deserialize_with = "parsed")]
    #[schemars(with = "Option<String>")]
    admin_role: Option<RolePattern>,
    /// The claim's value for a tenant's members, with {tenant} for its name
    #[serde(default, deserialize_with = "parsed")]
    #[schemars(with = "Option<String>")]
    member_role: Option<RolePattern>,
    /// How long a sign-in lasts
    session_hours: Option<Within<1, 720>>,
}

impl OidcEntry {
    pub(super) fn has_sign_in(&self) -> bool {
        self.client_id.is_some()
    }

    pub(super) fn settings(&self) -> OidcSettings {
        let text = |text: &Spanned<Text>| text.get_ref().0.clone();
        let mut scopes = self.scopes.clone().unwrap_or(vec!["email".into(), "profile".into()]);
        scopes.retain(|scope| scope != "openid");
        scopes.insert(0, "openid".into());
        let hours = self.session_hours.map_or(DEFAULT_SESSION_HOURS, |hours| hours.0);
        let sign_in = self.client_id.as_ref().map(|client_id| SignInSettings {
            client_id: client_id.0.clone(),
            client_secret: self.client_secret.clone().map(|secret| secret.0),
            scopes,
            redirect_url: self.redirect_url.as_ref().map(text),
            operator_role: self.operator_role.clone(),
            admin_role: self.admin_role.clone().unwrap_or_else(RolePattern::default_for_admins),
            session_life: Duration::from_secs(hours as u64 * 3600),
        });
        OidcSettings {
            issuer: text(&self.issuer),
            audience: self.audience.clone().map(|audience| audience.0),
            tenant_claim: self.tenant_claim.clone().unwrap_or("tenant".into()),
            member_role: self.member_role.clone().unwrap_or_default(),
            sign_in,
            jwks_url: self.jwks_url.as_ref().map(text),
        }
    }
}

pub(super) fn validate(place: &Spanned<OidcEntry>) -> Result<(), ConfigError> {
    let entry = place.get_ref();
    let fault = |problem: &str| Err(ConfigError::at(place, problem));
    if entry.audience.is_none() && !entry.has_sign_in() {
        return fault("missing field `audience`, for tokens as keys, or `client_id`, for sign-in");
    }
    let for_sign_in = [
        ("client_secret", entry.client_secret.is_some()),
        ("scopes", entry.scopes.is_some()),
        ("redirect_url", entry.redirect_url.is_some()),
        ("operator_role", entry.operator_role.is_some()),
        ("admin_role", entry.admin_role.is_some()),
        ("session_hours", entry.session_hours.is_some()),
    ];
    if let Some((key, _)) = for_sign_in.into_iter().find(|(_, is_set)| *is_set && !entry.has_sign_in()) {
        return fault(&format!("`{key}` is for sign-in, which needs `client_id`"));
    }
    let settings = entry.settings();
    if settings.sign_in.is_some_and(|sign_in| sign_in.admin_role == settings.member_role) {
        return fault("`admin_role` and `member_role` must differ");
    }
    let is_issuer_asked = entry.jwks_url.is_none() || entry.has_sign_in();
    let mut sources = entry.jwks_url.iter().chain(is_issuer_asked.then_some(&entry.issuer));
    if let Some(source) = sources.find(|source| !OidcSettings::is_safe_source(&source.get_ref().0)) {
        return Err(ConfigError::at(
            source,
            "the issuer's keys must come from an https:// URL, or from this machine",
        ));
    }
    let is_callback = |url: &str| reqwest::Url::parse(url).is_ok_and(|url| url.path() == "/ui/callback");
    match &entry.redirect_url {
        Some(url) if !is_callback(&url.get_ref().0) => Err(ConfigError::at(
            url,
            "`redirect_url` must be a URL such as https://llm.example.com/ui/callback",
        )),
        _ => Ok(()),
    }
}
