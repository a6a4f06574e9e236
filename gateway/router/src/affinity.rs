//! Which engine has seen how much of a prompt, and so may still hold its KV.
//!
//! Prompts are hashed as they came, so this needs no tokenizer. The hash is keyed by a secret and by the
//! caller's cache salt, so that no caller can steer another's requests.

use std::collections::HashMap;
use std::hash::{BuildHasher, DefaultHasher, Hash, Hasher, RandomState};
use std::sync::LazyLock;

use roundhouse_api::{Conversation, Input, Prompt, Request};

/// An engine's index has up to twice this many prefixes: about a megabyte, and thousands of conversations.
const GENERATION: usize = 28_000;
/// For choosing an endpoint, and for counting cached tokens.
const COARSE: Spacing = Spacing { least: 128, divisor: 16 };
const FINE: Spacing = Spacing { least: 32, divisor: 32 };
/// A prefix also ends at the end of each of this many last messages.
const MESSAGE_ENDS: usize = 64;
/// A prefix that more requests than this have begun with is no single conversation's.
const PRIVATE_USES: u8 = 2;

static SECRET: LazyLock<RandomState> = LazyLock::new(RandomState::new);

/// Prefixes end `least` bytes apart, or their length over `divisor` if that is more.
#[derive(Clone, Copy)]
struct Spacing {
    least: usize,
    divisor: usize,
}

/// The hashes of a request's prefixes, with their lengths, from the shortest.
pub(crate) struct Prefixes {
    marks: Vec<(u64, usize)>,
    hasher: DefaultHasher,
    spacing: Spacing,
    length: usize,
    next: usize,
}

impl Prefixes {
    pub(crate) fn of(request: &Request) -> Self {
        let mut prefixes = Self::new((&request.caller.cache_salt, &request.model), COARSE);
        match request.prompts.first() {
            Some(Prompt::Text(text)) => prefixes.feed(text.as_bytes()),
            Some(Prompt::Tokens(ids)) => prefixes.feed_ids(ids),
            Some(Prompt::Chat(chat)) => prefixes.feed_conversation(chat),
            None => {}
        }
        prefixes
    }

    /// Of a prompt as an engine gets it. Only prefixes with the same `scope` match.
    pub(crate) fn of_input(input: &Input, scope: impl Hash) -> Self {
        let mut prefixes = Self::new(scope, FINE);
        match input {
            Input::Text(text) => prefixes.feed(text.as_bytes()),
            Input::Tokens(ids) => prefixes.feed_ids(ids),
            Input::Chat(chat) => prefixes.feed_conversation(chat),
        }
        prefixes.mark();
        prefixes
    }

    /// Of the whole prompt, in bytes.
    pub(crate) fn length(&self) -> usize {
        self.length
    }

    fn new(scope: impl Hash, spacing: Spacing) -> Self {
        let mut hasher = SECRET.build_hasher();
        scope.hash(&mut hasher);
        Self { marks: Vec::new(), hasher, spacing, length: 0, next: spacing.least }
    }

    fn feed_ids(&mut self, ids: &[u32]) {
        ids.iter().for_each(|id| self.feed(&id.to_le_bytes()));
    }

    fn feed_conversation(&mut self, chat: &Conversation) {
        chat.values().for_each(|value| self.feed(value.to_string().as_bytes()));
        for (index, message) in chat.messages.iter().enumerate() {
            self.feed(&[message.role as u8]);
            message.texts().for_each(|text| self.feed(text.as_bytes()));
            message.images.iter().for_each(|image| self.feed(image.url.as_bytes()));
            if index + MESSAGE_ENDS >= chat.messages.len() {
                self.mark();
            }
        }
    }

    fn feed(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let (block, rest) = bytes.split_at(bytes.len().min(self.next - self.length));
            self.hasher.write(block);
            (bytes, self.length) = (rest, self.length + block.len());
            if self.length == self.next {
                self.mark();
                self.next += self.spacing.least.max(self.length / self.spacing.divisor);
            }
        }
    }

    fn mark(&mut self) {
        if self.marks.last().is_none_or(|(_, length)| *length < self.length) {
            self.marks.push((self.hasher.finish(), self.length));
        }
    }
}

/// The longest prefix of a request that an engine has seen.
#[derive(Clone, Copy, Default)]
pub(crate) struct PrefixMatch {
    pub(crate) length: usize,
    /// It is a conversation's earlier turn, and not a popular opening.
    pub(crate) is_private: bool,
}

/// How often each prefix was sent to an engine. When the young half is full, the old one is forgotten.
#[derive(Default)]
pub(crate) struct PrefixIndex {
    young: HashMap<u64, u8>,
    old: HashMap<u64, u8>,
}

impl PrefixIndex {
    pub(crate) fn find(&self, prefixes: &Prefixes) -> PrefixMatch {
        let found = |(hash, length): &(u64, usize)| {
            Some(PrefixMatch { length: *length, is_private: self.uses(hash)? <= PRIVATE_USES })
        };
        prefixes.marks.iter().rev().find_map(found).unwrap_or_default()
    }

    pub(crate) fn add(&mut self, prefixes: &Prefixes) {
        for (hash, _) in &prefixes.marks {
            self.young.insert(*hash, self.uses(hash).unwrap_or(0).saturating_add(1));
            if self.young.len() >= GENERATION {
                self.old = std::mem::take(&mut self.young);
            }
        }
    }

    fn uses(&self, hash: &u64) -> Option<u8> {
        self.young.get(hash).or_else(|| self.old.get(hash)).copied()
    }
}

#[cfg(test)]
mod tests {
    use roundhouse_api::Caller;

    use super::*;

    fn prefixes(salt: &str, text: &str) -> Prefixes {
        let caller = Caller { cache_salt: salt.into(), ..Caller::default() };
        Prefixes::of(&Request { caller, prompts: vec![Prompt::Text(text.into())], ..Request::default() })
    }

    #[test]
    fn a_match_is_nearly_all_of_the_common_prefix_and_only_under_the_same_salt() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..100 {
            let common: String = (0..rng.usize(0..20_000)).map(|_| rng.alphanumeric()).collect();
            let mut index = PrefixIndex::default();
            index.add(&prefixes("a", &format!("{common}{}", "-".repeat(500))));
            let found = index.find(&prefixes("a", &format!("{common}{}", "+".repeat(500)))).length;
            assert!(found <= common.len() && found + COARSE.least.max(found / 16) > common.len());
            assert_eq!(index.find(&prefixes("b", &common)).length, 0);
        }
    }

    #[test]
    fn the_index_is_bounded_and_keeps_what_is_in_use() {
        let mut index = PrefixIndex::default();
        let kept = prefixes("kept", &"a".repeat(200));
        let lost = prefixes("lost", &"a".repeat(200));
        index.add(&lost);
        for salt in 0..4000 {
            index.add(&prefixes(&salt.to_string(), &"a".repeat(2048)));
            index.add(&kept);
            assert!(index.young.len() + index.old.len() < 2 * GENERATION);
        }
        assert_eq!([&kept, &lost].map(|prefixes| index.find(prefixes).length), [COARSE.least, 0]);
        assert!(prefixes("", &"a".repeat(16 << 20)).marks.len() < 200);
    }
}
