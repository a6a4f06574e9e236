//! Where changes are recorded: in the log, in the store, and in a file if the config names one.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::Context;
use roundhouse_policies::{AuditRecord, AuditTrail};
use serde_json::json;
use tokio::task::block_in_place;

/// Log lines with this target are written at every level.
pub const AUDIT_TARGET: &str = "audit";

/// Writes a line to the log and to `file` now, and to the store's `trail` as soon as that can be done.
pub fn write_audit_line(record: AuditRecord, file: Option<&Path>, trail: &AuditTrail) {
    let AuditRecord { actor, action, tenant, subject, result, changes, peer, request_id: id } = &record;
    tracing::info!(target: AUDIT_TARGET, id, peer, action, subject, result, actor, tenant, "audit");
    let line = json!({
        "time": jiff::Timestamp::now().to_string(), "id": id, "peer": peer, "action": action, "subject": subject,
        "result": result, "actor": actor, "tenant": tenant, "changes": changes,
    });
    let append = |file| anyhow::Ok(open_audit_log(file)?.write_all(format!("{line}\n").as_bytes())?);
    // A full disk is no reason to keep an operator from an incident.
    if let Some(Err(error)) = file.map(|file| block_in_place(|| append(file))) {
        tracing::error!(id, "{error:#}");
    }
    trail.add(record);
}

/// The file is opened for each line, so that it can be rotated by moving it.
pub(crate) fn open_audit_log(file: &Path) -> anyhow::Result<File> {
    let opened = File::options().append(true).create(true).mode(0o600).open(file);
    opened.with_context(|| format!("cannot write the `audit_log` {}", file.display()))
}
