//! What Ollama tells of its models. A name here stands for backends and not for a file, so much of it is empty.

use jiff::Timestamp;
use roundhouse_api::{Caller, Error, Request, Task};
use serde_json::{Value, json};

use crate::gateway::Gateway;
use crate::server::Response;
use crate::wire::fields::Fields;
use crate::wire::reading::Reading;
use crate::wire::reply::{Encoder, merged};
use crate::wire::{Decoded, Settings};

/// Of the API that these routes follow. Clients compare it with the least that they need.
const VERSION: &str = "0.33.0";
/// Clients look for the context under the architecture's name.
const FAMILY: &str = "roundhouse";

pub(in crate::wire) fn version(_: &Gateway, _: &Caller, _: &Settings) -> Result<Response, Error> {
    Ok(Response::json(&json!({"version": VERSION})))
}

pub(in crate::wire) fn tags(gateway: &Gateway, caller: &Caller, _: &Settings) -> Result<Response, Error> {
    Ok(list(gateway, caller, |_| json!({"modified_at": time(gateway.shared.started)})))
}

pub(in crate::wire) fn running(gateway: &Gateway, caller: &Caller, _: &Settings) -> Result<Response, Error> {
    let context = |name: &str| {
        gateway.router.routes.get(name).and_then(|route| route.model_features().context).unwrap_or(0)
    };
    Ok(list(
        gateway,
        caller,
        |name| json!({"expires_at": "2200-01-01T00:00:00Z", "size_vram": 0, "context_length": context(name)}),
    ))
}

pub(in crate::wire) fn show(fields: &mut Fields, _: &mut Reading) -> Decoded {
    fields.flag("verbose")?;
    let model = [fields.text("model")?, fields.text("name")?]
        .into_iter()
        .find(|name| !name.is_empty())
        .unwrap_or_default();
    let encoder = Encoder::Alone(Box::new(|head| {
        let model_features = head.route.model_features();
        let generates = model_features.task.is_none_or(|task| task == Task::Generate);
        let capabilities = [
            ("completion", generates),
            ("tools", generates && head.route.can_chat()),
            ("thinking", model_features.thinks == Some(true)),
            ("vision", model_features.images),
            ("embedding", model_features.task == Some(Task::Embed)),
        ];
        let mut info = json!({"general.architecture": FAMILY, "general.basename": head.model});
        model_features
            .context
            .into_iter()
            .for_each(|context| info[format!("{FAMILY}.context_length")] = context.into());
        Response::json(&json!({
            "modelfile": "", "parameters": "", "template": head.route.template().unwrap_or_default(), "details": details(),
            "model_info": info, "capabilities": Value::from_iter(capabilities.into_iter().filter(|(_, has)| *has).map(|(name, _)| name)),
            "modified_at": time(head.created),
        }))
    }));
    Ok((Request { model, ..Request::default() }, encoder))
}

fn list(gateway: &Gateway, caller: &Caller, more: impl Fn(&str) -> Value) -> Response {
    let entry = |name: &String| {
        let digest = blake3::hash(name.as_bytes()).to_string();
        merged(
            json!({"name": name, "model": name, "size": 0, "digest": digest, "details": details()}),
            more(name),
        )
    };
    Response::json(&json!({"models": Value::from_iter(gateway.access.models(caller).iter().map(entry))}))
}

fn details() -> Value {
    json!({"parent_model": "", "format": "", "family": FAMILY, "families": [FAMILY], "parameter_size": "", "quantization_level": ""})
}

fn time(seconds: u64) -> String {
    Timestamp::from_second(seconds as i64).unwrap_or_default().to_string()
}
