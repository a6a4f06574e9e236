//! OpenAI's chat and completions.

mod decode;
mod encode;
mod logprobs;
mod messages;

use roundhouse_api::Error;
use serde_json::{Value, json};

pub(super) use self::decode::{MAX_CHOICES, chat, chat_request, completion, sampling, seed, stops};
pub(super) use self::logprobs::token_entries;
use crate::response::Response;
use crate::{Catalog, ProtocolSettings};

pub(super) fn models(catalog: &dyn Catalog, _: &ProtocolSettings) -> Result<Response, Error> {
    let models: Value = catalog.allowed_models().iter().map(|name| describe_model(catalog, name)).collect();
    Ok(Response::json(&json!({"object": "list", "data": models})))
}

/// `GET /v1/models/{name}`.
pub fn get_model(catalog: &dyn Catalog, name: &str) -> Result<Response, Error> {
    catalog.authorize(name)?;
    Ok(Response::json(&describe_model(catalog, name)))
}

fn describe_model(catalog: &dyn Catalog, name: &str) -> Value {
    json!({"id": name, "object": "model", "created": catalog.started(), "owned_by": "roundhouse"})
}
