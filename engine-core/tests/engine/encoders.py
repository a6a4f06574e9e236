"""Writes encoders.jsonl: what transformers and sentence-transformers make of tiny encoders.

Run it with torch, transformers and sentence-transformers. The weights follow from their names, as in encoders.rs.
"""

import json
import tempfile
from pathlib import Path

import torch
import transformers as tf
from safetensors import safe_open
from sentence_transformers.sentence_transformer.modules import Pooling

# RoBERTa's padding token is among them.
IDS = [5, 9, 1, 200] + list(range(30, 45))
SECOND_PART = 7
PROMPT_LENGTH = 3
MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
SIZES = {"vocab_size": 270, "max_position_embeddings": 40, "num_labels": 1}
BERT = SIZES | {"hidden_size": 12, "intermediate_size": 20, "num_hidden_layers": 2, "num_attention_heads": 2}
DISTILLED = SIZES | {"dim": 12, "hidden_dim": 20, "n_layers": 2, "n_heads": 2}


def weights(name: str, count: int) -> torch.Tensor:
    start = sum(place * byte for place, byte in enumerate(name.encode(), 1))
    centre = float(name.lower().endswith("norm.weight"))
    return torch.tensor([centre + ((start + i) ** 2 % 8191 % 129 - 64) / 128 for i in range(count)])


def case(model: tf.PreTrainedModel) -> dict[str, object]:
    for name, tensor in model.named_parameters():
        tensor.copy_(weights(name, tensor.numel()).view_as(tensor))
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        config = json.loads(Path(folder, "config.json").read_text())
        with safe_open(f"{folder}/model.safetensors", "pt") as file:
            shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
    inputs = {"input_ids": torch.tensor([IDS]), "attention_mask": torch.ones(1, len(IDS), dtype=torch.long)}
    if config.get("type_vocab_size") == 2:
        inputs["token_type_ids"] = (torch.arange(len(IDS)) >= SECOND_PART).long()[None]
    output = model.eval()(**inputs)
    if "logits" in output:
        results = {"expected": output.logits.sigmoid()}
    else:
        features = inputs | {"token_embeddings": output.last_hidden_state, "prompt_length": PROMPT_LENGTH}
        results = {}
        for name, include_prompt in ("expected", True), ("without_prompt", False):
            pooled = Pooling(12, pooling_mode=MODES, include_prompt=include_prompt)(dict(features))
            results[name] = torch.nn.functional.normalize(pooled["sentence_embedding"])
    rounded = {name: [round(value, 6) for value in rows[0].tolist()] for name, rows in results.items()}
    return {"config": config, "shapes": shapes} | rounded


with torch.no_grad():
    cases = [
        case(tf.BertModel(tf.BertConfig(**BERT))),
        case(tf.BertForSequenceClassification(tf.BertConfig(**BERT))),
        case(tf.RobertaModel(tf.RobertaConfig(**BERT, type_vocab_size=1, layer_norm_eps=0.01))),
        case(tf.XLMRobertaForSequenceClassification(tf.XLMRobertaConfig(**BERT, type_vocab_size=1))),
        case(tf.DistilBertForSequenceClassification(tf.DistilBertConfig(**DISTILLED))),
    ]
lines = [json.dumps(one, separators=(",", ":")) + "\n" for one in cases]
Path(__file__).with_suffix(".jsonl").write_text("".join(lines))
