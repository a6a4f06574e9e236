//! Single requests: their rows, lists of them, and one's story.

use std::ops::Range;
use std::sync::Arc;

use roundhouse_api::{Delays, Error, ErrorKind, RequestId, Usage};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::sql::{Cell, ColumnType, Conditions, Lane, Row, Statement, column_names};
use super::sums::SUMS;
use super::{Store, Table, Totals, TotalsKey, Viewer, check_limit, unavailable};
use crate::Day;
use crate::tenant::{first_characters, stored_end_user};

/// The columns of `roundhouse_records`, in their order. A list shows the first [`LISTED`].
const COLUMNS: [(&str, ColumnType); 22] = [
    ("time", ColumnType::Time),
    ("request_id", ColumnType::Text),
    ("tenant", ColumnType::Text),
    ("key", ColumnType::Text),
    ("end_user", ColumnType::Text),
    ("model", ColumnType::Text),
    ("backend", ColumnType::Text),
    SUMS[1],
    SUMS[2],
    SUMS[3],
    SUMS[4],
    ("first_token_ms", ColumnType::Count),
    ("duration_ms", ColumnType::Count),
    ("outcome", ColumnType::Text),
    SUMS[6],
    ("status", ColumnType::Count),
    ("error_code", ColumnType::Text),
    ("client_request_id", ColumnType::Text),
    ("queue_ms", ColumnType::Count),
    ("prepare_ms", ColumnType::Count),
    ("replica", ColumnType::Text),
    ("failures", ColumnType::Json),
];
const LISTED: usize = 18;
/// The columns from this one on change while a request runs.
const FIRST_CHANGING: usize = 6;
const OUTCOMES: [&str; 7] =
    ["done", "cancelled", "limited", "refused", "failed", "unfinished", Record::REJECTED];

/// One request. It holds none of its text.
#[derive(Clone, Default)]
pub(crate) struct Record {
    /// When it came, in milliseconds since 1970.
    pub(crate) time: i64,
    pub(crate) id: String,
    pub(crate) client_request_id: Option<String>,
    pub(crate) tenant: Arc<str>,
    pub(crate) key: Arc<str>,
    pub(crate) end_user: Option<Arc<str>>,
    pub(crate) model: Arc<str>,
    pub(crate) backend: Option<Arc<str>>,
    pub(crate) usage: Usage,
    pub(crate) cost: i64,
    pub(crate) backend_cost: i64,
    pub(crate) delays: Delays,
    pub(crate) first_token_ms: Option<i64>,
    pub(crate) duration_ms: i64,
    pub(crate) outcome: &'static str,
    /// `None` if the client left before it was sent one.
    pub(crate) status: Option<u16>,
    pub(crate) failures: Option<Box<Failures>>,
}

/// The part of a story that only a request with trouble has.
#[derive(Clone, Default, Deserialize, Serialize)]
pub(crate) struct Failures {
    pub(crate) error: Option<Failure>,
    pub(crate) attempts: Vec<Attempt>,
}

#[derive(Clone, Deserialize, Serialize)]
pub(crate) struct Failure {
    pub(crate) code: String,
    pub(crate) message: String,
}

/// A backend's turn with a request.
#[derive(Clone, Deserialize, Serialize)]
pub(crate) struct Attempt {
    pub(crate) backend: Arc<str>,
    /// `accepted`, `failed` or `skipped`.
    pub(crate) outcome: String,
    /// When that was, from the request's start.
    pub(crate) at_ms: Option<i64>,
    pub(crate) error: Option<Failure>,
}

/// Which records to list. A `None` matches any.
#[derive(Default)]
pub struct RecordFilter {
    /// In milliseconds since 1970.
    pub times: Range<i64>,
    pub viewer: Viewer,
    pub key: Option<String>,
    pub end_user: Option<String>,
    pub model: Option<String>,
    pub backend: Option<String>,
    pub outcome: Option<String>,
    pub client_request_id: Option<String>,
}

/// An engine's own count may be anything, and sums of it must not overflow.
pub(super) fn count(tokens: usize) -> i64 {
    tokens.min(u32::MAX as usize) as i64
}

impl Record {
    /// The outcome of a request that was refused before any policy saw it.
    pub(crate) const REJECTED: &str = "rejected";

    /// As much of a caller's `x-request-id` as is kept.
    pub(crate) fn stored_client_id(id: &str) -> &str {
        first_characters(id, 200)
    }

    pub(crate) fn is_refused(&self) -> bool {
        self.backend.is_none() && ["limited", "refused", "failed"].contains(&self.outcome)
    }

    pub(crate) fn totals(&self) -> Totals {
        let Usage { prompt_tokens, cached_tokens, output_tokens, .. } = self.usage;
        let [prompt, cached, output] = [prompt_tokens, cached_tokens, output_tokens].map(count);
        Totals([1, prompt, cached, output, self.cost, self.is_refused().into(), self.backend_cost])
    }

    pub(crate) fn totals_key(&self) -> TotalsKey {
        TotalsKey {
            day: Day::of(self.time),
            tenant: self.tenant.clone(),
            key: self.key.clone(),
            model: self.model.clone(),
            backend: self.backend.clone(),
            end_user: self.end_user.clone(),
        }
    }

    fn cells(&self, replica: &str) -> [Cell; COLUMNS.len()] {
        let error = self.failures.as_ref().and_then(|failures| failures.error.as_ref());
        let failures = self.failures.as_ref().and_then(|failures| serde_json::to_string(failures).ok());
        [
            self.time.into(),
            (*self.id).into(),
            (*self.tenant).into(),
            (*self.key).into(),
            self.end_user.as_deref().into(),
            (*self.model).into(),
            self.backend.as_deref().into(),
            count(self.usage.prompt_tokens).into(),
            count(self.usage.cached_tokens).into(),
            count(self.usage.output_tokens).into(),
            self.cost.into(),
            self.first_token_ms.into(),
            self.duration_ms.into(),
            self.outcome.into(),
            self.backend_cost.into(),
            self.status.map(i64::from).into(),
            error.map(|error| &*error.code).into(),
            self.client_request_id.as_deref().into(),
            (self.delays.queueing.as_millis() as i64).into(),
            (self.delays.preparing.as_millis() as i64).into(),
            replica.into(),
            failures.as_deref().into(),
        ]
    }
}

pub(super) fn insert(table: &str, records: &[Record], replica: &str) -> [Statement; 2] {
    let mut cells = Vec::with_capacity(records.len() * COLUMNS.len());
    for record in records {
        cells.extend(record.cells(replica));
    }
    let changes = COLUMNS[FIRST_CHANGING..].iter().map(|(name, _)| format!("{name} = excluded.{name}"));
    let on_conflict =
        format!("ON CONFLICT (time, request_id) DO UPDATE SET {}", Vec::from_iter(changes).join(", "));
    Statement::insert(table, COLUMNS.len(), cells, &on_conflict)
}

impl Store {
    /// The latest records, newest first. Rejected requests come only if `outcome` or a caller's id asks for them.
    pub async fn requests(&self, filter: &RecordFilter, limit: usize) -> Result<Table, Error> {
        check_limit(limit)?;
        let outcome = filter.outcome.as_deref().map(|outcome| outcome.trim().to_ascii_lowercase());
        if outcome.as_deref().is_some_and(|outcome| !OUTCOMES.contains(&outcome)) {
            return Err(Error::invalid("outcome", format!("must be one of {}", OUTCOMES.join(", "))));
        }
        let mut conditions = filter.viewer.conditions();
        conditions.add(format!("time >= {} AND time < {}", filter.times.start, filter.times.end));
        conditions.with("key = ?", filter.key.as_deref());
        conditions.with("end_user = ?", filter.end_user.as_deref().map(stored_end_user).as_deref());
        conditions.with("model = ?", filter.model.as_deref());
        conditions.with("backend = ?", filter.backend.as_deref());
        conditions.with("outcome = ?", outcome.as_deref());
        conditions
            .with("client_request_id = ?", filter.client_request_id.as_deref().map(Record::stored_client_id));
        let tables: &[&str] = match outcome.as_deref() {
            Some(Record::REJECTED) => &["roundhouse_rejections"],
            None if filter.client_request_id.is_some() => &["roundhouse_records", "roundhouse_rejections"],
            _ => &["roundhouse_all_records"],
        };
        let rows = self.latest_records(tables, &COLUMNS[..LISTED], conditions, limit).await?;
        Ok(Table::new(&COLUMNS[..LISTED], rows))
    }

    /// All that is known of one request, as one row. `id` is ours, a reply's, or else the caller's own.
    pub async fn story(&self, id: &str, viewer: &Viewer) -> Result<Table, Error> {
        let id = id.trim();
        // A reply's id is the request's, after a prefix.
        let ours = id.get(id.len().saturating_sub(32)..).and_then(RequestId::parse);
        let mut rows = Vec::new();
        if let Some(ours) = ours {
            let text = ours.to_string();
            let sql = "SELECT time FROM roundhouse_requests WHERE request_id = $1";
            let older = self.query(Lane::Report, sql, vec![(*text).into()]).await.map_err(unavailable)?;
            let time = older.first().and_then(|row| row[0].integer()).unwrap_or(ours.time());
            let mut conditions = viewer.conditions();
            conditions.with(&format!("time = {time} AND request_id = ?"), Some(&text));
            rows = self
                .latest_records(&["roundhouse_all_records", "roundhouse_rejections"], &COLUMNS, conditions, 1)
                .await?;
        }
        if rows.is_empty() {
            let mut conditions = viewer.conditions();
            conditions.with("client_request_id = ?", Some(Record::stored_client_id(id)));
            rows = self
                .latest_records(&["roundhouse_records", "roundhouse_rejections"], &COLUMNS, conditions, 1)
                .await?;
        }
        let unknown = "no request with that id is recorded; it may be older than `usage_retention_days`, or one of \
            a flood of refusals";
        Ok(story(rows.pop().ok_or_else(|| Error::new(ErrorKind::NotFound, unknown))?))
    }

    async fn latest_records(
        &self,
        tables: &[&str],
        columns: &[(&str, ColumnType)],
        conditions: Conditions,
        limit: usize,
    ) -> Result<Vec<Row>, Error> {
        let select =
            |table: &&str| format!("SELECT {} FROM {table} {}", column_names(columns), conditions.clause());
        let all = Vec::from_iter(tables.iter().map(select)).join(" UNION ALL ");
        let sql = format!("{all} ORDER BY time DESC LIMIT {limit}");
        self.query(Lane::Report, &sql, conditions.values).await.map_err(unavailable)
    }
}

/// Puts the time spent generating, the error and the attempts in the place of a row's `failures`.
fn story(row: Row) -> Table {
    let whole = Table::new(&COLUMNS, vec![row]);
    let Failures { error, mut attempts } =
        serde_json::from_str(whole.first("failures").text()).unwrap_or_default();
    let [all, queue, prepare] =
        ["duration_ms", "queue_ms", "prepare_ms"].map(|name| whole.first(name).integer());
    let before = queue.zip(prepare).map(|(queue, prepare)| queue + prepare);
    let mut generate_ms = None;
    if let Some(backend) = whole.first("backend").optional_text() {
        generate_ms = all.zip(before).map(|(all, before)| (all - before).max(0));
        if attempts.is_empty() {
            attempts.push(Attempt {
                backend: backend.into(),
                outcome: "accepted".into(),
                at_ms: before,
                error: None,
            });
        }
    }
    let mut story = whole.without("failures").without("error_code");
    for (name, kind, cell) in [
        ("generate_ms", ColumnType::Count, generate_ms.into()),
        ("error", ColumnType::Json, Cell::Text(json!(error).to_string())),
        ("attempts", ColumnType::Json, Cell::Text(json!(attempts).to_string())),
    ] {
        story.columns.push((name.into(), kind));
        story.rows[0].push(cell);
    }
    story
}
