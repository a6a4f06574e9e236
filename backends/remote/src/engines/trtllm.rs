//! TensorRT-LLM's `trtllm-serve`, through `/v1/completions`. It refuses every field that it does not know.

use roundhouse_api::Level;
use serde_json::json;

use super::openai::{self, ENGINE, EXTRAS, MESSAGES, PROMPT, SAMPLING, streamed};
use crate::dialect::body::add;
use crate::dialect::grammar;
use crate::dialect::{Dialect, Fingerprint, LoadMetrics, RouteSpec};

const CHAT: RouteSpec = RouteSpec {
    fields: &[MESSAGES, SAMPLING, EXTRAS, "logit_bias chat_template_kwargs cache_salt"],
    grammar: grammar::trtllm,
    ..openai::CHAT
};
const TEXT: RouteSpec = RouteSpec {
    fields: &[PROMPT, SAMPLING, EXTRAS, "logit_bias skip_special_tokens"],
    limits: CHAT.limits,
    grammar: CHAT.grammar,
    ..openai::TEXT
};

const TOKENS: RouteSpec = RouteSpec {
    level: Level::Tokens,
    ids: true,
    finish: |job, body| {
        streamed(job, body);
        // The second keeps a stop token's id in the stream, and so in the count.
        add(body, json!({"detokenize": false, "include_stop_str_in_output": true}));
    },
    ..TEXT
};

pub(super) const TRTLLM: Dialect = Dialect {
    name: "trtllm",
    title: "TensorRT-LLM",
    fingerprint: Fingerprint {
        path: "/v1/models",
        pointer: "/data/0/owned_by",
        expected: Some("tensorrt_llm"),
    },
    routes: &[TOKENS, TEXT, CHAT],
    checks_names: false,
    load_metrics: Some(LoadMetrics {
        path: "/prometheus/metrics",
        running: "trtllm_num_requests_running",
        waiting: "trtllm_num_requests_waiting",
    }),
    busy_is_503: true,
    grammar_advice: Some(
        "TensorRT-LLM needs `guided_decoding_backend` among the options that it is started with",
    ),
    embedder: None,
    ..ENGINE
};
