//! Which hosts' URLs a request may give as images. An engine fetches them, so the operator has to list each.

use std::str::FromStr;

use http::Uri;

/// A host name or an address, with a port unless that is the scheme's own.
#[derive(Clone)]
pub struct ImageHost(String, Option<u16>);

impl FromStr for ImageHost {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let url = if text.contains("://") { text.to_owned() } else { format!("http://{text}") };
        match host(&url) {
            Some((host, port, path)) if path == "/" => Ok(Self(host, port)),
            _ => Err("an image host is a name such as \"images.example.com\", with no path or wildcard"),
        }
    }
}

impl ImageHost {
    pub(crate) fn serves(&self, url: &str) -> bool {
        host(url).is_some_and(|(host, port, _)| host == self.0 && port == self.1)
    }
}

/// A URL's host, port and path, if every engine's parser would find the same host in it.
fn host(url: &str) -> Option<(String, Option<u16>, String)> {
    let uri: Uri = url.parse().ok()?;
    let authority = uri.authority()?;
    let own_port = if uri.scheme_str()? == "https" { 443 } else { 80 };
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_image_comes_only_from_the_very_host_that_is_listed() {
        let listed = ImageHost::from_str;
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
