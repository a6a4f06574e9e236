"""Writes a tokenizer into a folder, and prints random texts with the ids that its makers' library gives them.

Usage: ranked_tokenizers.py tekken|kimi|tiktoken FOLDER

The vocabulary is always Mistral's, which comes with mistral-common. For the other two kinds it is written as a
tiktoken.model, and tiktoken reads it with the pattern that the model's own code has.
"""

import base64
import json
import random
import shutil
import sys
from pathlib import Path

import mistral_common
import tiktoken
from mistral_common.tokens.tokenizers.tekken import Tekkenizer

TEKKEN = Path(mistral_common.__file__).parent / "data/tekken_240911.json"
PIECES = (
    "Hello| world|THE|camelCase|HTTPServer|'s|'LL| don't|.|!?|...|—|1|23|4567|٣٤| |  |        |\t|\n|\n\n|\r\n|\u00a0"
    "| café|e\u0301|ÉCOLE|ǅ| привет|МИР|日本語|の|中文，|한국어| مرحبا| नमस्ते|ไทย|😀|fn main() {|);|//|a/b|====|aaaa|00"
).split("|")
CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LEAD = r"[^\r\n\p{L}\p{N}]?"
UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
REST = r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
PATTERNS = {
    "kimi": rf"\p{{Han}}+|{LEAD}{UPPER}*{LOWER}+{CONTRACTION}?|{LEAD}{UPPER}+{LOWER}*{CONTRACTION}?|{REST}",
    "tiktoken": rf"{CONTRACTION}|{LEAD}\p{{L}}+|{REST}",
}

kind, folder = sys.argv[1], Path(sys.argv[2])
rng = random.Random(1)
texts = ["".join(rng.choices(PIECES, k=2000)) for _ in range(20)]
if kind == "tekken":
    shutil.copy(TEKKEN, folder / "tekken.json")
    tekken = Tekkenizer.from_file(TEKKEN)
    answers = [tekken.encode(text, bos=True, eos=False) for text in texts]
else:
    vocab = json.loads(TEKKEN.read_text())["vocab"]
    (folder / "tiktoken.model").write_text("".join(f"{token['token_bytes']} {token['rank']}\n" for token in vocab))
    settings = {"tokenizer_class": "TikTokenTokenizer"} if kind == "kimi" else {}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    ranks = {base64.b64decode(token["token_bytes"]): token["rank"] for token in vocab}
    encoding = tiktoken.Encoding(kind, pat_str=PATTERNS[kind], mergeable_ranks=ranks, special_tokens={})
    answers = [encoding.encode(text) for text in texts]
print(json.dumps(list(zip(texts, answers, strict=True))))
