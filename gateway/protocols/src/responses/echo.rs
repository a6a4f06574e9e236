//! The request's settings, as a response repeats them. OpenAI's description of the API and that of Open Responses
//! each require fields that a request may leave out, so those get their defaults here.

use roundhouse_api::{Sampling, SamplingOverrides};
use serde_json::{Value, json};

use crate::fields::Fields;
use crate::reply::{ReplyMetadata, merged};

/// What a response says of its request.
pub(super) struct Echo {
    fields: Value,
    pub(super) sampling: SamplingOverrides,
}

impl Echo {
    /// It takes no field, and checks none: the decoder does that afterwards.
    pub(super) fn of(request: &Fields) -> Self {
        let mut fields = json!({
            "instructions": null, "max_output_tokens": null, "max_tool_calls": null, "metadata": {},
            "parallel_tool_calls": true, "prompt_cache_key": null, "reasoning": {}, "safety_identifier": null,
            "text": {}, "tool_choice": "auto", "tools": [], "top_logprobs": 0,
        });
        for (name, value) in fields.as_object_mut().into_iter().flatten() {
            if let Some(given) = request.peek(name) {
                *value = given.clone();
            }
        }
        fill(&mut fields["reasoning"], json!({"effort": null, "summary": null}));
        fill(&mut fields["text"], json!({"format": {"type": "text"}}));
        if let Some(format) = fields.pointer_mut("/text/format")
            && format["type"] == "json_schema"
        {
            fill(format, json!({"name": "reply", "description": "", "strict": false}));
        }
        if fields["tool_choice"]["type"] == "allowed_tools" {
            fill(&mut fields["tool_choice"], json!({"mode": "auto"}));
        }
        for tool in fields["tools"].as_array_mut().into_iter().flatten() {
            if tool["type"] == "function" {
                fill(tool, json!({"description": null, "parameters": null, "strict": false}));
            }
        }
        Self { fields, sampling: SamplingOverrides::default() }
    }

    /// The sampling values are those in effect, which may be the model's defaults.
    pub(super) fn fields(&self, metadata: &ReplyMetadata) -> Value {
        let defaults = metadata.served_model.sampling_defaults().over(Sampling::default());
        let sampling = self.sampling.over(defaults);
        let settled = json!({
            "temperature": sampling.temperature, "top_p": sampling.top_p,
            "presence_penalty": sampling.presence_penalty, "frequency_penalty": sampling.frequency_penalty,
            "background": false, "previous_response_id": null, "service_tier": "default", "store": false,
            "truncation": "disabled",
        });
        merged(settled, self.fields.clone())
    }
}

/// Gives an object each of `defaults` that it lacks, or has as null.
fn fill(object: &mut Value, defaults: Value) {
    let (Value::Object(object), Value::Object(defaults)) = (object, defaults) else { return };
    for (name, default) in defaults {
        let value = object.entry(name).or_insert(Value::Null);
        if value.is_null() {
            *value = default;
        }
    }
}
