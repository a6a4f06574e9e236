//! TensorRT-LLM's `trtllm-serve`, through `/v1/completions`. It refuses every field that it does not know.

use roundhouse_api::{Capabilities, Error, Level};
use serde_json::{Value, json};

use super::openai::{self, ENGINE, EXTRAS, MESSAGES, PROMPT, SAMPLING, streamed};
use crate::dialect::body::add;
use crate::dialect::client::Client;
use crate::dialect::grammar;
use crate::dialect::{Dialect, Fingerprint, LoadMetrics, RouteSpec};

/// What its default sampler takes and ignores before 1.3.0.
const IGNORED_BY_OLD_RELEASES: [&str; 5] =
    ["presence_penalty", "frequency_penalty", "repetition_penalty", "min_p", "seed"];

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
    describe: |client, capabilities| Box::pin(describe(client, capabilities)),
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

async fn describe(client: &Client, capabilities: &mut Capabilities) -> Result<(), Error> {
    let (_, body) = client.exchange("/version", None).await?;
    let body: Value = serde_json::from_slice(&body).unwrap_or_default();
    if !body["version"].as_str().is_some_and(applies_every_setting) {
        capabilities.ignored_settings = IGNORED_BY_OLD_RELEASES.into();
    }
    Ok(())
}

/// The release candidates of 1.3.0 gained those settings one by one, so none of them counts.
fn applies_every_setting(version: &str) -> bool {
    let mut numbers = version.split('.').map(|part| part.parse::<u32>().ok());
    match [numbers.next().flatten(), numbers.next().flatten()] {
        [Some(1), Some(3)] => !version.starts_with("1.3.0rc") && !version.starts_with("1.3.0.dev"),
        [Some(major), Some(minor)] => (major, minor) > (1, 3),
        _ => false,
    }
}
