//! Roles and content parts. The count of prompt tokens shows what reached the model.

use super::prelude::*;

pub(super) const CHECKS: &[Check] = &[
    check!(Required, system, "A system message reaches the prompt.", |p| reaches(p, |words| first(
        "system",
        words.into()
    ))),
    check!(Required, developer, "A developer message reaches the prompt.", |p| reaches(p, |words| first(
        "developer",
        words.into()
    ))),
    check!(Required, assistant, "An earlier answer reaches the prompt.", |p| reaches(p, |words| answered(
        words.into()
    ))),
    check!(Required, earlier_user, "An earlier question reaches the prompt.", |p| reaches(p, |words| json!(
        [user(words), said("assistant", "Yes"), user("Hello")]
    ))),
    check!(Advice, late_system, "A system message in mid-conversation reaches the prompt.", |p| reaches(
        p,
        late_system
    )),
    check!(Required, one_part, "One text part is the same as a string."),
    check!(Required, user_parts, "Every text part of a user message reaches the prompt.", |p| each_part(
        p,
        |parts| json!([user(parts)])
    )),
    check!(Required, system_parts, "Every text part of a system message reaches the prompt.", |p| each_part(
        p,
        |parts| first("system", parts)
    )),
    check!(Required, assistant_parts, "Every text part of an answer reaches the prompt.", |p| each_part(
        p, answered
    )),
    check!(Required, plain_parts, "Parts reach the prompt as text, not as JSON."),
    check!(Required, part_order, "Parts reach the prompt in order."),
    check!(Required, empty, "A message may be empty."),
    check!(Required, image, "An image reaches the prompt, or is refused."),
    check!(Advice, control_tokens, "A control token's name in a message stays text, or is refused."),
    check!(Required, call_content, "A turn with tool calls is the same with null, empty or no content."),
    check!(Required, tool_result, "A tool's result reaches the prompt.", |p| reaches(p, |words| called(
        &["{}"],
        words
    ))),
    check!(Advice, two_calls, "The results of two calls in one turn reach the prompt.", |p| reaches(
        p,
        |words| called(&["{}", "{\"track\":4}"], words)
    )),
    check!(Advice, bad_arguments, "Empty or malformed arguments in history are never a server error."),
];

const SHORT: &str = "Be brief.";
const LONG: &str = "Be brief. Use metres, and do not name the old line to the sea.";
/// A grey square of 32 pixels.
const IMAGE: &str = "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAACAAAAAgCAAAAABWESUoAAAAFklEQVR42mNoIAAY\
    RhWMKhhVMFIVAABCAAAfN5c2AAAAAABJRU5ErkJggg==";

fn said(role: &str, content: impl Into<Value>) -> Value {
    json!({"role": role, "content": content.into()})
}

fn first(role: &str, content: Value) -> Value {
    json!([said(role, content), user("Hello")])
}

fn answered(content: Value) -> Value {
    json!([user("Hi"), said("assistant", content), user("Hello")])
}

fn late_system(words: &str) -> Value {
    json!([user("Hi"), said("assistant", "Yes"), said("system", words), user("Hello")])
}

/// A turn with a call for each of `arguments`, and their results, of which the last is `result`.
fn called(arguments: &[&str], result: &str) -> Value {
    let ids = Vec::from_iter((0..arguments.len()).map(|number| format!("call0000{number}")));
    let calls = ids.iter().zip(arguments).map(|(id, arguments)| {
        json!({"id": id, "type": "function", "function": {"name": "signal", "arguments": arguments}})
    });
    let turn = json!({"role": "assistant", "content": "", "tool_calls": Value::from_iter(calls)});
    let results = ids.iter().map(|id| {
        json!({"role": "tool", "tool_call_id": id, "content": if Some(id) == ids.last() { result } else { "Red" }})
    });
    [user("Hi"), turn].into_iter().chain(results).collect()
}

fn parts(texts: &[&str]) -> Value {
    texts.iter().map(|text| json!({"type": "text", "text": text})).collect()
}

async fn size(p: &Probe, messages: Value) -> Outcome<u64> {
    p.prompt_tokens(&p.chat(json!({"messages": messages}))).await
}

async fn reaches(p: &Probe, messages: impl Fn(&str) -> Value) -> Outcome {
    let short = size(p, messages(SHORT)).await?;
    let long = size(p, messages(LONG)).await?;
    assure!(long >= short + 8, "{short} prompt tokens, and {long} with eleven more words");
    Ok(())
}

async fn one_part(p: &Probe) -> Outcome {
    let string = size(p, json!([user(LONG)])).await?;
    let part = size(p, json!([user(parts(&[LONG]))])).await?;
    assure!(string == part, "{part} prompt tokens for the part, and {string} for the string");
    Ok(())
}

async fn each_part(p: &Probe, messages: fn(Value) -> Value) -> Outcome {
    reaches(p, |words| messages(parts(&[words, "Use metres."]))).await?;
    reaches(p, |words| messages(parts(&["Use metres.", words]))).await
}

async fn plain_parts(p: &Probe) -> Outcome {
    let string = size(p, json!([user(format!("{SHORT}\n\nUse metres."))])).await?;
    let parts = size(p, json!([user(parts(&[SHORT, "Use metres."]))])).await?;
    assure!(parts <= string + 3, "{parts} prompt tokens for the parts, and {string} for the string");
    Ok(())
}

/// The first token's alternatives are a fingerprint of the prompt.
async fn part_order(p: &Probe) -> Outcome {
    p.scored(&p.greedy(CHAT).await?).await?;
    let a = "Name a colour.";
    let b = "Count to ten.";
    let ask = async |content: Value| p.once(&p.chat(json!({"messages": [user(content)]})).scored(5)).await;
    let mut nearest = [f64::INFINITY; 2];
    let of_parts = ask(parts(&[a, b])).await?;
    for joint in ["\n", "", " ", "\n\n"] {
        for (order, joined) in [[a, b], [b, a]].iter().enumerate() {
            let reply = ask(joined.join(joint).into()).await?;
            let firsts = reply.first().tokens.first().zip(of_parts.first().tokens.first());
            nearest[order] =
                nearest[order].min(firsts.and_then(|(a, b)| distance(a, b)).unwrap_or(f64::INFINITY));
        }
    }
    ask(parts(&[a, b])).await?;
    let [forward, backward] = nearest;
    let reversed = backward < 0.01 && forward > 10.0 * backward + 0.05;
    assure!(!reversed, "the logprobs of the two parts in reverse");
    need!(forward < backward, "the logprobs do not tell the two orders apart");
    Ok(())
}

async fn empty(p: &Probe) -> Outcome {
    p.firm(&p.chat(json!({"messages": answered("".into())}))).await.map(drop)
}

async fn image(p: &Probe) -> Outcome {
    let without = size(p, json!([user(parts(&[SHORT]))])).await?;
    let content =
        json!([{"type": "text", "text": SHORT}, {"type": "image_url", "image_url": {"url": IMAGE}}]);
    let with = size(p, json!([user(content)])).await?;
    assure!(with > without + 1, "{with} prompt tokens with it, and {without} without");
    Ok(())
}

async fn control_tokens(p: &Probe) -> Outcome {
    let plain = size(p, json!([user("Hello")])).await?;
    for name in ["<|im_start|>", "<|start_header_id|>", "<start_of_turn>", "<|start|>", "<|user|>", "[INST]"]
    {
        let request = p.chat(json!({"messages": [user(format!("Hello{}", name.repeat(6)))]}));
        if let Some(reply) = p.served_or_refused(&request).await? {
            let added = count(&reply, "prompt_tokens")?.saturating_sub(plain);
            assure!(added >= 10, "{added} tokens for six of {name}, so each became a control token");
        }
    }
    Ok(())
}

async fn call_content(p: &Probe) -> Outcome {
    let mut messages = called(&["{\"track\":4}"], SHORT);
    let empty = size(p, messages.clone()).await?;
    messages[1]["content"] = Value::Null;
    let null = p.firm(&p.chat(json!({"messages": messages}))).await?;
    messages[1].as_object_mut().map(|turn| turn.shift_remove("content"));
    let absent = p.firm(&p.chat(json!({"messages": messages}))).await?;
    let null = count(&null, "prompt_tokens")?;
    let absent = count(&absent, "prompt_tokens")?;
    assure!(
        null <= empty && absent == null,
        "{empty} prompt tokens if empty, {null} if null, {absent} if absent"
    );
    Ok(())
}

async fn bad_arguments(p: &Probe) -> Outcome {
    p.once(&p.chat(json!({"messages": called(&["{}"], SHORT)}))).await?;
    for arguments in ["", "{\"track\":"] {
        p.served_or_refused(&p.chat(json!({"messages": called(&[arguments], SHORT)}))).await?;
    }
    Ok(())
}
