//! The dashboard's files. They hold no data: the page asks the admin API for that.

use roundhouse_protocols::{Body, Response};

macro_rules! script {
    ($name:literal) => {
        (concat!("/ui/", $name), "text/javascript; charset=utf-8", include_str!(concat!("../ui/", $name)))
    };
}

const FILES: &[(&str, &str, &str)] = &[
    ("/ui", "text/html; charset=utf-8", include_str!("../ui/index.html")),
    ("/ui/icon.svg", "image/svg+xml", include_str!("../ui/icon.svg")),
    ("/ui/style.css", "text/css; charset=utf-8", include_str!("../ui/style.css")),
    script!("actions.js"),
    script!("api.js"),
    script!("audit.js"),
    script!("backends.js"),
    script!("bars.js"),
    script!("dom.js"),
    script!("format.js"),
    script!("history.js"),
    script!("key-form.js"),
    script!("keys.js"),
    script!("main.js"),
    script!("metrics.js"),
    script!("playground.js"),
    script!("plot.js"),
    script!("quota.js"),
    script!("records.js"),
    script!("requests.js"),
    script!("sign-in.js"),
    script!("start.js"),
    script!("story.js"),
    script!("table.js"),
    script!("tenant-form.js"),
    script!("tenants.js"),
    script!("traffic.js"),
    script!("trials.js"),
    script!("usage.js"),
    script!("user.js"),
    script!("widgets.js"),
];
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

pub(crate) fn file(path: &str) -> Option<Response> {
    if !path.starts_with("/ui") {
        return None;
    }
    let (_, kind, text) = *FILES.iter().find(|(known, ..)| *known == path)?;
    let response = Response::new(kind, Body::Whole(text.into())).with("content-security-policy", POLICY);
    Some(response.with("x-content-type-options", "nosniff").with("cache-control", "no-cache"))
}
