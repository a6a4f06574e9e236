//! Where a store is. Nothing here shows a password, not even an error.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use url::{Host, Url};

/// The database that keeps keys and usage.
#[derive(Clone)]
pub enum StoreUrl {
    Memory,
    Sqlite(PathBuf),
    Postgres(ServerUrl),
}

impl FromStr for StoreUrl {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.split_once("://") {
            None if text.eq_ignore_ascii_case("memory") => Ok(Self::Memory),
            Some((scheme, path)) if scheme.eq_ignore_ascii_case("sqlite") && !path.is_empty() => {
                Ok(Self::Sqlite(path.into()))
            }
            _ => ServerUrl::parse(text, &["postgres", "postgresql"])
                .map(Self::Postgres)
                .ok_or("`store` must be \"memory\", sqlite://PATH, or a postgres:// URL"),
        }
    }
}

impl StoreUrl {
    /// With its relative path starting from `folder`.
    pub fn within(self, folder: &Path) -> Self {
        match self {
            Self::Memory => Self::Memory,
            Self::Sqlite(path) => Self::Sqlite(folder.join(path)),
            Self::Postgres(url) => Self::Postgres(url.within(folder)),
        }
    }
}

impl fmt::Display for StoreUrl {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Memory => f.write_str("memory"),
            Self::Sqlite(path) => path.display().fmt(f),
            Self::Postgres(url) => url.fmt(f),
        }
    }
}

/// The URL of a database server, with the certificates to trust for it.
#[derive(Clone)]
pub struct ServerUrl {
    pub(crate) url: Url,
    /// From `sslrootcert`: the authorities to trust, instead of the system's.
    roots: Option<PathBuf>,
    /// Whether there was an `sslrootcert`, even one that says `system`.
    pub(crate) names_roots: bool,
}

impl ServerUrl {
    pub(crate) fn parse(text: &str, schemes: &[&str]) -> Option<Self> {
        let mut url = Url::parse(text).ok().filter(|url| schemes.contains(&url.scheme()))?;
        let roots = take_parameter(&mut url, "sslrootcert");
        Some(Self {
            url,
            names_roots: roots.is_some(),
            roots: roots.filter(|file| file != "system").map(PathBuf::from),
        })
    }

    pub(crate) fn within(self, folder: &Path) -> Self {
        Self { roots: self.roots.map(|file| folder.join(file)), ..self }
    }

    /// As PEM.
    pub(crate) fn certificates(&self) -> Result<Option<Vec<u8>>> {
        let Some(file) = &self.roots else { return Ok(None) };
        let pem = std::fs::read_to_string(file).with_context(|| format!("cannot read {}", file.display()))?;
        ensure!(pem.contains("BEGIN CERTIFICATE"), "{} holds no PEM certificate", file.display());
        Ok(Some(pem.trim_start_matches('\u{feff}').into()))
    }
}

impl fmt::Display for ServerUrl {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}://{}", self.url.scheme(), self.url.host_str().unwrap_or_default())?;
        self.url.port().map_or(Ok(()), |port| write!(f, ":{port}"))
    }
}

pub(crate) fn is_loopback(url: &Url) -> bool {
    match url.host_str().map(Host::parse) {
        Some(Ok(Host::Domain(name))) => name == "localhost",
        Some(Ok(Host::Ipv4(address))) => address.is_loopback(),
        Some(Ok(Host::Ipv6(address))) => address.is_loopback(),
        _ => false,
    }
}

/// Leaves the rest of the query spelled as it was.
pub(super) fn take_parameter(url: &mut Url, name: &str) -> Option<String> {
    let (_, value) = url.query_pairs().find(|(key, _)| key == name)?;
    let value = value.into_owned();
    let prefix = format!("{name}=");
    let rest = Vec::from_iter(url.query()?.split('&').filter(|pair| !pair.starts_with(&prefix))).join("&");
    url.set_query(Some(rest.as_str()).filter(|rest| !rest.is_empty()));
    Some(value)
}
