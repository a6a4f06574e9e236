//! OpenID Connect's authorization code flow, with PKCE.
//!
//! The browser keeps one random ticket in a cookie. It is the code verifier, and the state and the nonce are made
//! from it. So nothing is stored before somebody has signed in, and any replica can finish what another began.

use std::time::Duration;

use anyhow::{Context, ensure};
use aws_lc_rs::digest::SHA256;
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use reqwest::Method;
use reqwest::header::CONTENT_TYPE;
use roundhouse_api::{Error, ErrorKind};
use serde_json::Value;
use url::{Url, form_urlencoded};

use super::roles::claim;
use super::{Identity, Person, refused};
use crate::store::random_hex;
use crate::{OidcSettings, SignInSettings, http_client};

fn derived(ticket: &str, purpose: &str) -> String {
    blake3::hash(format!("{purpose} {ticket}").as_bytes()).to_hex()[..32].into()
}

fn endpoint<'a>(description: &'a Value, name: &str) -> anyhow::Result<&'a str> {
    let url = description[name].as_str().with_context(|| format!("its description has no `{name}`"))?;
    ensure!(OidcSettings::is_safe_source(url), "its `{name}` is not an https:// URL");
    Ok(url)
}

fn provider_failed(error: anyhow::Error) -> Error {
    tracing::warn!("a sign-in failed at the OIDC provider: {error:#}");
    Error::new(
        ErrorKind::Unavailable,
        "the OIDC provider did not complete the sign-in; the gateway's log says why",
    )
}

impl Identity {
    fn sign_in_settings(&self) -> Result<(OidcSettings, SignInSettings), Error> {
        let oidc = self.rules.current().config.oidc.clone();
        let settings = oidc.and_then(|oidc| Some((oidc.clone(), oidc.sign_in?)));
        settings.ok_or_else(|| {
            Error::new(ErrorKind::NotFound, "there is no sign-in, since `oidc` has no `client_id`")
        })
    }

    /// Where the provider sends the browser back to, if the config says.
    pub fn redirect_url(&self) -> Option<String> {
        self.sign_in_settings().ok()?.1.redirect_url
    }

    /// Returns the provider's page to send the browser to, and the ticket for it to keep.
    pub async fn begin_sign_in(&self, redirect_url: &str) -> Result<(String, String), Error> {
        let (settings, sign_in) = self.sign_in_settings()?;
        let published = self.oidc.published(&settings, &None).await?;
        let begin = || {
            let ticket = random_hex(32)?;
            let challenge = URL_SAFE_NO_PAD.encode(aws_lc_rs::digest::digest(&SHA256, ticket.as_bytes()));
            let mut url = Url::parse(endpoint(&published.description, "authorization_endpoint")?)?;
            url.query_pairs_mut().extend_pairs([
                ("response_type", "code"),
                ("client_id", &sign_in.client_id),
                ("redirect_uri", redirect_url),
                ("scope", &sign_in.scopes.join(" ")),
                ("state", &derived(&ticket, "state")),
                ("nonce", &derived(&ticket, "nonce")),
                ("code_challenge", &challenge),
                ("code_challenge_method", "S256"),
            ]);
            Ok((url.into(), ticket))
        };
        begin().map_err(provider_failed)
    }

    /// Returns who has signed in, and for how long that holds.
    pub async fn finish_sign_in(
        &self,
        ticket: &str,
        state: &str,
        code: &str,
        redirect_url: &str,
    ) -> Result<(Person, Duration), Error> {
        let (settings, sign_in) = self.sign_in_settings()?;
        if state != derived(ticket, "state") {
            return Err(refused(
                "this sign-in was not begun in this browser, or a later one has replaced it",
            ));
        }
        let published = self.oidc.published(&settings, &None).await?;
        let grant = [
            ("grant_type", "authorization_code"),
            ("code", code),
            ("redirect_uri", redirect_url),
            ("code_verifier", ticket),
        ];
        let tokens = redeem(&published.description, &sign_in, &grant).await.map_err(provider_failed)?;
        let id_token = tokens["id_token"].as_str().unwrap_or_default();
        let mut claims = self.oidc.claims(id_token, &sign_in.client_id, &settings).await?;
        let is_for_another_client = claims["azp"].as_str().is_some_and(|client| client != sign_in.client_id);
        if claims["nonce"] != derived(ticket, "nonce") || is_for_another_client {
            return Err(refused("the provider's token is not for this sign-in"));
        }
        // Some providers leave all but the subject to their userinfo endpoint.
        if claim(&claims, &settings.tenant_claim).is_null()
            && !published.description["userinfo_endpoint"].is_null()
        {
            let more = user_info(&published.description, &tokens).await.map_err(provider_failed)?;
            if more["sub"] == claims["sub"] {
                for (name, value) in more.as_object().into_iter().flatten() {
                    claims[name] = value.clone();
                }
            }
        }
        let person = Person::of(&claims, &settings)?;
        if person.subject.is_empty() {
            return Err(refused("the provider's token has no `sub`"));
        }
        Ok((person, sign_in.session_life))
    }
}

async fn redeem(
    description: &Value,
    sign_in: &SignInSettings,
    grant: &[(&str, &str)],
) -> anyhow::Result<Value> {
    let mut request = http_client::request(Method::POST, endpoint(description, "token_endpoint")?)?;
    let mut fields = grant.to_vec();
    let methods = description["token_endpoint_auth_methods_supported"].as_array();
    let takes_basic =
        methods.is_none_or(|methods| methods.iter().any(|method| method == "client_secret_basic"));
    match &sign_in.client_secret {
        Some(secret) if takes_basic => {
            let encoded = |text: &str| String::from_iter(form_urlencoded::byte_serialize(text.as_bytes()));
            request = request.basic_auth(encoded(&sign_in.client_id), Some(encoded(secret)));
        }
        Some(secret) => fields.extend([("client_id", &*sign_in.client_id), ("client_secret", secret)]),
        None => fields.push(("client_id", &sign_in.client_id)),
    }
    let body = form_urlencoded::Serializer::new(String::new()).extend_pairs(fields).finish();
    let request = request.header(CONTENT_TYPE, "application/x-www-form-urlencoded").body(body);
    Ok(serde_json::from_slice(&http_client::send(request).await.context("its token endpoint")?)?)
}

async fn user_info(description: &Value, tokens: &Value) -> anyhow::Result<Value> {
    let request = http_client::request(Method::GET, endpoint(description, "userinfo_endpoint")?)?;
    let request = request.bearer_auth(tokens["access_token"].as_str().unwrap_or_default());
    Ok(serde_json::from_slice(&http_client::send(request).await.context("its userinfo endpoint")?)?)
}
