//! The log of what is done through the admin API.

use std::path::PathBuf;

use roundhouse_api::Error;
use roundhouse_protocols::error_code;
use roundhouse_protocols::{Body, Response};
use serde_json::Value;

use super::Call;
use crate::audit_log::AuditLine;

/// One action of an operator. Its line is written when it is dropped, so a caller cannot avoid that by hanging up.
pub(super) struct AuditEntry {
    file: Option<PathBuf>,
    id: String,
    peer: Option<String>,
    action: &'static str,
    subject: String,
    result: &'static str,
}

impl AuditEntry {
    pub(super) fn begin(call: &Call, action: &'static str, subject: String) -> Self {
        let file = call.snapshot.http.audit_log.clone();
        let peer = call.peer.map(|peer| peer.ip().to_string());
        Self { file, id: call.id.into(), peer, action, subject, result: "cancelled" }
    }

    pub(super) fn end(mut self, outcome: &Result<Response, Error>) {
        if let (Ok(Response { body: Body::Whole(made), .. }), "create_key") = (outcome, self.action) {
            let made = serde_json::from_slice::<Value>(made).unwrap_or_default();
            self.subject = made["id"].as_str().unwrap_or_default().into();
        }
        self.result = match outcome {
            Ok(response) if response.status.is_success() => "done",
            Ok(_) => "refused",
            Err(error) => error_code(error.kind),
        };
    }
}

impl Drop for AuditEntry {
    fn drop(&mut self) {
        let Self { file, id, peer, action, subject, result } = &*self;
        AuditLine { id: Some(id), peer: peer.as_deref(), action, subject, result }.write(file.as_deref());
    }
}
