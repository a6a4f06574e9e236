//! `/v1/embeddings`, and `/v1/rerank` as Jina, Cohere and vLLM have it.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use roundhouse_api::{Error, Prompt, Request, RequestKind};
use serde::Serialize;
use serde_json::{Value, json};

use crate::Decoded;
use crate::body::MAX_VALUES;
use crate::decode_context::DecodeContext;
use crate::fields::{Field, Fields};
use crate::reply::{Encoder, ReplyMetadata};
use crate::response::Response;

/// OpenAI's limit.
const MAX_TEXTS: usize = 2048;
/// It is read again with each document.
const MAX_QUERY_BYTES: usize = 64 << 10;

/// A `Value` would write each number in double precision, at twice the length.
#[derive(Serialize)]
struct List {
    object: &'static str,
    data: Vec<Item>,
    model: String,
    usage: Value,
}

/// One entry in the `data` of an embeddings reply.
#[derive(Serialize)]
struct Item {
    object: &'static str,
    index: usize,
    embedding: Embedding,
}

/// A vector in the `encoding_format` that the client asked for.
#[derive(Serialize)]
#[serde(untagged)]
enum Embedding {
    Numbers(Vec<f32>),
    Base64(String),
}

pub(crate) fn embeddings(fields: &mut Fields, _: &mut DecodeContext) -> Decoded {
    let request =
        Request { kind: RequestKind::Embed, prompts: inputs(fields.require("input")?)?, ..shared(fields)? };
    let is_base64 =
        fields.get("encoding_format", |field| field.one_of(&[("float", false), ("base64", true)]))?;
    let dimensions = fields.count("dimensions", 1)?;
    let encoder = Encoder::whole(move |metadata, whole| {
        let item = |(index, mut vector): (usize, Vec<f32>)| {
            dimensions.into_iter().try_for_each(|dimensions| shorten(&mut vector, dimensions))?;
            let bytes = vector.iter().flat_map(|value| value.to_le_bytes());
            let embedding = match is_base64 {
                Some(true) => Embedding::Base64(BASE64_STANDARD.encode(Vec::from_iter(bytes))),
                _ => Embedding::Numbers(vector),
            };
            Ok(Item { object: "embedding", index, embedding })
        };
        let data = whole.vectors.into_iter().enumerate().map(item).collect::<Result<_, Error>>()?;
        Ok(Response::json(&List {
            object: "list",
            data,
            model: metadata.model.clone(),
            usage: usage(metadata),
        }))
    });
    Ok((request, encoder))
}

pub(crate) fn rerank(fields: &mut Fields, context: &mut DecodeContext) -> Decoded {
    let query = fields.require("query")?;
    if !query.value.as_str().is_some_and(|query| (1..=MAX_QUERY_BYTES).contains(&query.len())) {
        return Err(query.wrong(format!("a string of 1 to {MAX_QUERY_BYTES} bytes")));
    }
    let documents = fields.require("documents")?.list(1..=MAX_TEXTS, |field| {
        if field.value.is_string() {
            return field.string();
        }
        let mut fields = field.object()?;
        fields.require("text")?.string().inspect(|_| fields.finish(&mut context.unknown))
    })?;
    let prompts = documents.iter().cloned().map(Prompt::Text).collect();
    let mut request =
        Request { kind: RequestKind::Rerank(query.string()?.into()), prompts, ..shared(fields)? };
    request.max_document_tokens = fields.count("max_tokens_per_doc", 1)?;
    if request.max_document_tokens.is_some() {
        // Cohere's default is more than many models take, and its callers expect no refusal.
        request.truncate.get_or_insert(usize::MAX);
    }
    let most = fields.count("top_n", 0)?.filter(|most| *most > 0).unwrap_or(MAX_TEXTS);
    let repeats = fields.get("return_documents", Field::boolean)?.unwrap_or(true);
    let encoder = Encoder::json(move |metadata, whole| {
        let mut scores = Vec::from_iter(whole.vectors.into_iter().flatten().enumerate());
        scores.sort_by(|a, b| b.1.total_cmp(&a.1));
        let result = |(index, score): (usize, f32)| {
            let mut result = json!({"index": index, "relevance_score": score});
            if repeats && let Some(text) = documents.get(index) {
                result["document"] = json!({"text": text});
            }
            result
        };
        let results = Value::from_iter(scores.into_iter().take(most).map(result));
        let meta = json!({"api_version": {"version": "2"}, "tokens": {"input_tokens": metadata.usage.prompt_tokens}});
        json!({
            "id": format!("rerank-{}", metadata.id), "model": metadata.model, "results": results,
            "usage": usage(metadata), "meta": meta,
        })
    });
    Ok((request, encoder))
}

fn shared(fields: &mut Fields) -> Result<Request, Error> {
    // As in vLLM, -1 is whatever the model takes.
    let most = fields.get("truncate_prompt_tokens", |field| match field.value.as_i64() {
        Some(-1) => Ok(usize::MAX),
        _ => Ok(field.integer(1..=i64::MAX)? as usize),
    })?;
    Ok(Request {
        model: fields.text("model")?,
        end_user: fields.get("user", Field::string)?,
        truncate: most,
        prompt_name: fields.get("prompt_name", Field::string)?,
        n: 1,
        ..Request::default()
    })
}

pub(crate) fn inputs(field: Field) -> Result<Vec<Prompt>, Error> {
    let input = |field: Field| match field.value {
        Value::String(text) => Ok(Prompt::Text(text)),
        Value::Array(_) => field.token_ids(1..=MAX_VALUES).map(Prompt::Tokens),
        _ => Err(field.wrong("a string, or a list of strings")),
    };
    let is_many = field.value.as_array().is_some_and(|list| !list.first().is_some_and(Value::is_number));
    if is_many { field.list(1..=MAX_TEXTS, input) } else { Ok(vec![input(field)?]) }
}

/// Keeps a vector's first `dimensions`, at a length of 1.
pub(crate) fn shorten(vector: &mut Vec<f32>, dimensions: usize) -> Result<(), Error> {
    if dimensions > vector.len() {
        return Err(Error::invalid(
            "dimensions",
            format!("must be at most {}, the width of this model's vectors", vector.len()),
        ));
    }
    vector.truncate(dimensions);
    let length = vector.iter().map(|value| f64::from(*value).powi(2)).sum::<f64>().sqrt().max(1e-12);
    vector.iter_mut().for_each(|value| *value = (f64::from(*value) / length) as f32);
    Ok(())
}

fn usage(metadata: &ReplyMetadata) -> Value {
    json!({"prompt_tokens": metadata.usage.prompt_tokens, "total_tokens": metadata.usage.prompt_tokens})
}
