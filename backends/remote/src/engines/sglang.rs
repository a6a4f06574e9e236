//! SGLang, through its own `/generate`.

use roundhouse_api::{Generation, Level};
use serde_json::{Value, json};

use super::generate;
use super::openai::{self, ENGINE, EXTRAS, MESSAGES, PROMPT, SAMPLING, model_defaults, streamed};
use crate::dialect::encode::Reranker;
use crate::dialect::grammar;
use crate::dialect::{Dialect, Fingerprint, LoadMetrics, RouteSpec};

const OWN: &str = "logit_bias cache_salt adapter=lora_path";

const CHAT: RouteSpec = RouteSpec {
    fields: &[
        MESSAGES,
        SAMPLING,
        EXTRAS,
        OWN,
        "chat_template_kwargs parallel_tool_calls continue_final_message",
    ],
    limits: &[("repetition_penalty", 2.0)],
    finish: |job, body| {
        streamed(job, body);
        keep_all_tokens(job, body);
    },
    grammar: grammar::sglang,
    ..openai::CHAT
};

const TEXT: RouteSpec = RouteSpec {
    fields: &[PROMPT, SAMPLING, EXTRAS, OWN, "skip_special_tokens"],
    grammar: CHAT.grammar,
    limits: CHAT.limits,
    finish: CHAT.finish,
    ..openai::TEXT
};

const TOKENS: RouteSpec = RouteSpec {
    level: Level::Tokens,
    path: "/generate",
    fields: &[
        "prompt=input_ids logprobs=return_logprob top_logprobs=top_logprobs_num echo= cache_salt adapter=lora_path",
    ],
    nest: "sampling_params",
    nested: "max_tokens=max_new_tokens min_tokens=min_new_tokens seed=sampling_seed temperature top_p top_k min_p \
        presence_penalty frequency_penalty repetition_penalty logit_bias stop_token_ids",
    limits: CHAT.limits,
    ids: true,
    grammar: grammar::sglang_native,
    finish: |job, body| {
        body["stream"] = json!(true);
        body["logprob_start_len"] = json!(if job.prompt_logprobs { 0 } else { -1 });
        keep_all_tokens(job, &mut body["sampling_params"]);
    },
    read: generate::read,
    ..TEXT
};

/// It refuses a `top_k` of 0.
fn keep_all_tokens(_: &Generation, sampling: &mut Value) {
    if sampling.get("top_k").is_some_and(|top_k| top_k == 0) {
        sampling["top_k"] = json!(-1);
    }
}

pub(super) const SGLANG: Dialect = Dialect {
    name: "sglang",
    title: "SGLang",
    fingerprint: Fingerprint { path: "/v1/models", pointer: "/data/0/owned_by", expected: Some("sglang") },
    routes: &[TOKENS, TEXT, CHAT],
    // Its `/health` generates a token, and takes a second or more.
    health: None,
    checks_names: false,
    describe: |client, capabilities| {
        Box::pin(async {
            capabilities.images = client.get("/model_info").await?["has_image_understanding"] == true;
            capabilities.repetition_skips_prompt = true;
            capabilities.max_prompt = capabilities.context.map(|context| context.saturating_sub(6));
            Ok(())
        })
    },
    load_metrics: Some(LoadMetrics {
        path: "/metrics",
        running: "sglang:num_running_reqs",
        waiting: "sglang:num_queue_reqs",
    }),
    busy_is_503: true,
    reranker: Some(Reranker::Scores),
    engine_defaults: model_defaults,
    ..ENGINE
};
