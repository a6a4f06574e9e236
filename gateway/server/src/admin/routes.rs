//! Every route under `/admin`, with the least role that may call it and what the audit trail calls it.
//!
//! The role only opens the route. What its caller sees or changes there is narrowed by [`super::Principal::viewer`].

use http::Method;
use percent_encoding::percent_decode_str;
use roundhouse_api::{Error, ErrorKind};
use roundhouse_policies::Role::{self, Admin, Member, Operator};

/// What a route does.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Action {
    Me,
    SignOut,
    Access,
    Expiry,
    CreateKey,
    ListKeys,
    ChangeKey,
    RevokeKey,
    RevokeKeys,
    Usage,
    Requests,
    Story,
    Audit,
    ListTenants,
    ShowTenant,
    CreateTenant,
    ChangeTenant,
    RemoveTenant,
    Suspend(bool),
    Metrics,
    Models,
    Backends,
    Drain(bool),
    Try,
    Running,
    Cancel,
    CancelAll,
}

pub(super) struct RouteSpec {
    method: &'static str,
    /// After `/admin/`. A `*` stands for one name or id.
    pub(super) path: &'static str,
    /// With `None`, anybody who has signed in may call it.
    pub(super) role: Option<Role>,
    pub(super) action: Action,
    /// Reports are not audited.
    pub(super) audited_as: Option<&'static str>,
}

const fn route(
    method: &'static str,
    path: &'static str,
    role: Option<Role>,
    action: Action,
    audited_as: Option<&'static str>,
) -> RouteSpec {
    RouteSpec { method, path, role, action, audited_as }
}

#[rustfmt::skip]
const ROUTES: &[RouteSpec] = &[
    route("GET",    "me",                None,           Action::Me,             None),
    route("DELETE", "session",           None,           Action::SignOut,        None),
    route("GET",    "access",            Some(Member),   Action::Access,         None),
    route("GET",    "expiry",            Some(Member),   Action::Expiry,         None),
    route("GET",    "keys",              Some(Member),   Action::ListKeys,       None),
    route("POST",   "keys",              Some(Member),   Action::CreateKey,      Some("create_key")),
    route("DELETE", "keys",              Some(Admin),    Action::RevokeKeys,     Some("revoke_keys")),
    route("PATCH",  "keys/*",            Some(Admin),    Action::ChangeKey,      Some("change_key")),
    route("DELETE", "keys/*",            Some(Member),   Action::RevokeKey,      Some("revoke_key")),
    route("GET",    "usage",             Some(Member),   Action::Usage,          None),
    route("GET",    "requests",          Some(Member),   Action::Requests,       None),
    route("GET",    "requests/*",        Some(Member),   Action::Story,          None),
    route("GET",    "audit",             Some(Admin),    Action::Audit,          None),
    route("GET",    "tenants",           Some(Admin),    Action::ListTenants,    None),
    route("POST",   "tenants",           Some(Operator), Action::CreateTenant,   Some("create_tenant")),
    route("GET",    "tenants/*",         Some(Admin),    Action::ShowTenant,     None),
    route("PATCH",  "tenants/*",         Some(Operator), Action::ChangeTenant,   Some("change_tenant")),
    route("DELETE", "tenants/*",         Some(Operator), Action::RemoveTenant,   Some("remove_tenant")),
    route("POST",   "tenants/*/suspend", Some(Operator), Action::Suspend(true),  Some("suspend")),
    route("DELETE", "tenants/*/suspend", Some(Operator), Action::Suspend(false), Some("unsuspend")),
    route("GET",    "metrics",           Some(Operator), Action::Metrics,        None),
    route("GET",    "models",            Some(Operator), Action::Models,         None),
    route("GET",    "backends",          Some(Operator), Action::Backends,       None),
    route("POST",   "backends/*/drain",  Some(Operator), Action::Drain(true),    Some("drain")),
    route("DELETE", "backends/*/drain",  Some(Operator), Action::Drain(false),   Some("undrain")),
    route("POST",   "backends/*/chat",   Some(Operator), Action::Try,            Some("try_backend")),
    route("GET",    "running",           Some(Operator), Action::Running,        Some("list_running")),
    route("DELETE", "running",           Some(Operator), Action::CancelAll,      Some("cancel")),
    route("DELETE", "running/*",         Some(Operator), Action::Cancel,         Some("cancel")),
];

/// `/v1/usage`, which a tenant's key opens.
pub(super) const OWN_USAGE: &RouteSpec =
    &RouteSpec { method: "GET", path: "", role: None, action: Action::Usage, audited_as: None };

impl RouteSpec {
    /// Returns the route at `path`, which starts with `/admin/`, and the name or id in it.
    pub(super) fn find(method: &Method, path: &str) -> Result<(&'static Self, String), Error> {
        let rest = path.strip_prefix("/admin/").unwrap_or(path);
        let here = Vec::from_iter(ROUTES.iter().filter_map(|route| Some((route, route.name_in(rest)?))));
        if let Some((route, name)) = here.iter().find(|(route, _)| method == route.method) {
            return Ok((route, percent_decode_str(name).decode_utf8_lossy().into_owned()));
        }
        if here.is_empty() {
            return Err(Error::new(ErrorKind::UnknownRoute, format!("there is no route {path:.200}")));
        }
        let methods = Vec::from_iter(here.iter().map(|(route, _)| route.method)).join(" or ");
        Err(Error::new(ErrorKind::WrongMethod, format!("{path:.200} takes {methods}")))
    }

    /// `None` if `path` is not this route's. The name is empty if the route has none.
    fn name_in<'a>(&self, path: &'a str) -> Option<&'a str> {
        match self.path.split_once('*') {
            Some((before, after)) => path
                .strip_prefix(before)?
                .strip_suffix(after)
                .filter(|name| !name.is_empty() && !name.contains('/')),
            None => (path == self.path).then_some(""),
        }
    }

    pub(super) fn has_body(&self) -> bool {
        use Action::*;
        matches!(self.action, CreateKey | ChangeKey | CreateTenant | ChangeTenant | Try)
    }

    pub(super) fn takes_query(&self) -> bool {
        use Action::*;
        matches!(
            self.action,
            Access | Expiry | ListKeys | RevokeKeys | Usage | Requests | Audit | Running | CancelAll
        )
    }
}
