//! OpenAI's wire API: one decoder into a request, and one encoder out of its events.

mod decode;
mod encode;
mod error;
mod fields;
mod messages;

use roundhouse_api::{Caller, Error, Request};
use serde_json::{Value, json};
use tokio::sync::Mutex;

use self::decode::{Decoded, decode};
use self::encode::Encoder;
pub use self::error::error_response;
use self::fields::Unknown;
use crate::config::UnknownFields;
use crate::gateway::{Gateway, unix_time};
use crate::server::{Body, Response, header_text};

/// Larger bodies are decoded off the threads that serve streams, and one at a time: parsed, they can
/// take many times their size.
const LARGE_BODY: usize = 256 << 10;
static LARGE_TURN: Mutex<()> = Mutex::const_new(());
/// Keeps the header of ignored fields within what proxies pass on.
const MAX_IGNORED_BYTES: usize = 2048;

#[derive(Clone, Copy, PartialEq)]
pub enum Api {
    Chat,
    Completions,
}

pub fn models(gateway: &Gateway, caller: &Caller) -> Response {
    let models: Value =
        gateway.access.models(caller).iter().map(|name| describe_model(gateway, name)).collect();
    Response::json(&json!({"object": "list", "data": models}))
}

pub fn model(gateway: &Gateway, caller: &Caller, name: &str) -> Result<Response, Error> {
    gateway.access.check(caller, name).map(|()| Response::json(&describe_model(gateway, name)))
}

fn describe_model(gateway: &Gateway, name: &str) -> Value {
    json!({"id": name, "object": "model", "created": gateway.started, "owned_by": "roundhouse"})
}

/// `origin` has what is known before the body is read: the id, the caller, and where to note its standing.
pub async fn generate(
    gateway: &Gateway,
    api: Api,
    origin: Request,
    body: Vec<u8>,
    policy: UnknownFields,
) -> Result<Response, Error> {
    let sample = gateway.captures.sample(&origin.caller.tenant, &body);
    let Decoded { mut request, stream, include_usage, mut unknown } = if body.len() > LARGE_BODY {
        let _turn = LARGE_TURN.lock().await;
        tokio::task::block_in_place(move || decode(api, &body))
    } else {
        decode(api, &body)
    }?;
    request = Request { id: origin.id, caller: origin.caller, standing: origin.standing, ..request };
    if request.model.is_empty() {
        request.model = gateway.access.default_model(&request.caller)?;
    }
    let route = gateway.router.routes.get(&request.model);
    let route = route.filter(|_| gateway.access.check(&request.caller, &request.model).is_ok());
    let forwarded = unknown.extract_if(.., |unknown| {
        route.is_some_and(|route| route.forward_fields.contains(&unknown.field.path))
    });
    request.forwarded = forwarded.map(|Unknown { field, .. }| (field.path, field.value)).collect();
    if let (UnknownFields::Refuse, Some(Unknown { field, nearest })) = (policy, unknown.first()) {
        let advice = nearest.map(|nearest| format!("; did you mean `{nearest}`?")).unwrap_or_default();
        return Err(Error::invalid(
            &format!("{:.200}", field.path),
            format!("is not a known parameter{advice}"),
        ));
    }
    let ignored = ignored_header(unknown);

    let encoder = Encoder {
        api,
        id: request.id.clone(),
        created: unix_time(),
        model: request.model.clone(),
        choices: request.prompts.len() * request.n,
        logprobs: request.logprobs.is_some(),
    };
    let served = async {
        let reply = gateway.generate(request).await?;
        let path = if api == Api::Chat { "/v1/chat/completions" } else { "/v1/completions" };
        sample
            .into_iter()
            .for_each(|sample| gateway.captures.keep(sample, &encoder.id, path, &encoder.model));
        let response = if stream {
            Response::new("text/event-stream", Body::Events(encoder.stream(reply.events, include_usage)))
        } else {
            encoder
                .whole(reply.events)
                .await
                .map_or_else(|error| error_response(&error), |whole| Response::json(&whole))
        };
        Ok(response.with("x-roundhouse-backend", header_text(&reply.backend)))
    };
    let response = served.await.unwrap_or_else(|error| error_response(&error));
    if ignored.is_empty() {
        return Ok(response);
    }
    gateway.ignored_fields.inc();
    Ok(response.with("x-roundhouse-ignored", ignored))
}

/// Each name once, without list positions: `num_ctx, messages[].type`.
fn ignored_header(unknown: Vec<Unknown>) -> String {
    let (mut names, mut bytes) = (Vec::new(), 0);
    for Unknown { field, .. } in unknown {
        let mut in_brackets = false;
        let name = field.path.chars().take(128).filter(|c| {
            in_brackets = *c == '[' || (in_brackets && c.is_ascii_digit());
            !(in_brackets && c.is_ascii_digit())
        });
        let name = header_text(&name.collect::<String>());
        if !names.contains(&name) {
            bytes += name.len() + 2;
            if bytes > MAX_IGNORED_BYTES {
                names.push("...".into());
                break;
            }
            names.push(name);
        }
    }
    names.join(", ")
}
