//! OpenAI's Responses API, where a server has it.

use super::prelude::*;

pub(super) const CHECKS: &[Check] = &[
    check!(Required, shape, "A response, whole or streamed, has the API's shape.", |p| shape(p, Loose)),
    check!(Required, nulls, "A response has the fields that must be there even when null.", |p| shape(
        p, Exact
    )),
    check!(
        Required,
        events,
        "A response, its item and its part are each opened before the text and closed after it."
    ),
    check!(Required, completed, "The last event holds the id and the whole text."),
    check!(Advice, agent_fields, "A request with an agent's tools and `include` is served."),
];

async fn stream(p: &Probe, fields: Value) -> Outcome<Rc<Reply>> {
    let question = p.greedy(CHAT).await?.request.json["messages"].clone();
    let plain = json!({"input": question, "max_output_tokens": 16, "temperature": 0, "stream": true});
    let request = p.client.request("/v1/responses", plain);
    p.offered(&request.cut_after(1)).await?;
    p.once(&request.with(fields)).await
}

/// The request leaves the sampling values out, since a response must tell them even so.
async fn shape(p: &Probe, nulls: Nulls) -> Outcome {
    shaped(&*stream(p, json!({"temperature": null, "stream": false})).await?, "response", nulls)?;
    shaped(&*stream(p, json!({})).await?, "response_event", nulls)
}

async fn events(p: &Probe) -> Outcome {
    let reply = stream(p, json!({})).await?;
    let mut kinds =
        Vec::from_iter(reply.chunks().map(|event| text(&event["type"]).trim_start_matches("response.")));
    kinds.dedup();
    need!(
        kinds.contains(&"output_text.delta") || !kinds.iter().any(|kind| kind.contains("reasoning")),
        "the model only reasoned"
    );
    let order = [
        "created",
        "output_item.added",
        "content_part.added",
        "output_text.delta",
        "output_text.done",
        "content_part.done",
        "output_item.done",
    ];
    let mut rest = kinds.iter();
    assure!(order.iter().all(|kind| rest.any(|came| came == kind)), "{kinds:?}");
    Ok(())
}

async fn completed(p: &Probe) -> Outcome {
    let reply = stream(p, json!({})).await?;
    let deltas = reply.chunks().filter(|event| event["type"] == "response.output_text.delta");
    let said: String = deltas.map(|event| text(&event["delta"])).collect();
    let [first, last] =
        [reply.chunks().next(), reply.chunks().next_back()].map(|event| event.unwrap_or(&Value::Null));
    let messages = items(&last["response"]["output"]).iter().filter(|item| item["type"] == "message");
    let held: String =
        messages.flat_map(|item| items(&item["content"])).map(|part| text(&part["text"])).collect();
    let ends = ["response.completed", "response.incomplete"].contains(&text(&last["type"]));
    let same_id = last["response"]["id"].is_string() && last["response"]["id"] == first["response"]["id"];
    assure!(ends && same_id && held == said, "after {said:?}, {last}");
    Ok(())
}

async fn agent_fields(p: &Probe) -> Outcome {
    let function =
        json!({"type": "function", "name": "signal", "parameters": {"type": "object", "properties": {}}});
    let group = json!({"type": "namespace", "name": "yard", "description": "The yard.", "tools": [function]});
    let tools = json!([{"type": "web_search"}, {"type": "custom", "name": "note"}, group]);
    stream(p, json!({"tools": tools, "include": ["reasoning.encrypted_content"]})).await.map(drop)
}
