//! A model's vocabulary, as llguidance reads it.

use std::sync::{Arc, Weak};

use llguidance::toktrie::{INVALID_TOKEN, TokRxInfo, TokTrie, TokenizerEnv};
use roundhouse_api::Vocabulary;

use super::limits::GrammarLimits;

/// The trie has no room for longer tokens.
const LONGEST_TOKEN: usize = 1000;
/// Text that a grammar dictates is tokenized again at each step, so more than this is done the quick way.
const LONGEST_DICTATION: usize = 1024;

/// A vocabulary as a trie, which llguidance walks to compute a mask.
pub(super) struct Tokens {
    trie: TokTrie,
    vocabulary: Weak<dyn Vocabulary>,
    pub(super) limits: GrammarLimits,
}

impl Tokens {
    pub(super) fn new(vocabulary: &Arc<dyn Vocabulary>, rows: usize) -> Self {
        // The marker is never part of UTF-8. A token with no bytes is never allowed.
        let is_usable =
            |bytes: &Vec<u8>| bytes.len() <= LONGEST_TOKEN && !bytes.contains(&TokTrie::SPECIAL_TOKEN_MARKER);
        let token_bytes = vocabulary.token_bytes().into_iter();
        let mut words = Vec::from_iter(token_bytes.map(|bytes| bytes.filter(is_usable).unwrap_or_default()));
        words.resize(rows, Vec::new());
        Self {
            // The end tokens differ from job to job, so the engine adds them to each mask.
            trie: TokTrie::from(&TokRxInfo::new(rows as u32, INVALID_TOKEN), &words),
            vocabulary: Arc::downgrade(vocabulary),
            limits: GrammarLimits::new(&words),
        }
    }
}

impl TokenizerEnv for Tokens {
    fn tok_trie(&self) -> &TokTrie {
        &self.trie
    }

    /// Where only one text can follow, it is split as the model has always seen it. Left to choose among its
    /// prefixes, a model spells it in odd pieces, and writes worse after that.
    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<u32> {
        let text = str::from_utf8(bytes).ok().filter(|text| text.len() <= LONGEST_DICTATION);
        let spells_it = |ids: &Vec<u32>| {
            let words = Vec::from_iter(ids.iter().map(|id| self.trie.token(*id)));
            words.iter().all(|word| !word.is_empty()) && words.concat() == bytes
        };
        let ids = text.zip(self.vocabulary.upgrade()).map(|(text, vocabulary)| vocabulary.ids(text));
        ids.filter(spells_it).unwrap_or_else(|| self.trie.greedy_tokenize(bytes))
    }
}
