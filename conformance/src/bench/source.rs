//! The requests of a benchmark: the user's own, or made up.

use std::sync::Arc;

use anyhow::ensure;
use fastrand::Rng;
use serde_json::{Value, json};

use crate::args::within;
use crate::probe::user;
use crate::wire::{CHAT, Client, Request};
use crate::workload::Item;

const MAX_TOKENS: usize = 2_000_000;
/// Each is one token in the usual vocabularies.
const WORDS: &str = "the of and to in is that for it as with was on be by at this have from or one had not but what \
    all were when we there can an your which their said if do will each about how up out them then she many some \
    so these would other into has more her two like him see time could no make than first been its who now people";

/// A length, or a range that lengths are drawn from evenly.
#[derive(Clone, Copy)]
struct Lengths(usize, usize);

impl std::str::FromStr for Lengths {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let (low, high) = text.split_once('-').unwrap_or((text, text));
        let low = within::<1, MAX_TOKENS>(low.trim())?;
        let high = within::<1, MAX_TOKENS>(high.trim())?;
        ensure!(low <= high, "a range runs from low to high, as in 100-400");
        Ok(Self(low, high))
    }
}

impl std::fmt::Display for Lengths {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        if self.0 == self.1 { write!(out, "{}", self.0) } else { write!(out, "{} to {}", self.0, self.1) }
    }
}

/// The flags that shape made-up requests.
#[derive(Clone, Copy, clap::Args)]
pub(super) struct Synthetic {
    /// The length of each user message, or a range such as 100-400
    #[arg(long, value_name = "TOKENS", default_value = "128")]
    prompt_tokens: Lengths,
    /// The length of each reply, or a range
    #[arg(long, value_name = "TOKENS", default_value = "64")]
    output_tokens: Lengths,
    /// The length of an opening that all conversations share
    #[arg(long, value_name = "TOKENS", default_value_t = 0, value_parser = within::<0, MAX_TOKENS>)]
    shared_prefix: usize,
    /// Requests in a conversation; each carries the replies before it
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = within::<1, 1000>)]
    turns: usize,
}

/// Where a benchmark's requests come from.
#[derive(Clone)]
pub(super) enum Source {
    File(Arc<[Item]>),
    Synthetic(Synthetic),
}

impl Source {
    pub(super) fn size(&self) -> usize {
        match self {
            Self::File(items) => items.len(),
            Self::Synthetic(_) => 64,
        }
    }

    pub(super) fn turns(&self) -> usize {
        match self {
            Self::File(_) => 1,
            Self::Synthetic(synthetic) => synthetic.turns,
        }
    }

    pub(super) fn describe(&self) -> String {
        match self {
            Self::File(items) => format!("A workload of {} requests", items.len()),
            Self::Synthetic(Synthetic { prompt_tokens, output_tokens, shared_prefix, turns }) => format!(
                "Synthetic: {prompt_tokens} tokens in, {output_tokens} out, {shared_prefix} shared; turns: {turns}"
            ),
        }
    }
}

/// The same seed and number give the same conversation on any server, but for the replies in it.
pub(super) struct Conversation {
    seed: u32,
    number: usize,
    random: Rng,
    messages: Vec<Value>,
}

fn words(random: &mut Rng, count: usize) -> String {
    let words = Vec::from_iter(WORDS.split(' '));
    Vec::from_iter((0..count).map(|_| words[random.usize(..words.len())])).join(" ")
}

impl Conversation {
    pub(super) fn new(seed: u32, number: usize) -> Self {
        let random = Rng::with_seed((u64::from(seed) << 32) + number as u64 + 1).fork();
        Self { seed, number, random, messages: Vec::new() }
    }

    pub(super) fn next(&mut self, source: &Source, client: &Client) -> Request {
        let synthetic = match source {
            Source::Synthetic(synthetic) => synthetic,
            Source::File(items) => {
                let item = &items[self.number % items.len()];
                return client.request(item.path, item.body.clone());
            }
        };
        let [prompt, output] = [synthetic.prompt_tokens, synthetic.output_tokens]
            .map(|range| self.random.usize(range.0..=range.1));
        let mut text = words(&mut self.random, prompt);
        // Not a system message, which some templates refuse.
        if self.messages.is_empty() && synthetic.shared_prefix > 0 {
            text =
                format!("{} {text}", words(&mut Rng::with_seed(self.seed.into()), synthetic.shared_prefix));
        }
        self.messages.push(user(text));
        client.request(CHAT, json!({"messages": self.messages, "max_tokens": output}))
    }

    pub(super) fn answered(&mut self, text: String) {
        self.messages.push(json!({"role": "assistant", "content": text}));
    }
}
