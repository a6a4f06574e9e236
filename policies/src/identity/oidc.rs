//! Tokens from an OpenID Connect provider, checked against the keys that it publishes.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use jsonwebtoken::errors::ErrorKind as Flaw;
use jsonwebtoken::jwk::{AlgorithmParameters, Jwk, PublicKeyUse};
use jsonwebtoken::{DecodingKey, Validation};
use reqwest::Method;
use roundhouse_api::{Error, ErrorKind};
use serde_json::Value;

use super::refused;
use crate::{OidcSettings, http_client, locked};

/// The keys are fetched again when they are this old, or when a token names another; but not more
/// often than the gap. If that fails, they serve for the longest life.
const FRESH: Duration = Duration::from_secs(300);
const FETCH_GAP: Duration = Duration::from_secs(3);
const LONGEST_LIFE: Duration = Duration::from_secs(86_400);
const MAX_TOKEN_BYTES: usize = 32 << 10;

/// Verifies tokens, and caches their provider's signing keys.
#[derive(Default)]
pub(super) struct Oidc {
    published: Mutex<Option<Arc<Published>>>,
    /// When the last fetch ended. It is locked during one.
    fetched: tokio::sync::Mutex<Option<Instant>>,
}

/// A provider's signing keys, as they were last fetched.
pub(super) struct Published {
    settings: OidcSettings,
    /// Its discovery document, unless nothing of that is needed.
    pub(super) description: Value,
    keys: Vec<(Option<String>, DecodingKey)>,
    at: Instant,
}

impl Published {
    fn keys_for<'a>(&'a self, id: &'a Option<String>) -> impl Iterator<Item = &'a DecodingKey> {
        self.keys.iter().filter(move |(known, _)| id.is_none() || known == id).map(|(_, key)| key)
    }
}

impl Oidc {
    /// Returns the claims of a token that the provider has signed for `audience`.
    pub(super) async fn claims(
        &self,
        token: &str,
        audience: &str,
        settings: &OidcSettings,
    ) -> Result<Value, Error> {
        let flawed = |flaw: &str| refused(format!("the token was not accepted: {flaw}"));
        let header =
            if token.len() <= MAX_TOKEN_BYTES { jsonwebtoken::decode_header(token).ok() } else { None };
        let header = header.ok_or_else(|| flawed("it is no signed JWT of at most 32 KiB"))?;
        let published = self.published(settings, &header.kid).await?;

        let mut claims = Err(flawed("the issuer has no such key"));
        let issuer = settings.issuer.trim_end_matches('/');
        for key in published.keys_for(&header.kid) {
            // The key decides which algorithms may be used; the token does not.
            let mut validation = Validation::new_for_family(key.family());
            validation.set_issuer(&[issuer, &format!("{issuer}/")]);
            validation.set_audience(&[audience]);
            validation.set_required_spec_claims(&["exp", "iss", "aud"]);
            validation.validate_nbf = true;
            claims = jsonwebtoken::decode::<Value>(token, key, &validation)
                .map_err(|flaw| flawed(&explain(flaw.kind())));
            if claims.is_ok() {
                break;
            }
        }
        Ok(claims?.claims)
    }

    pub(super) async fn published(
        &self,
        settings: &OidcSettings,
        id: &Option<String>,
    ) -> Result<Arc<Published>, Error> {
        let cached = || {
            let is_usable =
                |known: &Arc<Published>| known.settings == *settings && known.at.elapsed() < LONGEST_LIFE;
            locked(&self.published).clone().filter(is_usable)
        };
        // A caller whose key is known waits for nobody else's fetch.
        let turn = match cached().filter(|known| known.keys_for(id).next().is_some()) {
            Some(known) if known.at.elapsed() < FRESH => return Ok(known),
            Some(_) => self.fetched.try_lock().ok(),
            None => Some(self.fetched.lock().await),
        };
        if let Some(mut fetched) = turn.filter(|fetched| fetched.is_none_or(|at| at.elapsed() >= FETCH_GAP)) {
            match fetch(settings).await {
                Ok(published) => *locked(&self.published) = Some(Arc::new(published)),
                Err(error) => tracing::warn!("cannot fetch the OIDC issuer's keys: {error:#}"),
            }
            *fetched = Some(Instant::now());
        }
        let message = "the OIDC issuer's keys cannot be fetched; the gateway's log says why";
        cached().ok_or_else(|| Error::new(ErrorKind::Unavailable, message).retry_after(FETCH_GAP))
    }
}

fn explain(flaw: &Flaw) -> String {
    match flaw {
        Flaw::ExpiredSignature => "it has expired".into(),
        Flaw::ImmatureSignature => "it is not valid yet".into(),
        Flaw::InvalidIssuer => "it is from another issuer".into(),
        Flaw::InvalidAudience => "it is for another audience".into(),
        Flaw::MissingRequiredClaim(claim) => format!("it has no `{claim}`"),
        _ => "its signature or its form is wrong".into(),
    }
}

async fn fetch(settings: &OidcSettings) -> anyhow::Result<Published> {
    let mut description = Value::Null;
    if settings.jwks_url.is_none() || settings.sign_in.is_some() {
        description =
            get(&format!("{}/.well-known/openid-configuration", settings.issuer.trim_end_matches('/')))
                .await?;
    }
    let url = settings.jwks_url.as_deref().or(description["jwks_uri"].as_str());
    let url = url.context("its description has no `jwks_uri`")?;
    // One key of a kind that is unknown here must not hide the others. A published secret is no secret.
    let usable = |key: &Value| {
        let key: Jwk = serde_json::from_value(key.clone()).ok()?;
        let signs =
            key.common.public_key_use.as_ref().is_none_or(|purpose| *purpose == PublicKeyUse::Signature);
        let is_public = !matches!(key.algorithm, AlgorithmParameters::OctetKey(_));
        if !signs || !is_public {
            return None;
        }
        Some((key.common.key_id.clone(), DecodingKey::from_jwk(&key).ok()?))
    };
    let keys = get(url).await?["keys"]
        .as_array()
        .context("its key set has no `keys`")?
        .iter()
        .filter_map(usable)
        .collect();
    Ok(Published { settings: settings.clone(), description, keys, at: Instant::now() })
}

async fn get(url: &str) -> anyhow::Result<Value> {
    ensure!(OidcSettings::is_safe_source(url), "its keys are not at an https:// URL");
    Ok(serde_json::from_slice(&http_client::send(http_client::request(Method::GET, url)?).await?)?)
}
