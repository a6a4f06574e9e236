//! All that a reload replaces, and replaces at once. What has been spent is kept elsewhere.

use std::collections::HashMap;
use std::sync::{Arc, PoisonError, RwLock};

use roundhouse_api::{Caller, Error, ErrorKind};

use crate::digest::digest;
use crate::{OidcSettings, Price, Tenant};

/// The tenants, keys and prices of one config.
#[derive(Default)]
pub struct Rules {
    /// If there are none, everybody is served, without limits.
    pub tenants: Vec<Tenant>,
    pub admin_keys: Vec<String>,
    /// The tenant of callers without a key.
    pub anonymous: Option<String>,
    pub oidc: Option<OidcSettings>,
    pub prices: HashMap<String, Price>,
}

/// The rules, indexed. It holds only digests of the keys. They are compared in constant time, and what
/// a lookup's timing could tell of a digest says nothing of its key.
pub(crate) struct RulesSnapshot {
    pub(crate) tenants: HashMap<Arc<str>, Arc<Tenant>>,
    pub(crate) keys: HashMap<blake3::Hash, Caller>,
    pub(crate) admin: Vec<blake3::Hash>,
    pub(crate) anonymous: Option<Caller>,
    pub(crate) is_open: bool,
    pub(crate) oidc: Option<OidcSettings>,
    prices: HashMap<String, Price>,
}

impl From<Rules> for RulesSnapshot {
    fn from(Rules { mut tenants, admin_keys, mut anonymous, oidc, prices }: Rules) -> Self {
        let is_open = tenants.is_empty();
        let mut keys = HashMap::new();
        if is_open {
            let name = anonymous.insert("anonymous".into()).as_str().into();
            tenants.push(Tenant { name, ..Tenant::default() });
        }
        for tenant in &mut tenants {
            for key in std::mem::take(&mut tenant.keys) {
                let digest = digest(&key.secret);
                let name = key.name.unwrap_or_else(|| format!("config_{:.8}", digest.to_hex().as_str()));
                keys.insert(digest, tenant.caller(name.into(), key.rates));
            }
        }
        let tenants: HashMap<_, _> =
            tenants.into_iter().map(|tenant| (tenant.name.clone(), Arc::new(tenant))).collect();
        let anonymous = anonymous.and_then(|name| tenants.get(name.as_str()));
        Self {
            anonymous: anonymous.map(|tenant| tenant.caller("".into(), Default::default())),
            admin: admin_keys.iter().map(|key| digest(key)).collect(),
            tenants,
            keys,
            is_open,
            oidc,
            prices,
        }
    }
}

impl RulesSnapshot {
    /// Fails if a reload has removed the tenant since its key was accepted.
    pub(crate) fn tenant(&self, caller: &Caller) -> Result<Arc<Tenant>, Error> {
        let gone = || Error::new(ErrorKind::Unauthorized, "the key's tenant no longer exists");
        self.tenants.get(&caller.tenant).cloned().ok_or_else(gone)
    }

    pub(crate) fn price(&self, model: &str) -> Price {
        self.prices.get(model).copied().unwrap_or_default()
    }
}

/// The rules in force. Its clones share them.
#[derive(Clone)]
pub struct SharedRules(Arc<RwLock<Arc<RulesSnapshot>>>);

impl SharedRules {
    pub fn new(rules: Rules) -> Self {
        Self(Arc::new(RwLock::new(Arc::new(rules.into()))))
    }

    /// Open requests go on under the rules that admitted them.
    pub fn replace(&self, rules: Rules) {
        let mut snapshot = Arc::new(rules.into());
        std::mem::swap(&mut snapshot, &mut self.0.write().unwrap_or_else(PoisonError::into_inner));
    }

    pub fn has_tenant(&self, name: &str) -> bool {
        let snapshot = self.current();
        !snapshot.is_open && snapshot.tenants.contains_key(name)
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

    pub(crate) fn current(&self) -> Arc<RulesSnapshot> {
        self.0.read().unwrap_or_else(PoisonError::into_inner).clone()
    }
}
