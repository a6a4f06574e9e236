//! How the admin API reads queries and bodies, and writes rows and lists.

use clap::ValueEnum;
use http::StatusCode;
use roundhouse_api::{Error, ErrorKind};
use roundhouse_policies::Table;
use roundhouse_protocols::{Body, Response, parse_json};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};
use tokio::task::block_in_place;

use crate::report::{ReportFormat, object};

const MAX_BODY_BYTES: usize = 256 << 10;

pub(super) fn query<T: DeserializeOwned>(query: &str) -> Result<T, Error> {
    serde_urlencoded::from_str(query).map_err(|error| malformed("the query", &error))
}

pub(super) fn fields(body: &[u8]) -> Result<Map<String, Value>, Error> {
    if body.len() > MAX_BODY_BYTES {
        let message = format!("the request's body is over the limit of {MAX_BODY_BYTES} bytes");
        return Err(Error::new(ErrorKind::TooLarge, message));
    }
    parse_json(body).map_err(|error| malformed("the request's body", &error))
}

fn malformed(what: &str, error: &dyn std::error::Error) -> Error {
    Error::new(ErrorKind::Invalid, format!("{what} is wrong: {:.300}", error.to_string()))
}

pub(super) fn absent(kind: &str, name: &str) -> Error {
    Error::new(ErrorKind::NotFound, format!("there is no {kind} `{name:.200}`"))
}

pub(super) fn format(word: &Option<String>) -> Result<ReportFormat, Error> {
    ReportFormat::from_str(word.as_deref().unwrap_or("json"), true)
        .map_err(|_| Error::invalid("format", "must be json, csv or table"))
}

pub(super) fn created(response: Response) -> Response {
    Response { status: StatusCode::CREATED, ..response }
}

pub(super) fn row(table: &Table) -> Response {
    let object = table.rows.first().map(|row| object(table, row)).unwrap_or_default();
    Response::new("application/json", Body::Whole(object.into()))
}

pub(super) fn rows(format: ReportFormat, table: &Table) -> Response {
    let content_type = match format {
        ReportFormat::Json => "application/json",
        ReportFormat::Csv => "text/csv; charset=utf-8",
        ReportFormat::Table => "text/plain; charset=utf-8",
    };
    Response::new(content_type, Body::Whole(block_in_place(|| format.render(table)).into()))
}

pub(super) fn list(items: impl Iterator<Item = Value>) -> Response {
    let mut list = json!({"object": "list"});
    list["data"] = items.collect();
    Response::json(&list)
}
