//! The routes that tell engines apart, and that give their models, health and load.
//!
//! The versions are those of each engine's file; NIM's routes follow its API reference for 2.0. Metrics
//! and cached counts, which some engines give only when started with a flag, are switched on.

use std::sync::atomic::Ordering::SeqCst;

use serde_json::{Value, json};

use super::Kind::*;
use super::errors::{Answer, Halt};
use super::exchange::Exchange;
use super::{Engine, ollama, triton};

const MODEL: &str = Engine::MODEL;
const ADAPTER: &str = Engine::ADAPTER;

pub fn answer(x: &mut Exchange) -> Answer {
    let found = if x.method() == "POST" { posted(x)? } else { got(x)? };
    match (found, x.kind) {
        (Some(_), _) if x.state.unhealthy.load(SeqCst) => Err(Halt::Unhealthy),
        (Some(Value::String(text)), _) => x.reply(200, text),
        (Some(json), _) => x.reply(200, json),
        (None, Vllm | Nim | Sglang | Trtllm | Lmdeploy) => x.reply(404, json!({"detail": "Not Found"})),
        (None, LlamaCpp) => x.reply(
            404,
            json!({"error": {"message": "File Not Found", "type": "not_found_error", "code": 404}}),
        ),
        (None, Ollama) => x.reply(404, "404 page not found"),
        (None, Tgi | Dynamo) => x.reply(404, ""),
        (None, Triton) => x.reply(404, json!({"error": "Not Found"})),
        (None, OpenAi) => {
            let message = format!("Invalid URL ({} {})", x.method(), x.path());
            x.reply(404, json!({"error": {"message": message, "type": "invalid_request_error", "param": null, "code": null}}))
        }
    }
}

/// A string is a reply in plain text.
fn got(x: &Exchange) -> Answer<Option<Value>> {
    let (model, context) = (x.model, x.model.context);
    let tag = json!({
        "name": "served:latest", "model": "served:latest", "modified_at": ollama::CREATED, "size": 1, "digest": "0",
        "details": {"format": "gguf", "family": "llama"},
    });
    Ok(Some(match (x.kind, x.path()) {
        (Triton, "/v2") => {
            json!({"name": "triton", "version": "2.73.0", "extensions": ["model_repository", "generate"]})
        }
        (Triton, "/v2/health/ready" | "/v2/health/live") => json!(""),
        (Triton, path) => return triton_model(path),
        (_, "/v1/models") => json!({"object": "list", "data": models(x)}),
        (Vllm | Sglang | Trtllm | Tgi, "/health") | (Sglang, "/ready") | (Tgi, "/") => json!(""),
        (Vllm | Sglang | LlamaCpp | Tgi | Lmdeploy | Dynamo, "/metrics") => metrics(x),
        (Nim, "/v1/metrics") | (Trtllm, "/prometheus/metrics") => metrics(x),
        (Trtllm, "/metrics") => json!([]),
        (Vllm, "/version") => json!({"version": "0.35.0"}),
        (Trtllm, "/version") => json!({"version": x.state.version.lock().unwrap().unwrap_or("1.3.0")}),
        (Nim, "/v1/metadata") => json!({"version": "2.0.1", "modelInfo": [{"shortName": MODEL}]}),
        (Nim, "/v1/version") => json!({"release": "2.0.1", "api": "3.1.0"}),
        (Nim, "/v1/health/ready" | "/v1/health/live") => {
            json!({"object": "health.response", "status": "ready"})
        }
        (Sglang, "/model_info" | "/get_model_info") => json!({
            "model_path": MODEL, "served_model_name": MODEL, "tokenizer_path": MODEL, "is_generation": true,
            "reasoning_parser": null, "tool_call_parser": null, "has_image_understanding": false,
        }),
        (Sglang | Ollama, "/api/tags") => json!({"models": [tag]}),
        (LlamaCpp, "/health") => json!({"status": "ok"}),
        (LlamaCpp, "/props") => json!({
            "default_generation_settings": {"params": super::llamacpp::values(&Value::Null), "n_ctx": context},
            "total_slots": 4, "model_alias": MODEL, "model_path": "served.gguf", "build_info": "b1-3c585b3",
            "modalities": {"vision": false, "audio": false}, "chat_template": model.template,
            "bos_token": model.named["bos_token"], "eos_token": model.named["eos_token"], "endpoint_metrics": true,
        }),
        (LlamaCpp, "/lora-adapters") => json!([{"id": 0, "path": "adapter.gguf", "scale": 0.0}]),
        (Ollama, "/") => json!("Ollama is running"),
        (Ollama, "/api/version") => json!({"version": "0.33.0"}),
        (Ollama, "/api/ps") => {
            let mut loaded = tag;
            loaded["context_length"] = x.state.loaded_context.load(SeqCst).into();
            json!({"models": if loaded["context_length"] == 0 { vec![] } else { vec![loaded] }})
        }
        (Tgi, "/info") => json!({
            "model_id": MODEL, "model_sha": null, "model_pipeline_tag": null, "max_concurrent_requests": 128,
            "max_best_of": 2, "max_stop_sequences": 4, "max_input_tokens": context - 1, "max_total_tokens": context,
            "validation_workers": 2, "max_client_batch_size": 4, "router": "text-generation-router",
            "version": "3.3.6-dev0", "sha": null, "docker_label": null,
        }),
        (Lmdeploy, "/health") => json!({"status": "healthy"}),
        // JSON inside a JSON string.
        (Lmdeploy, "/distserve/engine_info") => json!(json!(json!({"tp_size": 1}).to_string()).to_string()),
        (Dynamo, "/health") => json!({
            "status": "healthy", "endpoints": ["dyn://dynamo.backend.generate"],
            "instances": [{"component": "backend", "endpoint": "generate", "namespace": "dynamo", "instance_id": 1}],
        }),
        (Dynamo, "/live") => json!({"status": "live", "message": "Service is live"}),
        _ => return Ok(None),
    }))
}

fn posted(x: &Exchange) -> Answer<Option<Value>> {
    let body = &x.seen.body;
    Ok(Some(match (x.kind, x.path()) {
        (Triton, "/v2/repository/index") => json!([{"name": MODEL, "version": "1", "state": "READY"}]),
        (LlamaCpp, "/apply-template") => {
            // It leaves out a BOS that its tokenizer will add.
            let (text, bos) = (x.model.render(body)?, x.model.detokenize(&x.model.encode("", true)));
            json!({"prompt": text.strip_prefix(&bos).unwrap_or(&text)})
        }
        (Ollama, "/api/show") => {
            ollama::check_model(body.get("model").unwrap_or(&body["name"]))?;
            json!({
                "template": x.model.template, "details": {"format": "gguf", "family": "llama"},
                "capabilities": ["completion"], "modified_at": ollama::CREATED,
                "model_info": {
                    "general.architecture": "llama", "llama.context_length": x.model.context,
                    "llama.vocab_size": x.model.vocabulary,
                    "tokenizer.ggml.add_bos_token": !x.model.encode("", true).is_empty(),
                },
            })
        }
        _ => return Ok(None),
    }))
}

fn triton_model(path: &str) -> Answer<Option<Value>> {
    let inputs = triton::INPUTS
        .map(|(name, kind)| json!({"name": name, "data_type": kind, "dims": [1], "optional": name != "text_input"}));
    let config = json!({
        "name": MODEL, "backend": "vllm", "max_batch_size": 0, "input": inputs,
        "output": [{"name": "text_output", "data_type": "TYPE_STRING", "dims": [-1]}],
        "model_transaction_policy": {"decoupled": true},
    });
    for (action, reply) in [("/ready", json!("")), ("/config", config)] {
        if let Some(name) = triton::model_in(path, action) {
            return if name == MODEL { Ok(Some(reply)) } else { Err(Halt::NoModel(name.into())) };
        }
    }
    Ok(None)
}

fn models(x: &Exchange) -> Value {
    let context = x.model.context;
    let card = |id: &str, owner: &str, mut card: Value| {
        (card["id"], card["object"], card["created"], card["owned_by"]) =
            (id.into(), "model".into(), 1.into(), owner.into());
        card
    };
    match x.kind {
        Vllm | Nim | Sglang => {
            let owner = if x.kind == Sglang { "sglang" } else { "vllm" };
            json!([
                card(MODEL, owner, json!({"root": MODEL, "parent": null, "max_model_len": context})),
                card(
                    ADAPTER,
                    owner,
                    json!({"root": "/adapters/adapter", "parent": MODEL, "max_model_len": null})
                ),
            ])
        }
        Lmdeploy => {
            json!([MODEL, ADAPTER].map(|id| card(id, "lmdeploy", json!({"root": id, "parent": null}))))
        }
        Dynamo => json!([MODEL, ADAPTER].map(|id| card(id, "nvidia", json!({"context_window": context})))),
        LlamaCpp => {
            let meta = json!({"n_vocab": x.model.vocabulary, "n_ctx": context, "n_ctx_train": context});
            json!([card(MODEL, "llamacpp", json!({"meta": meta}))])
        }
        Trtllm => json!([card(MODEL, "tensorrt_llm", json!({}))]),
        Ollama => json!([card("served:latest", "library", json!({}))]),
        Tgi => json!([card(MODEL, MODEL, json!({}))]),
        OpenAi | Triton => json!([card(MODEL, "system", json!({}))]),
    }
}

fn metrics(x: &Exchange) -> Value {
    let (prefix, names) = match x.kind {
        Sglang => ("sglang:", "num_queue_reqs num_running_reqs token_usage"),
        Trtllm => ("trtllm_", "num_requests_waiting num_requests_running kv_cache_utilization"),
        LlamaCpp => ("llamacpp:", "requests_deferred requests_processing"),
        Tgi => ("tgi_", "queue_size batch_current_size"),
        Lmdeploy => ("lmdeploy:", "num_requests_waiting num_requests_running gpu_cache_usage_perc"),
        Dynamo => ("dynamo_frontend_", "queued_requests active_requests"),
        _ => ("vllm:", "num_requests_waiting num_requests_running kv_cache_usage_perc"),
    };
    let labels = match x.kind {
        LlamaCpp | Tgi => "",
        Dynamo => "{model=\"served\"}",
        _ => "{engine=\"0\",model_name=\"served\"}",
    };
    let (load, pool) = (x.model.native.current_load().unwrap_or_default(), x.model.native.limits().kv_tokens);
    let running = x.state.open.load(SeqCst).saturating_sub(load.waiting);
    let values = [load.waiting as f64, running as f64, load.kv_tokens as f64 / pool as f64];
    let gauge = |(name, value)| format!("# TYPE {prefix}{name} gauge\n{prefix}{name}{labels} {value:?}\n");
    names.split(' ').zip(values).map(gauge).collect::<String>().into()
}
