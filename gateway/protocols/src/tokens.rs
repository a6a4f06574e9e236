//! `/tokenize` and `/detokenize`. TGI, vLLM and llama.cpp each have their own fields there, which tell them apart.

use roundhouse_api::{Prompt, Request, RequestKind, Tokenized};
use serde_json::{Value, json};

use crate::body::MAX_VALUES;
use crate::decode_context::DecodeContext;
use crate::fields::{Field, Fields};
use crate::reply::Encoder;
use crate::{ApiFamily, Decoded, openai};

pub(crate) fn tokenize(fields: &mut Fields, context: &mut DecodeContext) -> Decoded {
    if fields.has("inputs") {
        context.family = ApiFamily::Tgi;
        // The body is that of `/generate`.
        if let Some(mut parameters) = fields.get("parameters", Field::object)? {
            context.hints(&mut parameters, &["truncate"]);
        }
        let request = asking(fields.text("model")?, Prompt::Text(fields.text("inputs")?), true);
        return Ok((request, Encoder::json(|_, whole| listed(&whole.tokenized))));
    }
    let request = if fields.has("messages") {
        counting(openai::chat_request(fields, context)?)
    } else if fields.has("content") {
        asking(fields.text("model")?, Prompt::Text(fields.text("content")?), fields.flag("add_special")?)
    } else {
        let adds_special = fields.get("add_special_tokens", Field::boolean)?.unwrap_or(true);
        asking(fields.text("model")?, Prompt::Text(fields.require("prompt")?.string()?), adds_special)
    };
    let has_pieces = fields.flag("with_pieces")?;
    let has_strings = fields.flag("return_token_strs")?;
    let encoder = Encoder::json(move |metadata, whole| {
        let ids = &whole.tokenized.ids;
        let pieces = || pieces(&whole.tokenized);
        let with_piece = |(id, piece)| json!({"id": id, "piece": piece});
        let tokens = if has_pieces { ids.iter().zip(pieces()).map(with_piece).collect() } else { json!(ids) };
        let strings = has_strings.then(|| Value::from_iter(pieces()));
        json!({"count": ids.len(), "max_model_len": metadata.served_model.info().context, "tokens": tokens, "token_strs": strings})
    });
    Ok((request, encoder))
}

pub(crate) fn detokenize(fields: &mut Fields, _: &mut DecodeContext) -> Decoded {
    let ids = fields.require("tokens")?.list(0..=MAX_VALUES, Field::token_id)?;
    let encoder =
        Encoder::json(|_, whole| json!({"prompt": whole.tokenized.text, "content": whole.tokenized.text}));
    Ok((asking(fields.text("model")?, Prompt::Tokens(ids), false), encoder))
}

/// TGI's.
pub(crate) fn chat_tokenize(fields: &mut Fields, context: &mut DecodeContext) -> Decoded {
    fields.flag("stream")?;
    let encoder = Encoder::json(
        |_, whole| json!({"tokenize_response": listed(&whole.tokenized), "templated_text": whole.tokenized.text}),
    );
    Ok((counting(openai::chat_request(fields, context)?), encoder))
}

/// The request for the tokens of another's prompt.
pub(crate) fn counting(request: Request) -> Request {
    Request { kind: RequestKind::Tokenize { adds_special: false }, n: 1, ..request }
}

fn asking(model: String, prompt: Prompt, adds_special: bool) -> Request {
    Request {
        model,
        kind: RequestKind::Tokenize { adds_special },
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
