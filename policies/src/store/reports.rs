//! Reads the ledger's sums into the tables that `roundhouse usage` and the admin API show.

use std::collections::HashMap;
use std::str::FromStr;
use std::sync::Arc;

use roundhouse_api::{Error, ErrorKind};

use super::sql::{Conditions, Lane, Row};
use super::sums::{Grain, SUMS};
use super::{Cell, ColumnType, MAX_ROWS, Store, Table, Totals, unavailable};
use crate::{Day, Labels};

const MAX_DAYS: i64 = 3660;
const MAX_DIMENSIONS: usize = 16;

/// A column that a usage report can be grouped by.
#[derive(Clone, PartialEq)]
pub enum Dimension {
    Day,
    Tenant,
    Key,
    /// The person whose key it was.
    Owner,
    Model,
    Backend,
    EndUser,
    /// One of the tenants' labels.
    Label(String),
}

impl FromStr for Dimension {
    type Err = String;

    fn from_str(word: &str) -> Result<Self, String> {
        if let Some((kind, name)) = word.split_once([':', '.'])
            && ["label", "labels"].contains(&&*kind.to_ascii_lowercase())
        {
            return Ok(Self::Label(name.into()));
        }
        let plain =
            [Self::Day, Self::Tenant, Self::Key, Self::Owner, Self::Model, Self::Backend, Self::EndUser];
        let found = plain.into_iter().find(|it| it.name().eq_ignore_ascii_case(&word.replace('-', "_")));
        found.ok_or_else(|| {
            format!(
                "`{word:.40}` is not one of tenant, key, model, day, backend, end_user, owner, label:NAME"
            )
        })
    }
}

impl Dimension {
    fn name(&self) -> String {
        match self {
            Self::Owner => "owner".into(),
            Self::Label(name) => format!("label:{name}"),
            other => other.source().into(),
        }
    }

    /// The column of the sums that decides it.
    fn source(&self) -> &'static str {
        match self {
            Self::Day => "day",
            Self::Tenant | Self::Label(_) => "tenant",
            Self::Key | Self::Owner => "key",
            Self::Model => "model",
            Self::Backend => "backend",
            Self::EndUser => "end_user",
        }
    }
}

/// Whose usage is shown. The default is everybody's.
#[derive(Clone, Default)]
pub struct Viewer {
    pub tenant: Option<String>,
    /// Only that of this person's keys and tokens.
    pub member: Option<Arc<str>>,
    /// A key of the whole team may be in any member's hands, so its reports show members' keys as one.
    pub hides_members: bool,
}

impl Viewer {
    pub(super) fn conditions(&self) -> Conditions {
        let mut conditions = Conditions::default();
        conditions.with("tenant = ?", self.tenant.as_deref());
        let tenant = if self.tenant.is_some() { "$1" } else { "tenant" };
        conditions.with(&keys_of_member(tenant), self.member.as_deref());
        conditions
    }
}

/// The condition that a row's key is one of the person `?`. `tenant` is the SQL for their tenant.
pub(super) fn keys_of_member(tenant: &str) -> String {
    format!(
        "(key = 'oidc:' || ? OR key IN (SELECT id FROM roundhouse_keys WHERE tenant = {tenant} AND owner = ?))"
    )
}

/// Both days are included.
pub struct UsageFilter {
    pub from: Day,
    pub to: Day,
    pub viewer: Viewer,
}

impl UsageFilter {
    /// The days that are read from daily sums, and those that make whole months.
    fn periods(&self, has_months: bool) -> [Vec<String>; 2] {
        let mut periods = [Vec::new(), Vec::new()];
        for day in (self.from.0..=self.to.0).map(Day) {
            let is_in_month =
                has_months && day.first_of_month() >= self.from && day.last_of_month() <= self.to;
            periods[usize::from(is_in_month)].push(day.0.to_string());
        }
        periods
    }
}

impl Store {
    /// Sums, sorted by `by`. A stored key's id is followed by its name. `labels` are each tenant's.
    pub async fn usage(
        &self,
        filter: &UsageFilter,
        by: &[Dimension],
        labels: &HashMap<Arc<str>, Labels>,
    ) -> Result<Table, Error> {
        if !(0..MAX_DAYS).contains(&(filter.to.0 - filter.from.0)) {
            let problem = format!("must be from {} on, and within {MAX_DAYS} days of it", filter.from);
            return Err(Error::invalid("to", problem));
        }
        if by.len() > MAX_DIMENSIONS {
            return Err(Error::invalid("by", format!("may have at most {MAX_DIMENSIONS} columns")));
        }
        let by = distinct(by.iter());
        let sources = distinct(by.iter().map(|dimension| dimension.source()));
        let place = |source: &str| sources.iter().position(|known| *known == source).unwrap_or(0);

        // The sums without end users have all requests. What is known of end users is moved out of those.
        let mut rows = self.sums(filter, &sources, false).await?;
        if sources.contains(&"end_user") {
            for (mut cells, totals) in self.sums(filter, &sources, true).await? {
                rows.push((cells.clone(), totals));
                cells[place("end_user")] = "".into();
                rows.push((cells, Totals::default() - totals));
            }
        }
        let [key_name, owner] = [sources.len(), sources.len() + 1];
        for (cells, _) in &mut rows {
            if filter.viewer.hides_members
                && sources.contains(&"key")
                && (cells[owner].optional_text().is_some() || cells[place("key")].text().starts_with("oidc:"))
            {
                for column in [place("key"), key_name, owner] {
                    cells[column] = Cell::Null;
                }
            }
            let mut shown = Vec::with_capacity(by.len() + 1 + SUMS.len());
            for dimension in &by {
                let source = &cells[place(dimension.source())];
                match dimension {
                    Dimension::Key => shown.extend([source.clone(), cells[key_name].clone()]),
                    Dimension::Owner => {
                        shown.push(
                            cells[owner].optional_text().or(source.text().strip_prefix("oidc:")).into(),
                        );
                    }
                    Dimension::Label(name) => {
                        let label = labels.get(source.text()).and_then(|labels| labels.get(name));
                        shown.push(label.map(String::as_str).into());
                    }
                    Dimension::Backend | Dimension::EndUser if source.text().is_empty() => {
                        shown.push(Cell::Null)
                    }
                    _ => shown.push(source.clone()),
                }
            }
            *cells = shown;
        }

        let mut columns = Vec::new();
        for dimension in &by {
            let kind = if **dimension == Dimension::Day { ColumnType::Day } else { ColumnType::Text };
            columns.push((dimension.name(), kind));
            if **dimension == Dimension::Key {
                columns.push(("key_name".into(), ColumnType::Text));
            }
        }
        columns.extend(SUMS.map(|(name, kind)| (name.to_owned(), kind)));
        Ok(Table { columns, rows: merged(rows) })
    }

    /// A row for each group, with the `sources`. If `key` is among them, its name and its owner follow.
    async fn sums(
        &self,
        filter: &UsageFilter,
        sources: &[&str],
        of_end_users: bool,
    ) -> Result<Vec<(Row, Totals)>, Error> {
        let has = |source| sources.contains(&source);
        let (daily, monthly) = if of_end_users {
            (Grain::EndUserByDay, Some(Grain::EndUserByMonth))
        } else if has("key") || filter.viewer.member.is_some() {
            (Grain::KeyByDay, Some(Grain::KeyByMonth))
        } else if has("tenant") || filter.viewer.tenant.is_some() {
            (Grain::TenantByDay, Some(Grain::TenantByMonth))
        } else {
            (Grain::AllByDay, None)
        };
        let periods =
            [Some(daily), monthly].into_iter().zip(filter.periods(monthly.is_some() && !has("day")));
        let mut parts = Vec::new();
        for (grain, days) in periods.filter(|(_, days)| !days.is_empty()) {
            let grain = grain.unwrap_or(daily) as i64;
            let grains = if of_end_users { grain.to_string() } else { format!("{grain}, -1") };
            let mut conditions = filter.viewer.conditions();
            conditions.add(format!("grain IN ({grains}) AND day IN ({})", days.join(", ")));
            parts.push(format!("SELECT * FROM roundhouse_all_sums {}", conditions.clause()));
        }
        let sums =
            SUMS.map(|(name, _)| format!("CAST(coalesce(sum({name}), 0) AS BIGINT) AS {name}")).join(", ");
        let (selected, grouping) = match sources.join(", ") {
            groups if groups.is_empty() => (sums, groups),
            groups => (format!("{sums}, {groups}"), format!("GROUP BY {groups}")),
        };
        let parts = parts.join(" UNION ALL ");
        let mut sql = format!("SELECT {selected} FROM ({parts}) AS parts {grouping} LIMIT {}", MAX_ROWS + 1);
        if has("key") {
            sql = format!(
                "SELECT sums.*, stored.name, coalesce(stored.owner_name, stored.owner)
                FROM ({sql}) AS sums LEFT JOIN roundhouse_keys AS stored ON stored.id = sums.key"
            );
        }
        let rows =
            self.query(Lane::Report, &sql, filter.viewer.conditions().values).await.map_err(unavailable)?;
        if rows.len() > MAX_ROWS {
            let message =
                format!("the report has over {MAX_ROWS} rows; ask for fewer days, or for one tenant");
            return Err(Error::new(ErrorKind::Invalid, message));
        }
        let split = |mut row: Row| {
            let totals = Totals(std::array::from_fn(|index| row[index].integer().unwrap_or(0)));
            row.drain(..SUMS.len());
            (row, totals)
        };
        Ok(rows.into_iter().map(split).collect())
    }
}

fn distinct<T: PartialEq>(items: impl Iterator<Item = T>) -> Vec<T> {
    let mut distinct = Vec::new();
    for item in items {
        if !distinct.contains(&item) {
            distinct.push(item);
        }
    }
    distinct
}

/// Sorts the rows, adds up those of one group, and leaves out the groups that come to nothing.
fn merged(mut rows: Vec<(Row, Totals)>) -> Vec<Row> {
    // Not by the database, whose order depends on its locale.
    rows.sort_by(|a, b| a.0.cmp(&b.0));
    rows.dedup_by(|later, first| {
        let is_same_group = later.0 == first.0;
        if is_same_group {
            first.1 += later.1;
        }
        is_same_group
    });
    rows.retain(|(group, totals)| group.is_empty() || *totals != Totals::default());
    let row = |(mut cells, Totals(sums)): (Row, Totals)| {
        cells.extend(sums.map(Cell::from));
        cells
    };
    rows.into_iter().map(row).collect()
}
