//! A GGUF file's tokenizer, template and defaults, as the files that transformers would have saved.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;
use serde_json::{Value, json};

use super::{Header, Part};

/// Gemma 3 has 6,415. The tokenizer takes quadratic time to load them.
const MAX_ADDED_TOKENS: usize = 1 << 15;
const MAX_TOKEN_BYTES: usize = 4096;
const MAX_MERGE_BYTES: usize = 64 << 20;

/// Values of `tokenizer.ggml.token_type`.
const UNKNOWN: u8 = 2;
const CONTROL: u8 = 3;
const USER_DEFINED: u8 = 4;
const UNUSED: u8 = 5;

/// A file names one end token where a model may have several, so the others are known by their spelling.
const ENDS: [&str; 10] = [
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|endoftext|>",
    "<|end|>",
    "<end_of_turn>",
    "<eos>",
    "<｜end▁of▁sentence｜>",
    "</s>",
];

/// How a byte-level tokenizer cuts text into words.
struct PreTokenizer {
    /// Values of `tokenizer.ggml.pre`.
    names: &'static [&'static str],
    patterns: &'static [&'static str],
    /// A word that is in the vocabulary is one token, whatever the merges would make of it; and a
    /// prompt starts with BOS unless the file says otherwise.
    like_llama3: bool,
}

const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)";
static PRE_TOKENIZERS: [PreTokenizer; 5] = [
    PreTokenizer {
        names: &["llama-bpe", "llama3", "llama-v3"],
        patterns: &[
            r"'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
        ],
        like_llama3: true,
    },
    PreTokenizer {
        names: &["qwen2", "deepseek-r1-qwen"],
        patterns: &[
            r"'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
        ],
        like_llama3: false,
    },
    // Mistral's own pattern knows the case of every letter. llama.cpp's, and so this, only that of ASCII.
    PreTokenizer {
        names: &["tekken", "pixtral"],
        patterns: &[concat!(
            r"[^\r\n\p{L}\p{N}]?[\p{L}\p{M}&&[^a-z]]*[\p{L}\p{M}&&[^A-Z]]+|",
            r"[^\r\n\p{L}\p{N}]?[\p{L}\p{M}&&[^a-z]]+[\p{L}\p{M}&&[^A-Z]]*|",
            r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
        )],
        like_llama3: true,
    },
    PreTokenizer {
        names: &["smollm", "starcoder", "refact"],
        patterns: &[r"\p{N}", GPT2],
        like_llama3: false,
    },
    PreTokenizer { names: &["gpt-2"], patterns: &[GPT2], like_llama3: false },
];

/// The text of each file, by its name. It reads no tensor, so the model may be of any architecture and type.
pub fn gguf_files(path: &Path) -> Result<BTreeMap<&'static str, String>> {
    files(&Part::first(path)?.header)
        .with_context(|| format!("cannot load the tokenizer of {}", path.display()))
}

fn files(header: &Header) -> Result<BTreeMap<&'static str, String>> {
    let vocabulary = Vocabulary::read(header)?;
    let spelled = |role| vocabulary.special(role).map(|(_, token)| token);
    let settings = json!({"chat_template": vocabulary.template(), "bos_token": spelled("bos"),
        "eos_token": spelled("eos"), "unk_token": spelled("unknown"), "pad_token": spelled("padding")});

    let named = ["eos", "eot", "eom"].into_iter().filter_map(|role| Some(vocabulary.special(role)?.0));
    let known = ENDS.iter().filter_map(|token| vocabulary.ids.get(token).copied());
    let ends = Vec::from_iter(named.chain(known.filter(|id| vocabulary.kinds[*id] == CONTROL)));
    let architecture = header.get("general.architecture").as_str().unwrap_or_default();
    let window = header.get(&format!("{architecture}.context_length"));

    let mut files = BTreeMap::from([
        ("tokenizer.json", vocabulary.tokenizer()?),
        ("tokenizer_config.json", settings.to_string()),
        ("config.json", json!({"eos_token_id": ends, "max_position_embeddings": window}).to_string()),
    ]);
    let sampling = [
        ("temperature", "temp"),
        ("top_k", "top_k"),
        ("top_p", "top_p"),
        ("min_p", "min_p"),
        ("repetition_penalty", "penalty_repeat"),
    ];
    // Printed as the float32 that it is, 0.6 is not 0.60000002.
    let defaults = BTreeMap::from_iter(sampling.into_iter().filter_map(|(name, key)| {
        let number = header.get(&format!("general.sampling.{key}")).as_f64()? as f32;
        Some((name, number.to_string().parse::<Value>().ok()?))
    }));
    if !defaults.is_empty() {
        files.insert("generation_config.json", json!(defaults).to_string());
    }
    Ok(files)
}

/// The tokens of a GGUF file, with their types and ids.
struct Vocabulary<'a> {
    header: &'a Header,
    tokens: Vec<&'a str>,
    kinds: Vec<u8>,
    ids: HashMap<&'a str, usize>,
}

/// The large parts of `tokenizer.json`, which are written without a copy.
#[derive(Serialize)]
struct Bpe<'a, M> {
    #[serde(flatten)]
    settings: Value,
    vocab: &'a HashMap<&'a str, usize>,
    merges: Vec<M>,
}

impl<'a> Vocabulary<'a> {
    fn read(header: &'a Header) -> Result<Self> {
        let mut tokens = header.texts("tokenizer.ggml.tokens")?;
        let mut kinds =
            Vec::from_iter(header.numbers("tokenizer.ggml.token_type")?.iter().map(|kind| *kind as u8));
        ensure!(kinds.len() == tokens.len(), "it has {} tokens and {} types", tokens.len(), kinds.len());
        // The rows that pad a vocabulary spell nothing.
        tokens.truncate(kinds.iter().rposition(|kind| *kind != UNUSED).map_or(0, |last| last + 1));
        let mut ids = HashMap::with_capacity(tokens.len());
        for (id, token) in tokens.iter().enumerate() {
            ensure!(token.len() <= MAX_TOKEN_BYTES, "token {id} has over {MAX_TOKEN_BYTES} bytes");
            ensure!(ids.insert(*token, id).is_none(), "the token {token:?} is there twice");
        }
        for (token, id) in ENDS.iter().filter_map(|token| Some((*token, *ids.get(token)?))) {
            // Qwen and Gemma have `</s>` as a piece of HTML, which must not end a reply.
            kinds[id] = if token == "</s>" && kinds[id] != CONTROL { USER_DEFINED } else { CONTROL };
        }
        Ok(Self { header, tokens, kinds, ids })
    }

    fn special(&self, role: &str) -> Option<(usize, &'a str)> {
        let id = self.header.get(&format!("tokenizer.ggml.{role}_token_id")).as_u64()? as usize;
        Some((id, self.tokens.get(id)?))
    }

    fn switch(&self, name: &str, default: bool) -> bool {
        self.header.get(&format!("tokenizer.ggml.{name}")).as_bool().unwrap_or(default)
    }

    fn pre_tokenizer(&self) -> Option<&'static PreTokenizer> {
        let name = self.header.get("tokenizer.ggml.pre").as_str()?;
        PRE_TOKENIZERS.iter().find(|known| known.names.contains(&name))
    }

    /// The token in that role, if every prompt gets it.
    fn added(&self, role: &str) -> Option<(usize, &'a str)> {
        let usually_bos = self.header.get("tokenizer.ggml.model") == "llama"
            || self.pre_tokenizer().is_some_and(|pre_tokenizer| pre_tokenizer.like_llama3);
        let is_added = self.switch(&format!("add_{role}_token"), role == "bos" && usually_bos);
        if is_added { self.special(role) } else { None }
    }

    /// llama.cpp adds the BOS to a conversation itself, so some exporters take it out of the template.
    fn template(&self) -> Option<String> {
        let source = self.header.get("tokenizer.chat_template").as_str()?;
        let lacks =
            self.added("bos").is_some_and(|(_, bos)| !source.contains(bos) && !source.contains("bos_token"));
        Some(format!("{}{source}", if lacks { "{{ bos_token }}" } else { "" }))
    }

    fn tokenizer(&self) -> Result<String> {
        match self.header.get("tokenizer.ggml.model").as_str() {
            Some("gpt2") => self.byte_level(),
            Some("llama") => self.sentencepiece(),
            other => bail!(
                "the tokenizer `{}` is not supported; `gpt2` (byte-level BPE) and `llama` (SentencePiece) are",
                other.unwrap_or("none")
            ),
        }
    }

    fn byte_level(&self) -> Result<String> {
        let name = self.header.get("tokenizer.ggml.pre").as_str();
        let name =
            name.context("it names no pre-tokenizer (`tokenizer.ggml.pre`); convert the model again")?;
        let pre_tokenizer = self.pre_tokenizer().with_context(|| {
            let known = PRE_TOKENIZERS.each_ref().map(|known| known.names.join(", ")).join(", ");
            format!("the pre-tokenizer `{name}` is not supported; these are: {known}")
        })?;
        let split = |pattern| json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
        let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
        let steps = Vec::from_iter(pre_tokenizer.patterns.iter().map(split).chain([bytes.clone()]));
        let stages = json!({"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}, "decoder": bytes,
            "normalizer": self.switch("normalizer.nfc", false).then(|| json!({"type": "NFC"}))});
        let settings = json!({"type": "BPE", "ignore_merges": pre_tokenizer.like_llama3});
        let merges = self.header.texts("tokenizer.ggml.merges")?;
        self.write(stages, Bpe { settings, vocab: &self.ids, merges })
    }

    /// SentencePiece joins the two neighbours that make the token with the best score, the leftmost
    /// first. So each way to cut a token in two is a merge, ranked by that score.
    fn sentencepiece(&self) -> Result<String> {
        let scores = self.header.numbers("tokenizer.ggml.scores")?;
        ensure!(scores.len() >= self.tokens.len(), "it has fewer scores than tokens");
        let mut cuts = Vec::new();
        let mut bytes = 0;
        // Text that spells a control token must not be merged into it.
        let tokens = self.tokens.iter().zip(&self.kinds).zip(scores);
        for ((token, _), score) in
            tokens.filter(|((token, kind), _)| **kind != CONTROL && !token.contains(' '))
        {
            for (left, right) in token.char_indices().skip(1).map(|(at, _)| token.split_at(at)) {
                if self.ids.contains_key(left) && self.ids.contains_key(right) {
                    cuts.push((score, left, right));
                    bytes += size_of::<String>() + token.len();
                }
            }
            ensure!(bytes <= MAX_MERGE_BYTES, "its merges take over {} MiB", MAX_MERGE_BYTES >> 20);
        }
        // Runs of spaces share one score. With the longer left side first, a run grows from its left.
        cuts.sort_by(|a, b| b.0.total_cmp(&a.0).then(b.1.len().cmp(&a.1.len())));
        let merges = Vec::from_iter(cuts.into_iter().map(|(_, left, right)| format!("{left} {right}")));

        let replace = |from, to| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
        let prefix =
            self.switch("add_space_prefix", true).then(|| json!({"type": "Prepend", "prepend": "▁"}));
        let steps = Vec::from_iter(prefix.into_iter().chain([replace(" ", "▁")]));
        let stages = json!({"normalizer": {"type": "Sequence", "normalizers": steps}, "decoder":
            {"type": "Sequence", "decoders": [replace("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"}]}});
        let unknown = self.special("unknown").map(|(_, token)| token);
        let settings = json!({"type": "BPE", "byte_fallback": true, "unk_token": unknown});
        self.write(stages, Bpe { settings, vocab: &self.ids, merges })
    }

    fn write(&self, mut stages: Value, model: Bpe<impl Serialize>) -> Result<String> {
        #[derive(Serialize)]
        struct File<M> {
            #[serde(flatten)]
            stages: Value,
            model: M,
        }

        let is_added = |id: &usize| [UNKNOWN, CONTROL, USER_DEFINED].contains(&self.kinds[*id]);
        let added = Vec::from_iter((0..self.tokens.len()).filter(is_added));
        ensure!(added.len() <= MAX_ADDED_TOKENS, "it has over {MAX_ADDED_TOKENS} special tokens");
        stages["added_tokens"] = Value::from_iter(added.into_iter().map(|id| {
            json!({"id": id, "content": self.tokens[id], "special": self.kinds[id] != USER_DEFINED,
                "normalized": false, "single_word": false, "lstrip": false, "rstrip": false})
        }));

        let mut single = vec![json!({"Sequence": {"id": "A", "type_id": 0}})];
        let mut special = json!({});
        for role in ["bos", "eos"] {
            if let Some((id, token)) = self.added(role) {
                let place = if role == "bos" { 0 } else { single.len() };
                single.insert(place, json!({"SpecialToken": {"id": role, "type_id": 0}}));
                special[role] = json!({"id": role, "ids": [id], "tokens": [token]});
            }
        }
        stages["post_processor"] = json!({"type": "TemplateProcessing", "single": single, "pair": single, "special_tokens": special});
        Ok(serde_json::to_string(&File { stages, model })?)
    }
}
