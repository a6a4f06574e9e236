//! Hugging Face's Text Generation Inference, through `/generate_stream`: text in, ids out.

use roundhouse_api::{
    Alternative, Capabilities, Counts, EngineDefaults, Error, Generation, Level, Output, RenderedPrompt,
    Scores, Token,
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::openai::{self, ENGINE, streamed};
use crate::dialect::body::add;
use crate::dialect::client::{Client, parse};
use crate::dialect::grammar;
use crate::dialect::probe::{ModelCard, positive};
use crate::dialect::stream::{Chunk, StreamState, finish_reason};
use crate::dialect::{Dialect, Fingerprint, LoadMetrics, RouteSpec};

const TEXT: RouteSpec = RouteSpec {
    level: Level::Text,
    path: "/generate_stream",
    fields: &["prompt=inputs logprobs="],
    nest: "parameters",
    nested: "max_tokens=max_new_tokens temperature top_p top_k typical_p frequency_penalty repetition_penalty seed stop \
        top_logprobs=top_n_tokens adapter=adapter_id",
    limits: &[("stop", 4.0), ("top_logprobs", 5.0)],
    ids: true,
    grammar: |constraint| Some(json!({"parameters": {"grammar": grammar::tgi(constraint)?}})),
    finish: |job, body| {
        let parameters = &mut body["parameters"];
        add(
            parameters,
            json!({"do_sample": !job.sampling.is_greedy(), "details": true, "return_full_text": false}),
        );
        omit(parameters, &[("temperature", 0.0), ("top_k", 0.0), ("top_p", 1.0)]);
    },
    read,
    ..openai::TEXT
};

/// Here `presence_penalty` would become a repetition penalty.
const CHAT: RouteSpec = RouteSpec {
    fields: &[
        "messages name reasoning_content logprobs top_logprobs tools tool_choice strict= image_urls=",
        "max_tokens temperature top_p frequency_penalty seed stop adapter=model",
    ],
    limits: TEXT.limits,
    grammar: |constraint| Some(json!({"response_format": grammar::tgi(constraint)?})),
    finish: |job, body| {
        streamed(job, body);
        omit(body, &[("top_p", 1.0)]);
    },
    ..openai::CHAT
};

pub(super) const TGI: Dialect = Dialect {
    name: "tgi",
    title: "TGI",
    fingerprint: Fingerprint { path: "/info", pointer: "/router", expected: None },
    routes: &[TEXT, CHAT],
    list: |client| {
        Box::pin(async {
            let name = client.get("/info").await?["model_id"].as_str().unwrap_or_default().into();
            Ok(vec![ModelCard { name, ..ModelCard::default() }])
        })
    },
    checks_names: false,
    embedder: None,
    describe: |client, capabilities| Box::pin(describe(client, capabilities)),
    load_metrics: Some(LoadMetrics {
        path: "/metrics",
        running: "tgi_batch_current_size",
        waiting: "tgi_queue_size",
    }),
    engine_defaults: |client, capabilities, chat| {
        Box::pin(async move {
            let rendered = client.post("/chat_tokenize", &chat).await.unwrap_or_default();
            match rendered["templated_text"].as_str() {
                Some(text) => EngineDefaults {
                    prompt: Some(RenderedPrompt::Text(text.into())),
                    ..EngineDefaults::default()
                },
                None => openai::counted_defaults(client, capabilities, chat).await,
            }
        })
    },
    ..ENGINE
};

/// It refuses the values that switch these off. Leaving one out does the same.
fn omit(fields: &mut Value, neutral: &[(&str, f64)]) {
    // It reads them in single precision.
    let is_neutral = |name: &str, value: &Value| {
        value.as_f64().is_some_and(|it| neutral.contains(&(name, (it as f32).into())))
    };
    if let Some(fields) = fields.as_object_mut() {
        fields.retain(|name, value| !is_neutral(name, value));
    }
}

async fn describe(client: &Client, capabilities: &mut Capabilities) -> Result<(), Error> {
    let info = client.get("/info").await?;
    capabilities.context = positive(&info["max_total_tokens"]);
    capabilities.max_prompt = positive(&info["max_input_tokens"]).or(positive(&info["max_input_length"]));
    capabilities.slots = positive(&info["max_concurrent_requests"]);
    capabilities.images = info["model_pipeline_tag"] == "image-text-to-text";
    Ok(())
}

#[derive(Deserialize)]
struct Event {
    token: Piece,
    top_tokens: Option<Vec<Piece>>,
    details: Option<Details>,
}

#[derive(Deserialize)]
struct Piece {
    id: u32,
    text: String,
    logprob: Option<f32>,
    special: bool,
}

#[derive(Deserialize)]
struct Details {
    finish_reason: String,
    input_length: Option<usize>,
}

fn read(event: &[u8], _: &Generation, _: &mut StreamState) -> Result<Chunk, Error> {
    let Event { token, top_tokens, details } = parse(event)?;
    let logprob = |piece: &Piece| piece.logprob.unwrap_or(f32::NEG_INFINITY);
    let alternative =
        |other: Piece| Alternative { id: Some(other.id), logprob: logprob(&other), bytes: other.text.into() };
    let scores =
        Scores { logprob: logprob(&token), top: top_tokens.into_iter().flatten().map(alternative).collect() };
    let bytes = if token.special { vec![] } else { token.text.into() };
    Ok(Chunk {
        outputs: vec![Output::Token(Token {
            count: 1,
            id: Some(token.id),
            bytes: Some(bytes),
            scores: Some(scores),
        })],
        counts: Counts {
            prompt: details.as_ref().and_then(|details| details.input_length),
            ..Counts::default()
        },
        finish: finish_reason(details.as_ref().map(|details| &*details.finish_reason))?,
        ..Chunk::default()
    })
}
