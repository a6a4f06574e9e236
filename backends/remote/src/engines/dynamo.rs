//! NVIDIA Dynamo's frontend, through `/v1/completions`. It takes `logit_bias`, which no worker reads.

use roundhouse_api::Level;
use serde_json::json;

use super::openai::{self, ENGINE, EXTRAS, MESSAGES, PROMPT, SAMPLING, model_habits, streamed};
use crate::dialect::{Dialect, Form, Gauges, Sign};
use crate::grammar;

const OWN: &str = "cache_salt adapter=model";

const CHAT: Form = Form {
    fields: &[MESSAGES, SAMPLING, EXTRAS, OWN, "chat_template_kwargs parallel_tool_calls"],
    limits: &[("stop", 32.0), ("stop_token_ids", 32.0), ("repetition_penalty", 2.0)],
    grammar: grammar::dynamo,
    ..openai::CHAT
};

const TEXT: Form = Form {
    fields: &[PROMPT, SAMPLING, EXTRAS, OWN, "skip_special_tokens"],
    limits: &[("stop", 32.0), ("stop_token_ids", 32.0), ("repetition_penalty", 2.0), ("top_logprobs", 5.0)],
    grammar: CHAT.grammar,
    ..openai::TEXT
};

const TOKENS: Form = Form {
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
    sign: Sign("/health", "/instances", None),
    forms: &[TOKENS, TEXT, CHAT],
    one_model: false,
    gauges: Some(Gauges {
        path: "/metrics",
        running: "dynamo_frontend_active_requests",
        waiting: "dynamo_frontend_queued_requests",
    }),
    habits: model_habits,
    ..ENGINE
};
