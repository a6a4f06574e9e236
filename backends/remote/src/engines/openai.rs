//! Any server that speaks OpenAI's API, and what the other dialects start from.

use futures::future::BoxFuture;
use roundhouse_api::{Capabilities, EngineDefaults, Error, Generation, Level, RenderedPrompt};
use serde_json::{Value, json};

use super::{chat, completions};
use crate::dialect::body::add;
use crate::dialect::client::{Client, parse};
use crate::dialect::encode::{Embedder, Reranker};
use crate::dialect::probe::{ModelCard, positive};
use crate::dialect::refusal::{refusal, unexpected};
use crate::dialect::{Answer, Dialect, Fingerprint, RouteSpec, grammar, message};

pub(super) const SAMPLING: &str =
    "model max_tokens temperature top_p presence_penalty frequency_penalty seed stop";
/// What vLLM added, and most engines after it.
pub(super) const EXTRAS: &str = "top_k min_p repetition_penalty min_tokens stop_token_ids";
pub(super) const PROMPT: &str = "prompt logprobs= top_logprobs=logprobs";
pub(super) const MESSAGES: &str = "messages name reasoning_content logprobs top_logprobs tools tool_choice strict= image_urls= reasoning_effort";

pub(super) const CHAT: RouteSpec = RouteSpec {
    level: Level::Chat,
    path: "/v1/chat/completions",
    fields: &[
        MESSAGES,
        SAMPLING,
        "logit_bias adapter=model parallel_tool_calls extra_content reasoning_details",
    ],
    nested: "",
    nest: "",
    limits: &[("stop", 4.0)],
    ids: false,
    grammar: grammar::openai,
    message: message::openai,
    finish: streamed,
    read: chat::read,
};

pub(super) const TEXT: RouteSpec = RouteSpec {
    level: Level::Text,
    path: "/v1/completions",
    fields: &[PROMPT, SAMPLING, "logit_bias adapter=model"],
    limits: &[("stop", 4.0), ("top_logprobs", 5.0)],
    grammar: grammar::none,
    read: completions::read,
    ..CHAT
};

pub(super) const OPENAI: Dialect = Dialect {
    name: "openai",
    title: "the engine",
    fingerprint: Fingerprint { path: "/v1/models", pointer: "/data", expected: None },
    // Nothing says that its raw prompts may hold control tokens, so conversations stay conversations.
    routes: &[CHAT, TEXT],
    health: None,
    list: |client| Box::pin(list_if_any(client)),
    one_model: false,
    checks_names: true,
    describe: |_, capabilities| {
        // It will refuse them itself if it must.
        capabilities.images = true;
        Box::pin(async { Ok(()) })
    },
    load_metrics: None,
    busy_is_503: false,
    keeps_connections: true,
    reports_every_id: false,
    grammar_advice: None,
    embedder: Some(Embedder::OpenAi),
    reranker: Some(Reranker::Scores),
    engine_defaults: |_, _, _| Box::pin(async { EngineDefaults::default() }),
};

/// Roundhouse itself has TGI's and Ollama's routes too.
pub(crate) const ROUNDHOUSE: Dialect = Dialect {
    fingerprint: Fingerprint {
        path: "/v1/models",
        pointer: "/data/0/owned_by",
        expected: Some("roundhouse"),
    },
    ..OPENAI
};

/// An engine that one runs oneself.
pub(super) const ENGINE: Dialect = Dialect {
    health: Some("/health"),
    list,
    one_model: true,
    describe: |_, _| Box::pin(async { Ok(()) }),
    reports_every_id: true,
    reranker: None,
    engine_defaults: counted_defaults,
    ..OPENAI
};

pub(super) fn streamed(_: &Generation, body: &mut Value) {
    add(body, json!({"stream": true, "stream_options": {"include_usage": true}}));
}

pub(super) fn list(client: &Client) -> Answer<'_, Vec<ModelCard>> {
    Box::pin(async { cards(&client.get("/v1/models").await?) })
}

async fn list_if_any(client: &Client) -> Result<Vec<ModelCard>, Error> {
    let (status, body) = client.exchange("/v1/models", None).await?;
    match status.as_u16() {
        200 => cards(&parse(&body)?),
        // It is up, and has no list, or none for this key.
        403..=405 | 429 => Ok(vec![]),
        status => Err(refusal(client, Some(status), &body)),
    }
}

fn cards(list: &Value) -> Result<Vec<ModelCard>, Error> {
    let card = |card: &Value| ModelCard {
        name: card["id"].as_str().unwrap_or_default().into(),
        base: card["parent"].as_str().map(str::to_owned),
        context: ["max_model_len", "context_window", "context_length"]
            .iter()
            .find_map(|key| positive(&card[key])),
        vocabulary: positive(&card["meta"]["n_vocab"]),
        version: None,
    };
    Ok(list["data"].as_array().or(list.as_array()).ok_or_else(unexpected)?.iter().map(card).collect())
}

/// An engine that cannot show its prompt tells its length, for one token's work.
pub(super) fn counted_defaults<'a>(
    client: &'a Client,
    _: &'a Capabilities,
    mut chat: Value,
) -> BoxFuture<'a, EngineDefaults> {
    Box::pin(async move {
        add(&mut chat, json!({"max_tokens": 1, "stream": true, "stream_options": {"include_usage": true}}));
        let events = client.fetch(CHAT.path, Some(&chat)).await.unwrap_or_default();
        let count = |line: &[u8]| {
            positive(&parse::<Value>(line.strip_prefix(b"data:")?).ok()?["usage"]["prompt_tokens"])
        };
        let prompt = events.split(|byte| *byte == b'\n').find_map(count).map(RenderedPrompt::Count);
        EngineDefaults { prompt, ..EngineDefaults::default() }
    })
}

/// The same, for one whose defaults are the model's.
pub(super) fn model_defaults<'a>(
    client: &'a Client,
    capabilities: &'a Capabilities,
    chat: Value,
) -> BoxFuture<'a, EngineDefaults> {
    Box::pin(async {
        EngineDefaults {
            follows_generation_config: true,
            ..counted_defaults(client, capabilities, chat).await
        }
    })
}
