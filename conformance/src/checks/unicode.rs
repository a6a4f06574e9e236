//! Characters of several bytes, on the way in and on the way out.

use super::prelude::*;
use super::stop::Sample;

pub(super) const CHECKS: &[Check] = &[
    check!(Required, prompt, "Characters beyond ASCII reach the prompt."),
    check!(Required, escapes, "A character means the same when JSON escapes it as a surrogate pair."),
    check!(Advice, nul, "Text after a NUL character reaches the prompt."),
    check!(Advice, lone_surrogate, "Half a surrogate pair is served or refused, never a server error."),
    check!(Required, echo, "Emoji and other scripts come back from `echo` as they went in."),
    check!(Required, bytes, "The text is what its tokens' `bytes` spell."),
    check!(Required, streamed, "A character of several tokens is streamed whole."),
    check!(Required, cut, "A limit that falls inside a character still gives valid UTF-8."),
    check!(Required, stop, "A stop string may be beyond ASCII."),
];

fn asking(p: &Probe, content: &str) -> Request {
    p.chat(json!({"messages": [user(content)]}))
}

async fn longer(p: &Probe, short: &str, long: &str) -> Outcome {
    let short = p.prompt_tokens(&asking(p, short)).await?;
    let long = p.prompt_tokens(&asking(p, long)).await?;
    assure!(long >= short + 4, "{long} prompt tokens with them, and {short} without");
    Ok(())
}

async fn prompt(p: &Probe) -> Outcome {
    longer(p, "Hello", "Hello🚂鉄жمก🦀").await
}

async fn nul(p: &Probe) -> Outcome {
    longer(p, "Hello", "Hello\0 and then some more words here").await
}

async fn escapes(p: &Probe) -> Outcome {
    let raw = asking(p, "Hello 🚂🚂🚂 é");
    let escaped = raw.rewritten(|body| body.replace('🚂', r"\ud83d\ude82").replace('é', r"\u00e9"));
    let raw = p.prompt_tokens(&raw).await?;
    let escaped = count(&*p.firm(&escaped).await?, "prompt_tokens")?;
    assure!(raw == escaped, "{escaped} prompt tokens escaped, and {raw} as they are");
    Ok(())
}

async fn lone_surrogate(p: &Probe) -> Outcome {
    p.served_or_refused(&asking(p, "Hello 🚂").rewritten(|body| body.replace('🚂', r"\ud83d")))
        .await
        .map(drop)
}

async fn echo(p: &Probe) -> Outcome {
    let echoed = async |prompt: &str| p.ok(&p.completion(json!({"prompt": prompt, "echo": true}))).await;
    need!(echoed("Rails").await?.said().starts_with("Rails"), "`echo` does not work");
    let prompt = "Zug 🚂 鉄道 поезд قطار";
    let said = echoed(prompt).await?.said();
    assure!(said.starts_with(prompt), "{said:?}");
    Ok(())
}

fn is_wide(character: char) -> bool {
    !character.is_ascii() && character != '\u{fffd}'
}

/// A greedy reply with characters beyond ASCII. Even a weak model tends to go on with a run of them.
async fn wide(p: &Probe, paths: &[&str]) -> Outcome<Greedy> {
    for run in ["🚂🚂🚂🚂🚂🚂", "鉄道鉄道鉄道鉄道", "поезд поезд поезд"] {
        for path in paths {
            let request = match *path {
                CHAT => {
                    p.chat(json!({"messages": [user(run), {"role": "assistant", "content": run}, user(run)]}))
                }
                _ => p.completion(json!({"prompt": run})),
            };
            let greedy = match p.yardstick(request.with(json!({"max_tokens": TOKENS}))).await {
                Err(NotPassed::Unsupported(_)) => continue,
                greedy => greedy?,
            };
            if greedy.text.contains(is_wide) {
                return Ok(greedy);
            }
        }
    }
    skip("the model wrote no character beyond ASCII")
}

async fn bytes(p: &Probe) -> Outcome {
    super::logprobs::spells(&*p.scored(&wide(p, &[CHAT]).await?).await?)
}

async fn streamed(p: &Probe) -> Outcome {
    let greedy = wide(p, &[CHAT, COMPLETIONS]).await?;
    let reply = p.ok(&greedy.request.streamed()).await?;
    assure!(std::str::from_utf8(&reply.body).is_ok(), "a stream that is not UTF-8");
    let said = reply.said();
    assure!(
        greedy.text.contains('\u{fffd}') || !whole(&said).contains('\u{fffd}'),
        "{said:?} in place of {:?}",
        greedy.text
    );
    p.same(&greedy, &greedy.text, &said).await
}

async fn cut(p: &Probe) -> Outcome {
    let greedy = wide(p, &[CHAT, COMPLETIONS]).await?;
    for limit in 1..=4 {
        let reply = p.firm(&greedy.request.with(json!({"max_tokens": limit}))).await?;
        assure!(std::str::from_utf8(&reply.body).is_ok(), "a body that is not UTF-8");
    }
    Ok(())
}

async fn stop(p: &Probe) -> Outcome {
    let sample = Sample::new(p, wide(p, &[CHAT, COMPLETIONS]).await?).await?;
    let stop = sample.find(|stop| stop.text.contains(is_wide))?;
    sample.ends_at(p, &stop, json!({"stop": [stop.text]})).await
}
