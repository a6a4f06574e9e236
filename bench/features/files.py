"""Model files that the engine's measurements need, made from a GGUF file of SmolLM2."""

import importlib
import json
from pathlib import Path
from typing import Any

gguf = importlib.import_module("gguf")
numpy = importlib.import_module("numpy")
safetensors = importlib.import_module("safetensors.numpy")

RANK = 16
# The matrices that an adapter changes, by their names in GGUF and in transformers.
ADAPTED = {"attn_v": "self_attn.v_proj", "ffn_up": "mlp.up_proj", "ffn_down": "mlp.down_proj"}


def finish(writer: Any) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def with_vocabulary(source: Path, size: int, out: Path) -> Path:
    """The new tokens are made-up words, whose rows repeat those of the real ones."""
    reader, writer = gguf.GGUFReader(source), gguf.GGUFWriter(out, "llama")
    known = len(reader.fields["tokenizer.ggml.tokens"].contents())
    added = {
        "tokenizer.ggml.tokens": [f"Ġword{index}" for index in range(known, size)],
        "tokenizer.ggml.token_type": [1] * (size - known),
    }
    for name, field in reader.fields.items():
        if name in added:
            writer.add_array(name, field.contents() + added[name])
        elif name == "llama.vocab_size":
            writer.add_vocab_size(size)
        elif not name.startswith("GGUF.") and name != "general.architecture":
            writer.add_key_value(name, field.contents(), *field.types)
    for tensor in reader.tensors:
        data = tensor.data
        if tensor.name == "token_embd.weight":
            data = numpy.resize(data, (size, data.shape[1]))
        writer.add_tensor(tensor.name, data, raw_dtype=tensor.tensor_type)
    finish(writer)
    return out


def adapter(source: Path, folder: Path) -> tuple[Path, Path]:
    """One random adapter, as PEFT saves it and as llama.cpp takes it."""
    writer = gguf.GGUFWriter(folder / "adapter.gguf", "llama")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", RANK)
    tensors, random = {}, numpy.random.default_rng(1)
    for tensor in gguf.GGUFReader(source).tensors:
        *layer, kind, _ = tensor.name.split(".")
        if kind not in ADAPTED:
            continue
        inputs, outputs = map(int, tensor.shape)
        for half, shape in [("a", (RANK, inputs)), ("b", (outputs, RANK))]:
            values = random.normal(0, 0.005, shape).astype(numpy.float32)
            writer.add_tensor(f"{tensor.name}.lora_{half}", values)
            tensors[f"base_model.model.model.layers.{layer[1]}.{ADAPTED[kind]}.lora_{half.upper()}.weight"] = values
    finish(writer)
    safetensors.save_file(tensors, folder / "adapter_model.safetensors")
    targets = [name.split(".")[1] for name in ADAPTED.values()]
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder, folder / "adapter.gguf"
