//! Tokenizers that are published as a ranked list of byte strings, and not as `tokenizer.json`: Mistral's
//! `tekken.json` and the `tiktoken.model` of Kimi and others. Each is rewritten as a `tokenizer.json`, so that
//! nothing else needs to know them.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::preprocess::token_bytes::char_of;

/// Finding a token's merges takes time quadratic in its length.
const MAX_TOKEN_BYTES: usize = 1024;
/// Mistral has 1,000. The tokenizer takes quadratic time to load them.
const MAX_ADDED_TOKENS: usize = 1 << 15;

/// The control tokens of the first `tekken.json` files, which do not list their own.
const FIRST_TEKKEN_TOKENS: &str = "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] \
    [TOOL_RESULTS] [/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] \
    [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]";

/// How transformers cuts text into words for a `tiktoken.model` that brings no code of its own.
const TIKTOKEN_PATTERN: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|",
    r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
/// How the class `TikTokenTokenizer`, which comes with Moonshot's models, does it.
const KIMI_PATTERN: &str = concat!(
    r"\p{Han}+|",
    r"[^\r\n\p{L}\p{N}]?[\p{L}\p{M}&&[^\p{Ll}\p{Han}]]*[\p{L}\p{M}&&[^\p{Lu}\p{Lt}\p{Han}]]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|",
    r"[^\r\n\p{L}\p{N}]?[\p{L}\p{M}&&[^\p{Ll}\p{Han}]]+[\p{L}\p{M}&&[^\p{Lu}\p{Lt}\p{Han}]]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|",
    r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);

/// A token that is matched as a whole, before the text is cut into words.
#[derive(Deserialize)]
struct AddedToken {
    #[serde(default)]
    id: u32,
    content: String,
    #[serde(default)]
    special: bool,
}

/// A tokenizer that joins, again and again, the two neighbours that make the token of the lowest id.
struct RankedTokenizer {
    pattern: String,
    ids: HashMap<Vec<u8>, u32>,
    added: Vec<AddedToken>,
    /// The added token that every raw prompt starts with.
    bos: Option<&'static str>,
}

/// The `tokenizer.json` that gives the same ids as this `tekken.json`.
pub(crate) fn from_tekken(text: &str) -> Result<String> {
    #[derive(Deserialize)]
    struct File {
        config: Config,
        vocab: Vec<Token>,
        special_tokens: Option<Vec<ControlToken>>,
    }
    #[derive(Deserialize)]
    struct Config {
        pattern: String,
        default_vocab_size: u32,
        default_num_special_tokens: u32,
    }
    #[derive(Deserialize)]
    struct Token {
        rank: u32,
        token_bytes: String,
    }
    #[derive(Deserialize)]
    struct ControlToken {
        rank: u32,
        token_str: String,
    }

    let File { config, vocab, special_tokens } = serde_json::from_str(text)?;
    let control_count = config.default_num_special_tokens;
    ensure!(control_count as usize <= MAX_ADDED_TOKENS, "it has over {MAX_ADDED_TOKENS} special tokens");
    let mut names: HashMap<u32, String> = match special_tokens {
        Some(tokens) => tokens.into_iter().map(|token| (token.rank, token.token_str)).collect(),
        None => (0..).zip(FIRST_TEKKEN_TOKENS.split(' ').map(str::to_owned)).collect(),
    };
    let added = (0..control_count).map(|id| {
        let content = names.remove(&id).unwrap_or_else(|| format!("<SPECIAL_{id}>"));
        AddedToken { id, content, special: true }
    });

    // The control tokens come first, and the file lists more tokens than the model has.
    let ordinary_count = config.default_vocab_size.saturating_sub(control_count);
    let mut ids = HashMap::new();
    for Token { rank, token_bytes } in vocab.into_iter().filter(|token| token.rank < ordinary_count) {
        let bytes =
            BASE64_STANDARD.decode(token_bytes).with_context(|| format!("token {rank} is not base64"))?;
        ids.insert(bytes, control_count + rank);
    }
    RankedTokenizer { pattern: config.pattern, ids, added: added.collect(), bos: Some("<s>") }.to_json()
}

/// The same for a `tiktoken.model`. Its added tokens and its class are in `settings`, which is the model's
/// `tokenizer_config.json`.
pub(crate) fn from_tiktoken(text: &str, settings: &Value) -> Result<String> {
    let mut ids = HashMap::new();
    for (number, line) in (1..).zip(text.lines()).filter(|(_, line)| !line.trim().is_empty()) {
        let entry = line.split_once(' ').and_then(|(token, rank)| {
            Some((BASE64_STANDARD.decode(token).ok()?, rank.trim().parse::<u32>().ok()?))
        });
        let (bytes, rank) =
            entry.with_context(|| format!("line {number} is not a token in base64 and its rank"))?;
        ids.insert(bytes, rank);
    }

    let mut added = Vec::new();
    for (id, token) in settings["added_tokens_decoder"].as_object().into_iter().flatten() {
        let invalid = || format!("the added token `{id}` in tokenizer_config.json is not valid");
        let token = AddedToken::deserialize(token).with_context(invalid)?;
        added.push(AddedToken { id: id.parse().with_context(invalid)?, ..token });
    }

    let pattern = match settings["tokenizer_class"].as_str() {
        Some("TikTokenTokenizer") => KIMI_PATTERN,
        class if !settings["auto_map"].is_null() => bail!(
            "how it cuts text into words is in the Python class `{}`, which is not known; save the tokenizer as \
             tokenizer.json",
            class.unwrap_or_default()
        ),
        _ => TIKTOKEN_PATTERN,
    };
    RankedTokenizer { pattern: pattern.to_owned(), ids, added, bos: None }.to_json()
}

impl RankedTokenizer {
    fn to_json(&self) -> Result<String> {
        /// The large parts are written without a copy as `Value`.
        #[derive(Serialize)]
        struct File {
            #[serde(flatten)]
            stages: Value,
            model: Bpe,
        }
        #[derive(Serialize)]
        struct Bpe {
            r#type: &'static str,
            ignore_merges: bool,
            vocab: BTreeMap<String, u32>,
            merges: Vec<[String; 2]>,
        }

        self.validate()?;
        // An added token keeps its id only if the vocabulary has it too.
        let ordinary = self.ids.iter().map(|(bytes, id)| (spelled(bytes), *id));
        let vocab =
            ordinary.chain(self.added.iter().map(|token| (token.content.clone(), token.id))).collect();
        let model = Bpe { r#type: "BPE", ignore_merges: true, vocab, merges: self.merges() };
        Ok(serde_json::to_string(&File { stages: self.stages(), model })?)
    }

    fn validate(&self) -> Result<()> {
        ensure!(self.added.len() <= MAX_ADDED_TOKENS, "it has over {MAX_ADDED_TOKENS} special tokens");
        if let Some(byte) = (0..=u8::MAX).find(|byte| !self.ids.contains_key(&[*byte][..])) {
            bail!("it has no token for the byte {byte}");
        }
        if let Some((_, id)) = self.ids.iter().find(|(bytes, _)| bytes.len() > MAX_TOKEN_BYTES) {
            bail!("token {id} has over {MAX_TOKEN_BYTES} bytes");
        }
        Ok(())
    }

    /// Each way to cut a token into two others is a merge, ranked by that token's id.
    fn merges(&self) -> Vec<[String; 2]> {
        let mut cuts = Vec::new();
        for (bytes, id) in &self.ids {
            for (left, right) in (1..bytes.len()).map(|at| bytes.split_at(at)) {
                if let (Some(left_id), Some(right_id)) = (self.ids.get(left), self.ids.get(right)) {
                    cuts.push(([id, left_id, right_id], left, right));
                }
            }
        }
        cuts.sort_unstable();
        cuts.into_iter().map(|(_, left, right)| [spelled(left), spelled(right)]).collect()
    }

    /// All of `tokenizer.json` but its model.
    fn stages(&self) -> Value {
        let words = json!({"type": "Split", "pattern": {"Regex": self.pattern}, "behavior": "Isolated", "invert": false});
        let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
        let added = Value::from_iter(self.added.iter().map(|AddedToken { id, content, special }| {
            json!({"id": id, "content": content, "special": special,
                "normalized": false, "single_word": false, "lstrip": false, "rstrip": false})
        }));
        let bos = self.added.iter().find(|token| Some(token.content.as_str()) == self.bos);
        let opening = bos.map(|AddedToken { id, content, .. }| {
            let single = json!([{"SpecialToken": {"id": "bos", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]);
            json!({"type": "TemplateProcessing", "single": single, "pair": single,
                "special_tokens": {"bos": {"id": "bos", "ids": [id], "tokens": [content]}}})
        });
        json!({"added_tokens": added, "pre_tokenizer": {"type": "Sequence", "pretokenizers": [words, bytes]},
            "post_processor": opening, "decoder": bytes})
    }
}

fn spelled(bytes: &[u8]) -> String {
    bytes.iter().copied().map(char_of).collect()
}
