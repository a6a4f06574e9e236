//! What a new user is told to try.

use std::net::{Ipv4Addr, SocketAddr};

use roundhouse_api::Task;
use roundhouse_router::Router;
use serde_json::json;

pub(super) fn greeting(scheme: &str, address: SocketAddr, router: &Router, open: bool) -> String {
    let routes = &router.routes;
    let reachable =
        if address.ip().is_unspecified() { (Ipv4Addr::LOCALHOST, address.port()).into() } else { address };
    let (path, body) = match routes.first_key_value() {
        Some((model, route)) if route.features().task == Some(Task::Embed) => {
            ("embeddings", json!({"model": model, "input": "Hello!"}))
        }
        Some((model, route)) if route.features().task == Some(Task::Rerank) => (
            "rerank",
            json!({"model": model, "query": "Which is a colour?", "documents": ["Tuesday", "Green"]}),
        ),
        Some((model, route)) if route.can_chat() => {
            ("chat/completions", json!({"model": model, "messages": [{"role": "user", "content": "Hello!"}]}))
        }
        first => {
            ("completions", json!({"model": first.map(|(model, _)| model), "prompt": "Once upon a time"}))
        }
    };
    let key = if open { "" } else { " -H \"Authorization: Bearer $KEY\"" };
    format!(
        "Serving {} at {scheme}://{address}\nTry it:\n  curl {scheme}://{reachable}/v1/{path}{key} -H 'Content-Type: application/json' -d '{}'",
        Vec::from_iter(routes.keys().cloned()).join(", "),
        body.to_string().replace('\'', r"'\''"),
    )
}
