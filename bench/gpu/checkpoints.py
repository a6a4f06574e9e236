"""Models and adapters that are only timed or compared with themselves, written quickly and without torch."""

import functools
import json
import math
import random
import shutil
import struct
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from serving import Json

# A token is spelled as this mark and its id, so a reply's text shows which tokens it has, and how many.
TOKEN_MARK = "~"
# Every matrix repeats one run of random values. Its length is a prime, so that a matrix's rows all differ.
RANDOM_VALUES = 262_147
WEIGHT_DEVIATION = 0.02
BF16_ONE = b"\x80\x3f"
WRITERS = 8
ADAPTER_RANK = 16

Shapes = dict[str, tuple[int, ...]]


def write_tokenizer(folder: Path, vocabulary: int) -> None:
    tokens = {f"{TOKEN_MARK}{token}": token for token in range(vocabulary)}
    decoder = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    tokenizer = {"version": "1.0", "decoder": decoder, "model": {"type": "BPE", "vocab": tokens, "merges": []}}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


def token_id(text: str) -> int:
    return int(text.removeprefix(TOKEN_MARK))


def random_prompts(config: Json, lengths: list[int], seed: int) -> list[list[int]]:
    generator = random.Random(seed)
    return [generator.choices(range(config["vocab_size"]), k=length) for length in lengths]


@functools.cache
def random_bf16() -> bytes:
    generator = random.Random(1)
    return b"".join(struct.pack("<f", generator.gauss(0, WEIGHT_DEVIATION))[2:] for _ in range(RANDOM_VALUES))


def write_safetensors(path: Path, shapes: Shapes) -> None:
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    values = memoryview(random_bf16())
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for name, shape in shapes.items():
            if len(shape) == 1:
                file.write(BF16_ONE * shape[0])
                continue
            left = 2 * math.prod(shape)
            offset = 2 * random.Random(name).randrange(RANDOM_VALUES)
            while left:
                left -= file.write(values[offset : offset + left])
                offset = 0


def layer_shapes(config: Json, layer: int) -> Shapes:
    """Of a Llama or a Qwen3-MoE."""
    hidden, head_dim = config["hidden_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head_dim, config["num_key_value_heads"] * head_dim
    shapes: Shapes = {
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
    }
    mlps, intermediate = ["mlp"], config["intermediate_size"]
    if config["model_type"] == "qwen3_moe":
        shapes["self_attn.q_norm"] = shapes["self_attn.k_norm"] = (head_dim,)
        shapes["mlp.gate"] = (config["num_experts"], hidden)
        mlps = [f"mlp.experts.{expert}" for expert in range(config["num_experts"])]
        intermediate = config["moe_intermediate_size"]
    for mlp in mlps:
        shapes[f"{mlp}.gate_proj"] = shapes[f"{mlp}.up_proj"] = (intermediate, hidden)
        shapes[f"{mlp}.down_proj"] = (hidden, intermediate)
    return {f"model.layers.{layer}.{module}.weight": shape for module, shape in shapes.items()}


def shards(config: Json) -> list[Shapes]:
    table = (config["vocab_size"], config["hidden_size"])
    result: list[Shapes] = [{"model.embed_tokens.weight": table, "model.norm.weight": (config["hidden_size"],)}]
    if not config["tie_word_embeddings"]:
        result.append({"lm_head.weight": table})
    return result + [layer_shapes(config, layer) for layer in range(config["num_hidden_layers"])]


@contextmanager
def creating(folder: Path) -> Iterator[Path]:
    """Gives the folder its name only once it is whole, since its writer may be killed."""
    partial = folder.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    yield partial
    partial.rename(folder)


def ensure_model(folder: Path, config: Json) -> Path:
    if folder.exists():
        return folder
    files = {f"model-{number}.safetensors": shapes for number, shapes in enumerate(shards(config))}
    index = {"weight_map": {name: file for file, shapes in files.items() for name in shapes}}
    # Once here, and not in each thread.
    random_bf16()
    with creating(folder) as partial, ThreadPoolExecutor(WRITERS) as writers:
        list(writers.map(write_safetensors, [partial / file for file in files], files.values()))
        (partial / "model.safetensors.index.json").write_text(json.dumps(index))
        (partial / "config.json").write_text(json.dumps(config))
        write_tokenizer(partial, config["vocab_size"])
    return folder


def write_adapter(folder: Path, config: Json) -> Path:
    """A LoRA adapter of every matrix in a dense model's layers."""
    factors: Shapes = {}
    for layer in range(config["num_hidden_layers"]):
        for name, shape in layer_shapes(config, layer).items():
            if len(shape) == 2:
                module = "base_model.model." + name.removesuffix(".weight")
                factors[f"{module}.lora_A.weight"] = (ADAPTER_RANK, shape[1])
                factors[f"{module}.lora_B.weight"] = (shape[0], ADAPTER_RANK)
    folder.mkdir()
    write_safetensors(folder / "adapter_model.safetensors", factors)
    settings = {"peft_type": "LORA", "r": ADAPTER_RANK, "lora_alpha": ADAPTER_RANK}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return folder
