//! llama.cpp's `llama-server`, through its own `/completion` route, with ids in.

use std::path::Path;

use roundhouse_api::{
    Alternative, Capabilities, Counts, EngineDefaults, Error, Generation, Input, Level, Output,
    RenderedPrompt, SamplingOverrides, Scores, Token,
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::openai::{self, ENGINE, MESSAGES, streamed};
use crate::dialect::body::add;
use crate::dialect::client::{Client, parse};
use crate::dialect::encode::Reranker;
use crate::dialect::probe::positive;
use crate::dialect::refusal::bad_backend;
use crate::dialect::stream::{Chunk, StreamState, finish_reason};
use crate::dialect::{Dialect, Fingerprint, LoadMetrics, RouteSpec, grammar, llama_schema};

/// The largest prime of 32 bits.
const SEEDS: u64 = 4_294_967_291;

/// Its `ignore_eos` does ban the end tokens.
const SAMPLING: &str = "model temperature top_p top_k min_p typical_p presence_penalty frequency_penalty \
    repetition_penalty=repeat_penalty seed logit_bias= ignore_eos adapter= stop";

const TOKENS: RouteSpec = RouteSpec {
    level: Level::Tokens,
    path: "/completion",
    fields: &[SAMPLING, "prompt max_tokens=n_predict logprobs= top_logprobs=n_probs"],
    limits: &[],
    ids: true,
    grammar: grammar::llamacpp,
    finish: |job, body| {
        sample_as_asked(job, body);
        // The first progress event says how much was cached, which a stream that we cut would never tell.
        add(body, json!({"stream": true, "return_tokens": true, "return_progress": true}));
    },
    read,
    ..openai::TEXT
};

const CHAT: RouteSpec = RouteSpec {
    fields: &[MESSAGES, SAMPLING, "max_tokens chat_template_kwargs parallel_tool_calls"],
    grammar: TOKENS.grammar,
    limits: &[],
    finish: |job, body| {
        sample_as_asked(job, body);
        streamed(job, body);
        // It makes a grammar of every tool, strict or not.
        let tools = body.get_mut("tools").and_then(Value::as_array_mut).into_iter().flatten();
        tools.filter_map(|tool| tool.pointer_mut("/function/parameters")).for_each(llama_schema::respell);
    },
    ..openai::CHAT
};

pub(super) const LLAMACPP: Dialect = Dialect {
    name: "llamacpp",
    title: "llama-server",
    fingerprint: Fingerprint { path: "/v1/models", pointer: "/data/0/owned_by", expected: Some("llamacpp") },
    routes: &[TOKENS, RouteSpec { level: Level::Text, ..TOKENS }, CHAT],
    // Every route is a 503 while it loads.
    health: None,
    checks_names: false,
    describe: |client, capabilities| Box::pin(describe(client, capabilities)),
    load_metrics: Some(LoadMetrics {
        path: "/metrics",
        running: "llamacpp:requests_processing",
        waiting: "llamacpp:requests_deferred",
    }),
    // It closes one after a stream, unannounced.
    keeps_connections: false,
    reports_every_id: false,
    reranker: Some(Reranker::Logits),
    engine_defaults: |client, _, chat| Box::pin(engine_defaults(client, chat)),
    ..ENGINE
};

fn sample_as_asked(job: &Generation, body: &mut Value) {
    let mut logit_bias = Vec::from_iter(job.logit_bias.iter().map(|bias| json!(bias)));
    if job.ignore_eos {
        logit_bias.extend(job.end_tokens.iter().map(|token| json!([token, false])));
    }
    // The server's own list has more samplers, and applies the temperature last.
    let samplers = ["penalties", "temperature", "top_k", "top_p", "min_p"].into_iter();
    let samplers = Vec::from_iter(samplers.chain(job.typical_p.map(|_| "typ_p")));
    add(
        body,
        json!({"logit_bias": logit_bias, "samplers": samplers, "cache_prompt": job.may_use_cache, "post_sampling_probs": false}),
    );
    body["ignore_eos"] = json!(job.ignore_eos);
    fit_penalties_and_seed(job, body);
    if let Some(id) =
        job.capabilities.adapters.iter().position(|name| Some(&**name) == job.adapter.as_deref())
    {
        body["lora"] = json!([{"id": id, "scale": 1.0}]);
    }
    // A forwarded field can switch these back on.
    for name in ["mirostat", "dynatemp_range"] {
        if body[name].is_null() {
            body[name] = json!(0);
        }
    }
}

/// What Ollama, which has the same sampler, needs too.
pub(super) fn fit_penalties_and_seed(job: &Generation, body: &mut Value) {
    let sampling = job.sampling;
    let penalised =
        [sampling.repetition_penalty - 1.0, sampling.presence_penalty, sampling.frequency_penalty]
            != [0.0; 3];
    body["repeat_last_n"] = match (&job.input, job.max_tokens) {
        _ if !penalised => json!(0),
        (Input::Tokens(prompt), Some(most)) => json!(prompt.len() + most),
        _ => json!(job.capabilities.context),
    };
    // The largest seed means "random", and no seed means the one that the server was started with.
    body["seed"] = job.seed.map_or(json!(-1), |seed| json!(seed % SEEDS));
}

async fn describe(client: &Client, capabilities: &mut Capabilities) -> Result<(), Error> {
    let props = client.get("/props").await?;
    let context = positive(&props["default_generation_settings"]["n_ctx"]);
    capabilities.context =
        Some(context.ok_or_else(|| bad_backend("this is not a llama-server with one model loaded"))?);
    capabilities.slots = positive(&props["total_slots"]);
    capabilities.cache_switch = true;
    capabilities.images = props["modalities"]["vision"] == true;
    // An adapter's id is its place in this list, and its name is its file's.
    let (_, adapters) = client.exchange("/lora-adapters", None).await?;
    let adapters: Value = parse(&adapters).unwrap_or_default();
    let name = |adapter: &Value| {
        Some(Path::new(adapter["path"].as_str()?).file_stem()?.to_string_lossy().into_owned())
    };
    capabilities.adapters =
        adapters.as_array().into_iter().flatten().map(|adapter| name(adapter).unwrap_or_default()).collect();
    Ok(())
}

async fn engine_defaults(client: &Client, chat: Value) -> EngineDefaults {
    let rendered = client.post("/apply-template", &chat).await.unwrap_or_default();
    let props = client.get("/props").await.unwrap_or_default();
    EngineDefaults {
        prompt: rendered["prompt"].as_str().map(|text| RenderedPrompt::Text(text.into())),
        defaults: defaults(|name| props["default_generation_settings"]["params"][name].as_f64()),
        ..EngineDefaults::default()
    }
}

/// Reads sampling values by llama.cpp's names for them.
pub(super) fn defaults(value: impl Fn(&str) -> Option<f64>) -> SamplingOverrides {
    let mut defaults =
        SamplingOverrides { top_k: value("top_k").map(|k| k as u32), ..SamplingOverrides::default() };
    for (name, default, _) in defaults.numbers() {
        *default = value(&name.replace("repetition", "repeat"));
    }
    defaults
}

#[derive(Deserialize)]
struct Event {
    prompt_progress: Option<PromptProgress>,
    #[serde(default)]
    content: String,
    tokens: Vec<u32>,
    tokens_predicted: Option<usize>,
    tokens_evaluated: Option<usize>,
    #[serde(default)]
    completion_probabilities: Vec<Probability>,
    #[serde(default)]
    stop: bool,
    stop_type: Option<String>,
}

#[derive(Deserialize)]
struct PromptProgress {
    cache: usize,
    #[serde(default)]
    processed: usize,
}

#[derive(Deserialize)]
struct Probability {
    id: u32,
    logprob: Option<f64>,
    #[serde(default)]
    bytes: Vec<u8>,
    #[serde(default)]
    top_logprobs: Vec<Probability>,
}

impl Probability {
    fn logprob(&self) -> f32 {
        self.logprob.map_or(f32::NEG_INFINITY, |logprob| logprob as f32)
    }
}

fn read(event: &[u8], _: &Generation, state: &mut StreamState) -> Result<Chunk, Error> {
    let mut event: Event = parse(event)?;
    let cached = event.prompt_progress.as_ref().map(|progress| progress.cache);
    let mut chunk = Chunk {
        counts: Counts { prompt: event.tokens_evaluated, cached, ..Counts::default() },
        ..Chunk::default()
    };
    // A progress event carries a placeholder id.
    if let Some(PromptProgress { processed, .. }) = event.prompt_progress {
        if processed > state.prompt {
            chunk.outputs.push(Output::Progress);
        }
        state.prompt = state.prompt.max(processed);
        return Ok(chunk);
    }
    // A token that ends inside a character has no event; the count then jumps with the next.
    let count = event.tokens_predicted.map_or(event.tokens.len(), |total| total.saturating_sub(state.tokens));
    state.tokens = state.tokens.saturating_add(count);
    if count > 0 || !event.content.is_empty() {
        let alternative = |other: Probability| Alternative {
            id: Some(other.id),
            logprob: other.logprob(),
            bytes: other.bytes,
        };
        let scores = event.completion_probabilities.pop().map(|chosen| Scores {
            logprob: chosen.logprob(),
            top: chosen.top_logprobs.into_iter().map(alternative).collect(),
        });
        let id = event.tokens.last().copied();
        let bytes = Some(event.content.into_bytes());
        chunk.outputs.push(Output::Token(Token { count, id, bytes, scores }));
    }
    if event.stop {
        let reason = finish_reason(event.stop_type.as_deref())?;
        chunk.finish = Some(reason.ok_or_else(|| bad_backend("llama-server stopped, and gave no reason"))?);
    }
    Ok(chunk)
}
