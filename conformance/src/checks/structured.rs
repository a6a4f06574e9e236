//! Structured output. The prompt never tells what the schema wants, so only enforcement can pass.

use super::prelude::*;

pub(super) const CHECKS: &[Check] = &[
    check!(Required, text, "The format `text` changes nothing.", |p| plain_text(p)),
    check!(Required, json_object, "`json_object` gives a JSON object."),
    check!(Required, schema, "`json_schema` gives the required properties and no others.", |p| holds(
        p,
        json!({"type": "boolean"})
    )),
    check!(Required, references, "An enum holds through two levels of `$ref`."),
    check!(Required, range, "`minimum` and `maximum` hold.", |p| holds(
        p,
        json!({"type": "integer", "minimum": 731, "maximum": 733})
    )),
    check!(Required, array, "`minItems` and `maxItems` hold.", |p| holds(
        p,
        json!({"type": "array", "items": {"type": "boolean"}, "minItems": 3, "maxItems": 3})
    )),
    check!(Required, pattern, "A string's `pattern` holds.", |p| holds(
        p,
        json!({"type": "string", "pattern": "^q[0-9]{2}z$"})
    )),
    check!(Required, unicode, "An enum's value may be beyond ASCII.", |p| holds(
        p,
        json!({"type": "string", "enum": ["🚂é"]})
    )),
    check!(Required, streamed, "A schema holds in a stream."),
    check!(Required, cut, "JSON that a limit cuts short finishes with `length`."),
    check!(Advice, whitespace, "White space between JSON tokens is limited, so that the object closes."),
    check!(Required, logprobs, "Logprobs stay finite where a schema permits one token."),
    check!(Required, invalid, "A schema that cannot be enforced is refused."),
    check!(Advice, deep, "A schema 30 levels deep is enforced or refused, in good time."),
    check!(Advice, guided_choice, "vLLM's older `guided_choice` is enforced or refused, not ignored."),
];

const LIMIT: u64 = 64;

pub(super) fn fits(schema: &Value, said: &str) -> Outcome {
    let value =
        serde_json::from_str(said).map_err(|_| NotPassed::Failed(format!("{said:?}, which is not JSON")))?;
    let validator = jsonschema::draft202012::new(schema).expect("the checks' schemas are valid");
    crate::schema::problems(&validator, &value)
        .map_err(|problem| NotPassed::Failed(format!("{said:?}: {problem}")))
}

fn object_of(property: Value) -> Value {
    json!({"type": "object", "properties": {"zq": property}, "required": ["zq"], "additionalProperties": false})
}

fn asking(p: &Probe, schema: &Value) -> Request {
    let format =
        json!({"type": "json_schema", "json_schema": {"name": "answer", "strict": true, "schema": schema}});
    p.chat(json!({"response_format": format, "max_tokens": LIMIT}))
}

fn simple(p: &Probe) -> Request {
    asking(p, &object_of(json!({"type": "boolean"})))
}

/// A reply that reached its limit must at least have begun as an object.
fn finished(reply: &Reply) -> Outcome<&str> {
    let choice = reply.first();
    if choice.finish == "length" {
        let start = choice.content.trim_start();
        assure!(start.is_empty() || start.starts_with('{'), "{:?}", choice.content);
        return skip("the reply reached its limit before the JSON was complete");
    }
    Ok(&choice.content)
}

async fn enforced(p: &Probe, schema: &Value, fields: Value) -> Outcome {
    fits(schema, finished(&*p.once(&asking(p, schema).with(fields)).await?)?)
}

async fn holds(p: &Probe, property: Value) -> Outcome {
    enforced(p, &object_of(property), json!({})).await
}

async fn plain_text(p: &Probe) -> Outcome {
    let greedy = p.greedy(CHAT).await?;
    p.repeats(&greedy, &greedy.request.with(json!({"response_format": {"type": "text"}}))).await.map(drop)
}

async fn json_object(p: &Probe) -> Outcome {
    // OpenAI wants the word in the prompt.
    let messages = [user("Say hello, and not in JSON.")];
    let request = p
        .chat(json!({"messages": messages, "response_format": {"type": "json_object"}, "max_tokens": LIMIT}));
    fits(&json!({"type": "object"}), finished(&*p.ok(&request).await?)?)
}

async fn references(p: &Probe) -> Outcome {
    let mut schema = object_of(json!({"$ref": "#/$defs/outer"}));
    schema["$defs"] =
        json!({"outer": {"$ref": "#/$defs/inner"}, "inner": {"type": "string", "enum": ["red", "green"]}});
    enforced(p, &schema, json!({})).await
}

async fn streamed(p: &Probe) -> Outcome {
    enforced(p, &object_of(json!({"type": "boolean"})), json!({"stream": true})).await
}

async fn cut(p: &Probe) -> Outcome {
    let reply = p.ok(&simple(p).with(json!({"max_tokens": 2}))).await?;
    assure!(reply.first().finish == "length", "{:?} after {:?}", reply.first().finish, reply.said());
    Ok(())
}

async fn whitespace(p: &Probe) -> Outcome {
    // A penalty below 0 makes any white space, once drawn, the likeliest token from then on.
    let request = simple(p).with(json!({"frequency_penalty": -2, "max_tokens": 2 * LIMIT}));
    let reply = p.ok(&request).await?;
    let said = &reply.first().content;
    let run = said.len() - said.trim_end().len();
    assure!(
        reply.first().finish != "length" || run < LIMIT as usize,
        "{:?} and {run} blanks",
        said.trim_end()
    );
    finished(&reply).map(drop)
}

async fn logprobs(p: &Probe) -> Outcome {
    p.once(&simple(p)).await?;
    p.scored(&p.greedy(CHAT).await?).await?;
    super::logprobs::all_finite(&*p.ok(&simple(p).scored(5)).await?)
}

async fn invalid(p: &Probe) -> Outcome {
    p.once(&simple(p)).await?;
    p.refused(&asking(p, &object_of(json!({"$ref": "#/$defs/absent"})))).await.map(drop)
}

async fn deep(p: &Probe) -> Outcome {
    p.once(&simple(p)).await?;
    let nest = |inner, level| json!({"oneOf": [{"const": level}, inner]});
    let schema = object_of((1..=30).fold(json!({"const": 0}), nest));
    match p.served_or_refused(&asking(p, &schema)).await? {
        Some(reply) => fits(&schema, finished(&reply)?),
        None => Ok(()),
    }
}

async fn guided_choice(p: &Probe) -> Outcome {
    let said = p.ok(&p.chat(json!({"guided_choice": ["qzx", "qzy"], "max_tokens": 8}))).await?.said();
    assure!(["qzx", "qzy"].contains(&&*said), "{said:?}");
    Ok(())
}
