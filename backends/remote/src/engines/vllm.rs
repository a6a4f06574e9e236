//! vLLM, through `/v1/completions` with ids in and out.

use roundhouse_api::{EngineDefaults, Level, RenderedPrompt};
use serde::Deserialize;
use serde_json::json;

use super::openai::{self, ENGINE, EXTRAS, MESSAGES, PROMPT, SAMPLING, streamed};
use crate::dialect::body::add;
use crate::dialect::encode::Reranker;
use crate::dialect::grammar;
use crate::dialect::{Dialect, Fingerprint, LoadMetrics, RouteSpec};

const OWN: &str = "logit_bias cache_salt adapter=model";

const CHAT: RouteSpec = RouteSpec {
    fields: &[
        MESSAGES,
        SAMPLING,
        EXTRAS,
        OWN,
        "chat_template_kwargs parallel_tool_calls continue_final_message add_generation_prompt",
    ],
    limits: &[("stop", 4.0), ("stop_token_ids", 128.0)],
    grammar: grammar::vllm,
    ..openai::CHAT
};

const TEXT: RouteSpec = RouteSpec {
    fields: &[PROMPT, SAMPLING, EXTRAS, OWN, "skip_special_tokens"],
    limits: CHAT.limits,
    grammar: CHAT.grammar,
    ..openai::TEXT
};

const TOKENS: RouteSpec = RouteSpec {
    level: Level::Tokens,
    fields: &[PROMPT, SAMPLING, EXTRAS, OWN, "echo"],
    ids: true,
    finish: |job, body| {
        streamed(job, body);
        add(body, json!({"return_token_ids": true, "return_tokens_as_token_ids": true}));
    },
    ..TEXT
};

pub(super) const VLLM: Dialect = Dialect {
    name: "vllm",
    title: "vLLM",
    fingerprint: Fingerprint { path: "/v1/models", pointer: "/data/0/owned_by", expected: Some("vllm") },
    routes: &[TOKENS, TEXT, CHAT],
    load_metrics: Some(LoadMetrics {
        path: "/metrics",
        running: "vllm:num_requests_running",
        waiting: "vllm:num_requests_waiting",
    }),
    busy_is_503: true,
    grammar_advice: Some(
        "with `--reasoning-parser`, vLLM waits for the end of a thought before it applies one; start it without that \
         flag, or add `--structured-outputs-config.enable_in_reasoning=True`",
    ),
    reranker: Some(Reranker::AskedForLogits),
    engine_defaults: |client, capabilities, chat| {
        Box::pin(async move {
            let tokenized = client.post("/tokenize", &chat).await.unwrap_or_default();
            match Vec::deserialize(&tokenized["tokens"]) {
                Ok(ids) => EngineDefaults {
                    prompt: Some(RenderedPrompt::Tokens(ids)),
                    follows_generation_config: true,
                    ..EngineDefaults::default()
                },
                // A proxy in front of it may pass only OpenAI's routes.
                Err(_) => openai::model_defaults(client, capabilities, chat).await,
            }
        })
    },
    ..ENGINE
};
