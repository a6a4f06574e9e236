//! Finds out which engine is at a URL, so that `roundhouse serve URL` needs no `--driver`.

use std::sync::Arc;

use roundhouse_api::{Error, ErrorKind};
use serde_json::Value;

use crate::dialect::client::Client;
use crate::dialect::probe::{ModelCard, no_model};
use crate::dialect::refusal::{bad_backend, refusal};
use crate::dialect::{Dialect, Fingerprint};
use crate::engines::{DIALECTS, ROUNDHOUSE};
use crate::transport::Upstream;

/// Returns the dialect of the engine at `upstream`, unless that is `known` already, and the engine's models.
/// An error of the kind `BadBackend` will not pass by waiting.
pub async fn recognise(
    upstream: Arc<Upstream>,
    known: Option<&'static Dialect>,
) -> Result<(&'static Dialect, Vec<ModelCard>), Error> {
    let dialect = match known {
        Some(dialect) => dialect,
        None => find_dialect(&upstream).await?,
    };
    let cards = (dialect.list)(&Client::new(upstream, dialect, None)).await?;
    if cards.is_empty() { Err(no_model()) } else { Ok((dialect, cards)) }
}

async fn find_dialect(upstream: &Arc<Upstream>) -> Result<&'static Dialect, Error> {
    for dialect in [&ROUNDHOUSE].into_iter().chain(DIALECTS) {
        if has_fingerprint(&Client::new(upstream.clone(), dialect, None)).await? {
            return Ok(dialect);
        }
    }
    Err(bad_backend("it is no engine that Roundhouse knows, and has no /v1/models"))
}

/// Whether the engine answers as the client's dialect would.
async fn has_fingerprint(client: &Client) -> Result<bool, Error> {
    let Fingerprint { path, pointer, expected } = client.dialect.fingerprint;
    // A connection that a proxy takes and drops is an engine that is not up yet.
    let not_up = |error| Error { kind: ErrorKind::Unavailable, ..error };
    let (status, body) = client.exchange(path, None).await.map_err(not_up)?;
    match status.as_u16() {
        200..=299 => {}
        502..=504 => return Err(Error::new(ErrorKind::Unavailable, format!("the engine answers {status}"))),
        401 | 403 if client.dialect.is_hosted() && expected.is_none() => {
            return Err(refusal(client, Some(401), &body));
        }
        _ => return Ok(false),
    }
    let body: Value = serde_json::from_slice(&body).unwrap_or_default();
    Ok(body.pointer(pointer).is_some_and(|found| expected.is_none_or(|expected| found == expected)))
}
