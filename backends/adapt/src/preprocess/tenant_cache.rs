//! Remembers what has been made of a text before. An agent sends its whole conversation and all its tools again with
//! each request.

use std::sync::{Arc, Mutex, PoisonError};

use ahash::RandomState;
use lru::LruCache;

/// For one tenant, and for all, in each cache.
const TENANT_BYTES: usize = 32 << 20;
const ALL_BYTES: usize = 128 << 20;
/// What an entry takes beside its text and its value.
const ENTRY_BYTES: usize = 128;

struct Entry<V> {
    value: V,
    bytes: usize,
}

struct TenantEntries<V> {
    by_text: LruCache<Box<str>, Entry<V>, RandomState>,
    bytes: usize,
}

struct Contents<V> {
    tenants: LruCache<Arc<str>, TenantEntries<V>>,
    /// The sum over all tenants.
    bytes: usize,
}

/// Tenants share nothing, since a quick reply would tell one what another has sent.
pub(super) struct TenantCache<V> {
    contents: Mutex<Contents<V>>,
    tenant_bytes: usize,
    all_bytes: usize,
}

impl<V> TenantEntries<V> {
    fn new() -> Self {
        Self { by_text: LruCache::unbounded_with_hasher(RandomState::new()), bytes: 0 }
    }

    /// Returns the bytes that this frees.
    fn evict_one(&mut self) -> usize {
        let freed = self.by_text.pop_lru().map_or(0, |(_, entry)| entry.bytes);
        self.bytes -= freed;
        freed
    }
}

impl<V: Clone> Default for TenantCache<V> {
    fn default() -> Self {
        Self::new(TENANT_BYTES, ALL_BYTES)
    }
}

impl<V: Clone> TenantCache<V> {
    fn new(tenant_bytes: usize, all_bytes: usize) -> Self {
        let contents = Contents { tenants: LruCache::unbounded(), bytes: 0 };
        Self { contents: Mutex::new(contents), tenant_bytes, all_bytes }
    }

    pub(super) fn get(&self, tenant: &str, text: &str) -> Option<V> {
        let mut contents = self.contents.lock().unwrap_or_else(PoisonError::into_inner);
        Some(contents.tenants.get_mut(tenant)?.by_text.get(text)?.value.clone())
    }

    /// Makes room from the tenant's own oldest entries, and then from those of the tenant that was quiet longest.
    pub(super) fn put(&self, tenant: &Arc<str>, text: Box<str>, value: V, value_bytes: usize) {
        let Contents { tenants, bytes } = &mut *self.contents.lock().unwrap_or_else(PoisonError::into_inner);
        let own = tenants.get_or_insert_mut(tenant.clone(), TenantEntries::new);
        let added = ENTRY_BYTES + text.len() + value_bytes;
        if own.by_text.put(text, Entry { value, bytes: added }).is_none() {
            own.bytes += added;
            *bytes += added;
        }
        while own.bytes > self.tenant_bytes {
            *bytes -= own.evict_one();
        }
        while *bytes > self.all_bytes
            && let Some((_, quietest)) = tenants.iter_mut().next_back()
        {
            *bytes -= quietest.evict_one();
            if quietest.by_text.is_empty() {
                tenants.pop_lru();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tenant_sees_only_its_own_entries_and_a_busy_one_evicts_only_those() {
        let entry = ENTRY_BYTES + 2;
        let cache = TenantCache::new(3 * entry, 5 * entry);
        let put = |tenant: &str, turn: u8| cache.put(&tenant.into(), turn.to_string().into(), turn, 1);
        let held =
            |tenant| Vec::from_iter((0..10).filter_map(|turn: u8| cache.get(tenant, &turn.to_string())));
        (0..2).for_each(|turn| put("a", turn));
        (1..10).for_each(|turn| put("b", turn));
        assert_eq!([held("a"), held("b"), held("c")], [vec![0, 1], vec![7, 8, 9], vec![]]);
        (0..3).for_each(|turn| put("c", turn));
        assert_eq!([held("a"), held("b"), held("c")], [vec![], vec![8, 9], vec![0, 1, 2]]);
    }
}
