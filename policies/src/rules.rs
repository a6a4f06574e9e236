//! The tenants, keys and prices in force: those of the config, and the tenants of the store. What has been spent is
//! kept elsewhere.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, PoisonError, RwLock};

use roundhouse_api::{Caller, Error, ErrorKind, KeyProfile, Quota};

use crate::digest::digest;
use crate::{AlertSettings, Labels, OidcSettings, Price, Tenant, locked};

/// The tenants, keys and prices of one config.
#[derive(Default)]
pub struct Rules {
    pub tenants: Vec<Tenant>,
    /// Without this, and while there is no tenant here or in the store, everybody is served without limits.
    pub requires_keys: bool,
    pub admin_keys: Vec<String>,
    /// The tenant of callers without a key.
    pub anonymous: Option<String>,
    pub oidc: Option<OidcSettings>,
    pub alerts: Option<AlertSettings>,
    /// Every model, with its price if it has one.
    pub prices: HashMap<String, Option<Price>>,
    pub backend_prices: HashMap<String, Price>,
}

/// What a config gives, indexed. It holds only digests of the keys. They are compared in constant time, and what
/// a lookup's timing could tell of a digest says nothing of its key.
pub(crate) struct ConfigRules {
    tenants: Vec<Arc<Tenant>>,
    anonymous: Option<String>,
    requires_keys: bool,
    pub(crate) keys: HashMap<blake3::Hash, Caller>,
    pub(crate) admin: Vec<blake3::Hash>,
    pub(crate) oidc: Option<OidcSettings>,
    pub(crate) alerts: Option<AlertSettings>,
    prices: foldhash::HashMap<String, Option<Price>>,
    backend_prices: foldhash::HashMap<String, Price>,
}

/// The store's tenants by name. One that has been removed is kept for its labels.
pub(crate) type StoredRules = BTreeMap<Arc<str>, StoredTenant>;

#[derive(Clone)]
pub(crate) struct StoredTenant {
    pub(crate) tenant: Arc<Tenant>,
    pub(crate) is_removed: bool,
}

/// The rules at one moment.
pub(crate) struct RulesSnapshot {
    pub(crate) config: Arc<ConfigRules>,
    stored: Arc<StoredRules>,
    pub(crate) tenants: foldhash::HashMap<Arc<str>, Arc<Tenant>>,
    pub(crate) anonymous: Option<Caller>,
    pub(crate) is_open: bool,
}

impl From<Rules> for ConfigRules {
    fn from(mut rules: Rules) -> Self {
        let mut keys = HashMap::new();
        for tenant in &mut rules.tenants {
            for key in std::mem::take(&mut tenant.keys) {
                let digest = digest(&key.secret);
                let name = key.name.unwrap_or_else(|| format!("config_{:.8}", digest.to_hex().as_str()));
                let has_limits = key.quota != *Quota::NONE;
                let profile =
                    has_limits.then(|| Arc::new(KeyProfile { quota: key.quota, ..KeyProfile::default() }));
                keys.insert(digest, tenant.caller(name.into(), profile));
            }
        }
        Self {
            tenants: rules.tenants.into_iter().map(Arc::new).collect(),
            anonymous: rules.anonymous,
            requires_keys: rules.requires_keys,
            keys,
            admin: rules.admin_keys.iter().map(|key| digest(key)).collect(),
            oidc: rules.oidc,
            alerts: rules.alerts,
            prices: rules.prices.into_iter().collect(),
            backend_prices: rules.backend_prices.into_iter().collect(),
        }
    }
}

impl RulesSnapshot {
    /// A server that has needed keys never opens again, whatever is removed.
    fn new(config: Arc<ConfigRules>, stored: Arc<StoredRules>, was_open: bool) -> Self {
        let is_open = was_open && !config.requires_keys && config.tenants.is_empty() && stored.is_empty();
        let living = stored.values().filter(|stored| !stored.is_removed).map(|stored| &stored.tenant);
        // The config's come last, so that they win.
        let mut tenants: foldhash::HashMap<_, _> =
            living.chain(&config.tenants).map(|tenant| (tenant.name.clone(), tenant.clone())).collect();
        let mut anonymous = config.anonymous.as_deref();
        if is_open {
            let name = Arc::<str>::from(*anonymous.insert("anonymous"));
            tenants.insert(name.clone(), Arc::new(Tenant { name, ..Tenant::default() }));
        }
        let anonymous =
            anonymous.and_then(|name| tenants.get(name)).map(|tenant| tenant.caller("".into(), None));
        Self { config, stored, tenants, anonymous, is_open }
    }

    /// Fails if the tenant has been removed since its key was accepted.
    pub(crate) fn tenant(&self, caller: &Caller) -> Result<&Arc<Tenant>, Error> {
        let gone = || Error::new(ErrorKind::Unauthorized, "the key's tenant no longer exists");
        self.tenants.get(&caller.tenant).ok_or_else(gone)
    }

    pub(crate) fn price(&self, model: &str) -> Option<Price> {
        *self.config.prices.get(model)?
    }

    pub(crate) fn backend_price(&self, backend: &str) -> Price {
        self.config.backend_prices.get(backend).copied().unwrap_or_default()
    }
}

/// The rules in force. Its clones share them.
#[derive(Clone)]
pub struct SharedRules(Arc<Shared>);

struct Shared {
    current: RwLock<Arc<RulesSnapshot>>,
    /// Held while the next snapshot is made, which no request is to wait for.
    changing: Mutex<()>,
}

impl SharedRules {
    pub fn new(rules: Rules) -> Self {
        let first = RulesSnapshot::new(Arc::new(rules.into()), Arc::default(), true);
        Self(Arc::new(Shared { current: RwLock::new(Arc::new(first)), changing: Mutex::default() }))
    }

    /// Open requests go on under the rules that admitted them.
    pub fn replace(&self, rules: Rules) {
        self.change(|old| RulesSnapshot::new(Arc::new(rules.into()), old.stored.clone(), old.is_open));
    }

    pub(crate) fn replace_stored(&self, stored: StoredRules) {
        self.change(|old| RulesSnapshot::new(old.config.clone(), Arc::new(stored), old.is_open));
    }

    fn change(&self, next: impl FnOnce(&RulesSnapshot) -> RulesSnapshot) {
        let _changing = locked(&self.0.changing);
        let mut snapshot = Arc::new(next(&self.current()));
        std::mem::swap(&mut snapshot, &mut self.0.current.write().unwrap_or_else(PoisonError::into_inner));
    }

    /// Whether everybody is served, without a key.
    pub fn is_open(&self) -> bool {
        self.current().is_open
    }

    /// On a server that is open to all, there is none.
    pub fn tenant(&self, name: &str) -> Option<Arc<Tenant>> {
        let snapshot = self.current();
        if snapshot.is_open { None } else { snapshot.tenants.get(name).cloned() }
    }

    /// `None` if there is no such tenant.
    pub fn budget(&self, tenant: &str) -> Option<crate::Budget> {
        Some(self.current().tenants.get(tenant)?.budget)
    }

    /// In the order of their names.
    pub fn tenants(&self) -> Vec<Arc<Tenant>> {
        let mut tenants = Vec::from_iter(self.current().tenants.values().cloned());
        tenants.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        tenants
    }

    /// Every model, with whether it has a price.
    pub fn models(&self) -> BTreeMap<String, bool> {
        self.current().config.prices.iter().map(|(name, price)| (name.clone(), price.is_some())).collect()
    }

    /// The labels of each tenant, also of one that has been removed from the store.
    pub fn labels(&self) -> HashMap<Arc<str>, Labels> {
        let snapshot = self.current();
        let all = snapshot.stored.values().map(|stored| &stored.tenant).chain(snapshot.tenants.values());
        all.map(|tenant| (tenant.name.clone(), tenant.labels.clone())).collect()
    }

    pub(crate) fn stored(&self) -> StoredRules {
        StoredRules::clone(&self.current().stored)
    }

    pub(crate) fn current(&self) -> Arc<RulesSnapshot> {
        self.0.current.read().unwrap_or_else(PoisonError::into_inner).clone()
    }
}
