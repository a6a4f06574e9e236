//! vLLM, through `/v1/completions` with ids in and out.

use roundhouse_api::{Habits, Level, Rendering};
use serde::Deserialize;
use serde_json::json;

use super::openai::{self, ENGINE, EXTRAS, MESSAGES, PROMPT, SAMPLING, streamed};
use crate::body::add;
use crate::dialect::{Dialect, Form, Gauges, Sign};
use crate::encode::Reranker;
use crate::grammar;

const OWN: &str = "logit_bias cache_salt adapter=model";

const CHAT: Form = Form {
    fields: &[MESSAGES, SAMPLING, EXTRAS, OWN, "chat_template_kwargs parallel_tool_calls"],
    limits: &[("stop", 4.0), ("stop_token_ids", 128.0)],
    grammar: grammar::vllm,
    ..openai::CHAT
};

const TEXT: Form = Form {
    fields: &[PROMPT, SAMPLING, EXTRAS, OWN, "skip_special_tokens"],
    limits: CHAT.limits,
    grammar: CHAT.grammar,
    ..openai::TEXT
};

const TOKENS: Form = Form {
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
    sign: Sign("/v1/models", "/data/0/owned_by", Some("vllm")),
    forms: &[TOKENS, TEXT, CHAT],
    gauges: Some(Gauges {
        path: "/metrics",
        running: "vllm:num_requests_running",
        waiting: "vllm:num_requests_waiting",
    }),
    busy_is_503: true,
    reranker: Some(Reranker::AskedForLogits),
    habits: |client, offer, chat| {
        Box::pin(async move {
            let tokenized = client.post("/tokenize", &chat).await.unwrap_or_default();
            match Vec::deserialize(&tokenized["tokens"]) {
                Ok(ids) => Habits {
                    prompt: Some(Rendering::Tokens(ids)),
                    follows_generation_config: true,
                    ..Habits::default()
                },
                // A proxy in front of it may pass only OpenAI's routes.
                Err(_) => openai::model_habits(client, offer, chat).await,
            }
        })
    },
    ..ENGINE
};
