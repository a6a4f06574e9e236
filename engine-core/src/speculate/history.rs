//! The replies that the engine has written lately, for n-grams to be looked up in.
//!
//! They are kept under the root of their sequence's block hashes. So two requests share them only if they could share a
//! prefix in the cache, and the time of a reply tells a tenant nothing of another's.

use std::num::NonZeroUsize;

use lru::LruCache;

use super::ngram::LONGEST_MATCH;
use crate::scheduler::BlockHash;

/// The tokens that are kept under one root, and the most roots. With its index, each takes up to 768 KiB.
const KEPT_TOKENS: usize = 1 << 16;
const MAX_ROOTS: NonZeroUsize = NonZeroUsize::new(64).unwrap();
const INDEX_BITS: u32 = 17;
/// The lengths of the n-grams in the index, the longest first.
const INDEXED: [usize; 3] = [8, 4, 2];
/// Ends each reply. It is no token, so no match and no guess runs past it.
const END: u32 = u32::MAX;

pub(super) struct History(LruCache<BlockHash, Replies>);

impl Default for History {
    fn default() -> Self {
        Self(LruCache::new(MAX_ROOTS))
    }
}

impl History {
    /// Keeps the reply that follows a prompt of this length, with the end of that prompt.
    pub(super) fn add(&mut self, root: BlockHash, tokens: &[u32], prompt_len: usize) {
        if tokens.len() > prompt_len {
            self.0
                .get_or_insert_mut(root, Replies::new)
                .add(&tokens[prompt_len.saturating_sub(LONGEST_MATCH)..]);
        }
    }

    pub(super) fn of(&self, root: &BlockHash) -> Option<&Replies> {
        self.0.peek(root)
    }
}

/// A ring of tokens, in which each new reply overwrites the oldest.
pub(super) struct Replies {
    tokens: Vec<u32>,
    next: usize,
    /// By the hash of an n-gram: the place after its last occurrence. Entries go stale, so each is checked.
    index: Vec<u32>,
}

fn hash(ngram: &[u32]) -> usize {
    let mix = |hash: u64, token: &u32| (hash ^ u64::from(*token)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (ngram.iter().fold(ngram.len() as u64, mix) >> (u64::BITS - INDEX_BITS)) as usize
}

/// The hashes of the n-grams that `tokens` end in.
fn endings(tokens: &[u32]) -> impl Iterator<Item = usize> {
    INDEXED.into_iter().filter_map(|len| Some(hash(&tokens[tokens.len().checked_sub(len)?..])))
}

impl Replies {
    fn new() -> Self {
        Self { tokens: vec![END; KEPT_TOKENS], next: 0, index: vec![0; 1 << INDEX_BITS] }
    }

    fn add(&mut self, reply: &[u32]) {
        for (len, token) in reply.iter().enumerate() {
            endings(&reply[..len]).for_each(|hash| self.index[hash] = self.next as u32);
            self.push(*token);
        }
        self.push(END);
    }

    fn push(&mut self, token: u32) {
        self.tokens[self.next] = token;
        self.next = (self.next + 1) % KEPT_TOKENS;
    }

    /// What followed the longest copy of the last of `tokens` that is found, and the length of that copy.
    pub(super) fn continuation(&self, tokens: &[u32]) -> Option<(impl Iterator<Item = u32>, usize)> {
        let at = |place: usize| self.tokens[place % KEPT_TOKENS];
        let matches = endings(tokens).map(|hash| {
            let place = self.index[hash] as usize + KEPT_TOKENS;
            let pairs = tokens.iter().rev().zip(1..=LONGEST_MATCH);
            (pairs.take_while(|(token, back)| at(place - back) == **token).count(), place)
        });
        let (matched, place) = matches.max()?;
        Some(((place..).map(at).take_while(|token| *token != END), matched))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(history: &History, root: u8, tokens: &[u32]) -> Vec<u32> {
        let found = history.of(&[root; 32]).and_then(|replies| replies.continuation(tokens));
        found.filter(|(_, matched)| *matched >= 2).map_or(Vec::new(), |(guess, _)| guess.take(9).collect())
    }

    #[test]
    fn the_longest_match_wins_and_its_continuation_stops_with_its_reply() {
        let mut history = History::default();
        history.add([0; 32], &[1, 2, 3, 4, 5, 6], 2);
        history.add([0; 32], &[9, 3, 4, 7], 1);
        assert_eq!(
            [after(&history, 0, &[1, 2, 3, 4]), after(&history, 0, &[8, 3, 4])],
            [vec![5, 6], vec![7]]
        );
    }

    #[test]
    fn old_replies_and_old_roots_make_way() {
        let mut history = History::default();
        history.add([0; 32], &[1, 2, 3], 1);
        history.add([0; 32], &Vec::from_iter(10..10 + KEPT_TOKENS as u32), 1);
        let late = KEPT_TOKENS as u32;
        assert_eq!(
            [after(&history, 0, &[1, 2]), after(&history, 0, &[late + 7, late + 8])],
            [vec![], vec![late + 9]]
        );
        (1..=MAX_ROOTS.get() as u8).for_each(|root| history.add([root; 32], &[1, 2, 3], 1));
        assert!(history.of(&[0; 32]).is_none() && after(&history, 1, &[1, 2]) == [3]);
    }
}
