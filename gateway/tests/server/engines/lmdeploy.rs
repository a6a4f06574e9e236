//! LMDeploy 0.18.0, on its PyTorch engine with `logprobs_mode` set: `/generate`, which is incremental.

use roundhouse_engine::SampledToken;
use serde_json::{Value, json};

use super::errors::{Answer, require};
use super::exchange::Exchange;
use super::fields::*;
use super::model::Model;
use super::run::{End, Run};

pub const READ: &str =
    "temperature top_p top_k min_p repetition_penalty max_tokens stop ignore_eos skip_special_tokens";

pub fn defaults(model: &Model) -> Value {
    pick(json!({"temperature": 0.8, "top_k": 50}), &model.defaults, READ)
}

/// Also turns stop strings into ids, which loses those of several tokens.
pub fn check(model: &Model, values: &mut Value) -> Answer {
    within(values, &[("top_p", ABOVE_ZERO, 1.0), ("top_k", 0.0, ANY), ("temperature", 0.0, 2.0)])?;
    let words = values["stop"].take();
    let words = items(&words).iter().filter_map(Value::as_str).map(|word| model.encode(word, false));
    let ids = words.filter(|ids| ids.len() == 1).map(|ids| json!(ids[0]));
    values["stop_token_ids"] = ids.chain(items(&values["stop_token_ids"]).iter().cloned()).collect();
    Ok(())
}

pub fn generate(x: &mut Exchange) -> Answer {
    let body = x.seen.body.clone();
    shaped(body.get("max_tokens") != Some(&Value::Null), "max_tokens: Input should be a valid integer")?;
    shaped(body["stream"] == true, "this stand-in only streams")?;
    let (scored, top) = (body["return_logprob"] == true, count(&body["top_logprobs_num"]).unwrap_or(0));
    require(scored || top == 0, "top_logprobs_num requires return_logprob=True.")?;
    let given: Vec<_> =
        [&body["prompt"], &body["input_ids"]].into_iter().filter(|one| !one.is_null()).collect();
    require(given.len() == 1, "You must specify exactly one of prompt or input_ids")?;
    require(given[0] != "", "The prompt must not be an empty string")?;
    let scored_from = count(&body["logprob_start_len"]);
    require(scored || scored_from.is_none(), "logprob_start_len requires return_logprob=True.")?;
    let values =
        json!({"max_tokens": 128, "logprobs": scored.then_some(top), "score_prompt": scored_from.is_some()});
    let mut values = pick(pick(pick(values, &defaults(x.model), READ), &body, READ), &body, "stop_token_ids");
    match scored_from {
        Some(_) => require(values["max_tokens"] == 0, "logprob_start_len requires max_tokens=0.")?,
        None => within(&values, &[("max_tokens", 1.0, ANY)])?,
    }
    check(x.model, &mut values)?;

    let mut run = Run::start(x, x.model.prompt(given[0])?, &values)?;
    let input = run.scores.split_off(scored_from.unwrap_or(0).min(run.scores.len()));
    let (prompt_tokens, mut counted) = (run.prompt.len(), 0);
    let mut event = |text: &str, output: &[SampledToken], reason: Option<&str>| {
        counted += output.len();
        let mut meta = json!({
            "prompt_tokens": prompt_tokens, "completion_tokens": counted, "routed_experts": null,
            "finish_reason": reason.map(|reason| json!({"type": reason})),
        });
        for (side, all) in [("output", output), ("input", &input)] {
            let list = |wanted: bool, entry: fn(&SampledToken) -> Value| {
                json!((wanted && !all.is_empty()).then(|| Value::from_iter(all.iter().map(entry))))
            };
            meta[format!("{side}_token_logprobs")] = list(scored, |one| json!([one.logprob, one.token]));
            meta[format!("{side}_top_logprobs")] =
                list(top > 0, |one| one.top.iter().map(|(id, p)| json!([p, id])).collect());
        }
        json!({"text": text, "output_ids": Value::from_iter(output.iter().map(|one| one.token)), "meta_info": meta})
    };
    while let Some(step) = run.next(x)? {
        if step.end != Some(End::Token) {
            x.send(event(&step.text, &[step.drawn], None))?;
            continue;
        }
        // The stop token is neither sent nor counted, unless it is asked for; then it is spelled out too.
        x.send(event("", &[], None))?;
        x.send(match body["include_stop_str_in_output"] == true {
            true => event(&x.model.detokenize(&[step.drawn.token]), &[step.drawn], Some("stop")),
            false => event("", &[], Some("stop")),
        })?;
        return x.send("[DONE]");
    }
    x.send(event("", &[], Some("length")))?;
    x.send("[DONE]")
}
