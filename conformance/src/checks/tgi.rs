//! Text Generation Inference's own API, where a server has it.

use super::prelude::*;

pub(super) const CHECKS: &[Check] = &[
    check!(Required, root, "`/` and `/invocations` give a list of one, with the prompt before the text."),
    check!(Required, greedy, "Without sampling fields, `/generate` is greedy."),
    check!(Required, temperature, "A temperature turns sampling on, whatever `do_sample` says."),
    check!(Required, stop, "A stop string stays in the text, and finishes with `stop_sequence`."),
    check!(Required, length, "A text that is cut short finishes with `length`."),
    check!(Required, prefill, "`decoder_input_details` scores each prompt token but the first."),
    check!(Required, headers, "`x-prompt-tokens` and `x-generated-tokens` hold the counts."),
    check!(Required, regex, "Chat enforces a `response_format` of the type `regex`."),
    check!(Required, default_model, "Chat answers to the model `tgi`."),
];

const PROMPT: &str = "A siding is";

fn body(path: &str, parameters: Value) -> Request {
    Request::post(path, json!({"inputs": PROMPT, "parameters": parameters}))
}

/// Whether the model under test is the one that answers a request which names none.
async fn is_default_model(p: &Probe) -> Outcome<bool> {
    let model = &p.client.model;
    let models = p.send_once(&Request::get(MODELS)).await?;
    let listed = items(&models.json["data"]);
    let is_placeholder = model == "tgi" && p.client.listing.is_null();
    if is_placeholder || listed.iter().all(|other| other["id"] == *model) {
        return Ok(true);
    }
    Ok(p.send_once(&Request::get("/info")).await?.json["model_id"] == *model)
}

/// These routes have no `model`. On a server with several, `adapter_id` names the one under test.
async fn request(p: &Probe, path: &str, fields: Value) -> Outcome<Request> {
    let mut parameters = Request::post(path, json!({"max_new_tokens": TOKENS, "details": true})).with(fields);
    if !is_default_model(p).await? {
        let unknown = json!({"max_new_tokens": 1, "adapter_id": "conformance-no-such-model"});
        let reply = p.send_once(&body("/generate", unknown)).await?;
        need!(!reply.json["generated_text"].is_string(), "TGI's routes may serve another model");
        parameters = parameters.with(json!({"adapter_id": p.client.model}));
    }
    Ok(body(path, parameters.json))
}

async fn plain(p: &Probe) -> Outcome<Rc<Reply>> {
    let reply = p.send_once(&request(p, "/generate", json!({})).await?).await?;
    // Other engines have a route of this name, for another dialect.
    if !reply.json["generated_text"].is_string() {
        return Err(NotPassed::Unsupported(reply.summary()));
    }
    Ok(reply)
}

async fn generate(p: &Probe, fields: Value) -> Outcome<Rc<Reply>> {
    plain(p).await?;
    p.ok(&request(p, "/generate", fields).await?).await
}

fn said(reply: &Reply) -> &str {
    text(&reply.json["generated_text"])
}

async fn root(p: &Probe) -> Outcome {
    plain(p).await?;
    for path in ["/", "/invocations"] {
        let reply = p.ok(&request(p, path, json!({})).await?).await?;
        let fits = matches!(items(&reply.json), [only] if text(&only["generated_text"]).starts_with(PROMPT));
        assure!(fits, "{}", reply.summary());
    }
    Ok(())
}

async fn greedy(p: &Probe) -> Outcome {
    let first = generate(p, json!({})).await?;
    let second = generate(p, json!({})).await?;
    assure!(said(&first) == said(&second), "{:?}, and then {:?}", said(&first), said(&second));
    Ok(())
}

async fn temperature(p: &Probe) -> Outcome {
    let greedy = plain(p).await?;
    for _ in 0..4 {
        if said(&*generate(p, json!({"do_sample": false, "temperature": 1.8})).await?) != said(&greedy) {
            return Ok(());
        }
    }
    let sampled = generate(p, json!({"do_sample": true, "temperature": 1.8})).await?;
    need!(said(&sampled) != said(&greedy), "samples do not vary, even at temperature 1.8");
    Err(NotPassed::Failed(format!("four times {:?}", said(&greedy))))
}

async fn stop(p: &Probe) -> Outcome {
    let greedy = plain(p).await?;
    // TGI matches a stop string only where a token ends.
    let stop = text(&greedy.json["details"]["tokens"][2]["text"]);
    need!(!stop.is_empty() && stop.is_ascii(), "the third token is not plain text");
    let reply = generate(p, json!({"stop": [stop]})).await?;
    need!(said(&greedy).starts_with(said(&reply)), "greedy text varies");
    let finish = &reply.json["details"]["finish_reason"];
    assure!(said(&reply).ends_with(stop) && finish == "stop_sequence", "{:?}, with {finish}", said(&reply));
    Ok(())
}

async fn length(p: &Probe) -> Outcome {
    let details = &plain(p).await?.json["details"];
    need!(details["generated_tokens"] == TOKENS, "the model ended the text by itself");
    assure!(
        ["length", "eos_token"].contains(&text(&details["finish_reason"])),
        "{}",
        details["finish_reason"]
    );
    let finish = &generate(p, json!({"max_new_tokens": 2})).await?.json["details"]["finish_reason"];
    assure!(finish == "length", "{finish}");
    Ok(())
}

async fn prefill(p: &Probe) -> Outcome {
    let reply = generate(p, json!({"decoder_input_details": true})).await?;
    let prefill = items(&reply.json["details"]["prefill"]);
    let scored = prefill.iter().enumerate().all(|(place, token)| token["logprob"].is_number() == (place > 0));
    assure!(prefill.len() >= 3 && scored, "{}", json!(prefill));
    Ok(())
}

async fn headers(p: &Probe) -> Outcome {
    let reply = plain(p).await?;
    let [prompt, output] =
        ["x-prompt-tokens", "x-generated-tokens"].map(|name| reply.header(name).parse::<u64>().ok());
    let exact = output.is_some() && output == reply.json["details"]["generated_tokens"].as_u64();
    assure!(prompt >= Some(3) && exact, "{prompt:?} and {output:?}");
    Ok(())
}

async fn regex(p: &Probe) -> Outcome {
    plain(p).await?;
    let request = p.chat(json!({"response_format": {"type": "regex", "value": "[0-9]{3}"}, "max_tokens": 8}));
    let said = p.ok(&request).await?.said();
    assure!(said.len() == 3 && said.bytes().all(|byte| byte.is_ascii_digit()), "{said:?}");
    Ok(())
}

async fn default_model(p: &Probe) -> Outcome {
    plain(p).await?;
    need!(is_default_model(p).await?, "`tgi` stands for another model");
    let reply = p.send(&p.chat(json!({"model": "tgi"}))).await?;
    assure!(reply.is_ok(), "{}", reply.summary());
    Ok(())
}
