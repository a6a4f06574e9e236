//! What all listeners share, and the part of it that a reload replaces.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, PoisonError, RwLock};
use std::time::Duration;

use anyhow::Result;
use roundhouse_api::{Error, ErrorKind};
use tokio::sync::watch;

use super::browser::Cors;
use super::{Certificate, admin};
use crate::config::Config;
use crate::gateway::{Gateway, Shared};
use crate::routing::Router;
use crate::teams::Teams;
use crate::wire;

pub struct App {
    edition: RwLock<Arc<Edition>>,
    pub teams: Teams,
    pub shared: Arc<Shared>,
    pub(super) certificate: Arc<Certificate>,
    pub(super) local_only: bool,
    /// Each open request holds a receiver, and ends when this is true.
    pub(super) open_requests: watch::Sender<bool>,
    has_resigned: AtomicBool,
}

/// A request keeps the one that it began under.
pub(super) struct Edition {
    /// `None` until the models have loaded.
    gateway: Option<Arc<Gateway>>,
    pub(super) wire: wire::Settings,
    pub(super) cors: Cors,
    pub(super) max_body_bytes: usize,
    pub(super) write_timeout: Duration,
    pub(super) audit_log: Option<PathBuf>,
    drain: Duration,
}

impl Edition {
    fn new(config: &Config) -> Result<Self> {
        let audit_log = config.audit_log.as_ref().map(|file| config.folder.join(&file.0));
        audit_log.iter().try_for_each(|file| admin::open_audit_log(file).map(drop))?;
        Ok(Self {
            gateway: None,
            wire: wire::Settings::new(config),
            cors: Cors(config.cors_origins.iter().map(|origin| origin.get_ref().0.clone()).collect()),
            max_body_bytes: config.max_body_bytes.get(),
            write_timeout: Duration::from_secs(config.write_timeout_seconds.get().into()),
            drain: Duration::from_secs(config.drain_seconds.into()),
            audit_log,
        })
    }

    pub(super) fn gateway(&self) -> Result<&Arc<Gateway>, Error> {
        let loading = || Error::new(ErrorKind::Unavailable, "the models are loading");
        self.gateway.as_ref().ok_or_else(|| loading().retry_after(Duration::from_secs(1)))
    }
}

impl App {
    pub fn new(config: &Config, teams: Teams, local_only: bool) -> Result<Self> {
        let certificate = Arc::<Certificate>::default();
        certificate.set(Certificate::read(config)?);
        Ok(Self {
            edition: Arc::new(Edition::new(config)?).into(),
            shared: Shared::new(config, &teams)?.into(),
            open_requests: watch::Sender::new(false),
            has_resigned: false.into(),
            teams,
            certificate,
            local_only,
        })
    }

    /// Puts a config in force, at the start and at each reload: all of it, or none.
    pub fn serve(&self, router: Router, config: &Config) -> Result<()> {
        let (certificate, edition) = (Certificate::read(config)?, Edition::new(config)?);
        let gateway = Some(Gateway::open(router, config, &self.teams, self.shared.clone())?.into());
        self.certificate.set(certificate);
        let mut edition = Arc::new(Edition { gateway, ..edition });
        // The old one may unload a model as it is dropped, which is not to happen under the lock.
        std::mem::swap(&mut edition, &mut self.edition.write().unwrap_or_else(PoisonError::into_inner));
        Ok(())
    }

    pub(super) fn edition(&self) -> Arc<Edition> {
        self.edition.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub fn gateway(&self) -> Result<Arc<Gateway>, Error> {
        self.edition().gateway().cloned()
    }

    /// Fails the readiness check from now on, and returns how long open requests may still take.
    pub fn resign(&self) -> Duration {
        self.has_resigned.store(true, Relaxed);
        self.edition().drain
    }

    pub(super) fn has_resigned(&self) -> bool {
        self.has_resigned.load(Relaxed)
    }

    /// Returns when no request is open.
    pub async fn idle(&self) {
        self.open_requests.closed().await;
    }

    /// Ends the open requests as if their callers had left.
    pub async fn cut_requests(&self) {
        self.open_requests.send_replace(true);
        self.idle().await;
    }
}
