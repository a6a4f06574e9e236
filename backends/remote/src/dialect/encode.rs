//! Asks an engine for embeddings or rerank scores, in batches that every engine accepts.

use roundhouse_api::{Encoding, Error, Passage, Vectors};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::dialect::body::forward;
use crate::dialect::client::{Client, Origin, parse};
use crate::dialect::refusal::{refusal, unexpected};

/// The most texts in one request: within every engine's limit on a batch, and within ours on a reply's size.
const PASSAGES: usize = 32;

/// The API through which an engine makes embeddings.
#[derive(Clone, Copy)]
pub(crate) enum Embedder {
    OpenAi,
    Ollama,
}

/// What the numbers in an engine's rerank reply mean.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Reranker {
    /// Its scores are passed on as they are.
    Scores,
    Logits,
    /// vLLM gives logits when asked to, and otherwise whichever the model's config says.
    AskedForLogits,
}

/// An engine's reply with embeddings or scores, in any of the shapes that engines use.
#[derive(Deserialize)]
struct Reply {
    #[serde(default, alias = "results")]
    data: Vec<Row>,
    #[serde(default)]
    embeddings: Vec<Vec<f32>>,
    #[serde(default)]
    usage: Value,
    prompt_eval_count: Option<u32>,
}

/// The embedding or the score of one text.
#[derive(Deserialize)]
struct Row {
    index: usize,
    #[serde(default)]
    embedding: Vec<f32>,
    #[serde(alias = "relevance_score")]
    score: Option<f32>,
}

pub(crate) async fn encode(client: &Client, job: &Encoding) -> Result<Vectors, Error> {
    let mut all = Vectors { rows: Vec::new(), tokens: Some(0) };
    for passages in job.passages.chunks(PASSAGES) {
        let Vectors { rows, tokens } = batch(client, job, passages).await?;
        all.rows.extend(rows);
        all.tokens = all.tokens.zip(tokens).map(|(sum, more)| sum + more);
    }
    Ok(all)
}

async fn batch(client: &Client, job: &Encoding, passages: &[Passage]) -> Result<Vectors, Error> {
    let dialect = client.dialect;
    let texts = Vec::from_iter(passages.iter().map(|passage| &passage.text));
    let unable = || {
        let what = if job.query.is_some() { "rerank" } else { "make embeddings" };
        Error::unsupported("model", format!("this model's engine does not {what}, or was not started to"))
    };
    let (path, mut body) = match (&job.query, dialect.embedder, dialect.reranker) {
        (Some(query), _, Some(_)) => ("/v1/rerank", json!({"query": query, "documents": texts})),
        (None, Some(Embedder::OpenAi), _) => ("/v1/embeddings", json!({"input": texts})),
        (None, Some(Embedder::Ollama), _) => (
            "/api/embed",
            json!({"input": texts, "truncate": job.may_truncate, "options": {"num_ctx": job.capabilities.context}}),
        ),
        _ => return Err(unable()),
    };
    body["model"] = job.adapter.as_deref().unwrap_or(&job.capabilities.model).into();
    let reranker = if job.query.is_some() { dialect.reranker } else { None };
    if reranker == Some(Reranker::AskedForLogits) {
        body["use_activation"] = false.into();
    }
    forward(&job.forwarded, &mut body, "");

    let (status, reply) =
        client.post_job(path, &body, Origin { id: job.id, trace: job.trace.as_deref() }).await?;
    let reply = match status.as_u16() {
        200 if reply.trim_ascii_start().starts_with(b"[") => {
            Reply { data: parse(&reply)?, embeddings: vec![], usage: Value::Null, prompt_eval_count: None }
        }
        200 => parse(&reply)?,
        // That says nothing of its health.
        404 | 405 | 501 => return Err(unable()),
        status => return Err(refusal(client, Some(status), &reply)),
    };
    let Reply { mut data, embeddings, usage, prompt_eval_count } = reply;
    data.sort_by_key(|row| row.index);
    let row = |(place, row): (usize, Row)| match (reranker, row.score) {
        _ if place != row.index => Err(unexpected()),
        (Some(Reranker::Logits | Reranker::AskedForLogits), Some(logit)) => {
            Ok(vec![1.0 / (1.0 + (-logit).exp())])
        }
        (Some(_), score) => Ok(Vec::from_iter(score)),
        (None, _) => Ok(row.embedding),
    };
    let rows = data
        .into_iter()
        .enumerate()
        .map(row)
        .chain(embeddings.into_iter().map(Ok))
        .collect::<Result<Vec<_>, _>>()?;
    let counted =
        ["prompt_tokens", "total_tokens"].into_iter().find_map(|name| u32::deserialize(&usage[name]).ok());
    let tokens = counted.or(prompt_eval_count).filter(|tokens| *tokens > 0).map(|tokens| tokens as usize);
    if rows.len() == passages.len() { Ok(Vectors { rows, tokens }) } else { Err(unexpected()) }
}
