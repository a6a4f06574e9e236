//! llama.cpp's server, as of commit 3c585b3: `/completion`, which drops the ids inside a character.

use serde_json::{Value, json};

use super::Engine;
use super::errors::{Answer, require};
use super::exchange::Exchange;
use super::fields::*;
use super::model::Model;
use super::run::{End, Run, Step};

pub fn exceeded(prompt: usize, context: usize) -> String {
    format!(
        "request ({prompt} tokens) exceeds the available context size ({context} tokens), try increasing it"
    )
}

/// It refuses next to no value, and its chat route reads the same names.
pub fn values(body: &Value) -> Value {
    let read = "temperature top_k top_p min_p presence_penalty frequency_penalty repetition_penalty=repeat_penalty \
        seed stop ignore_eos logit_bias max_tokens max_tokens=max_completion_tokens max_tokens=n_predict";
    let mut values = pick(json!({"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}), body, read);
    for penalty in ["presence_penalty", "frequency_penalty", "repetition_penalty"] {
        if body["repeat_last_n"] == 0 {
            values[penalty] = Value::Null;
        }
    }
    // The limit is looked at only after a token has been drawn.
    if values["max_tokens"] == 0 {
        values["max_tokens"] = 1.into();
    }
    values
}

/// The chosen token is named by the text that its event releases.
pub fn probabilities(model: &Model, step: &Step) -> Value {
    let entry = |id: u32, logprob: Option<f32>, bytes: &[u8]| {
        let token = bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid());
        json!({"id": id, "token": token, "bytes": bytes, "logprob": logprob})
    };
    let shown = |id| if model.is_special(id) { vec![] } else { model.bytes(id) };
    let mut chosen = entry(step.drawn.token, step.drawn.logprob, step.text.as_bytes());
    chosen["top_logprobs"] = step.drawn.top.iter().map(|(id, p)| entry(*id, Some(*p), &shown(*id))).collect();
    json!([chosen])
}

pub fn generate(x: &mut Exchange) -> Answer {
    let body = x.seen.body.clone();
    shaped(body["stream"] == true, "this stand-in only streams")?;
    let mut values = values(&body);
    values["logprobs"] = json!(count(&body["n_probs"]).filter(|top| *top > 0));
    let prompt = x.model.prompt(&body["prompt"])?;
    require(!prompt.is_empty(), "\"prompt\" must not be empty")?;
    require(prompt.iter().all(|id| (*id as usize) < x.model.vocabulary), "Prompt contains invalid tokens")?;

    let mut run = Run::start(x, prompt, &values)?;
    let total = run.prompt.len();
    let event = |text: &str, ids: &[u32], predicted: usize| {
        json!({
            "index": 0, "content": text, "tokens": ids, "stop": false, "id_slot": -1,
            "tokens_predicted": predicted, "tokens_evaluated": total,
        })
    };
    for processed in [run.cached, total].into_iter().filter(|_| body["return_progress"] == true) {
        let mut progress = event("", &[], 0);
        progress["prompt_progress"] =
            json!({"total": total, "cache": run.cached, "processed": processed, "time_ms": 0});
        x.send(progress)?;
    }
    while let Some(step) = run.next(x)? {
        let predicted = run.ids.len();
        if !step.partial {
            let mut event = event(&step.text, &[step.drawn.token], predicted);
            if step.drawn.logprob.is_some() {
                event["completion_probabilities"] = probabilities(x.model, &step);
            }
            x.send(event)?;
        }
        let (reason, word) = match &step.end {
            Some(End::Token) => ("eos", ""),
            Some(End::Word(word)) => ("word", word.as_str()),
            Some(End::Length) => ("limit", ""),
            None => continue,
        };
        x.send(json!({
            "index": 0, "content": "", "tokens": [], "id_slot": 0, "stop": true, "model": Engine::MODEL,
            "tokens_predicted": predicted, "tokens_evaluated": total, "prompt": x.model.detokenize(&run.prompt),
            "truncated": total + predicted == x.model.context, "stop_type": reason, "stopping_word": word,
            "tokens_cached": total + predicted - 1,
            "timings": {"cache_n": run.cached, "prompt_n": total - run.cached, "predicted_n": predicted},
        }))?;
    }
    Ok(())
}
