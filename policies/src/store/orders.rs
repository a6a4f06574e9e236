//! The rows of an operator's standing orders.

use std::collections::BTreeSet;

use anyhow::Result;

use super::Store;
use super::sql::Statement;

/// Something that an operator has switched on, and that holds until it is switched off.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Order {
    pub kind: OrderKind,
    /// The tenant or the backend.
    pub name: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::EnumString, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum OrderKind {
    /// A tenant's requests are refused.
    Suspend,
    /// A backend gets no new requests.
    Drain,
}

impl Store {
    pub(crate) async fn orders(&self) -> Result<BTreeSet<Order>> {
        let rows = self.read("SELECT kind, name FROM roundhouse_orders", vec![]).await?;
        let orders = rows.iter().filter_map(|row| {
            Some(Order { kind: row[0].text().parse().ok()?, name: row[1].text().to_owned() })
        });
        Ok(orders.collect())
    }

    pub(crate) async fn set_order(&self, order: &Order, is_on: bool) -> Result<()> {
        let sql = match is_on {
            true => "INSERT INTO roundhouse_orders VALUES ($1, $2) ON CONFLICT DO NOTHING",
            false => "DELETE FROM roundhouse_orders WHERE kind = $1 AND name = $2",
        };
        let kind: &str = order.kind.into();
        self.transact(vec![Statement::once(sql, vec![kind.into(), (*order.name).into()])]).await.map(drop)
    }
}
