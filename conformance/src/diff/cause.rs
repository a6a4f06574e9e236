//! Why two replies differ. Each cause has an experiment that tells it from the others.

use serde::{Serialize, Serializer};
use serde_json::{Value, json};

use super::Pair;
use super::compare::{Exchange, output};
use crate::wire::{CHAT, COMPLETIONS, Reply, Token, distance, parting, whole};
use crate::workload::Item;

const PADDING_WORDS: u64 = 64;
/// Servers cut no prompt that is shorter than this.
const SMALLEST_WINDOW: u64 = 100;
const GRAMMAR_FIELDS: [&str; 7] = [
    "response_format",
    "structured_outputs",
    "grammar",
    "json_schema",
    "tools",
    "tool_choice",
    "parallel_tool_calls",
];

/// A reason why two servers reply differently.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(super) enum Cause {
    Template,
    Defaults,
    Grammar,
    CutPrompt,
    Weights,
    Tokenizer,
    Refusal,
    Reporting,
}

impl Cause {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Template => "another template",
            Self::Defaults => "other defaults",
            Self::Grammar => "another grammar",
            Self::CutPrompt => "a cut prompt",
            Self::Weights => "other weights",
            Self::Tokenizer => "other tokenizing",
            Self::Refusal => "a refusal",
            Self::Reporting => "other handling of the output",
        }
    }

    pub(super) fn evidence(self) -> &'static str {
        match self {
            Self::Template => "the same messages become another prompt",
            Self::Defaults => {
                "the model scores tokens alike, but a setting that the request leaves out picks another"
            }
            Self::Grammar => "the model scores tokens alike, but a format or a call allows other ones",
            Self::CutPrompt => "one server's token count stops growing with the prompt",
            Self::Weights => "even a raw prompt is scored otherwise: another model, revision or quantisation",
            Self::Tokenizer => {
                "a raw prompt becomes other tokens: a start token, a wrapper, or another vocabulary"
            }
            Self::Refusal => "one server serves what the other does not",
            Self::Reporting => "stop strings, tool calls, finish reasons or counts are reported otherwise",
        }
    }
}

impl Serialize for Cause {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_str(self.name())
    }
}

/// `item` with more words at the start of its first text that a server might drop.
fn padded(item: &Item) -> Option<Item> {
    let mut item = item.clone();
    let text = match item.body.get_mut("messages").and_then(Value::as_array_mut) {
        Some(messages) => {
            messages.iter_mut().find(|message| message["role"] == "user")?.get_mut("content")?
        }
        None => {
            item.body.as_object_mut()?.iter_mut().find(|(name, _)| ["prompt", "input"].contains(&&***name))?.1
        }
    };
    let text = if text.is_array() { text.pointer_mut("/0/text")? } else { text };
    *text = format!("{}{}", "the ".repeat(PADDING_WORDS as usize), text.as_str()?).into();
    Some(item)
}

/// The first tokens of both replies, as far as they follow the same text.
fn in_step<'a>(old: &'a Reply, new: &'a Reply) -> Vec<(&'a Token, &'a Token)> {
    let pairs = || old.first().tokens.iter().zip(&new.first().tokens);
    pairs().take(1 + pairs().take_while(|(a, b)| a.bytes == b.bytes).count()).collect()
}

impl Pair {
    async fn cuts(&self, side: usize, item: &Item, reply: &Reply) -> anyhow::Result<bool> {
        let Some((longer, before)) = padded(item).zip(reply.count("prompt_tokens")) else { return Ok(false) };
        // Whole turns may be dropped, which can leave a very short prompt.
        if before < SMALLEST_WINDOW && item.body.to_string().len() < 4 * SMALLEST_WINDOW as usize {
            return Ok(false);
        }
        let after = self.ask(side, &longer).await?.reply.count("prompt_tokens");
        Ok(after.is_some_and(|after| after < before.saturating_add(PADDING_WORDS / 2)))
    }

    pub(super) async fn why_status(&self, item: &Item, both: &[Exchange; 2]) -> anyhow::Result<Cause> {
        let side = usize::from(both[1].reply.is_ok());
        Ok(if self.cuts(side, item, &both[side].reply).await? { Cause::CutPrompt } else { Cause::Refusal })
    }

    pub(super) async fn why_size(&self, item: &Item, both: &[Exchange; 2]) -> anyhow::Result<Cause> {
        let shorter =
            usize::from(both[1].reply.count("prompt_tokens") < both[0].reply.count("prompt_tokens"));
        if self.cuts(shorter, item, &both[shorter].reply).await? {
            return Ok(Cause::CutPrompt);
        }
        Ok(if item.path == CHAT { Cause::Template } else { Cause::Tokenizer })
    }

    /// Whether the two score the same text otherwise, by more than rounding. None without logprobs.
    fn scores_differ(&self, old: &Reply, new: &Reply) -> Option<bool> {
        let mut distances = Vec::from_iter(in_step(old, new).into_iter().filter_map(|(a, b)| distance(a, b)));
        distances.sort_by(f64::total_cmp);
        distances.get(distances.len() / 2).map(|median| *median > self.tolerance)
    }

    /// A near tie is no excuse between models that score everything otherwise.
    pub(super) fn drifts(&self, old: &Reply, new: &Reply) -> bool {
        self.scores_differ(old, new) == Some(true)
    }

    /// For prompts of the same length.
    pub(super) async fn why_text(&self, item: &Item, both: &[Exchange; 2]) -> anyhow::Result<Cause> {
        let [old, new] = both.each_ref().map(|exchange| &exchange.reply);
        let scores_differ = self.scores_differ(old, new);
        let a = old.said();
        let b = new.said();
        let one_holds_the_other =
            whole(&a).trim().starts_with(whole(&b).trim()) || whole(&b).trim().starts_with(whole(&a).trim());
        let same_tokens = in_step(old, new).iter().all(|(a, b)| a.bytes == b.bytes);
        if one_holds_the_other && same_tokens && scores_differ != Some(true) {
            return Ok(Cause::Reporting);
        }
        let free = unconstrained(item);
        if scores_differ == Some(false) && free.is_none() {
            return Ok(Cause::Defaults);
        }
        // Logprobs may be missing, or taken after the penalties, so try without any.
        let [neutral_old, neutral_new] = self.on_both(&neutral(item)).await?;
        let agree_longer =
            parting(&output(&neutral_old), &output(&neutral_new)) > parting(&output(old), &output(new));
        if neutral_old.is_ok()
            && neutral_new.is_ok()
            && agree_longer
            && !self.drifts(&neutral_old, &neutral_new)
        {
            return Ok(Cause::Defaults);
        }
        if let Some(free) = free {
            // Logprobs may also be taken after the grammar's mask.
            if scores_differ == Some(false) || self.score_alike(&free).await? {
                return Ok(Cause::Grammar);
            }
        }
        if item.path != CHAT {
            return Ok(Cause::Weights);
        }
        let raw = json!({"prompt": "The old station was", "max_tokens": 8});
        let mut raw = Item { name: String::new(), path: COMPLETIONS, body: raw };
        if let Some(model) = item.body.get("model") {
            raw.body["model"] = model.clone();
        }
        Ok(if self.score_alike(&raw).await? { Cause::Template } else { Cause::Weights })
    }

    /// Whether both serve `item` with the same logprobs or, if they give none, the same output.
    async fn score_alike(&self, item: &Item) -> anyhow::Result<bool> {
        let [old, new] = self.on_both(&neutral(item)).await?;
        let differ = self.scores_differ(&old, &new).unwrap_or(old.said() != new.said());
        Ok(old.is_ok() && new.is_ok() && !differ)
    }

    async fn on_both(&self, item: &Item) -> anyhow::Result<[Reply; 2]> {
        Ok([self.ask(0, item).await?.reply, self.ask(1, item).await?.reply])
    }
}

/// `item` without the fields of which a server may make a grammar. `None` if it has none.
fn unconstrained(item: &Item) -> Option<Item> {
    let mut free = item.clone();
    free.body.as_object_mut()?.retain(|name, value| {
        let asks_nothing = value.is_null() || value["type"] == "text";
        asks_nothing || !(GRAMMAR_FIELDS.contains(&name.as_str()) || name.starts_with("guided_"))
    });
    (free.body != item.body).then_some(free)
}

/// `item` with each penalty that it leaves out turned off. `repeat_penalty` is llama.cpp's name.
fn neutral(item: &Item) -> Item {
    let mut item = item.clone();
    for (name, value) in
        [("frequency_penalty", 0), ("presence_penalty", 0), ("repetition_penalty", 1), ("repeat_penalty", 1)]
    {
        if item.body[name].is_null() {
            item.body[name] = value.into();
        }
    }
    item
}
