//! Text Generation Inference 3.3.6 (db931fc): `/generate_stream`, which refuses inside a 200.

use serde_json::{Value, json};

use super::errors::{Answer, require};
use super::exchange::Exchange;
use super::fields::*;
use super::run::{End, Run};

/// Checks native parameters, which the chat route makes too, and gives the values that they mean.
pub fn values(x: &mut Exchange, params: &Value) -> Answer<Value> {
    shaped(!params["stop"].is_string(), "stop: invalid type: string, expected a sequence")?;
    let unsigned = ["seed", "max_new_tokens", "top_n_tokens"]
        .iter()
        .all(|name| params[name].is_null() || params[name].is_u64());
    shaped(unsigned, "invalid value: expected an unsigned integer")?;
    shaped(params["top_k"].as_f64().is_none_or(|top| top <= i32::MAX.into()), "top_k: expected i32")?;
    x.begin(200)?;
    let number = |name: &str| params[name].as_f64().map(|value| value as f32);
    for name in ["temperature", "repetition_penalty", "top_k", "max_new_tokens"] {
        require(number(name).is_none_or(|value| value > 0.0), format!("`{name}` must be strictly positive"))?;
    }
    for name in ["top_p", "typical_p"] {
        let holds = number(name).is_none_or(|value| value > 0.0 && value < 1.0);
        require(holds, format!("`{name}` must be > 0.0 and < 1.0"))?;
    }
    within(params, &[PENALTIES[1], ("top_n_tokens", 0.0, 5.0), ("best_of", 1.0, 1.0)])?;
    let stops = items(&params["stop"]).len();
    require(stops <= 4, format!("`stop` supports up to 4 stop sequences. Given: {stops}"))?;
    require(
        params["decoder_input_details"] != true,
        "`decoder_input_details` == true is not supported when streaming",
    )?;

    let values = json!({"logprobs": 0, "skip_special_tokens": false, "include_stop_str_in_output": true});
    let read = "temperature top_k top_p repetition_penalty frequency_penalty seed stop max_tokens=max_new_tokens \
        logprobs=top_n_tokens";
    let mut values = pick(values, params, read);
    // A temperature of 1 alone does not make it sample.
    let filtered = ["top_k", "top_p", "typical_p"].iter().any(|name| number(name).is_some());
    if params["do_sample"] != true && !filtered && number("temperature").is_none_or(|value| value == 1.0) {
        values["temperature"] = 0.into();
    }
    Ok(values)
}

pub fn generate(x: &mut Exchange) -> Answer {
    let (body, model) = (x.seen.body.clone(), x.model);
    let params = body.get("parameters").cloned().unwrap_or(json!({"do_sample": true}));
    shaped(body["inputs"].is_string(), "inputs: expected a string")?;
    well_formed(&params)?;
    let strict = ["stop", "do_sample", "details"].iter().all(|name| params.get(name) != Some(&Value::Null));
    shaped(strict, "parameters: invalid type: null")?;
    let values = values(x, &params)?;
    require(body["inputs"] != "", "`inputs` cannot be empty")?;
    within(&params, &[("truncate", 1.0, model.context as f64 - 1.0)])?;
    let mut prompt = model.prompt(&body["inputs"])?;
    prompt.drain(..prompt.len().saturating_sub(count(&params["truncate"]).unwrap_or(usize::MAX)));

    let mut run = Run::start(x, prompt, &values)?;
    let token = |id, text: &str, logprob| json!({"id": id, "text": text, "logprob": logprob, "special": model.is_special(id)});
    while let Some(step) = run.next(x)? {
        let chosen = token(step.drawn.token, &step.text, step.drawn.logprob);
        let mut event =
            json!({"index": run.ids.len(), "token": chosen, "generated_text": null, "details": null});
        if !step.drawn.top.is_empty() {
            event["top_tokens"] =
                step.drawn.top.iter().map(|&(id, p)| token(id, &model.detokenize(&[id]), Some(p))).collect();
        }
        if let Some(end) = step.end {
            let plain: Vec<u32> = run.ids.iter().copied().filter(|id| !model.is_special(*id)).collect();
            let before = body["inputs"].as_str().filter(|_| params["return_full_text"] == true);
            event["generated_text"] = format!("{}{}", before.unwrap_or(""), model.detokenize(&plain)).into();
            let reason = match end {
                End::Token => "eos_token",
                End::Word(_) => "stop_sequence",
                End::Length => "length",
            };
            event["details"] = json!((params["details"] == true).then(|| json!({
                "finish_reason": reason, "generated_tokens": run.ids.len(),
                "seed": (values["temperature"] != 0).then_some(run.seed), "input_length": run.prompt.len(),
            })));
        }
        x.send(event)?;
    }
    Ok(())
}
