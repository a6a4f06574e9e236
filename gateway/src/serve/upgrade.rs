//! SIGUSR2: starts the binary that is now at our path, and hands it the listening sockets once it has loaded.

use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::parent_id;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use pingora_core::server::Fds;
use roundhouse_server::{App, Listeners};
use tokio::signal::unix::Signal;
use tokio::task::block_in_place;
use tokio::time::sleep;

use super::running::RunningServer;
use crate::drivers::DevicesInUse;

/// Names a private folder. The new process makes the first of these files in it when it can take the sockets, and
/// the second when it serves on them. Every later version has to keep to this.
const FOLDER: &str = "ROUNDHOUSE_UPGRADE_FOLDER";
const SOCKET: &str = "socket";
const SERVING: &str = "serving";
/// The old process lists its native backends' devices in this file, unless it is of a version that does not, or
/// is still loading them.
const DEVICES: &str = "devices.json";

/// The folder through which this process takes over from the one that started it.
pub(super) struct UpgradeHandoff {
    folder: PathBuf,
    predecessor: u32,
}

impl UpgradeHandoff {
    pub(super) fn of_this_process() -> Option<Self> {
        std::env::var_os(FOLDER).map(|folder| Self { folder: folder.into(), predecessor: parent_id() })
    }

    pub(super) fn devices_in_use(&self) -> DevicesInUse {
        let listed = std::fs::read(self.folder.join(DEVICES)).unwrap_or_default();
        serde_json::from_slice(&listed).map_or(DevicesInUse::Unknown, DevicesInUse::Known)
    }

    pub(super) fn inherit(&self) -> Result<Fds> {
        let mut sockets = Fds::new();
        let path = self.folder.join(SOCKET).display().to_string();
        // Pingora would panic.
        anyhow::ensure!(self.folder.is_dir() && path.len() < 108, "cannot make the socket {path}");
        block_in_place(|| sockets.get_from_sock(&*path))
            .context("the old process did not hand over its sockets")?;
        Ok(sockets)
    }

    /// Keeps this process to its half of each budget for as long as the old one finishes its replies.
    pub(super) async fn overlap(&self, app: Arc<App>) {
        let predecessor = self.predecessor;
        app.set_overlap(true).await;
        tokio::spawn(async move {
            // A process gets another parent when its own has ended.
            while parent_id() == predecessor {
                sleep(Duration::from_millis(50)).await;
            }
            app.set_overlap(false).await;
        });
    }

    pub(super) fn confirm(&self) -> Result<()> {
        std::fs::write(self.folder.join(SERVING), "").context("the old process has given up the upgrade")
    }
}

/// Returns once another process serves in our place.
pub(super) async fn hand_over_on(mut signals: Signal, listeners: &Listeners, server: &RunningServer) {
    loop {
        signals.recv().await;
        match hand_over(listeners.sockets(), server).await {
            Ok(pid) => return tracing::info!(pid, "the new process has taken over"),
            Err(error) => tracing::error!("nothing was upgraded: {error:#}"),
        }
        server.app.set_overlap(false).await;
    }
}

async fn hand_over(sockets: &Fds, server: &RunningServer) -> Result<u32> {
    // Pingora lets anybody connect to its socket.
    let folder = tempfile::Builder::new().permissions(PermissionsExt::from_mode(0o700)).tempdir()?;
    if let Some(deployment) = server.deployment() {
        let devices = serde_json::to_vec(&deployment.devices())?;
        std::fs::write(folder.path().join(DEVICES), devices).context("cannot list the devices in use")?;
    }
    let mut words = std::env::args_os();
    let mut command = Command::new(words.next().context("this process has no name")?);
    let child =
        command.args(words).env(FOLDER, folder.path()).spawn().context("cannot start the new binary")?;
    tracing::info!(pid = child.id(), "upgrading, once the new process has loaded");
    let mut successor = Successor { child, has_taken_over: false };
    let socket = folder.path().join(SOCKET);
    successor.makes(&socket).await?;
    server.app.set_overlap(true).await;
    block_in_place(|| sockets.send_to_sock(&*socket.display().to_string()))?;
    successor.makes(&folder.path().join(SERVING)).await?;
    successor.has_taken_over = true;
    Ok(successor.child.id())
}

/// The new process of an upgrade. It is killed if this is dropped before it has taken over.
struct Successor {
    child: Child,
    has_taken_over: bool,
}

impl Successor {
    async fn makes(&mut self, file: &Path) -> Result<()> {
        while !file.exists() {
            if let Some(status) = self.child.try_wait()? {
                bail!("the new process ended with {status}");
            }
            sleep(Duration::from_millis(20)).await;
        }
        Ok(())
    }
}

impl Drop for Successor {
    fn drop(&mut self) {
        if !self.has_taken_over {
            let _ = (self.child.kill(), self.child.wait());
        }
    }
}
