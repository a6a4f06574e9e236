//! LMDeploy, through its own `/generate`. It takes both of OpenAI's penalties, and uses neither.

use roundhouse_api::{EngineDefaults, Level, SamplingOverrides};
use serde_json::json;

use super::generate;
use super::openai::{self, ENGINE, MESSAGES, PROMPT, model_defaults};
use crate::dialect::body::add;
use crate::dialect::grammar;
use crate::dialect::{Dialect, Fingerprint, LoadMetrics, RouteSpec};

/// Its `ignore_eos` does ban the end tokens.
const SAMPLING: &str = "max_tokens temperature top_p top_k min_p repetition_penalty ignore_eos";
/// Its stop strings work only where they are one token, so they are not sent.
const OPENAI: &str = "model seed adapter=model";

const CHAT: RouteSpec = RouteSpec {
    fields: &[MESSAGES, SAMPLING, OPENAI, "logit_bias chat_template_kwargs"],
    grammar: grammar::lmdeploy,
    ..openai::CHAT
};
const TEXT: RouteSpec = RouteSpec { fields: &[PROMPT, SAMPLING, OPENAI], limits: &[], ..openai::TEXT };

const TOKENS: RouteSpec = RouteSpec {
    level: Level::Tokens,
    path: "/generate",
    fields: &[
        SAMPLING,
        "prompt=input_ids stop_token_ids logprobs=return_logprob top_logprobs=top_logprobs_num",
    ],
    ids: true,
    finish: |job, body| {
        // The second keeps the end token's id in the stream, and so in the count.
        add(body, json!({"stream": true, "include_stop_str_in_output": true}));
        // TurboMind does not read a temperature of 0 as greedy.
        if job.sampling.is_greedy() {
            body["top_k"] = json!(1);
        }
    },
    read: generate::read,
    ..TEXT
};

pub(super) const LMDEPLOY: Dialect = Dialect {
    name: "lmdeploy",
    title: "LMDeploy",
    fingerprint: Fingerprint { path: "/v1/models", pointer: "/data/0/owned_by", expected: Some("lmdeploy") },
    routes: &[TOKENS, TEXT, CHAT],
    list: |client| {
        Box::pin(async {
            // Adapters follow their model, unmarked.
            let mut cards = openai::list(client).await?;
            let base = cards.first().map(|card| card.name.clone());
            cards.iter_mut().skip(1).for_each(|card| card.base = base.clone());
            Ok(cards)
        })
    },
    load_metrics: Some(LoadMetrics {
        path: "/metrics",
        running: "lmdeploy:num_requests_running",
        waiting: "lmdeploy:num_requests_waiting",
    }),
    embedder: None,
    engine_defaults: |client, capabilities, chat| {
        let defaults =
            SamplingOverrides { temperature: Some(0.8), top_k: Some(50), ..SamplingOverrides::default() };
        Box::pin(
            async move { EngineDefaults { defaults, ..model_defaults(client, capabilities, chat).await } },
        )
    },
    ..ENGINE
};
