//! Keeps the server and the deployment that it serves together, so that they change together.

use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Result, ensure};
use roundhouse_policies::Rules;
use roundhouse_server::{App, PolicyState};

use crate::config::Config;
use crate::deployment::Deployment;
use crate::stores::StoreChoice;

/// The server of this process, with the backends and models that it now serves.
pub(super) struct RunningServer {
    pub(super) app: Arc<App>,
    pub(super) store: StoreChoice,
    deployment: Mutex<Option<Arc<Deployment>>>,
}

impl RunningServer {
    /// Opens the stores. No model is served until [`Self::apply`].
    pub(super) async fn open(config: &Config, may_be_open: bool, no_auth: bool) -> Result<Self> {
        let store = StoreChoice::new(config)?;
        let rules = Rules { requires_keys: !may_be_open, ..config.rules() };
        let policy_state = PolicyState::open(rules, store.settings(config)).await?;
        ensure!(
            policy_state.is_open() || !no_auth,
            "--no-auth contradicts the store, which has or has had tenants"
        );
        let local_only = may_be_open && !no_auth;
        let app = App::new(config.http_settings(), config.trace_settings()?, policy_state, local_only)?;
        Ok(Self { app, store, deployment: Mutex::default() })
    }

    /// Puts a config in force: all of it, or none. This blocks while a replaced model unloads.
    pub(super) fn apply(&self, deployment: Deployment, config: &Config) -> Result<()> {
        self.app.apply(deployment.router.clone(), config.http_settings(), config.gateway_settings())?;
        let old =
            self.deployment.lock().unwrap_or_else(PoisonError::into_inner).replace(Arc::new(deployment));
        drop(old);
        Ok(())
    }

    /// `None` while the first config is loading.
    pub(super) fn deployment(&self) -> Option<Arc<Deployment>> {
        self.deployment.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }
}
