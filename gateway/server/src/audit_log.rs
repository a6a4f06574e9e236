//! Where an operator's changes are recorded: in the log, and in a file if the config names one.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::Context;
use serde_json::json;
use tokio::task::block_in_place;

/// Log lines with this target are written at every level.
pub const AUDIT_TARGET: &str = "audit";

/// One thing that an operator did.
#[derive(Default)]
pub struct AuditLine<'a> {
    /// The request's id and its caller's address, if it came through the admin API.
    pub id: Option<&'a str>,
    pub peer: Option<&'a str>,
    pub action: &'a str,
    pub subject: &'a str,
    pub result: &'a str,
}

impl AuditLine<'_> {
    pub fn write(&self, file: Option<&Path>) {
        let Self { id, peer, action, subject, result } = *self;
        tracing::info!(target: AUDIT_TARGET, id, peer, action, subject, result, "audit");
        let time = jiff::Timestamp::now().to_string();
        let line = json!({"time": time, "id": id, "peer": peer, "action": action, "subject": subject, "result": result});
        let append = |file| anyhow::Ok(open_audit_log(file)?.write_all(format!("{line}\n").as_bytes())?);
        // A full disk is no reason to keep an operator from an incident.
        if let Some(Err(error)) = file.map(|file| block_in_place(|| append(file))) {
            tracing::error!(id, "{error:#}");
        }
    }
}

/// The file is opened for each line, so that it can be rotated by moving it.
pub(crate) fn open_audit_log(file: &Path) -> anyhow::Result<File> {
    let opened = File::options().append(true).create(true).mode(0o600).open(file);
    opened.with_context(|| format!("cannot write the `audit_log` {}", file.display()))
}
