//! llama.cpp's `llama-server`, through its own `/completion` route, with ids in.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use async_stream::try_stream;
use async_trait::async_trait;
use http::StatusCode;
use roundhouse_api::{
    Backend, Error, ErrorKind, Features, FinishReason, Generation, Output, Outputs, Scores, Status, Token,
};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::Client;
use crate::client::{bad_backend, parse};

/// How long a probe's answer is trusted. The server may come back with another context size.
const STATUS_LIFE: Duration = Duration::from_secs(5);

type Remembered = (Instant, Result<Status, Error>);

pub struct LlamaCpp {
    client: Client,
    model: Option<String>,
    status: Mutex<Option<Remembered>>,
}

impl LlamaCpp {
    /// `model` is sent with each job; the server needs no name where it has one model.
    pub fn new(client: Client, model: Option<String>) -> Self {
        Self { client, model, status: Mutex::default() }
    }

    fn remembered(&self) -> std::sync::MutexGuard<'_, Option<Remembered>> {
        self.status.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn ask(&self) -> Result<Status, Error> {
        let (props, models): (Value, Value) =
            futures::try_join!(self.client.get("/props", refusal), self.client.get("/v1/models", refusal))?;
        let context = props["default_generation_settings"]["n_ctx"].as_u64().filter(|context| *context > 0);
        let context =
            context.ok_or_else(|| bad_backend("this is not a llama-server with one model loaded"))?;
        Ok(Status {
            context: context as usize,
            vocabulary: models["data"][0]["meta"]["n_vocab"].as_u64().map(|size| size as usize),
            features: Features::default(),
            max_sequences: None,
            load: None,
        })
    }

    fn body(&self, job: Generation) -> Value {
        let sampling = job.sampling;
        let banned = job.banned_end_tokens.iter().map(|token| json!([token, false]));
        let logit_bias: Vec<Value> = job.logit_bias.iter().map(|bias| json!(bias)).chain(banned).collect();
        let penalised =
            [sampling.repetition_penalty - 1.0, sampling.presence_penalty, sampling.frequency_penalty]
                != [0.0; 3];
        let mut body = json!({
            "prompt": job.prompt,
            "stream": true,
            "return_tokens": true,
            // The first progress event says how much was cached, which a stream that we cut would never tell.
            "return_progress": true,
            "cache_prompt": true,
            "n_predict": job.max_tokens,
            "ignore_eos": !job.banned_end_tokens.is_empty(),
            "stop": [],
            "logit_bias": logit_bias,
            // The server's own list has more samplers, and applies the temperature last.
            "samplers": ["penalties", "temperature", "top_k", "top_p", "min_p"],
            "temperature": if sampling.temperature < 1e-5 { 0.0 } else { sampling.temperature },
            "top_k": sampling.top_k.min(i32::MAX as u32),
            "top_p": sampling.top_p,
            "min_p": sampling.min_p,
            "repeat_penalty": sampling.repetition_penalty,
            "presence_penalty": sampling.presence_penalty,
            "frequency_penalty": sampling.frequency_penalty,
            "repeat_last_n": if penalised { job.prompt.len() + job.max_tokens } else { 0 },
            // The largest seed means "random".
            "seed": job.seed % u64::from(u32::MAX),
            "n_probs": job.logprobs.map_or(0, |alternatives| alternatives.max(1)),
            "post_sampling_probs": false,
        });
        if let Some(model) = &self.model {
            body["model"] = json!(model);
        }
        // A forwarded field cannot replace one of those, but it can switch these back on.
        let switched_off =
            [("mirostat", json!(0)), ("dynatemp_range", json!(0))].map(|(name, off)| (name.to_owned(), off));
        for (name, value) in job.forwarded.into_iter().chain(switched_off) {
            if body.get(&name).is_none() {
                body[name] = value;
            }
        }
        body
    }
}

#[async_trait]
impl Backend for LlamaCpp {
    async fn probe(&self) -> Result<Status, Error> {
        if let Some((_, answer)) = self.remembered().clone().filter(|(at, _)| at.elapsed() < STATUS_LIFE) {
            return answer;
        }
        let (asked, answer) = (Instant::now(), self.ask().await);
        // A quick failure is worth asking again; a slow one would delay every request's fallback.
        if answer.is_ok() || asked.elapsed() > Duration::from_secs(1) {
            *self.remembered() = Some((Instant::now(), answer.clone()));
        }
        answer
    }

    async fn generate(&self, job: Generation) -> Result<Outputs, Error> {
        let events = self.client.events("/completion", &self.body(job), refusal).await;
        let events = events.inspect_err(|_| *self.remembered() = None)?;
        Ok(Box::pin(try_stream! {
            let mut progress = Progress::default();
            for await event in events {
                for output in progress.advance(parse(event?.as_bytes())?)? {
                    yield output;
                }
            }
        }))
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Event {
    error: Option<Value>,
    prompt_progress: Option<PromptProgress>,
    content: String,
    tokens: Vec<u32>,
    tokens_predicted: Option<usize>,
    completion_probabilities: Vec<Probability>,
    stop: bool,
    stop_type: String,
}

#[derive(Deserialize)]
struct PromptProgress {
    cache: usize,
}

#[derive(Deserialize)]
struct Probability {
    id: u32,
    logprob: Option<f64>,
    #[serde(default)]
    top_logprobs: Vec<Probability>,
}

impl Probability {
    fn logprob(&self) -> f32 {
        self.logprob.map_or(f32::NEG_INFINITY, |logprob| logprob as f32)
    }
}

#[derive(Default)]
struct Progress {
    prefilled: bool,
    generated: usize,
}

impl Progress {
    fn advance(&mut self, event: Event) -> Result<Vec<Output>, Error> {
        if let Some(error) = event.error {
            return Err(refusal(StatusCode::INTERNAL_SERVER_ERROR, &json!({"error": error})));
        }
        let mut outputs = Vec::new();
        if !std::mem::replace(&mut self.prefilled, true) {
            let cached_tokens = event.prompt_progress.as_ref().map_or(0, |progress| progress.cache);
            outputs.push(Output::Prefilled { cached_tokens, scores: vec![] });
        }
        // A progress event carries a placeholder id.
        if event.prompt_progress.is_some() {
            return Ok(outputs);
        }
        // A token that ends inside a character has no event; the count then jumps with the next.
        let count =
            event.tokens_predicted.map_or(event.tokens.len(), |total| total.saturating_sub(self.generated));
        self.generated += count;
        if count > 0 || !event.content.is_empty() {
            let scores = event.completion_probabilities.last().map(|chosen| Scores {
                logprob: chosen.logprob(),
                top: chosen.top_logprobs.iter().map(|other| (other.id, other.logprob())).collect(),
            });
            let (id, bytes) = (event.tokens.last().copied(), Some(event.content.into_bytes()));
            outputs.push(Output::Token(Token { count, id, bytes, scores }));
        }
        if event.stop {
            outputs.push(Output::Finished(match event.stop_type.as_str() {
                "eos" | "word" => FinishReason::Stop,
                "limit" => FinishReason::Length,
                _ => return Err(bad_backend("llama-server stopped, and gave no reason")),
            }));
        }
        Ok(outputs)
    }
}

fn refusal(status: StatusCode, body: &Value) -> Error {
    let error = &body["error"];
    let said: String = error["message"].as_str().unwrap_or("no reason given").chars().take(500).collect();
    let kind = match status.as_u16() {
        _ if error["type"] == "exceed_context_size_error" => ErrorKind::ContextLength,
        400 => ErrorKind::Invalid,
        401 | 403 => {
            return bad_backend("llama-server refused the gateway's key; check the backend's `api_key`");
        }
        429 => ErrorKind::Overloaded,
        503 => ErrorKind::Unavailable,
        _ => ErrorKind::BadBackend,
    };
    Error::new(kind, format!("llama-server answered {}: {said}", status.as_u16()))
}
