"""Writes references.json: what transformers and PEFT compute for a small model of each family.

Usage: references.py FOLDER [LLAMA_CPP_SOURCE]
Needs torch, transformers and peft. The models and adapters are left in FOLDER as those libraries save them,
and with llama.cpp's source also as its converter makes them into GGUF files.

Each config has the fields of the published model that its comment names, at smaller sizes. The weights come
from a formula that reference.rs has too, so that only their names and shapes need keeping.
"""

# ruff: noqa: C408 (the configs are shorter as keywords)

import json
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import peft
import torch
import transformers
from safetensors.torch import load_file, save_file

PROMPT = [(i * i * 7 + i * 31 + 5) % 256 for i in range(120)]
SMALL = dict(vocab_size=270, hidden_size=64, intermediate_size=96, num_hidden_layers=2, num_attention_heads=4)
SMALL |= dict(num_key_value_heads=2, attention_dropout=0.0, bos_token_id=259, eos_token_id=261, torch_dtype="bfloat16")


def config(kind, name, *bases, **fields):
    merged = {key: value for base in (SMALL, *bases, fields) for key, value in base.items()}
    return {**merged, "architectures": [f"{name}ForCausalLM"], "model_type": kind}


LLAMA3_ROPE = dict(rope_type="llama3", factor=32.0, low_freq_factor=1.0, high_freq_factor=4.0)
LLAMA3_ROPE |= dict(original_max_position_embeddings=8192)
LLAMA = dict(hidden_act="silu", rms_norm_eps=1e-5, tie_word_embeddings=False)
QWEN = dict(hidden_act="silu", rms_norm_eps=1e-6, rope_theta=1e6, use_sliding_window=False, tie_word_embeddings=True)
QWEN2 = dict(QWEN, hidden_size=128, num_attention_heads=2, num_key_value_heads=1, max_position_embeddings=32768)
QWEN2 |= dict(sliding_window=24, max_window_layers=1)
QWEN3 = dict(QWEN, attention_bias=False, head_dim=64, max_position_embeddings=40960, max_window_layers=2)
QWEN3 |= dict(rope_scaling=None, sliding_window=None)
MOE = dict(QWEN3, decoder_sparse_step=1, mlp_only_layers=[], moe_intermediate_size=32, norm_topk_prob=True)
MOE |= dict(num_experts=6, num_experts_per_tok=2, output_router_logits=False, tie_word_embeddings=False)
GEMMA = dict(attention_bias=False, attn_logit_softcapping=None, final_logit_softcapping=None, head_dim=64)
GEMMA |= dict(cache_implementation="hybrid", hidden_activation="gelu_pytorch_tanh", max_position_embeddings=32768)
GEMMA |= dict(query_pre_attn_scalar=64, rms_norm_eps=1e-6, rope_local_base_freq=10000, rope_scaling=None)
GEMMA |= dict(rope_theta=1000000, sliding_window=24, sliding_window_pattern=6, num_hidden_layers=6)
GEMMA_TEXT = dict(SMALL, model_type="gemma3_text", head_dim=64, query_pre_attn_scalar=168, sliding_window=24)
GEMMA_TEXT |= dict(rope_scaling=dict(factor=8.0, rope_type="linear"), sliding_window_pattern=2)
VISION = dict(model_type="siglip_vision_model", hidden_size=8, intermediate_size=8, num_hidden_layers=1)
VISION |= dict(num_attention_heads=1, image_size=28, patch_size=14, vision_use_head=False)
LLAMA3 = dict(LLAMA, attention_bias=False, head_dim=64, max_position_embeddings=131072, mlp_bias=False)
LLAMA3 |= dict(pretraining_tp=1, rope_scaling=LLAMA3_ROPE, rope_theta=500000.0, tie_word_embeddings=True)
MINISTRAL = dict(LLAMA, head_dim=16, max_position_embeddings=32768, rope_theta=1e8, sliding_window=24)
MINISTRAL |= dict(layer_types=["full_attention", "sliding_attention"])

MODELS = {
    # Llama-3.2-1B
    "llama3": config("llama", "Llama", LLAMA3),
    "llama_biased": config("llama", "Llama", LLAMA, attention_bias=True, mlp_bias=True, max_position_embeddings=2048),
    # Mistral-7B-v0.1
    "mistral": config("mistral", "Mistral", LLAMA, max_position_embeddings=32768, rope_theta=1e4, sliding_window=24),
    # Ministral-8B
    "mistral_interleaved": config("mistral", "Mistral", MINISTRAL),
    # Qwen2.5-0.5B
    "qwen2": config("qwen2", "Qwen2", QWEN2),
    "qwen2_sliding": config("qwen2", "Qwen2", QWEN2, use_sliding_window=True),
    # Qwen3-0.6B
    "qwen3": config("qwen3", "Qwen3", QWEN3),
    # Qwen3-30B-A3B
    "qwen3_moe": config("qwen3_moe", "Qwen3Moe", MOE),
    "qwen3_moe_mixed": config("qwen3_moe", "Qwen3Moe", MOE, mlp_only_layers=[0], norm_topk_prob=False),
    # gemma-3-1b
    "gemma3_text": config("gemma3_text", "Gemma3", GEMMA),
    # gemma-3-27b, which also sees
    "gemma3": dict(
        architectures=["Gemma3ForConditionalGeneration"],
        model_type="gemma3",
        mm_tokens_per_image=4,
        text_config=GEMMA_TEXT,
        vision_config=VISION,
    ),
}
CONVERTED = ["llama3", "llama_biased", "qwen2", "qwen3", "qwen3_moe", "gemma3_text"]
PATTERNS = dict(rank_pattern={"layers.1.self_attn.v_proj": 3}, alpha_pattern={"q_proj": 2})
ADAPTERS = {
    "every_matrix": ("qwen2", dict(r=8, lora_alpha=8, target_modules="all-linear")),
    "patterned": ("qwen2", dict(r=4, lora_alpha=3, target_modules=["q_proj", "v_proj"], use_rslora=True, **PATTERNS)),
    "over_gemma3": ("gemma3", dict(r=4, lora_alpha=4, target_modules=["k_proj", "down_proj"])),
}
# These models have no tokenizer for the converter to read.
CONVERT = """
import runpy, sys
sys.path[:0] = [sys.argv[1], sys.argv[1] + "/gguf-py"]
import conversion
for name in ["Llama", "Qwen2", "Qwen3", "Qwen3Moe", "Gemma3"]:
    conversion.get_model_class(name + "ForCausalLM").set_vocab = lambda self: self._set_vocab_none()
source, *folders = sys.argv[1:]
for folder in folders:
    sys.argv = ["convert", folder, "--outtype", "f32", "--outfile", folder + ".gguf"]
    runpy.run_path(source + "/convert_hf_to_gguf.py", run_name="__main__")
"""


def weights(name, shape):
    """Multiples of 1/256, which bfloat16 holds exactly."""
    x = np.arange(np.prod(shape), dtype=np.uint32) * np.uint32(0x9E3779B9) + np.uint32(zlib.adler32(name.encode()))
    for shift, factor in [(16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)]:
        x = (x ^ (x >> shift)) * np.uint32(factor)
    values = ((x % 81).astype(np.float32) - 40) / (256 if len(shape) > 1 and shape[-1] > 64 else 128)
    return torch.from_numpy(values + np.float32(name.endswith("norm.weight"))).reshape(shape)


def refill(file):
    """Replaces a file's tensors by the formula's, and returns their shapes."""
    shapes = {name: list(tensor.shape) for name, tensor in sorted(load_file(file).items())}
    save_file({name: weights(name, shape) for name, shape in shapes.items()}, file, {"format": "pt"})
    return shapes


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


@torch.no_grad()
def logprobs(model):
    """That of each of the prompt's tokens but the first."""
    ids = torch.tensor([PROMPT])
    rows = model(input_ids=ids).logits[0, :-1].log_softmax(-1)
    return [round(value, 3) for value in rows.gather(1, ids[0, 1:, None])[:, 0].tolist()]


def main(out, llama_cpp=None):
    cases = {}
    for name, published in MODELS.items():
        folder = Path(out, name)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(published))
        settings = transformers.AutoConfig.from_pretrained(folder)
        transformers.AutoModelForCausalLM.from_config(settings, dtype=torch.float32).save_pretrained(folder)
        shapes = refill(folder / "model.safetensors")
        model = load(folder)
        expected = logprobs(model)
        model.to(torch.bfloat16).save_pretrained(folder)
        saved = json.loads((folder / "config.json").read_text())
        cases[name] = dict(published=published, saved=saved, shapes=shapes, logprobs=expected)

    for name, (base, settings) in ADAPTERS.items():
        folder = Path(out, name)
        peft.get_peft_model(load(Path(out, base)), peft.LoraConfig(**settings)).save_pretrained(folder)
        shapes = refill(folder / "adapter_model.safetensors")
        model = peft.PeftModel.from_pretrained(load(Path(out, base)), folder)
        model.save_pretrained(folder)
        saved = json.loads((folder / "adapter_config.json").read_text())
        saved |= dict(base_model_name_or_path=base, target_modules=sorted(saved["target_modules"]))
        cases[name] = dict(saved=saved, shapes=shapes, logprobs=logprobs(model))

    made_by = {"transformers": transformers.__version__, "peft": peft.__version__}
    entries = {"made_by": made_by, "prompt": PROMPT, **cases}
    lines = [f'"{name}": {json.dumps(entry, separators=(",", ":"))}' for name, entry in entries.items()]
    Path(__file__).with_suffix(".json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    if llama_cpp:
        # Gemma's conversion counts the tokens.
        counted = {"model": {"vocab": [""] * SMALL["vocab_size"]}, "added_tokens": []}
        Path(out, "gemma3_text/tokenizer.json").write_text(json.dumps(counted))
        subprocess.run([sys.executable, "-c", CONVERT, llama_cpp, *(f"{out}/{name}" for name in CONVERTED)], check=True)


main(*sys.argv[1:])
