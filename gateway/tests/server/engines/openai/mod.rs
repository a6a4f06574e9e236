//! `/v1/completions` and `/v1/chat/completions`, as each engine streams them.
//!
//! This follows vLLM 0.35.0 (which NIM 2 wraps), TensorRT-LLM at d18194e, Dynamo 1.6.1 and OpenAI's API
//! reference. For the others it follows the versions of their own files, and only on the chat route.

mod choice;
mod rules;
mod schema;

use choice::Choice;
pub use rules::check_vllm;
use serde_json::{Value, json};

use super::Kind::*;
use super::errors::Answer;
use super::exchange::Exchange;
use super::fields::{count, items, pick, shaped};
use super::run::{End, Run};
use super::{Engine, ollama};

fn prompt(x: &Exchange, body: &Value, chat: bool) -> Answer<Vec<u32>> {
    let switchable = matches!(x.kind, Vllm | Nim | Trtllm);
    let text = body["prompt"].as_str();
    shaped(
        chat || text.is_some() || !matches!(x.kind, Tgi | Ollama | Lmdeploy),
        "prompt: expected a string",
    )?;
    match text {
        _ if chat && x.kind == Ollama => ollama::fitted(x, &pick(json!({}), body, "messages tools")),
        _ if chat && x.kind == Tgi => x.model.chat(&pick(json!({}), body, "messages tools")),
        _ if chat => x.model.chat(body),
        Some(text) if switchable && body["add_special_tokens"] == false => Ok(x.model.encode(text, false)),
        _ => x.model.prompt(&body["prompt"]),
    }
}

/// Two completion chunks as one, as an engine sends them when its HTTP process falls behind.
fn joined(earlier: &Value, mut later: Value) -> Value {
    let growing = "text token_ids prompt_token_ids logprobs/tokens logprobs/token_logprobs logprobs/top_logprobs \
        logprobs/text_offset";
    let paths = growing.split(' ').map(|name| format!("/choices/0/{name}"));
    for path in paths.chain(["/nvext/completion_token_ids".into()]) {
        match (earlier.pointer(&path), later.pointer_mut(&path)) {
            (Some(Value::String(start)), Some(Value::String(rest))) => rest.insert_str(0, start),
            (Some(Value::Array(start)), Some(rest)) => *rest = [start, items(rest)].concat().into(),
            _ => {}
        }
    }
    later
}

pub fn generate(x: &mut Exchange) -> Answer {
    let (body, kind, chat) = (x.seen.body.clone(), x.kind, x.path() == "/v1/chat/completions");
    let mut values = rules::values(x, &body, chat)?;
    let prompt = prompt(x, &body, chat)?;
    let option = |name: &str| {
        let options = &body["stream_options"];
        options[name].as_bool().unwrap_or(kind == Trtllm && options.is_object())
    };
    let continuous =
        option("continuous_usage_stats") && matches!(kind, Vllm | Nim | Trtllm | Dynamo | Sglang);
    let name = if matches!(kind, Tgi | LlamaCpp) {
        Engine::MODEL
    } else {
        body["model"].as_str().unwrap_or(Engine::MODEL)
    };
    let (id, object) =
        if chat { ("chatcmpl-0", "chat.completion.chunk") } else { ("cmpl-0", "text_completion") };
    let chunk =
        |choices: Value| json!({"id": id, "object": object, "created": 1, "model": name, "choices": choices});
    let usage = |generated: usize, cached: Option<usize>| {
        let usage = json!({"prompt_tokens": prompt.len(), "completion_tokens": generated, "total_tokens": prompt.len() + generated});
        let details = cached.map(|cached| json!({"cached_tokens": cached}));
        pick(usage, &json!({"prompt_tokens_details": details}), "prompt_tokens_details")
    };

    let (mut generated, mut cached) = (0, 0);
    for index in 0..count(&values["n"]).unwrap_or(1) {
        let mut run = Run::start(x, prompt.clone(), &values)?;
        values["seed"] = run.seed.wrapping_add(1).into();
        cached = if index == 0 { run.cached } else { cached };
        if chat && !matches!(kind, Tgi | Ollama | Dynamo | Lmdeploy) {
            let delta = json!({"role": "assistant", "content": (kind != LlamaCpp).then_some("")});
            x.send(chunk(json!([{"index": index, "delta": delta, "finish_reason": null}])))?;
        }
        let mut choice = Choice::new(&body, !values["logprobs"].is_null());
        let (pairs, mut held) =
            (x.is_bytewise() && !chat && matches!(kind, Vllm | Nim | Trtllm | Dynamo), None);
        while let Some(step) = run.next(x)? {
            let withheld = step.end == Some(End::Token)
                && values["include_stop_str_in_output"] != true
                && match kind {
                    Lmdeploy => true,
                    // Every end token but the tokenizer's is a stop word to it.
                    Trtllm => x.model.ends.first() != Some(&step.drawn.token),
                    _ => false,
                };
            generated += usize::from(!withheld);
            let mut ids = if withheld { vec![] } else { vec![step.drawn.token] };
            let choices =
                if chat { choice.chat(x, &step, withheld) } else { choice.text(x, &run, &step, &ids) };
            for mut choice in choices {
                choice["index"] = index.into();
                let mut chunk = chunk(json!([choice]));
                if continuous && option("include_usage") {
                    chunk["usage"] = usage(generated, (kind == Trtllm).then_some(cached));
                } else if matches!(kind, Trtllm | Dynamo | OpenAi | Tgi | Sglang) {
                    chunk["usage"] = Value::Null;
                }
                let extra = body["nvext"]["extra_fields"].as_array().filter(|_| kind == Dynamo);
                if extra.is_some_and(|names| names.contains(&"completion_token_ids".into())) {
                    chunk["nvext"] = json!({"completion_token_ids": std::mem::take(&mut ids)});
                }
                match held.take() {
                    Some(earlier) => x.send(joined(&earlier, chunk))?,
                    None if pairs && step.end.is_none() => held = Some(chunk),
                    None => x.send(chunk)?,
                }
            }
        }
    }
    if option("include_usage") {
        let mut last = chunk(json!([]));
        last["usage"] = usage(generated, (!matches!(kind, Tgi | Ollama)).then_some(cached));
        x.send(last)?;
    }
    x.send("[DONE]")
}
