//! Hosted APIs that take OpenAI's chat requests but refuse some of their fields, known by their host's name. The
//! operator's `fields` come before what is said here.

use serde_json::{Value, json};

use crate::Url;

/// How one provider's chat requests differ from those of the `openai` driver.
pub(crate) struct Host {
    /// A leading `*` stands for any start.
    names: &'static [&'static str],
    /// Our name for a field, and the provider's if it has one.
    pub(crate) fields: &'static [(&'static str, Option<&'static str>)],
    /// Sampling values that it leaves neutral by itself. Some of its models refuse even the neutral value, so these
    /// are sent only when they are another.
    pub(crate) neutral_defaults: &'static [&'static str],
    pub(crate) finish: fn(&mut Value),
}

const PENALTIES: &[&str] = &["presence_penalty", "frequency_penalty"];
const SAMPLING: &[&str] = &["temperature", "top_p", "presence_penalty", "frequency_penalty"];
const NO_REASONING: (&str, Option<&str>) = ("reasoning_content", None);
const NO_DETAILS: (&str, Option<&str>) = ("reasoning_details", None);
const NO_EXTRA_CONTENT: (&str, Option<&str>) = ("extra_content", None);
/// Reasoning models refuse stop strings, and the gateway finds them by itself.
const NO_STOP: (&str, Option<&str>) = ("stop", None);

const PLAIN: Host = Host { names: &[], fields: &[], neutral_defaults: PENALTIES, finish: |_| {} };
const GEMINI: &str = "generativelanguage.googleapis.com";
const VERTEX: &str = "*aiplatform.googleapis.com";

const HOSTS: [Host; 7] = [
    Host {
        names: &["api.openai.com", "*.api.openai.com", "*.openai.azure.com", "*.cognitiveservices.azure.com"],
        fields: &[
            ("max_tokens", Some("max_completion_tokens")),
            NO_STOP,
            NO_REASONING,
            NO_DETAILS,
            NO_EXTRA_CONTENT,
        ],
        neutral_defaults: SAMPLING,
        ..PLAIN
    },
    Host {
        names: &[GEMINI, VERTEX],
        fields: &[NO_REASONING, NO_DETAILS],
        finish: sign_foreign_calls,
        ..PLAIN
    },
    Host {
        names: &["api.mistral.ai", "codestral.mistral.ai"],
        fields: &[
            ("seed", Some("random_seed")),
            ("stream_options", None),
            NO_REASONING,
            NO_DETAILS,
            NO_EXTRA_CONTENT,
        ],
        finish: shorten_call_ids,
        ..PLAIN
    },
    Host {
        names: &["api.groq.com", "api.cerebras.ai"],
        fields: &[("reasoning_content", Some("reasoning")), NO_DETAILS, NO_EXTRA_CONTENT],
        ..PLAIN
    },
    Host { names: &["api.x.ai"], fields: &[NO_STOP], ..PLAIN },
    Host { names: &["api.anthropic.com"], neutral_defaults: SAMPLING, ..PLAIN },
    Host { names: &["openrouter.ai"], ..PLAIN },
];

impl Host {
    pub(crate) fn at(url: &Url) -> Option<&'static Self> {
        HOSTS.iter().find(|host| host.names.iter().any(|name| is_called(url, name)))
    }
}

fn is_called(url: &Url, name: &str) -> bool {
    let Some((host, _)) = url.name() else { return false };
    name.strip_prefix('*').map_or(host == name, |end| host.ends_with(end))
}

/// The `api_prefix` of a host whose paths have no `/v1` before `/chat/completions`.
pub fn known_api_prefix(url: &Url) -> Option<&'static str> {
    match url.path() {
        "" if is_called(url, GEMINI) => Some("/v1beta/openai"),
        path if path.ends_with("/openai") && is_called(url, GEMINI) => Some("/"),
        path if path.ends_with("/openapi") && is_called(url, VERTEX) => Some("/"),
        _ => None,
    }
}

fn messages(body: &mut Value) -> impl Iterator<Item = &mut Value> {
    body["messages"].as_array_mut().into_iter().flatten()
}

/// Gemini refuses a turn whose first call has no signature. For another model's call, it takes this one.
fn sign_foreign_calls(body: &mut Value) {
    let is_gemini = body["model"].as_str().is_some_and(|model| model.contains("gemini"));
    for call in messages(body).filter_map(|message| message.pointer_mut("/tool_calls/0")) {
        if is_gemini && call.get("extra_content").is_none() {
            call["extra_content"] =
                json!({"google": {"thought_signature": "skip_thought_signature_validator"}});
        }
    }
}

/// Mistral takes only ids of nine letters and digits, as its own are.
fn shorten_call_ids(body: &mut Value) {
    let shorten = |id: &mut Value| {
        if let Value::String(id) = id
            && (id.len() != 9 || !id.bytes().all(|byte| byte.is_ascii_alphanumeric()))
        {
            *id = blake3::hash(id.as_bytes()).to_hex()[..9].to_owned();
        }
    };
    for message in messages(body) {
        message.get_mut("tool_call_id").into_iter().for_each(shorten);
        let calls = message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten();
        calls.filter_map(|call| call.get_mut("id")).for_each(shorten);
    }
}
