//! Tool calls. `tool_choice` forces them, so the model need not know how to make one.

use super::prelude::*;
use super::stream::{finishes, opens_with_role};

pub(super) const CHECKS: &[Check] = &[
    check!(Required, prompt, "The tools reach the prompt."),
    check!(Required, required, "`tool_choice: \"required\"` gives a call."),
    check!(Required, named, "A `tool_choice` that names a function gives a call of that one."),
    check!(Required, none, "`tool_choice: \"none\"` gives no call."),
    check!(Required, unknown_choice, "A `tool_choice` that names no given tool is refused."),
    check!(Required, shape, "A call has the API's shape."),
    check!(Required, finish_reason, "A turn that ends in a call finishes with `tool_calls`."),
    check!(Required, arguments, "A strict tool's arguments are JSON that fits its schema."),
    check!(Required, unique_ids, "No two calls share an id."),
    check!(Required, single, "`parallel_tool_calls: false` gives at most one call."),
    check!(Required, round_trip, "A reply with calls can be sent back with their results."),
    check!(Advice, parsed, "A call that the model chooses to make is not left in `content`."),
    check!(Required, streamed_role, "A stream that opens with a call has the role."),
    check!(Required, streamed_opening, "A streamed call opens with its id and name, and has them once."),
    check!(Required, streamed_indexes, "Streamed calls are numbered from 0, each with its own number."),
    check!(Required, streamed_arguments, "A streamed call's fragments join into JSON that fits its schema."),
    check!(Required, streamed_finish, "A stream that ends in a call has one finish reason, `tool_calls`."),
];

/// Few values fit, so that even a random model soon ends its call.
fn parameters() -> Value {
    let properties = json!({"colour": {"type": "string", "enum": ["red", "green"]}});
    json!({"type": "object", "properties": properties, "required": ["colour"], "additionalProperties": false})
}

fn offering(p: &Probe, fields: Value) -> Request {
    let tools = ["signal", "lamp"].map(|name| {
        let function = json!({"name": name, "description": "Sets its colour.", "parameters": parameters(), "strict": true});
        json!({"type": "function", "function": function})
    });
    let question = user("Set the signal to red and the lamp to green.");
    p.chat(json!({"messages": [question], "tools": tools, "max_tokens": 96})).with(fields)
}

fn naming(name: &str) -> Value {
    json!({"tool_choice": {"type": "function", "function": {"name": name}}})
}

/// A finished reply to a request that leaves the model no choice but to call.
async fn forced(p: &Probe, fields: Value) -> Outcome<Rc<Reply>> {
    let reply = p.once(&offering(p, json!({"tool_choice": "required"})).with(fields)).await?;
    need!(reply.first().finish != "length", "the reply reached its limit before a call was complete");
    assure!(!reply.first().calls.is_empty(), "no call, but {:?}", reply.said());
    Ok(reply)
}

/// As [`forced`], for the checks that only look at a call.
async fn calling(p: &Probe, fields: Value) -> Outcome<Rc<Reply>> {
    if let Err(NotPassed::Failed(_)) = forced(p, json!({})).await {
        let reply = p.once(&offering(p, fields)).await?;
        need!(!reply.first().calls.is_empty(), "no call can be forced, and the model made none");
        return Ok(reply);
    }
    forced(p, fields).await
}

async fn streaming(p: &Probe) -> Outcome<Rc<Reply>> {
    calling(p, json!({"stream": true})).await
}

async fn prompt(p: &Probe) -> Outcome {
    let request = offering(p, json!({"max_tokens": 1}));
    let without = p.prompt_tokens(&request.without("tools")).await?;
    let with = p.prompt_tokens(&request).await?;
    assure!(with > without, "{with} prompt tokens with them, and {without} without");
    Ok(())
}

async fn required(p: &Probe) -> Outcome {
    forced(p, json!({})).await.map(drop)
}

async fn named(p: &Probe) -> Outcome {
    for name in ["lamp", "signal"] {
        for call in forced(p, naming(name)).await?.first().calls.values() {
            assure!(call.name == name, "a call of {:?}", call.name);
        }
    }
    Ok(())
}

async fn none(p: &Probe) -> Outcome {
    calling(p, json!({})).await?;
    let reply = p.ok(&offering(p, json!({"tool_choice": "none"}))).await?;
    assure!(reply.first().calls.is_empty(), "{:?}", reply.first().called());
    Ok(())
}

async fn unknown_choice(p: &Probe) -> Outcome {
    p.once(&offering(p, json!({"max_tokens": 1}))).await?;
    p.refused(&offering(p, naming("absent")).with(json!({"max_tokens": 1}))).await.map(drop)
}

async fn shape(p: &Probe) -> Outcome {
    let reply = calling(p, json!({})).await?;
    crate::schema::validate("message", Loose, &reply.json["choices"][0]["message"]).map_err(NotPassed::Failed)
}

async fn finish_reason(p: &Probe) -> Outcome {
    let reply = calling(p, json!({})).await?;
    assure!(reply.first().finish == "tool_calls", "{:?}", reply.first().finish);
    Ok(())
}

fn fitting(reply: &Reply) -> Outcome {
    reply.first().calls.values().try_for_each(|call| super::structured::fits(&parameters(), &call.arguments))
}

async fn arguments(p: &Probe) -> Outcome {
    fitting(&*calling(p, json!({})).await?)
}

async fn unique_ids(p: &Probe) -> Outcome {
    let replies = [calling(p, json!({})).await?, calling(p, json!({"max_tokens": 97})).await?];
    let ids =
        Vec::from_iter(replies.iter().flat_map(|reply| reply.first().calls.values()).map(|call| &call.id));
    assure!(std::collections::HashSet::<_>::from_iter(&ids).len() == ids.len(), "{ids:?}");
    Ok(())
}

async fn single(p: &Probe) -> Outcome {
    let reply = calling(p, json!({"parallel_tool_calls": false})).await?;
    assure!(reply.first().calls.len() == 1, "{:?}", reply.first().called());
    need!(calling(p, json!({})).await?.first().calls.len() > 1, "the model makes one call anyway");
    Ok(())
}

async fn round_trip(p: &Probe) -> Outcome {
    let reply = calling(p, json!({})).await?;
    let request = offering(p, json!({"max_tokens": 1}));
    let results = reply
        .first()
        .calls
        .values()
        .map(|call| json!({"role": "tool", "tool_call_id": call.id, "content": "Done"}));
    let turns = [request.json["messages"][0].clone(), reply.json["choices"][0]["message"].clone()];
    p.firm(&request.with(json!({"messages": Value::from_iter(turns.into_iter().chain(results))})))
        .await
        .map(drop)
}

async fn parsed(p: &Probe) -> Outcome {
    let reply = p.once(&offering(p, json!({"stream": true}))).await?;
    let content = &reply.first().content;
    let inner = content.split_once("<tool_call>").and_then(|(_, rest)| rest.split_once("</tool_call>"));
    let left = inner.and_then(|(call, _)| serde_json::from_str::<Value>(call).ok());
    assure!(!left.is_some_and(|call| ["signal", "lamp"].contains(&text(&call["name"]))), "{content:?}");
    need!(!reply.first().calls.is_empty(), "the model chose to make no call");
    assure!(
        matches!(finishes(&reply)[..], ["tool_calls" | "length"]),
        "a call, and then {:?}",
        finishes(&reply)
    );
    Ok(())
}

async fn streamed_role(p: &Probe) -> Outcome {
    opens_with_role(&*streaming(p).await?)
}

fn pieces(reply: &Reply) -> impl Iterator<Item = &Value> {
    reply.deltas().flat_map(|choice| items(&choice["delta"]["tool_calls"]))
}

async fn streamed_opening(p: &Probe) -> Outcome {
    let reply = streaming(p).await?;
    for (index, call) in &reply.first().calls {
        let first = pieces(&reply).find(|piece| piece["index"] == *index).unwrap_or(&Value::Null);
        let opens = !call.id.is_empty() && first["id"] == call.id && first["function"]["name"] == call.name;
        assure!(opens, "{first}, for a call that joins to {:?} with the id {:?}", call.name, call.id);
    }
    Ok(())
}

async fn streamed_indexes(p: &Probe) -> Outcome {
    let reply = streaming(p).await?;
    let openings = pieces(&reply).filter(|piece| !text(&piece["function"]["name"]).is_empty());
    let indexes = Vec::from_iter(openings.map(|piece| &piece["index"]));
    assure!(indexes.iter().zip(0..).all(|(index, place)| **index == place), "{}", json!(indexes));
    Ok(())
}

async fn streamed_arguments(p: &Probe) -> Outcome {
    fitting(&*streaming(p).await?)
}

async fn streamed_finish(p: &Probe) -> Outcome {
    let reply = streaming(p).await?;
    assure!(finishes(&reply) == ["tool_calls"], "{:?}", finishes(&reply));
    Ok(())
}
