//! A whole chat reply, and the fields that clients add to a request.

use super::prelude::*;

pub(super) const CHECKS: &[Check] = &[
    check!(Required, shape, "A chat reply has the API's shape.", |p| shape(p, Loose)),
    check!(
        Required,
        nulls,
        "Fields that must be there even when null are, and no other is null.",
        |p| shape(p, Exact)
    ),
    check!(Required, content_type, "A whole reply is `application/json`."),
    check!(Required, unique_id, "Each reply has an id of its own."),
    check!(Required, created, "`created` is the time, in seconds."),
    check!(Advice, model, "A reply names the model that was asked for, or a version of it."),
    check!(Required, one_choice, "Without `n` there is one choice, numbered 0."),
    check!(Required, null_fields, "A null optional field is the same as an absent one."),
    check!(Advice, hints, "`user`, `metadata` and `store` do not change a reply."),
    check!(Advice, unknown_fields, "Fields that other servers know do not change a reply."),
    check!(Advice, template_kwargs, "`chat_template_kwargs` cannot replace the messages or special tokens."),
    check!(Advice, large_body, "A body of 5 MB is served, or refused with a 413 in the API's shape."),
    check!(Required, audio, "A request for audio gets audio or a refusal."),
];

async fn shape(p: &Probe, nulls: Nulls) -> Outcome {
    shaped(&*p.once(&p.chat(json!({}))).await?, "chat", nulls)
}

async fn content_type(p: &Probe) -> Outcome {
    let reply = p.once(&p.chat(json!({}))).await?;
    assure!(
        reply.header("content-type").starts_with("application/json"),
        "{:?}",
        reply.header("content-type")
    );
    Ok(())
}

async fn unique_id(p: &Probe) -> Outcome {
    let request = p.chat(json!({}));
    let first = p.once(&request).await?;
    let second = p.ok(&request).await?;
    assure!(first.json["id"] != second.json["id"], "{} twice", first.json["id"]);
    Ok(())
}

async fn created(p: &Probe) -> Outcome {
    let created = &p.once(&p.chat(json!({}))).await?.json["created"];
    let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    // A day's slack, for a clock that is set wrong.
    assure!(created.as_u64().is_some_and(|time| time.abs_diff(now) < 86_400), "{created} at {now}");
    Ok(())
}

async fn model(p: &Probe) -> Outcome {
    let model = &p.once(&p.chat(json!({}))).await?.json["model"];
    assure!(text(model).starts_with(&p.client.model), "{model} for {:?}", p.client.model);
    Ok(())
}

async fn one_choice(p: &Probe) -> Outcome {
    let reply = p.once(&p.chat(json!({}))).await?;
    let indexes = Vec::from_iter(items(&reply.json["choices"]).iter().map(|choice| choice["index"].clone()));
    assure!(indexes == [0], "the indexes {}", Value::from(indexes));
    Ok(())
}

async fn null_fields(p: &Probe) -> Outcome {
    let greedy = p.greedy(CHAT).await?;
    let names = ["stop", "n", "seed", "top_p", "stream", "logprobs", "logit_bias", "presence_penalty"];
    let reply =
        p.firm(&greedy.request.with(names.map(|name| (name, Value::Null)).into_iter().collect())).await?;
    p.same(&greedy, &greedy.text, &reply.said()).await
}

async fn hints(p: &Probe) -> Outcome {
    let greedy = p.greedy(CHAT).await?;
    let request = greedy.request.with(json!({"user": "someone", "metadata": {"team": "a"}, "store": false}));
    p.repeats(&greedy, &request).await.map(drop)
}

async fn unknown_fields(p: &Probe) -> Outcome {
    let greedy = p.greedy(CHAT).await?;
    let mut request = greedy.request.with(json!({"num_ctx": 2048}));
    request.json["messages"][0]["type"] = json!("message");
    p.repeats(&greedy, &request).await.map(drop)
}

async fn template_kwargs(p: &Probe) -> Outcome {
    let plain = p.chat(json!({}));
    let before = p.prompt_tokens(&plain).await?;
    let other = "These words must never reach the prompt of the model.";
    let mut kwargs = json!({"messages": [user(other)], "bos_token": other, "eos_token": other});
    for (name, value) in plain.json["chat_template_kwargs"].as_object().into_iter().flatten() {
        kwargs[name] = value.clone();
    }
    if let Some(reply) = p.served_or_refused(&plain.with(json!({"chat_template_kwargs": kwargs}))).await? {
        let after = count(&reply, "prompt_tokens")?;
        assure!(after == before, "a prompt of {after} tokens in place of {before}");
    }
    Ok(())
}

async fn large_body(p: &Probe) -> Outcome {
    let padded = p.chat(json!({})).rewritten(|body| body.replacen('{', &format!("{{{FILL}"), 1));
    let request = padded.filled("          ", 500_000);
    let reply = p.send(&request).await?;
    if reply.status == 413 && shaped(&reply, "error", Loose).is_ok() {
        return Err(NotPassed::Unsupported(reply.summary()));
    }
    served(&request, reply).map(drop)
}

async fn audio(p: &Probe) -> Outcome {
    let fields = json!({"modalities": ["text", "audio"], "audio": {"voice": "alloy", "format": "wav"}});
    let reply = p.ok(&p.chat(fields)).await?;
    assure!(reply.json["choices"][0]["message"]["audio"].is_object(), "text alone, with status 200");
    Ok(())
}
