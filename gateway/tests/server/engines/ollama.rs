//! Ollama 0.33.0 (fb30760): `/api/generate` and `/api/chat`, which cut what does not fit.

use std::sync::atomic::Ordering::SeqCst;

use serde_json::{Value, json};

use super::errors::{Answer, Halt, require};
use super::exchange::Exchange;
use super::fields::*;
use super::run::Run;
use super::{Engine, llamacpp};

pub const CREATED: &str = "2026-01-01T00:00:00Z";

pub fn check_model(name: &Value) -> Answer {
    let name = name.as_str().unwrap_or_default();
    let known = name.strip_suffix(":latest").unwrap_or(name).eq_ignore_ascii_case(Engine::MODEL);
    if known { Ok(()) } else { Err(Halt::NoModel(name.into())) }
}

pub fn defaults() -> Value {
    json!({"temperature": 0.8, "top_k": 40, "top_p": 0.9})
}

/// Loads the model, and gives the context in effect.
fn load(x: &Exchange, options: &Value) -> usize {
    let context = count(&options["num_ctx"]).unwrap_or(4096).clamp(4, x.model.context);
    x.state.loaded_context.store(context, SeqCst);
    context
}

/// The prompt of a native request, less the oldest messages and then the middle, if it is too long.
pub fn fitted(x: &Exchange, body: &Value) -> Answer<Vec<u32>> {
    let (context, truncate) = (load(x, &body["options"]), body["truncate"] != false);
    let mut prompt = if body["raw"] == true {
        x.model.prompt(&body["prompt"])?
    } else {
        let mut messages = items(&body["messages"]).to_vec();
        loop {
            let prompt = x.model.chat(&json!({"messages": messages, "tools": body["tools"]}))?;
            match messages[..messages.len() - 1].iter().position(|message| message["role"] != "system") {
                Some(oldest) if truncate && prompt.len() > context => messages.remove(oldest),
                _ => break prompt,
            };
        }
    };
    if prompt.len() < context {
        return Ok(prompt);
    }
    if !truncate {
        let error = json!({
            "code": 400, "message": llamacpp::exceeded(prompt.len(), context), "type": "exceed_context_size_error",
            "n_prompt_tokens": prompt.len(), "n_ctx": context,
        });
        return Err(Halt::TooLong(json!({"error": error}).to_string()));
    }
    require(
        body["shift"] != false,
        "the prompt is longer than the context length currently available to the model",
    )?;
    let head =
        (count(&body["options"]["num_keep"]).unwrap_or(4) + x.model.encode("", true).len()).min(context - 1);
    let tail = context - ((context - head) / 2).max(1) - head;
    prompt.drain(head..prompt.len() - tail);
    Ok(prompt)
}

pub fn generate(x: &mut Exchange) -> Answer {
    let (mut body, chat) = (x.seen.body.clone(), x.path() == "/api/chat");
    let options = body.get("options").filter(|options| !options.is_null()).cloned().unwrap_or(json!({}));
    if chat && body["_debug_render_only"] == true {
        return x.reply(200, json!({"_debug_info": {"rendered_template": x.model.render(&body)?}}));
    }
    shaped(body["stream"] != false, "this stand-in only streams")?;
    shaped(body["prompt"].is_null() || body["prompt"].is_string(), "cannot unmarshal prompt into a string")?;
    let plain = items(&body["messages"]).iter().all(|message| !message["content"].is_array());
    shaped(plain, "cannot unmarshal array into messages.content of type string")?;
    within(&body, &[("top_logprobs", 0.0, 20.0)])?;
    check_model(&body["model"])?;
    let alone = ["template", "system", "context"].iter().all(|name| body[name].is_null());
    require(body["raw"] != true || alone, "raw mode does not support template, system, or context")?;
    well_formed(&options)?;
    require(!options["stop"].is_string(), "option \"stop\" must be of type array")?;

    let name = body["model"].clone();
    let line = |text: &str, reason: Option<&str>| {
        let line = json!({"model": name, "created_at": CREATED, "done": reason.is_some()});
        let fields = json!({"response": text, "message": {"role": "assistant", "content": text}, "done_reason": reason});
        pick(line, &fields, if chat { "message done_reason" } else { "response done_reason" })
    };
    if if chat {
        items(&body["messages"]).is_empty()
    } else {
        body["prompt"].as_str().is_none_or(str::is_empty)
    } {
        load(x, &options);
        return x.reply(200, line("", Some("load")));
    }
    if !chat {
        let messages = [("system", &body["system"]), ("user", &body["prompt"])].into_iter();
        let messages = messages.filter(|(_, text)| text.is_string());
        body["messages"] = messages.map(|(role, text)| json!({"role": role, "content": text})).collect();
    }
    let prompt = fitted(x, &body)?;
    let read = "temperature top_k top_p min_p presence_penalty frequency_penalty repeat_penalty repeat_last_n seed stop";
    let mut values = llamacpp::values(&pick(pick(defaults(), &json!({"min_p": 0}), "min_p"), &options, read));
    // Where it would shift its context, this goes on to the model's window.
    let room = if body["shift"] == false { load(x, &options) } else { x.model.context } - prompt.len();
    values["max_tokens"] =
        count(&options["num_predict"]).filter(|most| *most > 0).unwrap_or(room).min(room).into();
    values["logprobs"] = alternatives(&body["logprobs"], &body["top_logprobs"]);

    let mut run = Run::start(x, prompt, &values)?;
    while let Some(step) = run.next(x)? {
        // A token that releases no text has no line, and its logprob is lost.
        if !step.text.is_empty() {
            let mut line = line(&step.text, None);
            if step.drawn.logprob.is_some() {
                let chosen = &llamacpp::probabilities(x.model, &step)[0];
                let entry = |of: &Value| {
                    let bytes = of["token"].as_str().map(str::as_bytes).filter(|bytes| !bytes.is_empty());
                    pick(pick(json!({}), of, "token logprob"), &json!({"bytes": bytes}), "bytes")
                };
                line["logprobs"] = json!([entry(chosen)]);
                if !step.drawn.top.is_empty() {
                    line["logprobs"][0]["top_logprobs"] =
                        items(&chosen["top_logprobs"]).iter().map(entry).collect();
                }
            }
            x.send(line)?;
        }
        if step.end.is_some() {
            let counts = json!({"prompt_eval_count": run.prompt.len(), "eval_count": run.ids.len(), "total_duration": 1});
            x.send(pick(line("", step.reason()), &counts, "total_duration prompt_eval_count eval_count"))?;
        }
    }
    Ok(())
}
