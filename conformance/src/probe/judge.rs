//! Sorts a reply into an answer, a clean refusal or a failure.

use std::rc::Rc;

use serde_json::Value;

use super::{NotPassed, Outcome, assure, need, skip};
use crate::schema::{self, Nulls};
use crate::wire::{CHAT, COMPLETIONS, Reply, Request, excerpt, items};

pub(crate) fn count(reply: &Reply, name: &str) -> Outcome<u64> {
    reply.count(name).map_or_else(|| skip(&format!("the server does not report `{name}`")), Ok)
}

/// A whole reply, or each chunk of a stream, must have this shape.
pub(crate) fn shaped(reply: &Reply, shape: &'static str, nulls: Nulls) -> Outcome {
    if reply.events.is_empty() {
        assure!(reply.json.is_object(), "{}", reply.summary());
        return schema::validate(shape, nulls, &reply.json).map_err(NotPassed::Failed);
    }
    reply.chunks().try_for_each(|chunk| schema::validate(shape, nulls, chunk)).map_err(NotPassed::Failed)
}

pub(super) fn unsupported(reply: &Reply) -> NotPassed {
    NotPassed::Unsupported(format!("status {}: {}", reply.status, excerpt(reply.message().trim())))
}

pub(crate) fn served(request: &Request, reply: Rc<Reply>) -> Outcome<Rc<Reply>> {
    if reply.is_ok() {
        if let Some(error) = reply.late_error() {
            return Err(NotPassed::Failed(format!("status 200, then {}", excerpt(&error.to_string()))));
        }
        let generates = [CHAT, COMPLETIONS].contains(&request.path.as_str());
        assure!(!generates || !reply.choices.is_empty(), "no choice, in {}", reply.summary());
        return Ok(reply);
    }
    let too_long = reply.json["error"]["code"] == "context_length_exceeded";
    need!(!too_long, "the model's context is too small for this check");
    match reply.status {
        404 | 405 | 501 => Err(unsupported(&reply)),
        400 | 422 if names_a_parameter(request, &reply) => Err(unsupported(&reply)),
        400 | 422 => {
            Err(NotPassed::Failed(format!("a refusal that names no parameter, {}", reply.summary())))
        }
        _ => Err(NotPassed::Failed(reply.summary())),
    }
}

fn names_a_parameter(request: &Request, reply: &Reply) -> bool {
    let complaint = format!("{} {}", reply.message(), reply.json["error"]["param"]).to_lowercase();
    let words = Vec::from_iter(complaint.split(|c: char| !c.is_alphanumeric() && c != '_'));
    let fields = request.json.as_object().into_iter().flatten().map(|(name, _)| name.as_str());
    let messages = items(&request.json["messages"]);
    let roles = messages.iter().map(|message| &message["role"]);
    let parts = messages.iter().flat_map(|message| items(&message["content"])).map(|part| &part["type"]);
    let inner =
        roles.chain(parts).chain([&request.json["response_format"]["type"]]).filter_map(Value::as_str);
    let mut names = fields.chain(inner).filter(|name| !["model", "text"].contains(name));
    // People write "tool" for `tools`, and "image" for `image_url`.
    let short = |name: &str| words.contains(&name.trim_end_matches('s').trim_end_matches("_url"));
    complaint.contains("support") || names.any(|name| words.contains(&name) || short(name))
}
