//! Hugging Face's Text Generation Inference, through `/generate_stream`: text in, ids out.

use roundhouse_api::{
    Alternative, Counts, Error, Generation, Habits, Level, Offer, Output, Rendering, Scores, Token,
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::openai::{self, ENGINE, streamed};
use crate::body::add;
use crate::client::{Client, parse};
use crate::dialect::{Dialect, Form, Gauges, Sign};
use crate::grammar;
use crate::probe::{Card, positive};
use crate::stream::{Chunk, Tally, finish_reason};

const TEXT: Form = Form {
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
};

/// Here `presence_penalty` would become a repetition penalty.
const CHAT: Form = Form {
    fields: &[
        "messages logprobs top_logprobs tools tool_choice strict= image_urls=",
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
    sign: Sign("/info", "/router", None),
    forms: &[TEXT, CHAT],
    list: |client| {
        Box::pin(async {
            let name = client.get("/info").await?["model_id"].as_str().unwrap_or_default().into();
            Ok(vec![Card { name, ..Card::default() }])
        })
    },
    checks_names: false,
    embedder: None,
    describe: |client, offer| Box::pin(describe(client, offer)),
    gauges: Some(Gauges { path: "/metrics", running: "tgi_batch_current_size", waiting: "tgi_queue_size" }),
    habits: |client, offer, chat| {
        Box::pin(async move {
            let rendered = client.post("/chat_tokenize", &chat).await.unwrap_or_default();
            match rendered["templated_text"].as_str() {
                Some(text) => Habits { prompt: Some(Rendering::Text(text.into())), ..Habits::default() },
                None => openai::counted_habits(client, offer, chat).await,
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
    fields
        .as_object_mut()
        .into_iter()
        .for_each(|fields| fields.retain(|name, value| !is_neutral(name, value)));
}

async fn describe(client: &Client, offer: &mut Offer) -> Result<(), Error> {
    let info = client.get("/info").await?;
    offer.context = positive(&info["max_total_tokens"]);
    offer.max_prompt = positive(&info["max_input_tokens"]).or(positive(&info["max_input_length"]));
    offer.slots = positive(&info["max_concurrent_requests"]);
    offer.images = info["model_pipeline_tag"] == "image-text-to-text";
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

fn read(event: &[u8], _: &Generation, _: &mut Tally) -> Result<Chunk, Error> {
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
