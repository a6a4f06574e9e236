//! The values that each engine refuses on its OpenAI routes, and those that it assumes.

use serde_json::{Value, json};

use super::schema::{self, EXTRAS, SAMPLING};
use crate::engines::Kind::{self, *};
use crate::engines::errors::{Answer, Halt, require};
use crate::engines::exchange::Exchange;
use crate::engines::fields::*;
use crate::engines::{Engine, llamacpp, lmdeploy, ollama, sglang, tgi};

/// The checks of vLLM's sampling parameters, which Triton's backend makes too.
pub fn check_vllm(values: &Value) -> Answer {
    let most = values["max_tokens"].as_f64().unwrap_or(ANY);
    within(values, &PENALTIES)?;
    within(
        values,
        &[("temperature", 0.0, 2.0), ("top_p", ABOVE_ZERO, 1.0), ("top_k", -1.0, ANY), ("min_p", 0.0, 1.0)],
    )?;
    within(
        values,
        &[("repetition_penalty", ABOVE_ZERO, ANY), ("max_tokens", 1.0, ANY), ("min_tokens", 0.0, most)],
    )?;
    require(items(&values["stop"]).iter().all(|word| word != ""), "stop cannot contain an empty string.")?;
    require(items(&values["stop"]).len() <= 4, "Too many stop strings. The max number is 4.")?;
    require(
        items(&values["stop_token_ids"]).len() <= 128,
        "Too many stop_token_ids. The max number is 128.",
    )?;
    within(values, &[("logprobs", 0.0, 20.0)])
}

/// The limits of OpenAI's own API, which Dynamo keeps too.
fn check_hosted(values: &Value, chat: bool, stops: usize) -> Answer {
    within(values, &PENALTIES)?;
    within(
        values,
        &[("temperature", 0.0, 2.0), ("top_p", 0.0, 1.0), ("max_tokens", 1.0, ANY), ("n", 1.0, 128.0)],
    )?;
    within(values, &[("logprobs", 0.0, if chat { 20.0 } else { 5.0 })])?;
    let mut biases = values["logit_bias"].as_object().into_iter().flatten();
    require(
        biases.all(|(_, by)| by.as_f64().is_some_and(|by| by.abs() <= 100.0)),
        "logit_bias must be in [-100, 100]",
    )?;
    require(items(&values["stop"]).len() <= stops, format!("stop: at most {stops} sequences are allowed"))
}

fn check_model(kind: Kind, model: &Value) -> Answer {
    match (kind, model.as_str()) {
        (Ollama, _) => ollama::check_model(model),
        (Sglang | Trtllm | LlamaCpp | Tgi, _) | (Vllm | Nim, None) | (_, Some(Engine::MODEL)) => Ok(()),
        (Vllm | Nim | Lmdeploy | Dynamo, Some(Engine::ADAPTER)) => Ok(()),
        (_, name) => Err(Halt::NoModel(name.unwrap_or_default().into())),
    }
}

/// The values that a request comes to, under the names that `Run` reads.
pub fn values(x: &mut Exchange, body: &Value, chat: bool) -> Answer<Value> {
    let (kind, model) = (x.kind, x.model);
    schema::check(kind, body, chat)?;
    check_model(kind, &body["model"])?;
    let orphan = count(&body["top_logprobs"]).is_some_and(|top| top > 0) && body["logprobs"] != true;
    require(!orphan || matches!(kind, Sglang | Tgi | Ollama), "top_logprobs requires logprobs to be true")?;
    let logprobs =
        if chat { alternatives(&body["logprobs"], &body["top_logprobs"]) } else { body["logprobs"].clone() };
    let read = |defaults: Value, extras: &str| {
        let newer = if chat { "max_tokens=max_completion_tokens" } else { "" };
        let base = json!({"logprobs": logprobs, "max_tokens": (!chat && kind != Trtllm).then_some(16)});
        let base = pick(base, &defaults, "temperature top_p top_k min_p repetition_penalty");
        [SAMPLING, "n logit_bias", extras, newer].iter().fold(base, |values, names| pick(values, body, names))
    };
    let mut values;
    match kind {
        Vllm | Nim => {
            let scored = count(&body["prompt_logprobs"]).is_some_and(|top| top > 0);
            require(!scored, "`prompt_logprobs` are not available when `stream=True`.")?;
            require(body["suffix"].is_null(), "suffix is not currently supported")?;
            let plain =
                |salt: &str| (1..=128).contains(&salt.len()) && !salt.contains(['@', '/', '\\', '\0']);
            let salted = body["cache_salt"].is_null() || body["cache_salt"].as_str().is_some_and(plain);
            require(
                salted,
                "Parameter 'cache_salt' must have 1 to 128 characters, and no '@', '/', '\\' or NUL.",
            )?;
            values = pick(read(model.defaults.clone(), EXTRAS), body, "cache_salt");
            // To echo the prompt alone, it draws one token and shows none.
            if body["echo"] == true && values["max_tokens"] == 0 {
                values["max_tokens"] = 1.into();
            }
            check_vllm(&values)?;
        }
        Trtllm => {
            values = pick(read(Value::Null, EXTRAS), body, "cache_salt");
            require(body["suffix"].is_null(), "suffix is not supported")?;
            within(&values, &[("temperature", 0.0, ANY), ("top_p", 0.0, 1.0), ("top_k", 0.0, ANY)])?;
            within(&values, &[("max_tokens", 1.0, ANY), ("logprobs", 0.0, 20.0)])?;
        }
        Dynamo => {
            values = pick(
                pick(read(model.defaults.clone(), EXTRAS), body, "cache_salt"),
                &body["nvext"],
                "cache_salt",
            );
            check_hosted(&values, chat, 32)?;
            within(&values, &[("top_p", ABOVE_ZERO, 1.0), ("top_k", -1.0, ANY), ("min_p", 0.0, 1.0)])?;
            within(&values, &[("repetition_penalty", ABOVE_ZERO, 2.0)])?;
            require(items(&values["stop_token_ids"]).len() <= 32, "Maximum of 32 stop token IDs allowed")?;
            require(values["stop"] != json!([]), "Validation: Stop sequences array cannot be empty")?;
            // Checked, and then read by no worker.
            values["logit_bias"] = Value::Null;
        }
        Sglang => {
            values = pick(
                read(model.defaults.clone(), EXTRAS),
                body,
                "cache_salt include_stop_str_in_output=no_stop_trim",
            );
            let suffix = body["model"].as_str().and_then(|name| Some(name.split_once(':')?.1));
            sglang::check(&values, suffix.or(body["lora_path"].as_str()))?;
        }
        Lmdeploy => {
            let read = format!("{} logit_bias n seed logprobs", lmdeploy::READ);
            values = pick(lmdeploy::defaults(model), body, &read);
            values = pick(values, body, "max_tokens=max_completion_tokens min_tokens=min_new_tokens");
            values["logprobs"] = logprobs;
            within(&values, &[("max_tokens", 1.0, ANY), ("min_p", 0.0, 1.0), ("logprobs", 0.0, 20.0)])?;
            lmdeploy::check(model, &mut values)?;
        }
        LlamaCpp => {
            values = llamacpp::values(body);
            values["logprobs"] = json!(count(&logprobs).map(|_| count(&body["top_logprobs"]).unwrap_or(20)));
        }
        Ollama => {
            values = pick(
                json!({"temperature": 1, "top_p": 1, "top_k": 40, "logprobs": logprobs}),
                body,
                SAMPLING,
            );
            within(&values, &[("logprobs", 0.0, 20.0)])?;
        }
        Tgi => {
            let greedy = body["temperature"].as_f64() == Some(0.0);
            let params = json!({
                "do_sample": !greedy, "temperature": body["temperature"].as_f64().filter(|_| !greedy),
                "repetition_penalty": body["presence_penalty"].as_f64().map(|penalty| penalty + 2.0),
            });
            let read = "top_p frequency_penalty seed stop max_new_tokens=max_tokens \
                max_new_tokens=max_completion_tokens top_n_tokens=top_logprobs";
            values = tgi::values(x, &pick(params, body, read))?;
        }
        OpenAi | Triton => {
            values = read(Value::Null, "");
            check_hosted(&values, chat, 4)?;
        }
    }
    if !chat && matches!(kind, Trtllm | Dynamo) && values["logprobs"] == 0 {
        values["logprobs"] = Value::Null;
    }
    let echoes = !chat && body["echo"] == true && matches!(kind, Vllm | Nim | Sglang | OpenAi);
    values["score_prompt"] = (echoes && !values["logprobs"].is_null()).into();
    Ok(values)
}
