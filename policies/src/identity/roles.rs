//! From a token's claims to a person, and from the values of one claim to what they may do.

use std::collections::BTreeMap;
use std::sync::Arc;

use roundhouse_api::{Caller, Error, ErrorKind, KeyProfile};
use serde_json::Value;

use super::refused;
use crate::OidcSettings;
use crate::rules::RulesSnapshot;

const MAX_NAME_BYTES: usize = 255;

/// Somebody whom the OIDC provider has vouched for.
#[derive(Clone)]
pub struct Person {
    /// The provider's id for them, which never changes. Their keys belong to this.
    pub subject: Arc<str>,
    /// Their email address, or else their user name, for people to read.
    pub name: String,
    /// The values of `tenant_claim`.
    pub(crate) claim: Vec<String>,
}

/// What somebody is in a tenant, or in all of them. Each may do all that those before it may.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum Role {
    Member,
    Admin,
    Operator,
}

/// All that somebody is.
#[derive(Clone, Default)]
pub struct Roles {
    pub is_operator: bool,
    pub tenants: BTreeMap<Arc<str>, Role>,
}

/// A claim's name may be a path, such as `realm_access.roles`.
pub(super) fn claim<'a>(claims: &'a Value, name: &str) -> &'a Value {
    claims.get(name).unwrap_or_else(|| name.split('.').fold(claims, |value, part| &value[part]))
}

impl Person {
    pub(super) fn of(claims: &Value, settings: &OidcSettings) -> Result<Self, Error> {
        let is_text = |text: &&str| text.len() <= MAX_NAME_BYTES && !text.contains(char::is_control);
        let subject = claims["sub"].as_str().unwrap_or_default();
        if !is_text(&subject) {
            return Err(refused("the token was not accepted: its `sub` is too long, or not text"));
        }
        let names =
            ["email", "preferred_username", "name"].into_iter().filter_map(|name| claims[name].as_str());
        let name = names.filter(is_text).find(|name| !name.is_empty()).unwrap_or(subject);
        let claim = claim(claims, &settings.tenant_claim);
        let values = claim.as_array().map_or(std::slice::from_ref(claim), Vec::as_slice);
        let claim = values.iter().filter_map(|value| Some(value.as_str()?.to_owned())).collect();
        Ok(Self { subject: subject.into(), name: name.into(), claim })
    }

    pub(super) fn roles(&self, settings: &OidcSettings, rules: &RulesSnapshot) -> Roles {
        let sign_in = settings.sign_in.as_ref();
        let mut roles = Roles::default();
        for value in &self.claim {
            roles.is_operator |= sign_in.is_some_and(|sign_in| sign_in.operator_role.as_ref() == Some(value));
            let as_admin = sign_in.and_then(|sign_in| sign_in.admin_role.tenant_in(value));
            for (name, role) in
                [(settings.member_role.tenant_in(value), Role::Member), (as_admin, Role::Admin)]
            {
                if let Some(tenant) = name.and_then(|name| rules.tenants.get(name)) {
                    let highest = roles.tenants.entry(tenant.name.clone()).or_insert(role);
                    *highest = role.max(*highest);
                }
            }
        }
        roles
    }

    /// For a token that is used as a key.
    pub(super) fn caller(self, settings: &OidcSettings, rules: &RulesSnapshot) -> Result<Caller, Error> {
        let mut tenants = self.roles(settings, rules).tenants.into_keys();
        let forbidden = |problem| {
            Error::new(
                ErrorKind::Forbidden,
                format!("the token's claim `{}` names {problem}", settings.tenant_claim),
            )
        };
        let tenant = tenants.next().ok_or_else(|| forbidden("no tenant"))?;
        if tenants.next().is_some() {
            return Err(forbidden("more than one tenant"));
        }
        let key = format!("oidc:{}", self.subject).into();
        // Where people sign in, a token is one more key of its person's.
        let profile =
            KeyProfile { owner: Some(self.subject), owner_name: Some(self.name), ..KeyProfile::default() };
        Ok(rules.tenants[&tenant].caller(key, settings.sign_in.is_some().then(|| Arc::new(profile))))
    }
}
