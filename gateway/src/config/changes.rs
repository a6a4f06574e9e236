//! Says which settings differ between two config files, without their values, which may be secrets.

use std::collections::BTreeMap;

/// A reload names at most this many settings.
const MAX_LISTED: usize = 200;

/// A digest of each value in a config file, by its dotted key.
#[derive(Clone, Default)]
pub struct Digests(BTreeMap<String, blake3::Hash>);

impl Digests {
    pub(super) fn of(file: &toml::Table) -> Self {
        let mut digests = Self::default();
        digests.add("", file);
        digests
    }

    fn add(&mut self, prefix: &str, table: &toml::Table) {
        for (key, value) in table {
            match value {
                toml::Value::Table(table) if !table.is_empty() => self.add(&format!("{prefix}{key}."), table),
                value => {
                    self.0.insert(format!("{prefix}{key}"), blake3::hash(value.to_string().as_bytes()));
                }
            }
        }
    }

    /// For example `removed tenants.a.max_concurrent, changed models.m.backends`. It is empty if nothing differs.
    pub fn changes_since(&self, old: &Self) -> String {
        let removed =
            old.0.keys().filter(|key| !self.0.contains_key(*key)).map(|key| format!("removed {key}"));
        let others = self.0.iter().filter_map(|(key, digest)| match old.0.get(key) {
            None => Some(format!("added {key}")),
            Some(before) => (before != digest).then(|| format!("changed {key}")),
        });
        let mut changes = Vec::from_iter(removed.chain(others));
        if changes.len() > MAX_LISTED {
            let more = changes.len() - MAX_LISTED;
            changes.splice(MAX_LISTED.., [format!("and {more} more")]);
        }
        changes.join(", ")
    }
}
