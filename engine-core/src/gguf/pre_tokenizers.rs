//! How each byte-level tokenizer cuts text into words. A GGUF file holds only a name for that.
//!
//! Where llama.cpp approximates a model's own pattern, so do these, so that a file gives the same ids here
//! and there.

use anyhow::{Context, Result};

/// The rules for one or more values of `tokenizer.ggml.pre`.
pub(super) struct PreTokenizer {
    names: &'static [&'static str],
    /// Each cuts the words of the one before it further.
    pub(super) patterns: &'static [&'static str],
    /// Whether a word that is in the vocabulary is one token, whatever the merges would make of it.
    pub(super) ignores_merges: bool,
    /// Whether a prompt starts with BOS, unless the file says otherwise.
    pub(super) adds_bos: bool,
}

impl PreTokenizer {
    pub(super) fn named(name: &str) -> Result<&'static Self> {
        PRE_TOKENIZERS.iter().find(|known| known.names.contains(&name)).with_context(|| {
            let known = PRE_TOKENIZERS.each_ref().map(|known| known.names.join(", ")).join(", ");
            format!("the pre-tokenizer `{name}` is not supported; these are: {known}")
        })
    }

    const fn new(names: &'static [&'static str], patterns: &'static [&'static str]) -> Self {
        Self { names, patterns, ignores_merges: false, adds_bos: false }
    }

    const fn ignoring_merges(self) -> Self {
        Self { ignores_merges: true, ..self }
    }

    const fn adding_bos(self) -> Self {
        Self { adds_bos: true, ..self }
    }
}

macro_rules! contraction {
    () => {
        r"(?:'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL]))"
    };
}

/// A word may bring one character before it, such as a space.
macro_rules! word {
    ($($letters:expr),+) => {
        concat!(r"[^\r\n\p{L}\p{N}]?", $($letters),+)
    };
}

/// A word that ends where a capital follows a small letter. Only ASCII's letters count as having a case.
macro_rules! cased_word {
    ($($ending:expr),*) => {
        concat!(
            word!(r"[\p{L}\p{M}&&[^a-z]]*[\p{L}\p{M}&&[^A-Z]]+" $(, $ending)*),
            "|",
            word!(r"[\p{L}\p{M}&&[^a-z]]+[\p{L}\p{M}&&[^A-Z]]*" $(, $ending)*),
        )
    };
}

/// These alternatives in turn, and then runs of whitespace.
macro_rules! pattern {
    ($($alternative:expr),+ $(,)?) => {
        concat!($($alternative, "|",)+ r"\s*[\r\n]+|\s+(?!\S)|\s+")
    };
}

const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)";
const LLAMA3: &str = pattern!(contraction!(), word!(r"\p{L}+"), r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*");
const QWEN2: &str = pattern!(contraction!(), word!(r"\p{L}+"), r"\p{N}", r" ?[^\s\p{L}\p{N}]+[\r\n]*");
const QWEN35: &str =
    pattern!(contraction!(), word!(r"[\p{L}\p{M}]+"), r"\p{N}", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*");
const SEED: &str = pattern!(contraction!(), word!(r"\p{L}+"), r"\p{N}", r" ?[^\s\p{L}\p{N}]+");
const TEKKEN: &str = pattern!(cased_word!(), r"\p{N}", r" ?[^\s\p{L}\p{N}]+[\r\n/]*");
const GPT4O: &str = pattern!(cased_word!(contraction!(), "?"), r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n/]*");
const AYA: &str =
    pattern!(word!(r"[\p{L}\p{M}]+", contraction!(), "?"), r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n/]*");
const KIMI: &str = pattern!(
    r"\p{Han}+",
    word!(r"[\p{L}&&[^\p{Han}]]+", contraction!(), "?"),
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
);
const DEEPSEEK3: &str =
    pattern!(r"[[:punct:]][A-Za-z]+", r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+", r" ?[\p{P}\p{S}]+[\r\n]*",);
const EXAONE_MOE: &str = pattern!(
    contraction!(),
    word!(r"\p{L}[\p{L}\p{M}]*(?: \p{L}[\p{L}\p{M}]*)*"),
    r"\p{N}",
    r" ?[^\s\p{L}\p{N}]+[\r\n/]?",
);
/// Runs of Chinese and Japanese characters.
const CJK: &str = r"[\x{4e00}-\x{9fa5}\x{3040}-\x{30ff}]+";
/// Three digits at a time, counted from a number's end.
const THOUSANDS: &str = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))";

static PRE_TOKENIZERS: [PreTokenizer; 17] = [
    PreTokenizer::new(
        &["llama-bpe", "llama3", "llama-v3", "falcon3", "falcon-h1", "lfm2", "midm-2.0"],
        &[LLAMA3],
    )
    .ignoring_merges()
    .adding_bos(),
    PreTokenizer::new(&["glm4", "glm5"], &[LLAMA3]).ignoring_merges(),
    PreTokenizer::new(&["dbrx", "smaug-bpe", "chatglm-bpe"], &[LLAMA3]),
    PreTokenizer::new(&["minicpm5"], &[r"\p{N}{1,3}", LLAMA3]).ignoring_merges(),
    PreTokenizer::new(
        &["qwen2", "deepseek-r1-qwen", "hunyuan", "solar-open", "grok-2", "stablelm2", "megrez", "kormo"],
        &[QWEN2],
    ),
    PreTokenizer::new(&["bailingmoe", "bailingmoe2", "llada-moe"], &[QWEN2]),
    PreTokenizer::new(&["laguna"], &[r"\n+", QWEN2]),
    PreTokenizer::new(&["qwen35"], &[QWEN35]),
    PreTokenizer::new(&["seed-coder"], &[SEED]),
    PreTokenizer::new(&["tekken", "pixtral"], &[TEKKEN]).ignoring_merges().adding_bos(),
    PreTokenizer::new(&["gpt-4o", "llama4", "minimax-m2", "kanana2"], &[GPT4O]),
    PreTokenizer::new(&["tiny_aya", "cohere2moe"], &[THOUSANDS, AYA]),
    PreTokenizer::new(&["kimi-k2"], &[KIMI]),
    PreTokenizer::new(
        &["deepseek-v3", "hunyuan-dense", "hy_v4", "joyai-llm"],
        &[r"\p{N}{1,3}", CJK, DEEPSEEK3],
    ),
    PreTokenizer::new(&["exaone-moe"], &[EXAONE_MOE]),
    PreTokenizer::new(
        &["smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b", "mellum2"],
        &[r"\p{N}", GPT2],
    ),
    PreTokenizer::new(
        &["gpt-2", "phi-2", "mpt", "olmo", "exaone4", "gigachat", "mellum", "granite-docling", "modern-bert"],
        &[GPT2],
    ),
];
