//! Calls to the OIDC provider and to the alerts' webhook. No error from here holds a URL, which may be a secret.

use std::time::Duration;

use anyhow::{Result, ensure};
use reqwest::{Client, Method, RequestBuilder, redirect};
use url::Url;

use crate::store::is_loopback;

const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_BODY_BYTES: usize = 1 << 20;

/// It follows no redirect, and uses a proxy only for other machines.
pub(crate) fn request(method: Method, url: &str) -> Result<RequestBuilder> {
    let url = Url::parse(url)?;
    let client = Client::builder().timeout(TIMEOUT).redirect(redirect::Policy::none());
    let client = if is_loopback(&url) { client.no_proxy() } else { client };
    Ok(client.build()?.request(method, url))
}

/// Returns the body of a successful answer.
pub(crate) async fn send(request: RequestBuilder) -> Result<Vec<u8>> {
    let mut response = request.send().await.map_err(reqwest::Error::without_url)?;
    let mut body = Vec::new();
    while let Some(part) = response.chunk().await.map_err(reqwest::Error::without_url)? {
        body.extend_from_slice(&part);
        ensure!(body.len() <= MAX_BODY_BYTES, "its answer is over {MAX_BODY_BYTES} bytes");
    }
    let status = response.status();
    if !status.is_success() {
        // OAuth's errors name their cause.
        let answer: serde_json::Value = serde_json::from_slice(&body).unwrap_or_default();
        let cause =
            answer["error"].as_str().map(|code| format!(" ({:.60})", code.escape_debug().to_string()));
        anyhow::bail!("it answered {status}{}", cause.unwrap_or_default());
    }
    Ok(body)
}
