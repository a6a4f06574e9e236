//! Ollama, through `/api/generate` with a raw prompt. Its OpenAI routes cannot keep it from cutting one.

use roundhouse_api::{
    Capabilities, Counts, EngineDefaults, Error, Generation, Input, Level, Message, Output, RenderedPrompt,
    Role, Task,
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::chat::Call;
use super::llamacpp::{defaults, fit_penalties_and_seed};
use super::logprobs::Entry;
use super::openai::ENGINE;
use crate::dialect::body::add;
use crate::dialect::client::{Client, parse};
use crate::dialect::encode::Embedder;
use crate::dialect::grammar;
use crate::dialect::message::set;
use crate::dialect::probe::{ModelCard, positive};
use crate::dialect::refusal::{bad_backend, unexpected};
use crate::dialect::stream::{Chunk, StreamState, finish_reason};
use crate::dialect::{Dialect, FieldNames, Fingerprint, RouteSpec};

/// After so many equal pieces, such as the zeros of a number, it closes the stream without a word.
const LONGEST_RUN: usize = 30;

const TEXT: RouteSpec = RouteSpec {
    level: Level::Text,
    path: "/api/generate",
    fields: &["model prompt logprobs top_logprobs"],
    nest: "options",
    nested: "max_tokens=num_predict temperature top_p top_k min_p typical_p presence_penalty frequency_penalty \
        repetition_penalty=repeat_penalty seed stop",
    limits: &[],
    ids: false,
    grammar: grammar::ollama,
    message,
    finish: |job, body| {
        finish(job, body);
        // It would otherwise take the reasoning out even of a raw reply.
        add(body, json!({"raw": true, "think": false}));
    },
    read,
};

const CHAT: RouteSpec = RouteSpec {
    level: Level::Chat,
    path: "/api/chat",
    fields: &["model messages reasoning_content=thinking logprobs top_logprobs tools reasoning_effort="],
    finish: |job, body| {
        finish(job, body);
        let Input::Chat(chat) = &job.input else { return };
        body["think"] = match chat.reasoning_effort.as_deref() {
            Some("none") => json!(false),
            Some("minimal") => json!("low"),
            Some("xhigh") => json!("max"),
            effort => json!(effort),
        };
    },
    ..TEXT
};

pub(super) const OLLAMA: Dialect = Dialect {
    name: "ollama",
    title: "Ollama",
    fingerprint: Fingerprint { path: "/api/version", pointer: "/version", expected: None },
    routes: &[TEXT, CHAT],
    health: None,
    list: |client| Box::pin(list(client)),
    one_model: false,
    describe: |client, capabilities| Box::pin(describe(client, capabilities)),
    busy_is_503: true,
    reports_every_id: false,
    embedder: Some(Embedder::Ollama),
    engine_defaults: |client, capabilities, chat| Box::pin(engine_defaults(client, capabilities, chat)),
    ..ENGINE
};

fn finish(job: &Generation, body: &mut Value) {
    add(body, json!({"stream": true, "shift": false, "truncate": false}));
    let options = &mut body["options"];
    fit_penalties_and_seed(job, options);
    // Another `num_ctx` reloads the model. What is left out comes from the Modelfile.
    let most = job.max_tokens.or(job.capabilities.context);
    add(options, json!({"num_ctx": job.capabilities.context, "num_predict": most, "stop": job.stop_hints}));
}

fn message(message: &Message, names: &FieldNames) -> Value {
    let role = if message.role == Role::Developer { Role::System } else { message.role };
    let images = message.images.iter().filter_map(|image| Some(image.url.split_once(',')?.1));
    let calls = message.tool_calls.iter().map(|call| {
        let arguments = serde_json::from_str(&call.arguments).unwrap_or_else(|_| json!({}));
        json!({"id": call.id, "function": {"name": call.name, "arguments": arguments}})
    });
    let mut value = json!({
        "role": role, "content": message.content, "images": Value::from_iter(images),
        "tool_calls": Value::from_iter(calls), "tool_call_id": message.tool_call_id,
    });
    set(&mut value, names, "reasoning_content", json!(message.reasoning));
    if let Some(fields) = value.as_object_mut() {
        fields.retain(|_, field| !field.is_null() && *field != json!([]));
    }
    value
}

async fn list(client: &Client) -> Result<Vec<ModelCard>, Error> {
    let tags = client.get("/api/tags").await?;
    let card = |tag: &Value| ModelCard {
        name: tag["name"].as_str().unwrap_or_default().into(),
        version: tag["digest"].as_str().map(str::to_owned),
        ..ModelCard::default()
    };
    Ok(tags["models"].as_array().ok_or_else(unexpected)?.iter().map(card).collect())
}

async fn describe(client: &Client, capabilities: &mut Capabilities) -> Result<(), Error> {
    let shown = client.post("/api/show", &json!({"model": capabilities.model})).await?;
    let info = &shown["model_info"];
    let fact = |name| {
        positive(&info[format!("{}.{name}", info["general.architecture"].as_str().unwrap_or_default())])
    };
    capabilities.context =
        Some(fact("context_length").ok_or_else(|| bad_backend("Ollama does not give this model's context"))?);
    // Under load, a hang-up can leave its runner stuck for good.
    capabilities.prefers_stop_strings = true;
    capabilities.vocabulary = fact("vocab_size");
    let can = |what: &str| shown["capabilities"].as_array().is_some_and(|all| all.contains(&json!(what)));
    capabilities.images = can("vision");
    capabilities.task = [("completion", Task::Generate), ("embedding", Task::Embed)]
        .into_iter()
        .find(|(what, _)| can(what))
        .map(|(_, task)| task);
    Ok(())
}

async fn engine_defaults(client: &Client, capabilities: &Capabilities, mut chat: Value) -> EngineDefaults {
    let shown = client.post("/api/show", &json!({"model": capabilities.model})).await.unwrap_or_default();
    let modelfile = |name: &str| {
        let mut lines = shown["parameters"].as_str()?.lines().filter_map(|line| line.split_once(' '));
        lines.find(|(key, _)| *key == name)?.1.trim().parse().ok()
    };
    let built_in = json!({"temperature": 0.8, "top_k": 40, "top_p": 0.9});
    add(
        &mut chat,
        json!({"stream": false, "_debug_render_only": true, "options": {"num_ctx": capabilities.context, "num_predict": 1}}),
    );
    let rendered = client.post(CHAT.path, &chat).await.unwrap_or_default();
    EngineDefaults {
        prompt: rendered["_debug_info"]["rendered_template"]
            .as_str()
            .map(|text| RenderedPrompt::Text(text.into())),
        defaults: defaults(|name| modelfile(name).or(built_in[name].as_f64())),
        ..EngineDefaults::default()
    }
}

#[derive(Deserialize)]
struct Line {
    response: Option<String>,
    message: Option<ReplyMessage>,
    logprobs: Option<Vec<Entry>>,
    done: bool,
    done_reason: Option<String>,
    prompt_eval_count: Option<usize>,
    eval_count: Option<usize>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ReplyMessage {
    content: String,
    thinking: String,
    tool_calls: Vec<Call>,
}

fn read(line: &[u8], _: &Generation, state: &mut StreamState) -> Result<Chunk, Error> {
    let line: Line = parse(line)?;
    let ReplyMessage { content, thinking, tool_calls } = line.message.unwrap_or_default();
    let text = line.response.unwrap_or(content);
    let piece = [text.trim(), thinking.trim()].concat();
    state.run.1 = if state.run.0 == piece { state.run.1 + 1 } else { 1 };
    state.run.0 = piece;
    state.may_give_up = state.run.1 >= LONGEST_RUN;
    let mut scores = Vec::from_iter(line.logprobs.into_iter().flatten().map(Entry::scores));
    // A character that spans tokens may come with the score of its last alone.
    if let [(bytes, _)] = &mut scores[..] {
        *bytes = text.clone().into();
    }
    let reasoning = (!thinking.is_empty()).then_some(Output::Reasoning(thinking));
    Ok(Chunk {
        outputs: reasoning
            .into_iter()
            .chain((!text.is_empty()).then_some(Output::Text { text, scores }))
            .chain(tool_calls.into_iter().map(Call::output))
            .collect(),
        counts: Counts { prompt: line.prompt_eval_count, output: line.eval_count, ..Counts::default() },
        finish: if line.done { finish_reason(line.done_reason.as_deref())? } else { None },
        ..Chunk::default()
    })
}
