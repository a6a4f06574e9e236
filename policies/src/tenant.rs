use std::collections::HashMap;
use std::num::NonZeroU32;
use std::sync::Arc;

/// A team, its keys and its limits. `None` is no limit.
#[derive(Clone, Default)]
pub struct Tenant {
    pub name: Arc<str>,
    pub keys: Vec<String>,
    pub models: Option<Vec<String>>,
    pub requests_per_minute: Option<NonZeroU32>,
    pub max_concurrent: Option<NonZeroU32>,
    /// Tenants that name the same group share cached prefixes.
    pub cache_group: Option<String>,
    /// Its share of full backends, and how many of its requests may wait for them, how long. For these
    /// three, `None` is the queue's default.
    pub weight: Option<NonZeroU32>,
    pub max_queued: Option<u32>,
    pub queue_timeout_seconds: Option<NonZeroU32>,
}

impl Tenant {
    pub fn cache_salt(&self) -> Arc<str> {
        match &self.cache_group {
            Some(group) => format!("group {group}").into(),
            None => format!("tenant {}", self.name).into(),
        }
    }
}

/// A policy's state for each tenant that it applies to.
pub(crate) fn by_name<T>(tenants: &[Tenant], state: impl Fn(&Tenant) -> Option<T>) -> HashMap<Arc<str>, T> {
    tenants.iter().filter_map(|tenant| Some((tenant.name.clone(), state(tenant)?))).collect()
}
