//! The tenants that are kept in the store: making, changing and removing them, and keeping the rules up to date.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use roundhouse_api::{Error, ErrorKind};
use serde_json::{Map, Value};
use tokio::sync::watch;

use crate::rules::{StoredRules, StoredTenant};
use crate::store::{Order, unavailable};
use crate::{KeyFilter, OrderKind, SharedRules, Store, Tenant};

const POLL: Duration = Duration::from_secs(1);
const MAX_NAME_BYTES: usize = 128;
const MAX_SETTINGS_BYTES: usize = 256 << 10;
/// A change starts again this often, if others change the same tenant meanwhile.
const TRIES: usize = 20;

/// Reads a tenant's name and settings as the config would. With `models`, which are all that there are and whether
/// each has a price, it also checks the settings against those.
pub type TenantReader =
    fn(&str, &Map<String, Value>, Option<&BTreeMap<String, bool>>) -> Result<Tenant, Error>;

/// This replica's copy of the store's tenants, which it keeps in the rules.
pub struct StoredTenants {
    rules: SharedRules,
    store: Arc<Store>,
    read: TenantReader,
    /// The store's revision that the rules have reached. It is locked while the store is read.
    revision: tokio::sync::Mutex<i64>,
    changed: watch::Sender<()>,
}

impl StoredTenants {
    /// Reads the tenants, and keeps up with them from then on.
    pub async fn open(
        rules: SharedRules,
        store: Arc<Store>,
        read: TenantReader,
    ) -> anyhow::Result<Arc<Self>> {
        let tenants =
            Arc::new(Self { rules, store, read, revision: 0.into(), changed: watch::Sender::default() });
        tenants.refresh().await?;
        tokio::spawn(follow(Arc::downgrade(&tenants)));
        Ok(tenants)
    }

    /// Fires after each change to them.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    /// Learns of changes now, and not within the next second.
    pub async fn refresh(&self) -> anyhow::Result<()> {
        let mut known = self.revision.lock().await;
        let revision = self.store.revision().await?;
        if revision == *known {
            return Ok(());
        }
        let is_restored = revision < *known;
        let rows = self.store.tenants_after(if is_restored { 0 } else { *known }).await?;
        if is_restored || !rows.is_empty() {
            let mut all = if is_restored { StoredRules::new() } else { self.rules.stored() };
            for row in rows {
                let tenant = Arc::new(self.read_stored(&row.name, &row.settings));
                all.insert(tenant.name.clone(), StoredTenant { tenant, is_removed: row.is_removed });
            }
            self.rules.replace_stored(all);
            self.changed.send_replace(());
        }
        *known = revision;
        Ok(())
    }

    /// A tenant whose limits cannot be read gets no model, and can still be mended or removed.
    fn read_stored(&self, name: &str, settings: &str) -> Tenant {
        let settings =
            serde_json::from_str(settings).map_err(|error| Error::new(ErrorKind::Invalid, error.to_string()));
        let tenant =
            settings.and_then(|settings| (self.read)(name, &settings, None)).unwrap_or_else(|error| {
                tracing::error!(
                    tenant = name,
                    "a stored tenant is not served, since its settings are wrong: {error}"
                );
                Tenant { name: name.into(), models: Some(Vec::new()), ..Tenant::default() }
            });
        Tenant { is_stored: true, ..tenant }
    }

    pub async fn create(&self, name: &str, settings: &Map<String, Value>) -> Result<Tenant, Error> {
        let is_plain = !name.contains(char::is_control) && !name.contains("${") && name == name.trim();
        if !is_plain || name.len() > MAX_NAME_BYTES || ["", ".", ".."].contains(&name) {
            let problem = format!(
                "must be one line of 1 to {MAX_NAME_BYTES} bytes, without `${{` and without spaces at its ends"
            );
            return Err(Error::invalid("name", problem));
        }
        self.refuse_the_configs(name)?;
        let (tenant, text) = self.checked(name, Map::new(), settings)?;
        if !self.store.insert_tenant(name, &text).await.map_err(unavailable)? {
            return Err(
                Error::new(ErrorKind::Conflict, format!("there is a tenant `{name}` already")).about("name")
            );
        }
        drop(self.refresh().await);
        Ok(tenant)
    }

    /// `patch` is a JSON merge patch: a table is changed key by key, and `null` takes a setting away.
    pub async fn change(&self, name: &str, patch: &Map<String, Value>) -> Result<Tenant, Error> {
        self.update(name, false, |settings| {
            self.checked(name, serde_json::from_str(settings).unwrap_or_default(), patch)
        })
        .await
    }

    /// Its usage stays. Its keys are revoked, so that a later tenant of the same name does not inherit them.
    pub async fn remove(&self, name: &str) -> Result<Tenant, Error> {
        let keys = KeyFilter { tenant: Some(name.into()), ..KeyFilter::default() };
        self.refuse_the_configs(name)?;
        // Before too, since a removal that has been stored cannot be tried again.
        if self.store.tenant(name).await.map_err(unavailable)?.is_some() {
            self.store.revoke_keys(&keys).await?;
        }
        let removed = self
            .update(name, true, |settings| Ok((self.read_stored(name, settings), settings.into())))
            .await?;
        self.store.revoke_keys(&keys).await?;
        let suspension = Order { kind: OrderKind::Suspend, name: name.into() };
        self.store.set_order(&suspension, false).await.map_err(unavailable)?;
        Ok(removed)
    }

    /// `next` turns the stored settings into the tenant, and into the settings to store.
    async fn update(
        &self,
        name: &str,
        is_removed: bool,
        next: impl Fn(&str) -> Result<(Tenant, String), Error>,
    ) -> Result<Tenant, Error> {
        self.refuse_the_configs(name)?;
        for _ in 0..TRIES {
            let unknown = || Error::new(ErrorKind::NotFound, format!("there is no tenant `{name:.200}`"));
            let mut row = self.store.tenant(name).await.map_err(unavailable)?.ok_or_else(unknown)?;
            let (tenant, settings) = next(&row.settings)?;
            row.settings = settings;
            row.is_removed = is_removed;
            if self.store.update_tenant(&row).await.map_err(unavailable)? {
                drop(self.refresh().await);
                return Ok(tenant);
            }
        }
        Err(Error::new(ErrorKind::Conflict, "others keep changing this tenant; try again"))
    }

    fn checked(
        &self,
        name: &str,
        mut settings: Map<String, Value>,
        patch: &Map<String, Value>,
    ) -> Result<(Tenant, String), Error> {
        merge(&mut settings, patch);
        let text = serde_json::to_string(&settings).unwrap_or_default();
        if text.len() > MAX_SETTINGS_BYTES {
            return Err(Error::new(
                ErrorKind::TooLarge,
                format!("a tenant's settings may have {MAX_SETTINGS_BYTES} bytes"),
            ));
        }
        let tenant = (self.read)(name, &settings, Some(&self.rules.models()))?;
        Ok((Tenant { is_stored: true, ..tenant }, text))
    }

    fn refuse_the_configs(&self, name: &str) -> Result<(), Error> {
        if self.rules.tenant(name).is_some_and(|tenant| !tenant.is_stored) {
            let message = format!("the tenant `{name}` is in the config file, and can be changed only there");
            return Err(Error::new(ErrorKind::Conflict, message));
        }
        Ok(())
    }
}

/// Applies a JSON merge patch, as RFC 7396 defines it.
fn merge(target: &mut Map<String, Value>, patch: &Map<String, Value>) {
    for (name, value) in patch {
        match value {
            Value::Null => drop(target.shift_remove(name)),
            Value::Object(inner) => {
                let mut table = target.get(name).and_then(Value::as_object).cloned().unwrap_or_default();
                merge(&mut table, inner);
                target.insert(name.clone(), table.into());
            }
            value => drop(target.insert(name.clone(), value.clone())),
        }
    }
}

async fn follow(tenants: Weak<StoredTenants>) {
    loop {
        tokio::time::sleep(POLL).await;
        let Some(tenants) = tenants.upgrade() else { return };
        // The store logs its own outages.
        drop(tenants.refresh().await);
    }
}
