//! Where changes made through the admin API are recorded: in the log, and in a file if the config names one.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::Context;

/// Log lines with this target are written at every level.
pub const AUDIT_TARGET: &str = "audit";

/// The file is opened for each line, so that it can be rotated by moving it.
pub(crate) fn open_audit_log(file: &Path) -> anyhow::Result<File> {
    let opened = File::options().append(true).create(true).mode(0o600).open(file);
    opened.with_context(|| format!("cannot write the `audit_log` {}", file.display()))
}
