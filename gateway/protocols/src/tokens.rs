//! `/tokenize` and `/detokenize`. TGI, vLLM and llama.cpp each have their own fields there, which tell them apart.

use roundhouse_api::{Prompt, Request, RequestKind, Tokenized};
use serde::Serialize;
use serde_json::{Value, json};

use crate::body::MAX_VALUES;
use crate::decode_context::DecodeContext;
use crate::fields::{Field, Fields};
use crate::reply::Encoder;
use crate::response::Response;
use crate::{ApiFamily, Decoded, openai};

/// The reply of vLLM's and llama.cpp's `/tokenize`. As a `Value`, each id would take 72 bytes.
#[derive(Serialize)]
struct TokenList<'a> {
    count: usize,
    max_model_len: Option<usize>,
    tokens: Tokens<'a>,
    token_strs: Option<Vec<&'a str>>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Tokens<'a> {
    Ids(&'a [u32]),
    WithPieces(Vec<Value>),
}

pub(crate) fn tokenize(fields: &mut Fields, context: &mut DecodeContext) -> Decoded {
    if fields.has("inputs") {
        context.family = ApiFamily::Tgi;
        // The body is that of `/generate`.
        if let Some(mut parameters) = fields.get("parameters", Field::object)? {
            context.hints(&mut parameters, &["truncate"]);
        }
        let request = asking(fields.text("model")?, Prompt::Text(fields.text("inputs")?), true, true);
        return Ok((request, Encoder::json(|_, whole| listed(&whole.tokenized))));
    }
    let has_pieces = fields.flag("with_pieces")?;
    let has_strings = fields.flag("return_token_strs")?;
    let shows_text = has_pieces || has_strings;
    let request = if fields.has("messages") {
        counting(openai::chat_request(fields, context)?, shows_text)
    } else if fields.has("content") {
        asking(
            fields.text("model")?,
            Prompt::Text(fields.text("content")?),
            fields.flag("add_special")?,
            shows_text,
        )
    } else {
        let adds_special = fields.get("add_special_tokens", Field::boolean)?.unwrap_or(true);
        asking(
            fields.text("model")?,
            Prompt::Text(fields.require("prompt")?.string()?),
            adds_special,
            shows_text,
        )
    };
    let encoder = Encoder::whole(move |metadata, whole| {
        let ids = &whole.tokenized.ids;
        let pieces = || pieces(&whole.tokenized);
        let with_piece = |(id, piece)| json!({"id": id, "piece": piece});
        let tokens = if has_pieces {
            Tokens::WithPieces(ids.iter().zip(pieces()).map(with_piece).collect())
        } else {
            Tokens::Ids(ids)
        };
        let token_strs = has_strings.then(|| pieces().collect());
        let max_model_len = metadata.served_model.info().context;
        Ok(Response::json(&TokenList { count: ids.len(), max_model_len, tokens, token_strs }))
    });
    Ok((request, encoder))
}

pub(crate) fn detokenize(fields: &mut Fields, _: &mut DecodeContext) -> Decoded {
    let ids = fields.require("tokens")?.token_ids(0..=MAX_VALUES)?;
    let encoder =
        Encoder::json(|_, whole| json!({"prompt": whole.tokenized.text, "content": whole.tokenized.text}));
    Ok((asking(fields.text("model")?, Prompt::Tokens(ids), false, true), encoder))
}

/// TGI's.
pub(crate) fn chat_tokenize(fields: &mut Fields, context: &mut DecodeContext) -> Decoded {
    fields.flag("stream")?;
    let encoder = Encoder::json(
        |_, whole| json!({"tokenize_response": listed(&whole.tokenized), "templated_text": whole.tokenized.text}),
    );
    Ok((counting(openai::chat_request(fields, context)?, true), encoder))
}

/// The request for the tokens of another's prompt.
pub(crate) fn counting(request: Request, shows_text: bool) -> Request {
    Request { kind: RequestKind::Tokenize { adds_special: false, shows_text }, n: 1, ..request }
}

fn asking(model: String, prompt: Prompt, adds_special: bool, shows_text: bool) -> Request {
    Request {
        model,
        kind: RequestKind::Tokenize { adds_special, shows_text },
        prompts: vec![prompt],
        n: 1,
        ..Request::default()
    }
}

fn pieces(tokenized: &Tokenized) -> impl Iterator<Item = &str> {
    tokenized.spans.iter().map(|span| tokenized.text.get(span.clone()).unwrap_or_default())
}

fn listed(tokenized: &Tokenized) -> Value {
    let tokens = tokenized.ids.iter().zip(&tokenized.spans).zip(pieces(tokenized));
    tokens
        .map(|((id, span), text)| json!({"id": id, "text": text, "start": span.start, "stop": span.end}))
        .collect()
}
