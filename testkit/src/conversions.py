"""Has llama.cpp's converter make a GGUF file of each model that references.py, heads.py and encoders.py left in a folder.

Usage: conversions.py FOLDER LLAMA_CPP_SOURCE
"""

import contextlib
import json
import runpy
import sys
from pathlib import Path
from unittest import mock

folder, source = map(Path, sys.argv[1:])
sys.path[:0] = [str(source), str(source / "gguf-py")]
import conversion

# GGUF cannot hold what sets these apart.
UNCONVERTED = [
    "mistral",
    "mistral_interleaved",
    "qwen2_sliding",
    "qwen3_moe_mixed",
    "gemma3",
    "phi3",
    "gpt_oss_clamped",
    "glm_plain",
]
REFERENCES = json.loads(Path(__file__).with_name("references.json").read_text())

for path in sorted(folder.glob("*/config.json")):
    model, config = path.parent, json.loads(path.read_text())
    if model.name in UNCONVERTED:
        continue
    # These models have no tokenizer for the converter to read. For Gemma, it still counts the tokens.
    converter = conversion.get_model_class(config["architectures"][0])
    converter.set_vocab = lambda self: self._set_vocab_none()
    tokens = [""] * config.get("text_config", config)["vocab_size"]
    (model / "tokenizer.json").write_text(json.dumps({"model": {"vocab": tokens}, "added_tokens": []}))
    sys.argv = ["convert", str(model), "--outtype", "f32", "--outfile", f"{model}.gguf"]
    sys.argv += ["--no-mtp"] if model.name.startswith(("qwen3_5", "qwen3_next")) else []
    sys.argv += ["--sentence-transformers-dense-modules"] if (model / "2_Dense").exists() else []
    with contextlib.ExitStack() as patches:
        if model.name == "qwen3-reranker":
            # It would ask the tokenizer for the tokens "yes" and "no".
            tokenizer = mock.Mock(convert_tokens_to_ids={"yes": 121, "no": 110}.get)
            patches.enter_context(mock.patch("transformers.AutoTokenizer.from_pretrained", return_value=tokenizer))
        if model.name.startswith(("granite", "nemotron")):
            # The converter knows these only as their authors publish them, and not as transformers fills them in.
            published = REFERENCES[model.name]["published"]
            path.write_text(json.dumps(published))
            patches.callback(path.write_text, json.dumps(config))
            patches.enter_context(mock.patch.object(conversion.ModelBase, "load_hparams", return_value=published))
        runpy.run_path(str(source / "convert_hf_to_gguf.py"), run_name="__main__")
        if model.name == "head_qwen3_5":
            # The head in a file of its own, too.
            sys.argv = ["convert", str(model), "--outtype", "f32", "--outfile", f"{model}-alone.gguf", "--mtp"]
            with mock.patch.object(converter, "mtp_only", True):
                runpy.run_path(str(source / "convert_hf_to_gguf.py"), run_name="__main__")
