"""Writes heads.json: texts that follow the guesses of a draft head, as transformers computes them.

Usage: heads.py FOLDER
Needs what references.py does. The models and their heads are left in FOLDER, for conversions.py.

A text is a prompt, and then rounds. Each round has one token, and then as many of the head's two guesses after it as
RIGHT says. So an engine that is made to write the text must find just those guesses right.
"""

import json
import random
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import references
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpLayer

PROMPT_TOKENS = 45
RIGHT = [2, 2, 2, 2, 1, 2, 2, 0, 2, 2, 1, 2, 2, 2]
# The bytes that the tests' tokenizer never merges.
PLAIN = [token for token in range(33, 127) if token != ord("a")]
# By how much a guess's logit must lead, so that rounding cannot change it. The first round is for GPUs too.
MARGIN = 0.08
FIRST_MARGIN = 0.3
ASSISTANT = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "num_kv_shared_layers": 3}
ASSISTANT |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
MTP_NAMES = {
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "eh_proj": "fc",
    "post_norm": "norm",
    "mtp_block": "layers.0",
}

Json = dict[str, Any]
# From a text to the logits of two guesses, of which the second follows the best of the first.
Guesser = Callable[[list[int]], list[torch.Tensor]]


def base_model(name: str, folder: Path) -> Any:
    folder.mkdir(parents=True, exist_ok=True)
    case = json.loads(Path(references.__file__).with_suffix(".json").read_text())[name]
    (folder / "config.json").write_text(json.dumps(case["saved"]))
    tensors = {tensor: references.weights(tensor, shape) for tensor, shape in case["shapes"].items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return references.load(folder)


def with_mtp(name: str, out: Path) -> tuple[Json, Guesser]:
    """transformers has the layer, but does not load Qwen's tensors into it."""
    folder = out / f"head_{name}"
    model = base_model(name, folder)
    decoder = model.get_decoder()
    index = decoder.config.layer_types.index("full_attention")
    head = MtpLayer(decoder.config, type(decoder.layers[index]), type(decoder.norm), index).eval()
    tensors = {}
    for own, parameter in head.named_parameters():
        part, rest = own.split(".", 1)
        stored = f"mtp.{MTP_NAMES[part]}.{rest}"
        parameter.copy_(references.weights(stored, parameter.shape))
        tensors[stored] = parameter.data
    save_file(load_file(folder / "model.safetensors") | tensors, folder / "both", {"format": "pt"})
    (folder / "both").replace(folder / "model.safetensors")

    def guess(text: list[int]) -> list[torch.Tensor]:
        states = decoder(input_ids=torch.tensor([text[:-1]])).last_hidden_state
        tokens, logits = text[1:], []
        for _ in range(2):
            positions = torch.arange(len(tokens))[None]
            embedded = decoder.embed_tokens(torch.tensor([tokens]))
            mask = torch.full((len(tokens), len(tokens)), -torch.inf).triu(1)[None, None]
            axes = positions if name == "qwen3_next" else positions.expand(3, 1, -1)
            last = head(embedded, states, decoder.rotary_emb(embedded, axes), mask, positions, None)[:, -1:]
            logits.append(model.lm_head(last)[0, 0])
            states, tokens = torch.cat([states, last], 1), [*tokens, int(logits[-1].argmax())]
        return logits

    return {"shapes": {stored: list(tensor.shape) for stored, tensor in tensors.items()}}, guess


def with_assistant(name: str, out: Path) -> tuple[Json, Guesser]:
    decoder = base_model(name, out / f"head_{name}").get_decoder()
    folder = out / f"head_{name}-assistant"
    published = references.MODELS[name]
    text_config = published.get("text_config", published) | ASSISTANT
    text_config |= {"layer_types": ["sliding_attention"] * 2 + ["full_attention"], "use_double_wide_mlp": False}
    for field in ["final_logit_softcapping", "architectures"]:
        text_config.pop(field, None)
    settings = transformers.Gemma4AssistantConfig(text_config=text_config, backbone_hidden_size=64)
    transformers.Gemma4AssistantForCausalLM(settings).save_pretrained(folder)
    shapes = references.refill(folder / "model.safetensors")
    head = references.load(folder)

    def guess(text: list[int]) -> list[torch.Tensor]:
        output = decoder(input_ids=torch.tensor([text[:-1]]), return_shared_kv_states=True, use_cache=False)
        state, keys = output.last_hidden_state[:, -1:], dict(output.shared_kv_states)
        # As in llama.cpp, the window counts the token that the guesses start from.
        seen = decoder.config.sliding_window - 1
        keys["sliding_attention"] = tuple(part[:, :, -seen:] for part in keys["sliding_attention"])
        token, logits = text[-1], []
        for _ in range(2):
            inputs = torch.cat([decoder.embed_tokens(torch.tensor([[token]])), state], -1)
            guessed = head(inputs_embeds=inputs, position_ids=torch.tensor([[len(text) - 1]]), shared_kv_states=keys)
            logits.append(guessed.logits[0, 0])
            state, token = guessed.last_hidden_state, int(logits[-1].argmax())
        return logits

    return {"shapes": shapes, "config": json.loads((folder / "config.json").read_text())}, guess


def text_for(guess: Guesser) -> list[int]:
    rng = random.Random(1)

    def clear_guesses(text: list[int], margin: float) -> list[int]:
        best = [logits.topk(2) for logits in guess(text)]
        is_clear = all(top.values[0] - top.values[1] > margin for top in best)
        return [int(top.indices[0]) for top in best] if is_clear else []

    guesses: list[int] = []
    while not guesses or not set(guesses) <= set(PLAIN):
        text = rng.choices(PLAIN, k=PROMPT_TOKENS + 1)
        guesses = clear_guesses(text, FIRST_MARGIN)
    for right in RIGHT:
        text += guesses[:right]
        # A token that has not come yet, so that no n-gram guesses.
        unused = [token for token in rng.sample(range(256), 256) if token not in text + guesses]
        token, guesses = next((token, found) for token in unused if (found := clear_guesses([*text, token], MARGIN)))
        text.append(token)
    return text


def main(out: Path) -> None:
    torch.set_grad_enabled(False)
    entries: Json = {"made_by": transformers.__version__, "prompt_tokens": PROMPT_TOKENS, "right": RIGHT}
    cases = [(name, with_mtp) for name in ["qwen3_5", "qwen3_5_moe_text", "qwen3_next"]]
    for name, build in [*cases, ("gemma4_small", with_assistant), ("gemma4", with_assistant)]:
        entry, guess = build(name, out)
        entries[name] = entry | {"text": text_for(guess)}
    lines = [f'"{name}": {json.dumps(entry, separators=(",", ":"))}' for name, entry in entries.items()]
    Path(__file__).with_suffix(".json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
