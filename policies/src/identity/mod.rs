//! From a key to a caller. This runs before the body is read, so it is a lookup and not a [`crate::Policy`].

mod oidc;
mod roles;
mod sign_in;
mod stored;

use std::sync::Arc;

use roundhouse_api::{Caller, Error, ErrorKind};

use self::oidc::Oidc;
pub use self::roles::{Person, Role, Roles};
use self::stored::StoredKeys;
use crate::digest::digest;
use crate::rules::RulesSnapshot;
use crate::store::StoredKey;
use crate::{OidcSettings, OnOutage, SharedRules, Store, Table};

/// Finds the caller that a key stands for: one of the config, a stored one, or an OIDC token.
pub struct Identity {
    rules: SharedRules,
    stored: Arc<StoredKeys>,
    oidc: Oidc,
}

impl Identity {
    /// Reads the stored keys, and keeps up with them from then on.
    pub async fn open(rules: SharedRules, store: Arc<Store>, on_outage: OnOutage) -> anyhow::Result<Self> {
        Ok(Self { rules, stored: StoredKeys::open(store, on_outage).await?, oidc: Oidc::default() })
    }

    /// A wrong key is never taken for none: its owner would be spending the anonymous tenant's quota.
    pub async fn caller(&self, key: Option<&str>) -> Result<Caller, Error> {
        let rules = self.rules.current();
        let refusal = || unauthorized(key, "a valid API key");
        let key = match key {
            Some(key) if !rules.is_open => key,
            _ => return rules.anonymous.clone().ok_or_else(refusal),
        };
        let digest = digest(key);
        if let Some(caller) = rules.config.keys.get(&digest) {
            return Ok(caller.clone());
        }
        if key.starts_with(StoredKey::PREFIX) {
            return self.stored.caller(digest, &rules).await?.ok_or_else(refusal);
        }
        match self.token_holder(key, &rules).await? {
            Some((person, settings)) => person.caller(settings, &rules),
            None => Err(refusal()),
        }
    }

    /// `None` if `key` is no OIDC token, or the config takes none.
    async fn token_holder<'a>(
        &self,
        key: &str,
        rules: &'a RulesSnapshot,
    ) -> Result<Option<(Person, &'a OidcSettings)>, Error> {
        let Some(settings @ OidcSettings { audience: Some(audience), .. }) = &rules.config.oidc else {
            return Ok(None);
        };
        if key.split('.').count() != 3 {
            return Ok(None);
        }
        // Rare, and large: it is not to be part of every request's state.
        let claims = Box::pin(self.oidc.claims(key, audience, settings)).await?;
        Ok(Some((Person::of(&claims, settings)?, settings)))
    }

    /// The person who calls the admin API with an OIDC token. That takes the settings for sign-in.
    pub async fn person(&self, key: &str) -> Result<Option<Person>, Error> {
        if !self.has_sign_in() {
            return Ok(None);
        }
        let rules = self.rules.current();
        Ok(self
            .token_holder(key, &rules)
            .await?
            .map(|(person, _)| person)
            .filter(|person| !person.subject.is_empty()))
    }

    /// What a person may do, among the tenants that there are now.
    pub fn roles(&self, person: &Person) -> Roles {
        let rules = self.rules.current();
        rules.config.oidc.as_ref().map(|settings| person.roles(settings, &rules)).unwrap_or_default()
    }

    pub fn has_sign_in(&self) -> bool {
        self.rules.current().config.oidc.as_ref().is_some_and(|settings| settings.sign_in.is_some())
    }

    /// Passes the admin key; and everybody, where there are no tenants to keep apart.
    pub fn operator(&self, key: Option<&str>) -> Result<(), Error> {
        if self.rules.current().is_open { Ok(()) } else { self.admin(key) }
    }

    pub fn admin(&self, key: Option<&str>) -> Result<(), Error> {
        let is_admin = key.is_some_and(|key| self.rules.current().config.admin.contains(&digest(key)));
        if is_admin { Ok(()) } else { Err(unauthorized(key, "the admin key")) }
    }

    pub fn has_admin_key(&self) -> bool {
        !self.rules.current().config.admin.is_empty()
    }

    /// Revokes a stored key, and returns its row. This replica refuses the key at once, even if the store fails.
    pub async fn revoke(&self, id: &str) -> Result<Table, Error> {
        self.stored.revoke(id).await
    }

    /// Learns of changes to the stored keys now, and not within the next second.
    pub async fn refresh(&self) {
        drop(self.stored.refresh().await);
    }
}

fn unauthorized(key: Option<&str>, wanted: &str) -> Error {
    let problem = if key.is_some() { "the key was not accepted" } else { "no key was sent" };
    refused(format!("{problem}; send {wanted} as `Authorization: Bearer KEY` or `x-api-key: KEY`"))
}

fn refused(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Unauthorized, message)
}
