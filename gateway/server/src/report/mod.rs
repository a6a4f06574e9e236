//! Reports, as the command line and the admin API both ask for them and show them.

mod format;
mod period;
mod queries;

pub(crate) use self::format::time_text;
pub use self::format::{ReportFormat, object};
pub use self::queries::{AuditQuery, UsageQuery};
