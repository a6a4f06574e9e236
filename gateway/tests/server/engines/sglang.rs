//! SGLang 1.0.1: `/generate`, whose text, ids and logprobs are cumulative.

use roundhouse_engine::SampledToken;
use serde_json::{Value, json};

use super::Engine;
use super::errors::{Answer, Halt, require};
use super::exchange::Exchange;
use super::fields::*;
use super::run::{End, Run};

const READ: &str = "temperature top_p top_k min_p frequency_penalty presence_penalty repetition_penalty stop \
    stop_token_ids ignore_eos logit_bias skip_special_tokens";
const OTHERS: &str = "max_new_tokens min_new_tokens sampling_seed no_stop_trim stop_regex n beam_width json_schema \
    regex ebnf structural_tag spaces_between_special_tokens stream_interval custom_params watermark \
    choice use_remaining_context";
const RENAMED: &str = "max_tokens=max_new_tokens min_tokens=min_new_tokens seed=sampling_seed include_stop_str_in_output=no_stop_trim";

/// The checks that its OpenAI routes share.
pub fn check(values: &Value, adapter: Option<&str>) -> Answer {
    let most = values["max_tokens"].as_f64().unwrap_or(ANY);
    within(values, &PENALTIES)?;
    within(values, &[("temperature", 0.0, ANY), ("top_p", ABOVE_ZERO, 1.0), ("min_p", 0.0, 1.0)])?;
    within(
        values,
        &[("repetition_penalty", ABOVE_ZERO, 2.0), ("max_tokens", 0.0, ANY), ("min_tokens", 0.0, most)],
    )?;
    let top_k = values["top_k"].as_i64().unwrap_or(-1);
    require(top_k == -1 || top_k > 0, format!("top_k must be -1 (disable) or at least 1, got {top_k}."))?;
    require(
        values["seed"].is_null() || values["seed"].is_i64(),
        "sampling_seed must be in [-2**63, 2**63 - 1]",
    )?;
    let adapter = adapter.unwrap_or(Engine::ADAPTER);
    require(adapter == Engine::ADAPTER, format!("Got LoRA adapter that has never been loaded: {adapter}"))
}

pub fn generate(x: &mut Exchange) -> Answer {
    let body = x.seen.body.clone();
    let params = body.get("sampling_params").filter(|params| !params.is_null()).cloned().unwrap_or(json!({}));
    well_formed(&params)?;
    if let Some(name) = unknown(&params, &[READ, OTHERS]) {
        return Err(Halt::Malformed(format!("unknown field `{name}`")));
    }
    shaped(params["logit_bias"].is_null() || params["logit_bias"].is_object(), "logit_bias: expected a map")?;
    shaped(body["stream"] == true, "this stand-in only streams")?;
    x.begin(200)?;
    require(
        body["text"].is_null() != body["input_ids"].is_null(),
        "Either text or input_ids should be provided.",
    )?;
    let prompt = x.model.prompt(&body[if body["text"].is_null() { "input_ids" } else { "text" }])?;
    let scored_from = count(&body["logprob_start_len"]).filter(|_| body["return_logprob"] == true);
    let values = json!({
        "max_tokens": params.get("max_new_tokens").is_none().then_some(128), "cache_salt": body["cache_salt"],
        "logprobs": alternatives(&body["return_logprob"], &body["top_logprobs_num"]),
        "score_prompt": scored_from.is_some(),
    });
    let values = pick(pick(values, &params, READ), &params, RENAMED);
    check(&values, body["lora_path"].as_str())?;

    let mut run = Run::start(x, prompt, &values)?;
    let (mut text, mut drawn) = (String::new(), Vec::new());
    let event = |run: &Run, text: &str, drawn: &[SampledToken], reason: Value| {
        let mut meta = json!({
            "id": body["rid"].as_str().unwrap_or("0"), "finish_reason": reason, "prompt_tokens": run.prompt.len(),
            "weight_version": "default", "completion_tokens": run.ids.len(), "cached_tokens": run.cached,
        });
        // Nothing is said of the token that scoring starts at.
        let start = scored_from
            .and_then(|at| Some(SampledToken { token: *run.prompt.get(at)?, ..SampledToken::default() }));
        let input: Vec<_> =
            start.into_iter().chain(run.scores.iter().skip(scored_from.unwrap_or(0)).cloned()).collect();
        for (side, all) in [("input", &input[..]), ("output", drawn)] {
            let top = |one: &SampledToken| {
                json!(
                    one.logprob.map(|_| Value::from_iter(one.top.iter().map(|(id, p)| json!([p, id, null]))))
                )
            };
            if let Some(alternatives) = count(&values["logprobs"]) {
                let chosen = all.iter().map(|one| json!([one.logprob, one.token, null]));
                meta[format!("{side}_token_logprobs")] = chosen.collect();
                if alternatives > 0 {
                    meta[format!("{side}_top_logprobs")] = all.iter().map(top).collect();
                }
            }
        }
        json!({"text": text, "output_ids": run.ids, "meta_info": meta})
    };
    while let Some(step) = run.next(x)? {
        let reason = match step.end {
            Some(End::Token) => json!({"type": "stop", "matched": step.drawn.token}),
            Some(End::Word(word)) => json!({"type": "stop", "matched": word}),
            Some(End::Length) => json!({"type": "length", "length": run.ids.len()}),
            None => Value::Null,
        };
        text += &step.text;
        drawn.push(step.drawn);
        if !(x.is_bytewise() && reason.is_null() && drawn.len() % 2 == 1) {
            x.send(event(&run, &text, &drawn, reason))?;
        }
    }
    if drawn.is_empty() {
        x.send(event(&run, "", &[], json!({"type": "length", "length": 0})))?;
    }
    x.send("[DONE]")
}
