//! The dashboard's files. They hold no data: the page asks the admin API for that.

use roundhouse_protocols::{Body, Response};

const SCRIPT: &str = "text/javascript; charset=utf-8";
const FILES: [(&str, &str, &str); 20] = [
    ("/ui", "text/html; charset=utf-8", include_str!("../ui/index.html")),
    ("/ui/actions.js", SCRIPT, include_str!("../ui/actions.js")),
    ("/ui/api.js", SCRIPT, include_str!("../ui/api.js")),
    ("/ui/backends.js", SCRIPT, include_str!("../ui/backends.js")),
    ("/ui/dom.js", SCRIPT, include_str!("../ui/dom.js")),
    ("/ui/format.js", SCRIPT, include_str!("../ui/format.js")),
    ("/ui/history.js", SCRIPT, include_str!("../ui/history.js")),
    ("/ui/icon.svg", "image/svg+xml", include_str!("../ui/icon.svg")),
    ("/ui/keys.js", SCRIPT, include_str!("../ui/keys.js")),
    ("/ui/main.js", SCRIPT, include_str!("../ui/main.js")),
    ("/ui/metrics.js", SCRIPT, include_str!("../ui/metrics.js")),
    ("/ui/playground.js", SCRIPT, include_str!("../ui/playground.js")),
    ("/ui/plot.js", SCRIPT, include_str!("../ui/plot.js")),
    ("/ui/requests.js", SCRIPT, include_str!("../ui/requests.js")),
    ("/ui/style.css", "text/css; charset=utf-8", include_str!("../ui/style.css")),
    ("/ui/table.js", SCRIPT, include_str!("../ui/table.js")),
    ("/ui/tenants.js", SCRIPT, include_str!("../ui/tenants.js")),
    ("/ui/traffic.js", SCRIPT, include_str!("../ui/traffic.js")),
    ("/ui/trials.js", SCRIPT, include_str!("../ui/trials.js")),
    ("/ui/widgets.js", SCRIPT, include_str!("../ui/widgets.js")),
];
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

pub(crate) fn file(path: &str) -> Option<Response> {
    let (_, kind, text) = FILES.into_iter().find(|(known, ..)| *known == path)?;
    let response = Response::new(kind, Body::Whole(text.into())).with("content-security-policy", POLICY);
    Some(response.with("x-content-type-options", "nosniff").with("cache-control", "no-cache"))
}
