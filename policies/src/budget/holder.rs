//! Whose budget something is spent from.

use std::sync::Arc;

/// A tenant, or somebody inside it.
#[derive(Clone, Debug, Hash, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Holder {
    Tenant,
    Key(Arc<str>),
    /// All keys of one person.
    Member(Arc<str>),
    EndUser(Arc<str>),
}

impl Holder {
    /// What it is, and its name inside the tenant.
    pub(crate) fn kind_and_name(&self) -> Option<(&'static str, &Arc<str>)> {
        match self {
            Self::Tenant => None,
            Self::Key(name) => Some(("key", name)),
            Self::Member(name) => Some(("member", name)),
            Self::EndUser(name) => Some(("end_user", name)),
        }
    }

    /// Its name in both stores. A control character keeps it apart from the tenants' names, and the length from
    /// other tenants' keys and people.
    pub(crate) fn account(&self, tenant: &Arc<str>) -> Arc<str> {
        match self.kind_and_name() {
            None => tenant.clone(),
            Some((kind, name)) => format!("\u{1f}{kind}:{}:{tenant}:{name}", tenant.len()).into(),
        }
    }

    /// How a refusal says whose budget it is.
    pub(crate) fn whose(&self) -> &'static str {
        match self {
            Self::Tenant => "",
            Self::Key(_) => " for this key",
            Self::Member(_) => " for this key's owner",
            Self::EndUser(_) => " for this end user",
        }
    }
}
