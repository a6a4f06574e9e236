"""Writes what the real engines load in tests, into the folder that is given. It needs ../shared/bench on the path.

smol-bf16.gguf    SmolLM2
tiny/, tiny.gguf  Random weights that say whole words, with the start of SmolLM2's vocabulary. A prebuilt
                  llama.cpp takes minutes for what this answers in a second.
"""

import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download
from make_models import SMOL, to_gguf
from ml_dtypes import bfloat16
from safetensors.numpy import save_file

VOCABULARY, HIDDEN, FFN, LAYERS = 2048, 64, 128, 2


def write_tiny(smol, out):
    shutil.copytree(smol, out, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
    config, tokenizer = (json.loads((smol / name).read_text()) for name in ["config.json", "tokenizer.json"])
    config.update(vocab_size=VOCABULARY, hidden_size=HIDDEN, intermediate_size=FFN, num_hidden_layers=LAYERS)
    config.update(num_attention_heads=2, num_key_value_heads=2, max_position_embeddings=2048, tie_word_embeddings=False)
    bpe = tokenizer["model"]
    bpe["vocab"] = {token: number for token, number in bpe["vocab"].items() if number < VOCABULARY}
    bpe["merges"] = [merge for merge in bpe["merges"] if "".join(merge).replace(" ", "") in bpe["vocab"]]
    (out / "config.json").write_text(json.dumps(config))
    (out / "tokenizer.json").write_text(json.dumps(tokenizer))

    rng = np.random.default_rng(0)
    shapes = {f"self_attn.{part}_proj": (HIDDEN, HIDDEN) for part in "qkvo"}
    shapes |= {"mlp.gate_proj": (FFN, HIDDEN), "mlp.up_proj": (FFN, HIDDEN), "mlp.down_proj": (HIDDEN, FFN)}
    shapes = {f"model.layers.{layer}.{name}": shape for layer in range(LAYERS) for name, shape in shapes.items()}
    shapes |= {name: (VOCABULARY, HIDDEN) for name in ["model.embed_tokens", "lm_head"]}
    tensors = {name: rng.normal(0, 0.15, shape) for name, shape in shapes.items()}
    # One dimension stays at 1 through the layers, and takes the other tokens out.
    tensors["model.embed_tokens"][:, 0] = 1
    for name, tensor in tensors.items():
        if name.endswith(("o_proj", "down_proj")):
            tensor[0] = 0
    for token, number in bpe["vocab"].items():
        tensors["lm_head"][number, 0] = 0 if re.fullmatch("Ġ[a-z]{2,}", token) else -20
    tensors["model.norm"] = np.full(HIDDEN, 4)
    for layer in range(LAYERS):
        for norm in ["input_layernorm", "post_attention_layernorm"]:
            tensors[f"model.layers.{layer}.{norm}"] = np.ones(HIDDEN)
    tensors = {f"{name}.weight": tensor.astype(bfloat16) for name, tensor in tensors.items()}
    save_file(tensors, out / "model.safetensors", {"format": "pt"})


out = Path(sys.argv[1])
smol = Path(snapshot_download(SMOL, allow_patterns=["*config.json", "tokenizer.json", "model.safetensors"]))
write_tiny(smol, out / "tiny")
to_gguf(out / "tiny", out / "tiny.gguf")
to_gguf(smol, out / "smol-bf16.gguf")
