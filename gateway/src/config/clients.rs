//! What the config says of the wire APIs: where images may come from, and TGI's limits.

use std::num::NonZeroUsize;

use http::Uri;
use serde::Deserialize;

use super::Text;

/// A host name or an address, with a port unless that is the scheme's own.
#[derive(Clone, Deserialize)]
#[serde(try_from = "Text")]
pub struct ImageHost(String, Option<u16>);

impl TryFrom<Text> for ImageHost {
    type Error = &'static str;

    fn try_from(Text(text): Text) -> Result<Self, Self::Error> {
        let url = if text.contains("://") { text } else { format!("http://{text}") };
        let host = host(&url).filter(|(.., path)| path == "/");
        host.map(|(host, port, _)| Self(host, port))
            .ok_or("an image host is a name such as \"images.example.com\", with no path or wildcard")
    }
}

impl ImageHost {
    pub fn serves(&self, url: &str) -> bool {
        host(url).is_some_and(|(host, port, _)| (host, port) == (self.0.clone(), self.1))
    }
}

/// A URL's host, port and path, if every engine's parser would find the same host in it.
fn host(url: &str) -> Option<(String, Option<u16>, String)> {
    let uri: Uri = url.parse().ok()?;
    let (authority, own_port) = (uri.authority()?, if uri.scheme_str()? == "https" { 443 } else { 80 });
    let spelled =
        authority.port_u16().map_or(authority.host().into(), |port| format!("{}:{port}", authority.host()));
    let is_plain = spelled == authority.as_str()
        && spelled.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_:[]".contains(&byte));
    (is_plain && ["http", "https"].contains(&uri.scheme_str()?)).then(|| {
        (
            authority.host().to_ascii_lowercase(),
            authority.port_u16().filter(|port| *port != own_port),
            uri.path().into(),
        )
    })
}

/// `[tgi]`. The first three hold on TGI's own routes, and the last for every generation.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TgiLimits {
    pub max_best_of: Option<Within<1, 128>>,
    pub max_stop_sequences: Option<Within<0, 64>>,
    pub max_top_n_tokens: Option<Within<0, 20>>,
    pub max_concurrent_requests: Option<NonZeroUsize>,
}

impl TgiLimits {
    pub fn best_of(self) -> usize {
        self.max_best_of.map_or(2, |most| most.0)
    }

    pub fn stop_sequences(self) -> usize {
        self.max_stop_sequences.map_or(4, |most| most.0)
    }

    pub fn top_n_tokens(self) -> usize {
        self.max_top_n_tokens.map_or(5, |most| most.0)
    }
}

#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "usize")]
pub struct Within<const LEAST: usize, const MOST: usize>(usize);

impl<const LEAST: usize, const MOST: usize> TryFrom<usize> for Within<LEAST, MOST> {
    type Error = String;

    fn try_from(count: usize) -> Result<Self, String> {
        (LEAST..=MOST)
            .contains(&count)
            .then_some(Self(count))
            .ok_or(format!("the value must be from {LEAST} to {MOST}"))
    }
}

impl<const LEAST: usize, const MOST: usize> std::str::FromStr for Within<LEAST, MOST> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.parse().unwrap_or(usize::MAX).try_into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_image_comes_only_from_the_very_host_that_is_listed() {
        let listed = |text: &str| ImageHost::try_from(Text(text.into()));
        let host = listed("https://Images.Example/").unwrap();
        for url in ["https://images.example/a.png?b=1", "HTTP://IMAGES.EXAMPLE:80/a"] {
            assert!(host.serves(url), "{url}");
        }
        for url in [
            "https://images.example.other.example/",
            "https://images.example@other.example/",
            "https://other.example@images.example/",
            "https://images.example\\@other.example/",
            "https://images.example:8443/",
            "https://images.example:99999/",
            "file://images.example/a",
            "images.example/a",
        ] {
            assert!(!host.serves(url), "{url}");
        }
        assert!(listed("images.example:8443").unwrap().serves("https://images.example:8443/a"));
        assert!(listed("*.example").is_err() && listed("images.example/public").is_err());
    }
}
