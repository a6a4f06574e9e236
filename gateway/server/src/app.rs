//! What all listeners share, and the part of it that a reload replaces.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, PoisonError, RwLock, Weak};
use std::time::Duration;

use anyhow::Result;
use roundhouse_api::{Error, ErrorKind};
use roundhouse_policies::AuditRecord;
use roundhouse_router::Router;
use tokio::sync::watch;

use crate::admin::AdminLimits;
use crate::audit_log::{open_audit_log, write_audit_line};
use crate::bodies::Bodies;
use crate::gateway::{Gateway, Shared};
use crate::guesses::Guesses;
use crate::replicas::keep_sharing_slots;
use crate::tls::Certificate;
use crate::{GatewaySettings, HttpSettings, PolicyState, TlsFiles, TraceSettings, outages};

/// The state of the whole server, which lasts as long as the process.
pub struct App {
    snapshot: RwLock<Arc<ConfigSnapshot>>,
    pub(crate) policy_state: PolicyState,
    pub(crate) shared: Arc<Shared>,
    pub(crate) certificate: Arc<Certificate>,
    pub(crate) guesses: Guesses,
    pub(crate) admin_limits: AdminLimits,
    /// While there are no keys, only callers on this machine are served.
    local_only: bool,
    /// Each open request holds a receiver, and ends when this is true.
    pub(crate) open_requests: watch::Sender<bool>,
    is_draining: AtomicBool,
}

/// All that one config has put in force. A request keeps the snapshot that it began under.
pub(crate) struct ConfigSnapshot {
    /// `None` until the models have loaded.
    gateway: Option<Gateway>,
    pub(crate) http: HttpSettings,
    pub(crate) bodies: Arc<Bodies>,
}

impl ConfigSnapshot {
    /// Fails if the audit log cannot be written.
    fn new(http: HttpSettings) -> Result<Self> {
        if let Some(file) = &http.audit_log {
            open_audit_log(file)?;
        }
        Ok(Self { gateway: None, bodies: Arc::new(Bodies::new(http.bodies)), http })
    }

    pub(crate) fn gateway(&self) -> Result<&Gateway, Error> {
        let loading = || Error::new(ErrorKind::Unavailable, "the models are loading");
        self.gateway.as_ref().ok_or_else(|| loading().retry_after(Duration::from_secs(1)))
    }
}

impl App {
    /// Until [`Self::apply`], it answers that the models are loading.
    pub fn new(
        http: HttpSettings,
        traces: Option<TraceSettings>,
        policy_state: PolicyState,
        local_only: bool,
    ) -> Result<Arc<Self>> {
        let certificate = Arc::<Certificate>::default();
        certificate.set(http.tls.as_ref().map(TlsFiles::read).transpose()?);
        let app = Arc::new(Self {
            guesses: Guesses::new(),
            admin_limits: AdminLimits::default(),
            snapshot: RwLock::new(Arc::new(ConfigSnapshot::new(http)?)),
            shared: Arc::new(Shared::new(traces, &policy_state)?),
            open_requests: watch::Sender::new(false),
            is_draining: AtomicBool::new(false),
            policy_state,
            certificate,
            local_only,
        });
        let weak = Arc::downgrade(&app);
        if app.policy_state.limits.is_shared() {
            tokio::spawn(keep_sharing_slots(weak.clone()));
        }
        tokio::spawn(outages::keep_watching(weak.clone()));
        tokio::spawn(follow_tenants(weak.clone(), app.policy_state.tenants.changes()));
        app.policy_state.orders.on_change(move || weak.upgrade().iter().for_each(|app| app.apply_drains()));
        Ok(app)
    }

    /// Whether everybody is served, without a key.
    pub fn is_open(&self) -> bool {
        self.policy_state.is_open()
    }

    pub(crate) fn is_local_only(&self) -> bool {
        self.local_only && self.is_open()
    }

    /// Tells the queue of the tenants that there are now.
    pub(crate) fn apply_tenants(&self) {
        if let Ok(gateway) = self.snapshot().gateway() {
            gateway.apply_tenants(&self.policy_state.rules);
        }
    }

    /// Adds a line to the audit trail.
    pub fn audit(&self, record: AuditRecord) {
        write_audit_line(record, self.snapshot().http.audit_log.as_deref(), &self.policy_state.audit);
    }

    /// Drains the backends that the operator's orders name, and no others.
    pub(crate) fn apply_drains(&self) {
        if let Ok(gateway) = self.snapshot().gateway() {
            gateway.apply_drains(&self.policy_state.orders);
        }
    }

    /// Puts a config in force, at the start and at each reload: all of it, or none.
    pub fn apply(&self, router: Arc<Router>, http: HttpSettings, settings: GatewaySettings) -> Result<()> {
        let certificate = http.tls.as_ref().map(TlsFiles::read).transpose()?;
        let mut snapshot = ConfigSnapshot::new(http)?;
        let bodies = self.snapshot().bodies.clone();
        if bodies.limits == snapshot.bodies.limits {
            snapshot.bodies = bodies;
        }
        snapshot.gateway = Some(Gateway::open(router, settings, &self.policy_state, self.shared.clone())?);
        self.shared.telemetry.tgi.limit(snapshot.http.protocols.tgi.max_concurrent_requests);
        self.certificate.set(certificate);
        let mut snapshot = Arc::new(snapshot);
        // The old one may unload a model as it is dropped, which is not to happen under the lock.
        std::mem::swap(&mut snapshot, &mut self.snapshot.write().unwrap_or_else(PoisonError::into_inner));
        // An order or a tenant may have come while the new gateway was being made.
        self.apply_drains();
        self.apply_tenants();
        Ok(())
    }

    /// Says whether the other process of an upgrade is serving too, so that the two keep to the budgets together.
    pub async fn set_overlap(&self, is_on: bool) {
        self.policy_state.limits.set_overlap(is_on);
        // The other process learns from the ledger what is left. If that is down, it is told as soon as can be.
        let _ = self.policy_state.ledger.flush().await;
    }

    pub fn count_reload(&self, is_done: bool) {
        self.shared.telemetry.count_reload(is_done);
    }

    pub(crate) fn snapshot(&self) -> Arc<ConfigSnapshot> {
        self.snapshot.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// Fails the readiness check from now on, and returns how long open requests may still take.
    pub fn begin_drain(&self) -> Duration {
        self.is_draining.store(true, Relaxed);
        self.snapshot().http.drain_timeout
    }

    pub(crate) fn is_draining(&self) -> bool {
        self.is_draining.load(Relaxed)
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

    /// Writes the last usage and sends the last spans. Call it once no request is open.
    pub async fn close(&self) -> Result<()> {
        let (closed, ()) = tokio::join!(self.policy_state.close(), self.shared.telemetry.traces.flush());
        closed
    }
}

async fn follow_tenants(app: Weak<App>, mut changes: watch::Receiver<()>) {
    while changes.changed().await.is_ok()
        && let Some(app) = app.upgrade()
    {
        app.apply_tenants();
    }
}
