//! The reasoning of models that think before they answer.

use super::prelude::*;

pub(super) const CHECKS: &[Check] = &[
    check!(Advice, separate, "Reasoning is kept out of `content`."),
    check!(Advice, streamed, "Reasoning is streamed in full, under the name that a whole reply uses."),
    check!(
        Advice,
        history,
        "An earlier answer may carry `reasoning` or `reasoning_content`, to the same effect."
    ),
];

const NAMES: [&str; 2] = ["reasoning", "reasoning_content"];

async fn thinking(p: &Probe) -> Outcome<Greedy> {
    let question = user("Think step by step: is 91 a prime?");
    p.yardstick(p.chat(json!({"messages": [question], "max_tokens": TOKENS}))).await
}

async fn separate(p: &Probe) -> Outcome {
    let reply = thinking(p).await?.reply;
    assure!(!reply.first().content.trim_start().starts_with("<think>"), "{:?}", reply.first().content);
    need!(!reply.first().reasoning.is_empty(), "the model does not reason");
    Ok(())
}

async fn streamed(p: &Probe) -> Outcome {
    let greedy = thinking(p).await?;
    need!(!greedy.reply.first().reasoning.is_empty(), "the model does not reason");
    let reply = p.repeats(&greedy, &greedy.request.streamed()).await?;
    for name in NAMES {
        let whole = text(&greedy.reply.json["choices"][0]["message"][name]);
        let pieces: String = reply.deltas().map(|choice| text(&choice["delta"][name])).collect();
        assure!(pieces == whole, "`{name}` is {pieces:?} streamed, and {whole:?} whole");
    }
    Ok(())
}

async fn history(p: &Probe) -> Outcome {
    let mut sizes = Vec::new();
    for name in NAMES {
        let answer =
            json!({"role": "assistant", "content": "No", name: "Seven times thirteen is ninety-one."});
        sizes.push(
            p.prompt_tokens(&p.chat(json!({"messages": [user("Is 91 a prime?"), answer, user("Why?")]})))
                .await?,
        );
    }
    assure!(sizes[0] == sizes[1], "prompts of {sizes:?} tokens for {NAMES:?}");
    Ok(())
}
