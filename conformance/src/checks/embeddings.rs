//! Embeddings.

use super::prelude::*;

pub(super) const CHECKS: &[Check] = &[
    check!(Required, shape, "A reply has the API's shape."),
    check!(Required, list, "A list of inputs gives a vector for each, numbered in order."),
    check!(Required, order, "An input has the same vector in a list as alone."),
    check!(Required, distinct, "A change at the end of an input changes its vector."),
    check!(Advice, unit_length, "A vector's length is 1."),
    check!(Required, base64, "`base64` gives the same vector, as little-endian float32."),
    check!(Required, dimensions, "`dimensions` sets a vector's width."),
    check!(Required, usage, "Usage counts every input."),
    check!(Required, empty, "An empty list of inputs is refused."),
    check!(Advice, token_ids, "Ids that this model cannot have are refused."),
    check!(Required, overflow, "An input past the context is refused, not cut."),
];

const INPUTS: [&str; 2] = ["Rails are steel", "Seven ships sailed over the sea at night"];

fn request(p: &Probe, input: impl Into<Value>) -> Request {
    let request = p.client.request(EMBEDDINGS, json!({"input": input.into()}));
    p.options.embedding_model.iter().fold(request, |request, model| request.with(json!({"model": model})))
}

async fn single(p: &Probe) -> Outcome<Rc<Reply>> {
    p.offered(&request(p, INPUTS[0])).await
}

async fn embed(p: &Probe, request: Request) -> Outcome<Rc<Reply>> {
    single(p).await?;
    p.once(&request).await
}

fn nth(reply: &Reply, place: usize) -> Vec<f64> {
    vector(&reply.json["data"][place]["embedding"])
}

async fn shape(p: &Probe) -> Outcome {
    let reply = single(p).await?;
    assure!(!nth(&reply, 0).is_empty(), "no vector, in {}", reply.summary());
    shaped(&reply, "embeddings", Loose)
}

async fn list(p: &Probe) -> Outcome {
    let reply = embed(p, request(p, INPUTS)).await?;
    let indexes = Value::from_iter(items(&reply.json["data"]).iter().map(|entry| entry["index"].clone()));
    assure!(indexes == json!([0, 1]), "the indexes {indexes}");
    Ok(())
}

async fn order(p: &Probe) -> Outcome {
    for (place, input) in INPUTS.into_iter().enumerate() {
        let alone = embed(p, request(p, input)).await?;
        let both = embed(p, request(p, INPUTS)).await?;
        let cosine = cosine(&nth(&alone, 0), &nth(&both, place));
        assure!(cosine > 0.995, "a cosine of {cosine:.4} for input {place}");
    }
    Ok(())
}

async fn distinct(p: &Probe) -> Outcome {
    let longer = embed(p, request(p, format!("{}, and sleepers are wood", INPUTS[0]))).await?;
    assure!(nth(&longer, 0) != nth(&*single(p).await?, 0), "the same vector");
    Ok(())
}

async fn unit_length(p: &Probe) -> Outcome {
    let length = nth(&*single(p).await?, 0).iter().map(|value| value * value).sum::<f64>().sqrt();
    assure!((length - 1.0).abs() < 0.01, "a length of {length:.4}");
    Ok(())
}

async fn base64(p: &Probe) -> Outcome {
    let reply = embed(p, request(p, INPUTS[0]).with(json!({"encoding_format": "base64"}))).await?;
    assure!(reply.json["data"][0]["embedding"].is_string(), "{}", reply.summary());
    let decoded = nth(&reply, 0);
    let plain = nth(&*single(p).await?, 0);
    assure!(cosine(&decoded, &plain) > 0.995, "{} other numbers in place of {}", decoded.len(), plain.len());
    Ok(())
}

async fn dimensions(p: &Probe) -> Outcome {
    let half = nth(&*single(p).await?, 0).len().div_ceil(2);
    let width = nth(&*embed(p, request(p, INPUTS[0]).with(json!({"dimensions": half}))).await?, 0).len();
    assure!(width == half, "{width} numbers in place of {half}");
    Ok(())
}

async fn usage(p: &Probe) -> Outcome {
    let sum = count(&*single(p).await?, "prompt_tokens")? + p.prompt_tokens(&request(p, INPUTS[1])).await?;
    let both = p.prompt_tokens(&request(p, INPUTS)).await?;
    assure!(both == sum && sum > 0, "{both} tokens in a list, and {sum} one by one");
    Ok(())
}

async fn refuses(p: &Probe, request: Request) -> Outcome {
    single(p).await?;
    p.refused(&request).await.map(drop)
}

async fn empty(p: &Probe) -> Outcome {
    refuses(p, request(p, json!([]))).await
}

async fn token_ids(p: &Probe) -> Outcome {
    refuses(p, request(p, json!([[70, super::errors::NO_TOKEN]]))).await
}

async fn overflow(p: &Probe) -> Outcome {
    single(p).await?;
    let window = if p.options.embedding_model.is_none() { p.window() } else { None };
    super::context::overflows(p, &request(p, FILL), window).await.map(drop)
}
