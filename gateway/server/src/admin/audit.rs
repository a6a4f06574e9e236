//! The audit trail's line for a call of the admin API.

use std::time::Duration;

use http::StatusCode;
use roundhouse_api::ErrorKind;
use roundhouse_policies::AuditRecord;
use roundhouse_protocols::error_code;
use serde_json::{Map, Value};
use tokio::time::timeout;

use super::routes::Action;
use super::{AdminRoute, Call};
use crate::App;

/// How long an answer waits for its line to be stored.
const STORE_WAIT: Duration = Duration::from_secs(1);

/// One action. Its line is written when it is dropped, so a caller cannot avoid that by hanging up.
pub(super) struct AuditEntry<'a> {
    app: &'a App,
    /// `None` for a route that is not audited.
    record: Option<AuditRecord>,
}

impl<'a> AuditEntry<'a> {
    pub(super) fn begin(app: &'a App, call: &Call, route: &AdminRoute) -> Self {
        let record = route.spec.audited_as.map(|action| AuditRecord {
            actor: route.principal.actor(),
            action,
            result: "cancelled",
            peer: call.peer.map(|peer| peer.ip().to_string()),
            request_id: Some(call.id.into()),
            ..AuditRecord::default()
        });
        let mut entry = Self { app, record };
        let name = &route.name;
        match route.spec.action {
            // A key may have been pasted in the place of its id.
            Action::ChangeKey | Action::RevokeKey if !name.starts_with("key_") => {}
            Action::ChangeTenant | Action::RemoveTenant | Action::Suspend(_) => {
                entry.concerns(Some(name), name)
            }
            Action::Running | Action::CancelAll => entry.concerns(None, &route.query),
            _ => entry.concerns(None, name),
        }
        entry
    }

    pub(super) fn concerns(&mut self, tenant: Option<&str>, subject: &str) {
        let short = |text: &str| text.chars().take(200).collect::<String>();
        if let Some(record) = &mut self.record {
            record.tenant = tenant.map(short);
            record.subject = short(subject);
        }
    }

    /// Only for settings that were accepted: others may hold anything, a key too.
    pub(super) fn changed(&mut self, settings: Map<String, Value>) {
        if let Some(record) = &mut self.record {
            record.changes = Some(settings.into());
        }
    }

    pub(super) async fn end(mut self, outcome: Result<StatusCode, ErrorKind>) {
        let Some(record) = &mut self.record else { return };
        record.result = match outcome {
            Ok(status) if status.is_success() => "done",
            Ok(_) => "refused",
            Err(kind) => error_code(kind),
        };
        let state = &self.app.policy_state;
        drop(self);
        if state.store.is_readable() {
            drop(timeout(STORE_WAIT, state.audit.flush()).await);
        }
    }
}

impl Drop for AuditEntry<'_> {
    fn drop(&mut self) {
        if let Some(record) = self.record.take() {
            self.app.audit(record);
        }
    }
}
