//! Triton Inference Server (e1db8a6) with its vLLM backend (8de0c14): `/generate_stream`, text only.

use serde_json::{Value, json};

use super::errors::{Answer, Halt, require};
use super::exchange::Exchange;
use super::fields::*;
use super::run::Run;
use super::{Engine, openai};

pub const INPUTS: [(&str, &str); 10] = [
    ("text_input", "TYPE_STRING"),
    ("image", "TYPE_STRING"),
    ("stream", "TYPE_BOOL"),
    ("sampling_parameters", "TYPE_STRING"),
    ("exclude_input_in_output", "TYPE_BOOL"),
    ("return_finish_reason", "TYPE_BOOL"),
    ("return_cumulative_logprob", "TYPE_BOOL"),
    ("return_logprobs", "TYPE_BOOL"),
    ("return_num_input_tokens", "TYPE_BOOL"),
    ("return_num_output_tokens", "TYPE_BOOL"),
];
const READ: &str = "temperature top_p top_k min_p presence_penalty frequency_penalty repetition_penalty seed stop \
    stop_token_ids ignore_eos max_tokens min_tokens logprobs skip_special_tokens include_stop_str_in_output";
const OTHERS: &str = "n prompt_logprobs detokenize spaces_between_special_tokens structured_outputs logit_bias \
    allowed_token_ids bad_words extra_args lora_name";

/// The model that a path names, if `action` follows it.
pub fn model_in<'a>(path: &'a str, action: &str) -> Option<&'a str> {
    let name = path.strip_prefix("/v2/models/")?.strip_suffix(action)?;
    Some(name.strip_suffix("/versions/1").unwrap_or(name)).filter(|name| !name.contains('/'))
}

/// vLLM's parameters: those of the string, or else every field that is not an input.
fn parameters(body: &Value) -> Answer<Value> {
    let mut loose = json!({});
    for (name, value) in [body, &body["parameters"]].into_iter().filter_map(Value::as_object).flatten() {
        match INPUTS.iter().find(|(input, _)| input == name) {
            Some((_, "TYPE_BOOL")) => {
                shaped(value.is_boolean(), "attempt to access JSON non-boolean as boolean")?
            }
            Some(_) => shaped(
                items(value).iter().all(Value::is_string),
                "attempt to access JSON non-string as string",
            )?,
            None if name == "parameters" || name == "id" => {}
            None => {
                let scalar = value.is_string() || value.is_number() || value.is_boolean();
                shaped(
                    scalar,
                    &format!(
                        "parameter '{name}' has invalid type. It should be either 'int', 'bool', or 'string'."
                    ),
                )?;
                loose[name] = value.clone();
            }
        }
    }
    Ok(body["sampling_parameters"]
        .as_str()
        .map_or(loose, |text| serde_json::from_str(text).unwrap_or_default()))
}

pub fn generate(x: &mut Exchange) -> Answer {
    let (body, model) = (x.seen.body.clone(), x.model);
    if let Some(name) = model_in(x.path(), "/generate_stream").filter(|name| *name != Engine::MODEL) {
        return Err(Halt::NoModel(name.into()));
    }
    let params = parameters(&body)?;
    shaped(body["text_input"].is_string(), "expected the input 'text_input' for model 'served'")?;
    shaped(body["stream"] == true, "this stand-in only streams")?;
    require(
        body["exclude_input_in_output"] != false,
        "When streaming, `exclude_input_in_output` = False is not allowed.",
    )?;
    let adapter = params["lora_name"].as_str().unwrap_or(Engine::ADAPTER);
    require(
        adapter == Engine::ADAPTER,
        format!("LoRA {adapter} is not supported, we currently support ['adapter']"),
    )?;
    let values = pick(json!({"max_tokens": 16}), &params, READ);
    // The cause is only logged; what is reported is the crash that follows.
    let valid = well_formed(&params).and_then(|()| openai::check_vllm(&values)).is_ok()
        && unknown(&params, &[READ, OTHERS]).is_none()
        && !params.as_object().is_some_and(|params| params.values().any(Value::is_null));
    require(valid, "'NoneType' object has no attribute 'lora_name'")?;
    // JSON's keys are strings, and nothing on this way turns them into ids.
    let unbiased = params["logit_bias"].as_object().is_none_or(|biases| biases.is_empty());
    require(unbiased, "'<' not supported between instances of 'str' and 'int'")?;

    let (mut run, mut sum) = (Run::start(x, model.prompt(&body["text_input"])?, &values)?, 0.0);
    while let Some(step) = run.next(x)? {
        let drawn = &step.drawn;
        let logprobs = drawn.logprob.map(|logprob| {
            let entries =
                [(drawn.token, logprob)].into_iter().chain(drawn.top.iter().copied()).map(|(id, p)| {
                    let rank = 1 + drawn.top.iter().take_while(|(other, _)| *other != id).count();
                    (
                        id.to_string(),
                        json!({"logprob": p, "rank": rank, "decoded_token": model.detokenize(&[id])}),
                    )
                });
            [Value::from_iter(entries)]
        });
        sum += drawn.logprob.unwrap_or(0.0);
        let mut event = json!({"model_name": Engine::MODEL, "model_version": "1", "text_output": step.text});
        for (name, value) in [
            ("finish_reason", json!(step.reason().unwrap_or("None"))),
            ("cumulative_logprob", json!(sum)),
            ("logprobs", json!(json!(logprobs).to_string())),
            ("num_input_tokens", json!(run.prompt.len())),
            ("num_output_tokens", json!(1)),
        ] {
            if body[format!("return_{name}")] == true {
                event[name] = value;
            }
        }
        x.send(event)?;
    }
    Ok(())
}
