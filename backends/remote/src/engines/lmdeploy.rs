//! LMDeploy, through its own `/generate`. It takes both of OpenAI's penalties, and uses neither.

use roundhouse_api::{Habits, Level, SamplingOverrides};
use serde_json::json;

use super::generate;
use super::openai::{self, ENGINE, MESSAGES, PROMPT, model_habits};
use crate::body::add;
use crate::dialect::{Dialect, Form, Gauges, Sign};
use crate::grammar;

/// Its `ignore_eos` does ban the end tokens.
const SAMPLING: &str = "max_tokens temperature top_p top_k min_p repetition_penalty ignore_eos";
/// Its stop strings work only where they are one token, so they are not sent.
const OPENAI: &str = "model seed adapter=model";

const CHAT: Form = Form {
    fields: &[MESSAGES, SAMPLING, OPENAI, "logit_bias chat_template_kwargs"],
    grammar: grammar::lmdeploy,
    ..openai::CHAT
};
const TEXT: Form = Form { fields: &[PROMPT, SAMPLING, OPENAI], limits: &[], ..openai::TEXT };

const TOKENS: Form = Form {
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
    sign: Sign("/v1/models", "/data/0/owned_by", Some("lmdeploy")),
    forms: &[TOKENS, TEXT, CHAT],
    list: |client| {
        Box::pin(async {
            // Adapters follow their model, unmarked.
            let mut cards = openai::list(client).await?;
            let base = cards.first().map(|card| card.name.clone());
            cards.iter_mut().skip(1).for_each(|card| card.base = base.clone());
            Ok(cards)
        })
    },
    gauges: Some(Gauges {
        path: "/metrics",
        running: "lmdeploy:num_requests_running",
        waiting: "lmdeploy:num_requests_waiting",
    }),
    embedder: None,
    habits: |client, offer, chat| {
        let defaults =
            SamplingOverrides { temperature: Some(0.8), top_k: Some(50), ..SamplingOverrides::default() };
        Box::pin(async move { Habits { defaults, ..model_habits(client, offer, chat).await } })
    },
    ..ENGINE
};
