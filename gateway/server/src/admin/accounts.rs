//! Keys and usage. A tenant reaches its own usage through it too.

use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use clap::ValueEnum;
use http::StatusCode;
use jiff::Timestamp;
use roundhouse_api::{Error, ErrorKind, Rates};
use roundhouse_policies::{NewKey, Table};
use roundhouse_protocols::{Body, Response, parse_json};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::json;
use tokio::task::block_in_place;
use tokio::time::timeout;

use crate::PolicyState;
use crate::report::{ReportFormat, UsageQuery, object};

/// How long a report waits for this replica's latest usage to be written.
const FLUSH_WAIT: Duration = Duration::from_secs(1);

/// A route for keys or usage. Each `String` is a query string, except the key's id in `RevokeKey`.
pub(crate) enum AccountsRoute {
    CreateKey,
    Expiry(String),
    ListKeys(String),
    RevokeKey(String),
    Usage(String),
    Requests(String),
    OwnUsage(Arc<str>, String),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct CreateKeyBody {
    tenant: String,
    name: Option<String>,
    expires: Option<String>,
    requests_per_minute: Option<NonZeroU32>,
    tokens_per_minute: Option<NonZeroU32>,
    max_concurrent: Option<NonZeroU32>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct KeyQuery {
    tenant: Option<String>,
    format: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ExpiryQuery {
    expires: String,
}

impl AccountsRoute {
    pub(super) async fn respond(self, policy_state: &PolicyState, body: &[u8]) -> Result<Response, Error> {
        let store = &policy_state.store;
        Ok(match &self {
            Self::CreateKey => {
                let made = store.create_key(new_key(policy_state, body)?).await?;
                Response { status: StatusCode::CREATED, ..one(&made) }
            }
            Self::RevokeKey(id) => one(&policy_state.identity.revoke(id).await?),
            Self::Expiry(query) => {
                let ExpiryQuery { expires } = parse(query)?;
                let time = Timestamp::from_millisecond(NewKey::expiry(&expires)?).unwrap_or(Timestamp::MAX);
                Response::json(&json!({"expires": format!("{time:.3}")}))
            }
            Self::ListKeys(query) => {
                let KeyQuery { tenant, format: wanted } = parse(query)?;
                list(format(&wanted)?, &store.keys(tenant.as_deref()).await?)
            }
            Self::Usage(query) | Self::Requests(query) | Self::OwnUsage(_, query) => {
                let mut query: UsageQuery = parse(query)?;
                let format = format(&query.format)?;
                match &self {
                    Self::OwnUsage(own, _) if **query.tenant.get_or_insert(own.to_string()) != **own => {
                        return Err(Error::new(ErrorKind::Forbidden, "a tenant sees only its own usage")
                            .about("tenant"));
                    }
                    Self::OwnUsage(..) => {}
                    _ => drop(timeout(FLUSH_WAIT, policy_state.ledger.flush()).await),
                }
                match self {
                    Self::Requests(_) => list(format, &query.requests(store).await?),
                    _ => list(format, &query.totals(store).await?),
                }
            }
        })
    }
}

fn new_key(policy_state: &PolicyState, body: &[u8]) -> Result<NewKey, Error> {
    let order = parse_json(body);
    let CreateKeyBody { tenant, name, expires, requests_per_minute, tokens_per_minute, max_concurrent } =
        order.map_err(|error| malformed("the request's body", &error))?;
    if !policy_state.rules.has_tenant(&tenant) {
        return Err(Error::invalid("tenant", "must name a tenant of the config"));
    }
    let rates = Rates { requests_per_minute, tokens_per_minute, max_concurrent };
    Ok(NewKey { tenant, name: name.unwrap_or_default(), expires, rates })
}

pub(super) fn parse<T: DeserializeOwned>(query: &str) -> Result<T, Error> {
    serde_urlencoded::from_str(query).map_err(|error| malformed("the query", &error))
}

fn malformed(what: &str, error: &dyn std::error::Error) -> Error {
    Error::new(ErrorKind::Invalid, format!("{what} is wrong: {:.300}", error.to_string()))
}

fn format(word: &Option<String>) -> Result<ReportFormat, Error> {
    ReportFormat::from_str(word.as_deref().unwrap_or("json"), true)
        .map_err(|_| Error::invalid("format", "must be json, csv or table"))
}

fn one(table: &Table) -> Response {
    let object = table.rows.first().map(|row| object(table, row)).unwrap_or_default();
    Response::new("application/json", Body::Whole(object.into()))
}

fn list(format: ReportFormat, table: &Table) -> Response {
    let content_type = match format {
        ReportFormat::Json => "application/json",
        ReportFormat::Csv => "text/csv; charset=utf-8",
        ReportFormat::Table => "text/plain; charset=utf-8",
    };
    Response::new(content_type, Body::Whole(block_in_place(|| format.render(table)).into()))
}
