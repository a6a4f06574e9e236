//! From a key to a caller. This runs before the body is read, so it is a lookup and not a layer.

use std::collections::HashMap;

use roundhouse_api::{Caller, Error, ErrorKind};

use crate::Tenant;

/// Holds only digests of the keys. They are compared in constant time, and what a lookup's timing
/// could tell of a digest says nothing of its key.
pub struct Identity {
    callers: HashMap<blake3::Hash, Caller>,
    admin: Option<blake3::Hash>,
    /// Everybody, where there are no tenants.
    anyone: Option<Caller>,
}

impl Identity {
    pub fn new(tenants: &[Tenant], admin_key: Option<&str>) -> Self {
        let callers = tenants.iter().flat_map(|tenant| {
            let caller = Caller { tenant: tenant.name.clone(), cache_salt: tenant.cache_salt() };
            tenant.keys.iter().map(move |key| (digest(key), caller.clone()))
        });
        let anyone = tenants.is_empty().then(|| Caller { tenant: "anonymous".into(), ..Caller::default() });
        Self { callers: callers.collect(), admin: admin_key.map(digest), anyone }
    }

    pub fn caller(&self, key: Option<&str>) -> Result<Caller, Error> {
        let known = || self.callers.get(&digest(key?));
        self.anyone.as_ref().or_else(known).cloned().ok_or_else(|| unauthorized(key, "a valid API key"))
    }

    /// Passes the admin key; and everybody, where there are no tenants to keep apart.
    pub fn operator(&self, key: Option<&str>) -> Result<(), Error> {
        let is_admin = self.admin.is_some_and(|admin| key.map(digest) == Some(admin));
        if is_admin || self.anyone.is_some() { Ok(()) } else { Err(unauthorized(key, "the admin key")) }
    }
}

fn digest(key: &str) -> blake3::Hash {
    blake3::hash(key.as_bytes())
}

fn unauthorized(key: Option<&str>, wanted: &str) -> Error {
    let problem = if key.is_some() { "the key was not accepted" } else { "no key was sent" };
    Error::new(ErrorKind::Unauthorized, format!("{problem}; send {wanted} as `Authorization: Bearer KEY`"))
}
