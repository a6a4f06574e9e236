//! TensorRT-LLM's `trtllm-serve`, through `/v1/completions`. It refuses every field that it does not know.

use roundhouse_api::Level;
use serde_json::json;

use super::openai::{self, ENGINE, EXTRAS, MESSAGES, PROMPT, SAMPLING, streamed};
use crate::body::add;
use crate::dialect::{Dialect, Form, Gauges, Sign};
use crate::grammar;

const CHAT: Form = Form {
    fields: &[MESSAGES, SAMPLING, EXTRAS, "logit_bias chat_template_kwargs cache_salt"],
    grammar: grammar::trtllm,
    ..openai::CHAT
};
const TEXT: Form = Form {
    fields: &[PROMPT, SAMPLING, EXTRAS, "logit_bias skip_special_tokens"],
    limits: CHAT.limits,
    grammar: CHAT.grammar,
    ..openai::TEXT
};

const TOKENS: Form = Form {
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
    sign: Sign("/v1/models", "/data/0/owned_by", Some("tensorrt_llm")),
    forms: &[TOKENS, TEXT, CHAT],
    checks_names: false,
    gauges: Some(Gauges {
        path: "/prometheus/metrics",
        running: "trtllm_num_requests_running",
        waiting: "trtllm_num_requests_waiting",
    }),
    busy_is_503: true,
    embedder: None,
    ..ENGINE
};
