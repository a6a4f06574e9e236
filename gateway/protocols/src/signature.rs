//! Carries a tool call's [`Signature`] through clients that know nothing of it. The one thing that every client
//! sends back is the call's id, so the signature travels at the end of that, and the gateway keeps no state.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use roundhouse_api::{Message, Signature};

/// Like the signature after it, this has only characters that Anthropic's API allows in an id.
const SEPARATOR: &str = "__sig_";

pub(crate) fn append(id: &mut String, signature: &Signature) {
    id.push_str(SEPARATOR);
    BASE64_URL_SAFE_NO_PAD.encode_string(serde_json::to_vec(signature).unwrap_or_default(), id);
}

/// Returns the engine's own id and the signature, if `id` has one.
pub(crate) fn split(id: &str) -> Option<(&str, Signature)> {
    let (own, encoded) = id.split_once(SEPARATOR)?;
    let json = BASE64_URL_SAFE_NO_PAD.decode(encoded).ok()?;
    Some((own, serde_json::from_slice(&json).ok()?))
}

/// Takes the signatures out of a message's ids, so that templates and engines see the ids that they gave.
pub(crate) fn restore(message: &mut Message) {
    for call in &mut message.tool_calls {
        if let Some((own, signature)) = split(&call.id) {
            call.id = own.to_owned();
            call.signature = Some(signature.into());
        }
    }
    if let Some((own, _)) = message.tool_call_id.as_deref().and_then(split) {
        message.tool_call_id = Some(own.to_owned());
    }
}
