//! The listener's certificate, which a reload can replace.

use std::path::{Path, PathBuf};
use std::sync::{Arc, PoisonError, RwLock};

use anyhow::{Context, Result, ensure};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;

/// The PEM files of a certificate chain and of its private key.
pub struct TlsFiles {
    pub certificate: PathBuf,
    pub key: PathBuf,
}

impl TlsFiles {
    pub fn read(&self) -> Result<Arc<CertifiedKey>> {
        let Self { certificate: chain_file, key: key_file } = self;
        let chain: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem(chain_file)?.as_bytes()).collect();
        let chain = chain.unwrap_or_default();
        ensure!(!chain.is_empty(), "`tls`: {} has no certificate in PEM", chain_file.display());
        let key = PrivateKeyDer::from_pem_slice(pem(key_file)?.as_bytes()).ok();
        let key = key.with_context(|| {
            format!("`tls`: {} has no unencrypted private key in PEM", key_file.display())
        })?;
        let certified = CertifiedKey::from_der(chain, key, &rustls::crypto::aws_lc_rs::default_provider());
        Ok(certified.context("`tls`: the key does not go with the first certificate")?.into())
    }
}

/// The certificate that new connections get. It is `None` without TLS.
#[derive(Debug, Default)]
pub(crate) struct Certificate(RwLock<Option<Arc<CertifiedKey>>>);

impl Certificate {
    pub(crate) fn set(&self, key: Option<Arc<CertifiedKey>>) {
        *self.0.write().unwrap_or_else(PoisonError::into_inner) = key;
    }

    pub(crate) fn get(&self) -> Option<Arc<CertifiedKey>> {
        self.0.read().unwrap_or_else(PoisonError::into_inner).clone()
    }
}

fn pem(file: &Path) -> Result<String> {
    let text =
        std::fs::read_to_string(file).with_context(|| format!("`tls`: cannot read {}", file.display()))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

impl ResolvesServerCert for Certificate {
    fn resolve(&self, _: ClientHello) -> Option<Arc<CertifiedKey>> {
        self.get()
    }
}
