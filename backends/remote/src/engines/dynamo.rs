//! NVIDIA Dynamo's frontend, through `/v1/completions`. It takes `logit_bias`, which no worker reads.

use roundhouse_api::Level;
use serde_json::json;

use super::openai::{self, ENGINE, EXTRAS, MESSAGES, PROMPT, SAMPLING, model_defaults, streamed};
use crate::dialect::grammar;
use crate::dialect::{Dialect, Fingerprint, LoadMetrics, RouteSpec};

const OWN: &str = "cache_salt adapter=model";

const CHAT: RouteSpec = RouteSpec {
    fields: &[MESSAGES, SAMPLING, EXTRAS, OWN, "chat_template_kwargs parallel_tool_calls"],
    limits: &[("stop", 32.0), ("stop_token_ids", 32.0), ("repetition_penalty", 2.0)],
    grammar: grammar::dynamo,
    ..openai::CHAT
};

const TEXT: RouteSpec = RouteSpec {
    fields: &[PROMPT, SAMPLING, EXTRAS, OWN, "skip_special_tokens"],
    limits: &[("stop", 32.0), ("stop_token_ids", 32.0), ("repetition_penalty", 2.0), ("top_logprobs", 5.0)],
    grammar: CHAT.grammar,
    ..openai::TEXT
};

const TOKENS: RouteSpec = RouteSpec {
    level: Level::Tokens,
    ids: true,
    finish: |job, body| {
        streamed(job, body);
        // A forwarded `nvext` keeps its other keys.
        let mut nvext = body["nvext"].as_object().cloned().unwrap_or_default();
        nvext.insert("extra_fields".into(), json!(["completion_token_ids"]));
        body["nvext"] = nvext.into();
    },
    ..TEXT
};

pub(super) const DYNAMO: Dialect = Dialect {
    name: "dynamo",
    title: "Dynamo",
    fingerprint: Fingerprint { path: "/health", pointer: "/instances", expected: None },
    routes: &[TOKENS, TEXT, CHAT],
    one_model: false,
    grammar_advice: Some(
        "a TensorRT-LLM worker needs `--guided-decoding-backend`, and a vLLM worker with a reasoning parser waits for the end of a thought",
    ),
    load_metrics: Some(LoadMetrics {
        path: "/metrics",
        running: "dynamo_frontend_active_requests",
        waiting: "dynamo_frontend_queued_requests",
    }),
    engine_defaults: model_defaults,
    ..ENGINE
};
