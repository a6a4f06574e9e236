//! Turns the config into the server's settings, which know nothing of TOML or of relative paths.

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use roundhouse_protocols::ProtocolSettings;
use roundhouse_server::{
    BodyLimits, CaptureSettings, Cors, GatewaySettings, HttpSettings, TlsFiles, TraceSettings,
};

use super::{Config, UnknownFields};
use crate::syntax::Text;

const DEFAULT_CAPTURE_SHARE: f64 = 0.01;
const DEFAULT_CAPTURE_BYTES: u64 = 64 << 20;

impl Config {
    pub fn http_settings(&self) -> HttpSettings {
        HttpSettings {
            protocols: ProtocolSettings {
                refuses_unknown_fields: self.unknown_fields == Some(UnknownFields::Refuse),
                image_hosts: self.image_hosts.iter().map(|entry| entry.0.clone()).collect(),
                tgi: self.tgi.limits(),
            },
            cors: Cors(self.cors_origins.iter().map(|origin| origin.get_ref().0.clone()).collect()),
            tls: self.tls_files(),
            bodies: BodyLimits {
                max_body_bytes: self.max_body_bytes.get(),
                max_tenant_bytes: (self.requires_keys() || self.is_managed())
                    .then(|| self.max_tenant_bytes.get()),
            },
            write_timeout: Duration::from_secs(self.write_timeout_seconds.get().into()),
            drain_timeout: Duration::from_secs(self.drain_seconds.into()),
            audit_log: self.audit_file(),
        }
    }

    pub fn audit_file(&self) -> Option<PathBuf> {
        self.audit_log.as_ref().map(|file| self.path(file))
    }

    pub fn gateway_settings(&self) -> GatewaySettings {
        let mut captures = HashMap::new();
        for (name, tenant) in &self.tenants {
            let Some(entry) = &tenant.get_ref().capture else { continue };
            let settings = CaptureSettings {
                file: self.path(&entry.file),
                share: entry.share.map_or(DEFAULT_CAPTURE_SHARE, |share| share.0),
                max_bytes: entry.max_bytes.unwrap_or(DEFAULT_CAPTURE_BYTES),
            };
            captures.insert(name.clone(), settings);
        }
        let mut aliases = HashMap::new();
        for (name, model) in &self.models {
            aliases
                .extend(model.get_ref().aliases.iter().map(|alias| (alias.get_ref().clone(), name.clone())));
        }
        GatewaySettings {
            rules: self.rules(),
            borrowed_fallbacks: self.borrowed_fallbacks(),
            aliases,
            captures,
            max_queued_bytes: self.max_queued_bytes.get(),
        }
    }

    pub fn tls_files(&self) -> Option<TlsFiles> {
        let entry = self.tls.as_ref()?;
        Some(TlsFiles { certificate: self.path(&entry.certificate), key: self.path(&entry.key) })
    }

    pub fn trace_settings(&self) -> Result<Option<TraceSettings>> {
        let Some(entry) = &self.traces else { return Ok(None) };
        Ok(Some(TraceSettings {
            endpoint: entry.endpoint.0.clone(),
            headers: entry.header_map()?,
            service_name: entry.service_name.as_ref().map_or("roundhouse", |name| &name.0).to_owned(),
            share: entry.share.map_or(1.0, |share| share.0),
        }))
    }

    fn path(&self, file: &Text) -> PathBuf {
        self.folder.join(&file.0)
    }
}
