//! What Ollama tells of its models. A name here stands for backends and not for a file, so much of it is empty.

use jiff::Timestamp;
use roundhouse_api::{Error, Request, Task};
use serde_json::{Value, json};

use crate::decode_context::DecodeContext;
use crate::fields::Fields;
use crate::reply::{Encoder, merged};
use crate::response::Response;
use crate::{Catalog, Decoded, ProtocolSettings};

/// Of the API that these routes follow. Clients compare it with the least that they need.
const VERSION: &str = "0.33.0";
/// Clients look for the context under the architecture's name.
const FAMILY: &str = "roundhouse";

pub(crate) fn version(_: &dyn Catalog, _: &ProtocolSettings) -> Result<Response, Error> {
    Ok(Response::json(&json!({"version": VERSION})))
}

pub(crate) fn tags(catalog: &dyn Catalog, _: &ProtocolSettings) -> Result<Response, Error> {
    Ok(list(catalog, |_| json!({"modified_at": time(catalog.started())})))
}

pub(crate) fn running(catalog: &dyn Catalog, _: &ProtocolSettings) -> Result<Response, Error> {
    let context = |name: &str| catalog.find(name).and_then(|model| model.info().context).unwrap_or(0);
    Ok(list(
        catalog,
        |name| json!({"expires_at": "2200-01-01T00:00:00Z", "size_vram": 0, "context_length": context(name)}),
    ))
}

pub(crate) fn show(fields: &mut Fields, _: &mut DecodeContext) -> Decoded {
    fields.flag("verbose")?;
    let model = [fields.text("model")?, fields.text("name")?]
        .into_iter()
        .find(|name| !name.is_empty())
        .unwrap_or_default();
    let encoder = Encoder::Immediate(Box::new(|metadata| {
        let model_info = metadata.served_model.info();
        let generates = model_info.task.is_none_or(|task| task == Task::Generate);
        let capabilities = [
            ("completion", generates),
            ("tools", generates && metadata.served_model.can_chat()),
            ("thinking", model_info.thinks == Some(true)),
            ("vision", model_info.images),
            ("embedding", model_info.task == Some(Task::Embed)),
        ];
        let mut info = json!({"general.architecture": FAMILY, "general.basename": metadata.model});
        if let Some(context) = model_info.context {
            info[format!("{FAMILY}.context_length")] = context.into();
        }
        Response::json(&json!({
            "modelfile": "", "parameters": "", "template": metadata.served_model.template().unwrap_or_default(), "details": details(),
            "model_info": info, "capabilities": Value::from_iter(capabilities.into_iter().filter(|(_, has)| *has).map(|(name, _)| name)),
            "modified_at": time(metadata.created),
        }))
    }));
    Ok((Request { model, ..Request::default() }, encoder))
}

fn list(catalog: &dyn Catalog, more: impl Fn(&str) -> Value) -> Response {
    let entry = |name: &String| {
        let digest = blake3::hash(name.as_bytes()).to_string();
        merged(
            json!({"name": name, "model": name, "size": 0, "digest": digest, "details": details()}),
            more(name),
        )
    };
    Response::json(&json!({"models": Value::from_iter(catalog.allowed_models().iter().map(entry))}))
}

fn details() -> Value {
    json!({"parent_model": "", "format": "", "family": FAMILY, "families": [FAMILY], "parameter_size": "", "quantization_level": ""})
}

fn time(seconds: u64) -> String {
    Timestamp::from_second(seconds as i64).unwrap_or_default().to_string()
}
