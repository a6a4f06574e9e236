//! Against llama.cpp's own programs, which are beside `LLAMA_SERVER`.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;

use roundhouse_engine::{Engine, Options, gguf_files};
use roundhouse_testkit::gguf_file::{GgufFile, byte_tokens};
use roundhouse_testkit::reference::{self, differences};
use serde_json::json;

use crate::families::{exact, scores};
use crate::{Tiny, assert_fails};

/// Mixed scripts, code and whitespace, between bars.
const PIECES: &str = "Hello| world| the| The|THE| quick|camelCase|HTTPServer|'|'s|'T|'re|'LL| don't|I'M|.|,|!?|...|—|“|1|23|4567|\
    890123| 3.14|٣٤|Ⅷ|²| |  |   |        |                                   |\t|\t\t|\n|\n\n|\n\n\n|\r\n| \n|\u{a0}|\u{3000}|\
    \u{2028}|\u{b}|\u{85}|\u{200b}|\u{1c}| café|e\u{301}|Ünï|ÉCOLE|ǅ|straße|ſ| привет|МИР| Ελλάδα|日本語|の|中文，|한국어| مرحبا|שלום| नमस्ते|ไทย|\
    😀|👨‍👩‍👧|🇩🇪|▁|fn main() {|}|);| => |::|//|/*|</div>|<b>|x_1|__init__|0xFF|a/b/c|https://a.b/c?d=1|#|====|$|\\|\"|`|@";

/// One name for each set of rules, but for `tiny_aya`, whose digits llama.cpp cuts unlike the model, and those
/// that the packaged llama.cpp is too old to have.
const PRE_TOKENIZERS: &str = "llama-bpe dbrx qwen2 bailingmoe qwen35 seed-coder tekken gpt-4o \
    kimi-k2 deepseek-v3 exaone-moe smollm gpt-2";

fn variable(name: &str) -> PathBuf {
    std::env::var_os(name).unwrap_or_else(|| panic!("{name} is not set")).into()
}

fn llama(program: &str, arguments: &[&dyn AsRef<OsStr>]) -> String {
    let output =
        Command::new(variable("LLAMA_SERVER").with_file_name(program)).args(arguments).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn random_text(rng: &mut fastrand::Rng, pieces: &[&str], count: usize) -> String {
    (0..count).map(|_| pieces[rng.usize(..pieces.len())]).collect()
}

/// Returns where the ids first differ, in words.
fn first_difference(file: &Path, count: usize) -> Option<String> {
    let ours: tokenizers::Tokenizer = gguf_files(file).unwrap()["tokenizer.json"].parse().unwrap();
    let control = ours
        .get_added_tokens_decoder()
        .into_iter()
        .filter(|(_, token)| token.special)
        .max_by_key(|(id, _)| *id);
    let pieces =
        Vec::from_iter(PIECES.split('|').chain(control.iter().map(|(_, token)| token.content.as_str())));
    let mut text = random_text(&mut fastrand::Rng::with_seed(1), &pieces, count) + ".";
    if ["tekken", "gpt-4o"].iter().any(|pre| file.ends_with(pre)) {
        // Older releases of llama.cpp cut these at combining marks, which the models' own tokenizers do not.
        text.retain(|c| !"\u{301}\u{947}\u{94d}".contains(c));
    }
    let saved = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&saved, &text).unwrap();
    let said = llama(
        "llama-tokenize",
        &[&"-m", &file, &"-f", &saved.path(), &"--ids", &"--no-escape", &"--log-disable"],
    );
    let theirs: Vec<u32> = serde_json::from_str(&said).unwrap();
    let got = ours.encode(text, true).unwrap().get_ids().to_vec();
    let at = (0..got.len().max(theirs.len())).find(|at| got.get(*at) != theirs.get(*at))?;
    let around = |ids: &[u32]| {
        Vec::from_iter(ids.iter().skip(at.saturating_sub(3)).take(9).flat_map(|id| ours.id_to_token(*id)))
    };
    Some(format!(
        "{}: token {at} is in {:?}, and llama.cpp's in {:?}",
        file.display(),
        around(&got),
        around(&theirs)
    ))
}

/// A vocabulary whose tokens are all runs of up to three letters that occur in the pieces, so that each cut between words shows.
fn vocabulary(pre: Option<&str>) -> GgufFile {
    let (mut file, mut rng) = (GgufFile::of(&Tiny::new()), fastrand::Rng::with_seed(2));
    let (text, bytes) = (random_text(&mut rng, &Vec::from_iter(PIECES.split('|')), 8000), byte_tokens());
    let (mut tokens, letters): (Vec<_>, Vec<_>) = match pre {
        Some(_) => (bytes.clone(), text.bytes().map(|byte| bytes[usize::from(byte)].clone()).collect()),
        None => (
            (0..=255).map(|byte| format!("<0x{byte:02X}>")).collect(),
            text.replace(' ', "▁").chars().map(String::from).collect(),
        ),
    };
    // SentencePiece spells some characters as bytes.
    let is_known = |letters: &&[String]| {
        pre.is_some() || letters.iter().all(|letter| ("!".."😀").contains(&letter.as_str()))
    };
    let (mut seen, mut merges) = (std::collections::HashSet::<_>::from_iter(tokens.clone()), Vec::new());
    for run in (1..=3).flat_map(|len| letters.windows(len)).filter(is_known) {
        if seen.insert(run.concat()) {
            tokens.push(run.concat());
            merges.push(format!("{} {}", run[..run.len() - 1].concat(), run[run.len() - 1]));
        }
    }
    rng.shuffle(&mut merges);
    let count = tokens.len();
    let kinds = [vec![if pre.is_some() { 1 } else { 6 }; 256], vec![1; count - 256], vec![4, 3, 3]].concat();
    tokens.extend(["</div>", "<s>", "</s>"].map(str::to_owned));
    let keys = json!({"model": pre.map_or("llama", |_| "gpt2"), "pre": pre, "token_type": kinds, "merges": pre.map(|_| merges),
        "scores": Vec::from_iter(tokens.iter().map(|_| -rng.f32())), "tokens": tokens, "bos_token_id": count + 1,
        "eos_token_id": count + 2});
    for (key, value) in keys.as_object().unwrap() {
        file.keys[format!("tokenizer.ggml.{key}")] = value.clone();
    }
    file
}

#[test]
#[ignore = "needs LLAMA_SERVER and SMOL_GGUF"]
fn the_real_llama_cpp_gives_the_same_ids_with_each_kind_of_tokenizer() {
    let folder = tempfile::tempdir().unwrap();
    let mut files = vec![variable("SMOL_GGUF")];
    for pre in PRE_TOKENIZERS.split(' ') {
        files.push(vocabulary(Some(pre)).write(&folder.path().join(pre)));
    }
    let mut pieces = vocabulary(None);
    for prefix in [true, false] {
        pieces.keys["tokenizer.ggml.add_space_prefix"] = prefix.into();
        files.push(pieces.write(&folder.path().join(format!("sentencepiece-{prefix}"))));
    }
    assert_eq!(Vec::from_iter(files.iter().filter_map(|file| first_difference(file, 4000))), [""; 0]);
}

#[test]
#[ignore = "needs LLAMA_SERVER, and LLAMA_VOCABULARIES: the folder `models` of llama.cpp's source"]
fn published_vocabularies_give_the_same_ids_as_in_llama_cpp() {
    let files = published_vocabularies(&[]);
    assert_eq!(Vec::from_iter(files.iter().filter_map(|file| first_difference(file, 30_000))), [""; 0]);
}

fn published_vocabularies(more: &[&str]) -> Vec<PathBuf> {
    let names = "llama-bpe llama-spm qwen2 qwen35 gemma-4 command-r mpt gpt-2 starcoder refact";
    names
        .split(' ')
        .chain(more.iter().copied())
        .map(|name| variable("LLAMA_VOCABULARIES").join(format!("ggml-vocab-{name}.gguf")))
        .collect()
}

/// Beside each vocabulary are some texts, and the ids that the model's own tokenizer gave them.
#[test]
#[ignore = "needs LLAMA_VOCABULARIES: the folder `models` of llama.cpp's source"]
fn published_vocabularies_give_the_ids_that_are_published_with_them() {
    // After a marker, Phi-3 drops any whitespace and llama.cpp only ASCII's, so they differ on random texts.
    for file in published_vocabularies(&["phi-3"]) {
        let tokenizer: tokenizers::Tokenizer = gguf_files(&file).unwrap()["tokenizer.json"].parse().unwrap();
        let [texts, answers] = ["gguf.inp", "gguf.out"]
            .map(|extension| std::fs::read_to_string(file.with_extension(extension)).unwrap());
        assert!(answers.lines().count() > 20);
        for (text, answer) in texts.split("\n__ggml_vocab_test__\n").zip(answers.lines()) {
            let expected = Vec::from_iter(answer.split_whitespace().map(|id| id.parse::<u32>().unwrap()));
            assert_eq!(
                tokenizer.encode(text, false).unwrap().get_ids(),
                expected,
                "{text:?} in {}",
                file.display()
            );
        }
    }
}

/// Each type is compared with the floats that llama.cpp widens it to.
#[tokio::test]
#[ignore = "needs LLAMA_SERVER"]
async fn what_the_real_llama_cpp_quantises_and_splits_is_read_as_it_reads_it() {
    let mut model = reference::model("llama3");
    (model.config["hidden_size"], model.config["intermediate_size"]) = (json!(256), json!(256));
    for (name, (shape, values)) in &mut model.tensors {
        shape.iter_mut().filter(|size| [64, 96].contains(*size)).for_each(|size| *size = 256);
        *values = reference::weights(name, shape);
    }
    let folder = tempfile::tempdir().unwrap();
    let [plain, rounded, widened, stem] =
        ["plain", "rounded", "widened", "split"].map(|name| folder.path().join(name));
    GgufFile::of(&model).write(&plain);
    let of = async |path: &Path| {
        scores(&Engine::load(path, Options { isa: None, ..exact() }).unwrap(), None).await
    };
    for kind in
        "F16 BF16 Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K_S Q4_K_S Q5_K_S Q6_K IQ4_NL IQ4_XS Q4_K_M".split(' ')
    {
        let pure = if kind == "Q4_K_M" { "--allow-requantize" } else { "--pure" };
        llama("llama-quantize", &[&pure, &plain, &rounded, &kind, &"1"]);
        llama("llama-quantize", &[&"--allow-requantize", &"--pure", &rounded, &widened, &"F32", &"1"]);
        let [median, _] = differences(&of(&rounded).await, &of(&widened).await);
        assert!(median < 0.06, "{kind} is off by {median}");
    }
    llama("llama-gguf-split", &[&"--split-max-tensors", &"8", &rounded, &stem]);
    assert_eq!(of(&folder.path().join("split-00002-of-00003.gguf")).await, of(&rounded).await);
    for kind in ["TQ2_0", "IQ3_S"] {
        llama("llama-quantize", &[&"--pure", &plain, &rounded, &kind, &"1"]);
        assert_fails(Engine::load(&rounded, exact()), &format!("the type {kind} is not supported"));
    }
}
