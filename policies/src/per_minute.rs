//! A plain count for each minute, for bounds that one replica keeps by itself.

use std::sync::Arc;

use foldhash::HashMap;

use crate::calendar;

/// Counts what each of some names has done in the present minute.
#[derive(Default)]
pub struct PerMinute {
    minute: i64,
    counts: HashMap<Arc<str>, u32>,
}

impl PerMinute {
    /// Counts one more for `name`, and returns whether that is within `limit`.
    pub fn allows(&mut self, name: &Arc<str>, limit: u32) -> bool {
        let minute = calendar::now() / 60_000;
        if minute != self.minute {
            *self = Self { minute, counts: HashMap::default() };
        }
        let count = self.counts.entry(name.clone()).or_default();
        *count = count.saturating_add(1);
        *count <= limit
    }
}
