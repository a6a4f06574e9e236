//! What a report, a list of requests or the audit trail can be asked, as flags and as a query string.

use std::collections::HashMap;
use std::sync::Arc;

use clap::Args;
use roundhouse_api::Error;
use roundhouse_policies::{AuditFilter, Dimension, Labels, RecordFilter, Store, Table, UsageFilter, Viewer};
use serde::Deserialize;

use super::period::Period;

const DEFAULT_LINES: usize = 100;

/// Which usage to report, and how to group it.
#[derive(Args, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct UsageQuery {
    /// What to group by, apart by commas: tenant, key, owner, model, backend, end_user, day, label:NAME
    /// [default: tenant]
    #[arg(long, value_name = "COLUMNS")]
    by: Option<String>,
    /// Only this tenant
    #[arg(long, value_name = "NAME")]
    pub tenant: Option<String>,
    /// A month in UTC, such as 2026-01 [default: this one]
    #[arg(long)]
    month: Option<String>,
    /// The first day, such as 2026-01-15; with --requests, also a time [default: the first of the last day's month]
    #[arg(long, value_name = "WHEN")]
    from: Option<String>,
    /// The last day; with --requests, also a time [default: today]
    #[arg(long, value_name = "WHEN")]
    to: Option<String>,
    /// With --requests, how many of the latest to list [default: 100]
    #[arg(long, value_name = "N")]
    limit: Option<usize>,
    /// With --requests, only those of this key's id
    #[arg(long, value_name = "ID")]
    key: Option<String>,
    /// With --requests, only those of this end user
    #[arg(long, value_name = "NAME")]
    end_user: Option<String>,
    /// With --requests, only those for this model
    #[arg(long, value_name = "NAME")]
    model: Option<String>,
    /// With --requests, only those that this backend served
    #[arg(long, value_name = "NAME")]
    backend: Option<String>,
    /// With --requests, only those that ended so: done, cancelled, limited, refused, failed, unfinished or rejected
    #[arg(long)]
    outcome: Option<String>,
    /// With --requests, only those that came with this x-request-id
    #[arg(long, value_name = "ID")]
    client_request_id: Option<String>,
    #[arg(skip)]
    pub format: Option<String>,
}

impl UsageQuery {
    fn period(&self) -> Period<'_> {
        Period { month: self.month.as_deref(), from: self.from.as_deref(), to: self.to.as_deref() }
    }

    fn dimensions(&self) -> Result<Vec<Dimension>, Error> {
        let words =
            self.by.as_deref().unwrap_or("tenant").split(',').map(str::trim).filter(|word| !word.is_empty());
        let by: Result<_, String> = words.map(str::parse).collect();
        by.map_err(|problem| Error::invalid("by", format!("is wrong: {problem}")))
    }

    pub fn has_labels(&self) -> bool {
        self.dimensions().is_ok_and(|by| by.iter().any(|dimension| matches!(dimension, Dimension::Label(_))))
    }

    /// `labels` are each tenant's. They are needed only if [`Self::has_labels`].
    pub async fn totals(
        &self,
        store: &Store,
        viewer: Viewer,
        mut labels: HashMap<Arc<str>, Labels>,
    ) -> Result<Table, Error> {
        let for_lists = [
            ("limit", self.limit.is_some()),
            ("key", self.key.is_some()),
            ("end_user", self.end_user.is_some()),
            ("model", self.model.is_some()),
            ("backend", self.backend.is_some()),
            ("outcome", self.outcome.is_some()),
            ("client_request_id", self.client_request_id.is_some()),
        ];
        if let Some((name, _)) = for_lists.into_iter().find(|(_, is_given)| *is_given) {
            return Err(Error::invalid(name, "is only for a list of requests"));
        }
        let by = self.dimensions()?;
        labels.retain(|tenant, _| viewer.tenant.as_deref().is_none_or(|own| *own == **tenant));
        for dimension in &by {
            if let Dimension::Label(name) = dimension
                && !labels.values().any(|labels| labels.contains_key(name))
            {
                return Err(Error::invalid("by", format!("is wrong: no tenant has the label `{name:.64}`")));
            }
        }
        let (from, to) = self.period().days()?;
        store.usage(&UsageFilter { from, to, viewer }, &by, &labels).await
    }

    pub async fn requests(&self, store: &Store, viewer: Viewer) -> Result<Table, Error> {
        if self.by.is_some() {
            return Err(Error::invalid("by", "is not for a list of requests"));
        }
        let period = self.period();
        let is_for_all_time = self.client_request_id.is_some() && !period.is_given();
        let filter = RecordFilter {
            times: if is_for_all_time { 0..i64::MAX } else { period.times()? },
            viewer,
            key: self.key.clone(),
            end_user: self.end_user.clone(),
            model: self.model.clone(),
            backend: self.backend.clone(),
            outcome: self.outcome.clone(),
            client_request_id: self.client_request_id.clone(),
        };
        store.requests(&filter, self.limit.unwrap_or(DEFAULT_LINES)).await
    }
}

/// Which lines of the audit trail to list.
#[derive(Args, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AuditQuery {
    /// Only what concerns this tenant
    #[arg(long, value_name = "NAME")]
    pub tenant: Option<String>,
    /// Only what this person did
    #[arg(long, value_name = "NAME")]
    actor: Option<String>,
    /// Only this action, such as create_key
    #[arg(long)]
    action: Option<String>,
    /// The first day or time [default: the beginning]
    #[arg(long, value_name = "WHEN")]
    from: Option<String>,
    /// The last day or time [default: now]
    #[arg(long, value_name = "WHEN")]
    to: Option<String>,
    /// How many of the latest to list [default: 100]
    #[arg(long, value_name = "N")]
    limit: Option<usize>,
    #[arg(skip)]
    pub format: Option<String>,
}

impl AuditQuery {
    pub async fn lines(self, store: &Store) -> Result<Table, Error> {
        let from = Some(self.from.as_deref().unwrap_or("1970-01-01"));
        let times = Period { month: None, from, to: self.to.as_deref() }.times()?;
        let filter = AuditFilter { times, tenant: self.tenant, actor: self.actor, action: self.action };
        store.audit(&filter, self.limit.unwrap_or(DEFAULT_LINES)).await
    }
}
