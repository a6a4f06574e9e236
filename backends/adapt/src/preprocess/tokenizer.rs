//! Wraps Hugging Face's tokenizer, adding what a gateway needs: each token's raw bytes, escaped control
//! tokens, and a cheap refusal of texts that are far too long.
//!
//! Two releases of that library are loaded. Release 1 is many times faster, but it only turns a text into ids.
//! Release 0.21 also tells each token's place, and lets the marks of escaped tokens be taken out halfway.

use std::sync::Arc;

use aho_corasick::{AhoCorasick, MatchKind};
use anyhow::{Result, anyhow, bail};
use roundhouse_api::{Error, ErrorKind, Passage, Tokenized, Vocabulary, work};
use serde_json::Value;
use tokenizers::{EncodeOptions, Override};
use tokenizers_0::{DecoderWrapper, Model, OffsetReferential, OffsetType, PreTokenizer, Token};

use crate::preprocess::escaper::{self, SpecialTokenEscaper};
use crate::preprocess::tenant_cache::TenantCache;
use crate::preprocess::token_bytes::{Spelling, TokenBytes, char_of};

/// Text longer than this is first counted in pieces of this size, since tokenizing takes over a
/// hundred times the text's size in memory.
const PIECE_BYTES: usize = 256 << 10;
/// Unless it is no longer than ordinary text that fills the context, which has up to so many bytes to a token.
const TOKEN_BYTES: usize = 5;
/// A shorter turn is cached together with the next.
const MIN_TURN_BYTES: usize = 64;

/// A model's tokenizer. Models with the same `tokenizer.json` share one.
pub(crate) struct Tokenizer {
    inner: tokenizers_0::Tokenizer,
    /// `None` for the few files that release 1 refuses, or for which the two releases can give different ids.
    fast: Option<tokenizers::Tokenizer>,
    spelling: Spelling,
    token_bytes: TokenBytes,
    size: usize,
    /// What it puts before a raw prompt: a BOS token, or nothing.
    pub(crate) opening: Vec<u32>,
    pub(crate) escaper: SpecialTokenEscaper,
    /// Matches the added tokens that the tokenizer splits on before it normalizes.
    added: AhoCorasick,
    /// For each pattern of `added`, whether a text can be cut just before it without changing any id.
    begins_a_turn: Vec<bool>,
    /// The ids of turns that have been tokenized before.
    turns: TenantCache<Arc<[u32]>>,
}

impl Tokenizer {
    pub(crate) fn parse(json: &str) -> Result<Self> {
        let (inner, fast) = std::thread::scope(|scope| {
            let fast = scope.spawn(|| tokenizers::from_str(json).ok());
            (json.parse::<tokenizers_0::Tokenizer>(), fast.join().ok().flatten())
        });
        let mut inner = inner.map_err(|error| anyhow!("{error}"))?;
        // Some files keep the settings of their training run, which would cut prompts in silence.
        inner.with_padding(None).with_truncation(None).map_err(|error| anyhow!("{error}"))?;
        let decoder =
            inner.get_decoder().map_or(Ok(Value::Null), serde_json::to_value::<&DecoderWrapper>)?.to_string();
        let kinds = [
            ("ByteLevel", Spelling::ByteLevel),
            ("WordPiece", Spelling::WordPiece),
            ("▁", Spelling::SentencePiece),
        ];
        let Some((_, spelling)) = kinds.into_iter().find(|(sign, _)| decoder.contains(sign)) else {
            bail!(
                "its decoder is not byte-level, SentencePiece's or WordPiece's, the kinds that are supported"
            );
        };
        let added = inner.get_added_tokens_decoder();
        // They disagree on a token that begins within one that must be a word of its own, and is not.
        let fast = if added.values().any(|token| token.single_word) { None } else { fast };
        let size = added.keys().map(|id| *id as usize + 1).fold(inner.get_vocab_size(false), usize::max);
        let verbatim = Vec::from_iter(added.values().filter(|token| !token.normalized).cloned());
        let finder = AhoCorasick::builder()
            .match_kind(MatchKind::LeftmostLongest)
            .build(verbatim.iter().map(|token| &token.content))?;
        let begins_a_turn = verbatim
            .iter()
            .map(|token| !token.lstrip && !token.single_word && token.content.starts_with(['<', '[']));
        // DeepSeek's role markers are not flagged as special, but have the usual shape.
        let barred = |text: &str| ["<|", "<｜"].iter().any(|opening| text.starts_with(opening));
        let control = added.into_values().filter(|token| token.special || barred(&token.content));
        let probe = inner.encode("a", true).map_err(|error| anyhow!("{error}"))?;
        let added = probe.get_special_tokens_mask().iter().take_while(|is_added| **is_added == 1).count();
        Ok(Self {
            opening: probe.get_ids()[..added].to_vec(),
            escaper: SpecialTokenEscaper::new(control.map(|token| token.content).collect())?,
            added: finder,
            begins_a_turn: begins_a_turn.collect(),
            turns: TenantCache::default(),
            token_bytes: TokenBytes::new(&inner, spelling, size),
            inner,
            fast,
            spelling,
            size,
        })
    }

    pub(crate) fn size(&self) -> usize {
        self.size
    }

    pub(crate) fn id(&self, token: &str) -> Option<u32> {
        self.inner.token_to_id(token)
    }

    /// A raw prompt's ids, with the tokenizer's usual BOS.
    pub(crate) fn encode_raw(&self, text: &str) -> Result<Vec<u32>, Error> {
        self.encode(text, true)
    }

    /// A text's ids. Whatever spells a control token becomes one.
    pub(crate) fn encode(&self, text: &str, adds_special: bool) -> Result<Vec<u32>, Error> {
        let Some(fast) = &self.fast else {
            return Ok(self.inner.encode_fast(text, adds_special).map_err(failure)?.get_ids().into());
        };
        let mut tokens = Vec::with_capacity(text.len() / 3);
        fast.encode_into(text, &options(adds_special), &mut tokens).map_err(failure)?;
        Ok(tokens.into_iter().map(u32::from).collect())
    }

    /// The character at which each token of a raw prompt starts.
    pub(crate) fn token_starts(&self, text: &str) -> Result<Vec<usize>, Error> {
        let encoding = self.inner.encode_char_offsets(text, true).map_err(failure)?;
        let mut end = 0;
        let mut starts = Vec::with_capacity(encoding.len());
        for offsets in encoding.get_offsets() {
            // Offsets may leave out a token's leading space, which the previous token's end does not.
            starts.push(if offsets.1 == 0 { end } else { offsets.0.min(end) });
            end = end.max(offsets.1);
        }
        Ok(starts)
    }

    pub(crate) fn spans(&self, text: &str, adds_special: bool) -> Result<Tokenized, Error> {
        let encoding = self.inner.encode(text, adds_special).map_err(failure)?;
        let spans = encoding.get_offsets().iter().map(|(start, end)| *start..*end).collect();
        Ok(Tokenized { text: text.into(), ids: encoding.get_ids().into(), spans })
    }

    /// A text as an encoder reads it, after the query if there is one.
    pub(crate) fn passage(&self, query: Option<&str>, text: &str) -> Result<Passage, Error> {
        let encoding = match query {
            Some(query) => self.inner.encode_fast((query, text), true),
            None => self.inner.encode_fast(text, true),
        };
        let encoding = encoding.map_err(failure)?;
        let second_part = encoding.get_type_ids().iter().take_while(|kind| **kind == 0).count();
        Ok(Passage { text: text.into(), ids: encoding.get_ids().into(), second_part, prompt_len: 0 })
    }

    /// A template's output. It prints its own BOS, and what the [`SpecialTokenEscaper`] marked stays text.
    pub(crate) fn encode_rendered(&self, text: &str) -> Result<Vec<u32>, Error> {
        if escaper::is_marked(text) { self.encode_marked(text) } else { self.encode(text, false) }
    }

    /// Gives the ids of [`Self::encode_rendered`], taking turns that the tenant has sent before from a cache.
    pub(crate) fn encode_conversation(&self, text: &str, tenant: &Arc<str>) -> Result<Vec<u32>, Error> {
        let cuts = self.added.find_iter(text).filter(|found| self.begins_a_turn[found.pattern().as_usize()]);
        let mut ids = Vec::with_capacity(text.len() / 3);
        let mut start = 0;
        for end in cuts.map(|found| found.start()).chain([text.len()]) {
            if end - start < MIN_TURN_BYTES && end < text.len() {
                continue;
            }
            let turn = &text[start..end];
            start = end;
            if let Some(known) = self.turns.get(tenant, turn) {
                ids.extend_from_slice(&known);
                continue;
            }
            work::check_cancelled()?;
            let new = self.encode_rendered(turn)?;
            ids.extend_from_slice(&new);
            self.turns.put(tenant, turn.into(), new[..].into(), size_of_val(&new[..]));
        }
        Ok(ids)
    }

    fn encode_marked(&self, text: &str) -> Result<Vec<u32>, Error> {
        let encode = || {
            let mut splits =
                self.inner.get_added_vocabulary().extract_and_normalize(self.inner.get_normalizer(), text);
            splits.normalize(|split| {
                split.filter(escaper::unmark());
                Ok(())
            })?;
            if let Some(pre_tokenizer) = self.inner.get_pre_tokenizer() {
                pre_tokenizer.pre_tokenize(&mut splits)?;
            }
            splits.tokenize(|word| self.tokenize_as_text(word.get()))?;
            let splits = splits.get_splits(OffsetReferential::Normalized, OffsetType::None);
            Ok(splits.into_iter().flat_map(|(.., tokens)| tokens).flatten().map(|token| token.id).collect())
        };
        encode().map_err(failure)
    }

    /// Some vocabularies have their control tokens among the ordinary ones too. A word that spells one is
    /// tokenized in two parts, so that it stays text.
    fn tokenize_as_text(&self, word: &str) -> tokenizers_0::Result<Vec<Token>> {
        let model = self.inner.get_model();
        let tokens = model.tokenize(word)?;
        let is_control = matches!(&tokens[..], [only] if only.value == word && self.is_added(only.id));
        match word.char_indices().nth(1) {
            Some((at, _)) if is_control => {
                Ok([model.tokenize(&word[..at])?, model.tokenize(&word[at..])?].concat())
            }
            _ => Ok(tokens),
        }
    }

    /// The likeliest ids of a piece of output that an engine gave only as text.
    pub(crate) fn encode_piece(&self, bytes: &[u8]) -> Vec<u32> {
        let text = String::from_utf8_lossy(bytes);
        let spelled: String = if self.spelling == Spelling::ByteLevel {
            bytes.iter().map(|byte| char_of(*byte)).collect()
        } else {
            text.replace(' ', "▁")
        };
        // An added token is spelled as it is.
        let added = self.inner.get_added_vocabulary().get_vocab().get(&*text).copied();
        match added.or_else(|| self.inner.get_model().token_to_id(&spelled)) {
            Some(id) => vec![id],
            None => self
                .inner
                .get_model()
                .tokenize(&spelled)
                .into_iter()
                .flatten()
                .map(|token| token.id)
                .collect(),
        }
    }

    /// If `text` is long and far beyond `limit` tokens, a number of tokens that it exceeds.
    pub(crate) fn far_beyond(&self, mut text: &str, limit: usize) -> Result<Option<usize>, Error> {
        let mut count = 0;
        let is_suspect = text.len() / TOKEN_BYTES > limit;
        while is_suspect && text.len() > PIECE_BYTES {
            let (piece, rest) = text.split_at(text.floor_char_boundary(PIECE_BYTES));
            // A cut can add a token or two.
            count += self.encode_rendered(piece)?.len().saturating_sub(8);
            if count > limit {
                return Ok(Some(count));
            }
            text = rest;
        }
        Ok(None)
    }

    pub(crate) fn is_added(&self, id: u32) -> bool {
        self.inner.get_added_vocabulary().get_added_tokens_decoder().contains_key(&id)
    }

    /// Special tokens leave no text in a reply.
    pub(crate) fn is_special(&self, id: u32) -> bool {
        self.inner
            .get_added_vocabulary()
            .get_added_tokens_decoder()
            .get(&id)
            .is_some_and(|token| token.special)
    }

    /// What a token spells, which may be part of a character.
    pub(crate) fn bytes(&self, id: u32) -> &[u8] {
        self.token_bytes.get(id)
    }
}

impl Vocabulary for Tokenizer {
    fn token_bytes(&self) -> Vec<Option<Vec<u8>>> {
        let decode =
            |id| Some(self.bytes(id).to_vec()).filter(|bytes| !bytes.is_empty() && !self.is_special(id));
        (0..self.size as u32).map(decode).collect()
    }

    fn bytes_of(&self, id: u32) -> Vec<u8> {
        self.bytes(id).to_vec()
    }

    fn ids(&self, text: &str) -> Vec<u32> {
        self.encode_rendered(text).unwrap_or_default()
    }
}

impl std::fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{} tokens", self.size)
    }
}

/// Some files keep the settings of their training run, which would cut prompts in silence.
fn options(adds_special: bool) -> EncodeOptions {
    EncodeOptions::default()
        .with_add_special_tokens(adds_special)
        .without_padding()
        .with_truncation(Override::Off)
}

fn failure(error: tokenizers::Error) -> Error {
    Error::new(ErrorKind::Invalid, format!("the prompt cannot be tokenized: {error}"))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Its merges join spaces to words and to each other, so that a cut in a wrong place shows.
    fn tokenizer(rng: &mut fastrand::Rng) -> Tokenizer {
        let added = ["<s>", "<|a|>", "<|a|><|b|>", "[x]", "ab<s>", "<b>", "bb"].iter().zip(50..).map(
            |(token, id)| {
                let [special, normalized, single_word, lstrip, rstrip] =
                    [2, 5, 15, 5, 3].map(|odds| rng.u8(..odds) == 0);
                json!({"id": id, "content": token, "special": special, "normalized": normalized,
                "single_word": single_word, "lstrip": lstrip, "rstrip": rstrip})
            },
        );
        let added = Value::from_iter(added);
        let letters = "▁ab<>|s[]x\n".chars().map(String::from);
        let tokens = letters.chain(["▁a", "▁▁", "ab", "▁ab", "a<"].map(String::from));
        let vocabulary = Value::from_iter(tokens.zip(0..).map(|(token, id)| (token, json!(id))));
        let scheme = ["first", "always", "never"][rng.usize(..3)];
        let metaspace =
            json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": rng.bool()});
        let normalizers = [json!(null), json!({"type": "Prepend", "prepend": "▁"}), json!({"type": "NFC"})];
        let file = json!({"added_tokens": added, "normalizer": normalizers[rng.usize(..3)], "pre_tokenizer": metaspace,
            "decoder": metaspace, "model": {"type": "BPE", "vocab": vocabulary,
            "merges": ["▁ a", "▁ ▁", "a b", "▁a b", "a <"]}});
        Tokenizer::parse(&file.to_string()).unwrap()
    }

    #[test]
    fn a_conversation_has_the_ids_of_its_whole_text_however_much_of_it_is_cached() {
        let parts =
            ["<s>", "<|a|>", "<|b|>", "[x]", "<b>", "a", "b", "ab", " ", "  ", "\n", "<", "<\u{fdd0}s>"];
        let mut rng = fastrand::Rng::with_seed(1);
        let tenant = Arc::from("a");
        let mut cached = 0;
        let mut fast = 0;
        for _ in 0..150 {
            let tokenizer = tokenizer(&mut rng);
            fast += usize::from(tokenizer.fast.is_some());
            let kinds = parts.len() - rng.usize(..2);
            let mut text = String::new();
            for _ in 0..5 {
                text.extend((0..rng.usize(..60)).map(|_| parts[rng.usize(..kinds)]));
                // This is release 0.21's work alone, and the conversation mostly that of release 1.
                let whole = tokenizer.encode_marked(&text).unwrap();
                assert_eq!(tokenizer.encode_conversation(&text, &tenant).unwrap(), whole, "{text:?}");
            }
            let is_cached = |end: &usize| tokenizer.turns.get(&tenant, &text[..*end]).is_some();
            cached += tokenizer.added.find_iter(&text).map(|found| found.start()).filter(is_cached).count();
        }
        assert!(cached > 50, "only {cached} first turns were cached");
        assert!(fast > 50, "only {fast} tokenizers used release 1");
    }

    /// Each pair of the letters is merged, so that a word which is split in another place has other ids.
    fn byte_level(pattern: &str, letters: &str) -> Tokenizer {
        let mut tokens = Vec::from_iter((0..=255).map(|byte| char_of(byte).to_string()));
        let used = std::collections::BTreeSet::from_iter(letters.bytes().map(char_of));
        let merges =
            Vec::from_iter(used.iter().flat_map(|first| used.iter().map(move |second| [*first, *second])));
        tokens.extend(merges.iter().map(String::from_iter));
        let words =
            json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
        let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
        let vocabulary = Value::from_iter(tokens.into_iter().zip(0..).map(|(token, id)| (token, json!(id))));
        let file = json!({"version": "1.0", "added_tokens": [], "normalizer": {"type": "NFC"}, "decoder": bytes,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [words, bytes]},
            "model": {"type": "BPE", "vocab": vocabulary, "merges": merges}});
        Tokenizer::parse(&file.to_string()).unwrap()
    }

    #[test]
    fn both_releases_split_words_alike() {
        let parts = [
            "a", "B", "'s", "'S", " ", "  ", "\n", "\r\n", "\t", "1", "234", ".", "é", "e\u{301}", "火",
            "🚂", "\u{a0}",
        ];
        let llama3 = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
        let gpt2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
        let mut rng = fastrand::Rng::with_seed(1);
        for pattern in [llama3, &llama3.replace("{1,3}", ""), gpt2, r"\p{L}+|\s"] {
            let tokenizer = byte_level(pattern, &parts.concat());
            assert!(tokenizer.fast.is_some());
            for _ in 0..300 {
                let text: String = (0..rng.usize(..60)).map(|_| parts[rng.usize(..parts.len())]).collect();
                assert_eq!(
                    tokenizer.encode_raw(&text).unwrap(),
                    tokenizer.spans(&text, true).unwrap().ids,
                    "{text:?}"
                );
            }
        }
    }
}
