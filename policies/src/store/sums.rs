//! The sums that reports read, and that outlive the records.

use std::collections::BTreeMap;
use std::ops::{AddAssign, Sub};
use std::sync::Arc;

use super::sql::{Cell, ColumnType, Statement};
use crate::Day;

pub(super) const SUMS: [(&str, ColumnType); 7] = [
    ("requests", ColumnType::Count),
    ("prompt_tokens", ColumnType::Count),
    ("cached_tokens", ColumnType::Count),
    ("output_tokens", ColumnType::Count),
    ("cost", ColumnType::Money),
    ("refused", ColumnType::Count),
    ("backend_cost", ColumnType::Money),
];

/// One figure for each of [`SUMS`].
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Totals(pub(super) [i64; SUMS.len()]);

/// What usage is summed by.
#[derive(Clone, Hash, PartialEq, Eq)]
pub(crate) struct TotalsKey {
    pub(crate) day: Day,
    pub(crate) tenant: Arc<str>,
    pub(crate) key: Arc<str>,
    pub(crate) model: Arc<str>,
    pub(crate) backend: Option<Arc<str>>,
    pub(crate) end_user: Option<Arc<str>>,
}

/// Sums are kept at several grains, so that a report reads no finer rows than it shows. All have the model and
/// the backend.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Grain {
    KeyByDay = 0,
    TenantByDay = 1,
    KeyByMonth = 2,
    TenantByMonth = 3,
    /// These two have the key too, and only the requests that name an end user.
    EndUserByDay = 4,
    EndUserByMonth = 5,
    AllByDay = 6,
}

impl Totals {
    pub(crate) fn tokens(self) -> i64 {
        self.0[1] + self.0[3]
    }

    pub(crate) fn cost(self) -> i64 {
        self.0[4]
    }

    pub(crate) fn backend_cost(self) -> i64 {
        self.0[6]
    }
}

impl AddAssign for Totals {
    fn add_assign(&mut self, more: Self) {
        self.0 = std::array::from_fn(|index| self.0[index].saturating_add(more.0[index]));
    }
}

impl Sub for Totals {
    type Output = Self;

    fn sub(self, less: Self) -> Self {
        Self(std::array::from_fn(|index| self.0[index] - less.0[index]))
    }
}

/// Adds `more` to the sums of every grain.
pub(super) fn add<'a>(more: impl Iterator<Item = (&'a TotalsKey, &'a Totals)>) -> [Statement; 2] {
    use Grain::*;
    // Sorted, so that replicas lock rows in one order.
    let mut rows = BTreeMap::<_, Totals>::new();
    for (TotalsKey { day, tenant, key, model, backend, end_user }, more) in more {
        let month = day.first_of_month();
        let backend = backend.as_deref().unwrap_or_default();
        let mut add = |grain: Grain, day: Day, tenant: &'a str, end_user: &'a str, key: &'a str| {
            *rows.entry((grain, day, [tenant, end_user, key, model, backend])).or_default() += *more;
        };
        add(KeyByDay, *day, tenant, "", key);
        add(TenantByDay, *day, tenant, "", "");
        add(KeyByMonth, month, tenant, "", key);
        add(TenantByMonth, month, tenant, "", "");
        add(AllByDay, *day, "", "", "");
        if let Some(end_user) = end_user {
            add(EndUserByDay, *day, tenant, end_user, key);
            add(EndUserByMonth, month, tenant, end_user, key);
        }
    }
    let width = 7 + SUMS.len();
    let mut cells = Vec::with_capacity(rows.len() * width);
    for ((grain, day, names), Totals(sums)) in rows {
        cells.extend([grain as i64, day.0].map(Cell::from));
        cells.extend(names.map(Cell::from));
        cells.extend(sums.map(Cell::from));
    }
    let sums = SUMS.map(|(name, _)| format!("{name} = old.{name} + excluded.{name}")).join(", ");
    let on_conflict =
        format!("ON CONFLICT (grain, day, tenant, end_user, key, model, backend) DO UPDATE SET {sums}");
    Statement::insert("roundhouse_sums", width, cells, &on_conflict)
}
