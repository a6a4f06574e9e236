//! OpenAI's chat and completions.

mod decode;
mod encode;
mod logprobs;
mod messages;

use roundhouse_api::{Caller, Error};
use serde_json::{Value, json};

pub(super) use self::decode::{MAX_CHOICES, chat, chat_request, completion, sampling, seed, stops};
pub(super) use self::logprobs::token_entries;
use super::Settings;
use crate::gateway::Gateway;
use crate::server::Response;

pub(super) fn models(gateway: &Gateway, caller: &Caller, _: &Settings) -> Result<Response, Error> {
    let models: Value =
        gateway.access.models(caller).iter().map(|name| describe_model(gateway, name)).collect();
    Ok(Response::json(&json!({"object": "list", "data": models})))
}

pub fn model(gateway: &Gateway, caller: &Caller, name: &str) -> Result<Response, Error> {
    gateway.access.check(caller, name).map(|()| Response::json(&describe_model(gateway, name)))
}

fn describe_model(gateway: &Gateway, name: &str) -> Value {
    json!({"id": name, "object": "model", "created": gateway.shared.started, "owned_by": "roundhouse"})
}
