//! `roundhouse usage`, `roundhouse request` and `roundhouse audit`.

use anyhow::Result;
use clap::Args;
use roundhouse_policies::Viewer;
use roundhouse_server::report::{AuditQuery, UsageQuery, object};

use super::{Output, Source, print};

/// The arguments of `roundhouse usage`.
#[derive(Args)]
pub struct Usage {
    #[command(flatten)]
    query: UsageQuery,
    /// List single requests, newest first
    #[arg(long)]
    requests: bool,
    #[command(flatten)]
    source: Source,
    #[command(flatten)]
    output: Output,
}

impl Usage {
    pub async fn run(self) -> Result<()> {
        let opened = self.source.open().await?;
        let viewer = Viewer { tenant: self.query.tenant.clone(), member: None, hides_members: false };
        if self.requests {
            return self.output.print_list(&self.query.requests(&opened.store, viewer).await?);
        }
        let labels =
            if self.query.has_labels() { opened.rules().await?.0.labels() } else { Default::default() };
        self.output.print_list(&self.query.totals(&opened.store, viewer, labels).await?)
    }
}

/// The arguments of `roundhouse request`.
#[derive(Args)]
pub struct Story {
    /// The reply's x-request-id, its own id, or the x-request-id that the caller sent
    id: String,
    #[command(flatten)]
    source: Source,
}

impl Story {
    pub async fn run(self) -> Result<()> {
        let story = self.source.open().await?.store.story(&self.id, &Viewer::default()).await?;
        let story: serde_json::Value = serde_json::from_str(&object(&story, &story.rows[0]))?;
        print(&format!("{story:#}\n"))
    }
}

/// The arguments of `roundhouse audit`.
#[derive(Args)]
pub struct Audit {
    #[command(flatten)]
    query: AuditQuery,
    #[command(flatten)]
    source: Source,
    #[command(flatten)]
    output: Output,
}

impl Audit {
    pub async fn run(self) -> Result<()> {
        let store = self.source.open().await?.store;
        self.output.print_list(&self.query.lines(&store).await?)
    }
}
