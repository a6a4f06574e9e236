"""Writes references.json: what transformers and PEFT compute for a small model of each family.

Usage: references.py FOLDER
Needs torch, transformers and peft. The models and adapters are left in FOLDER as those libraries save them.

Each config has the fields of the published model that its comment names, at smaller sizes. The weights come
from a formula that reference.rs has too, so that only their names and shapes need keeping.
"""

# ruff: noqa: C408 (the configs are shorter as keywords)

import json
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
YARN = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=32)
MINISTRAL3 = dict(SMALL, **LLAMA, model_type="ministral3", head_dim=32, max_position_embeddings=512)
MINISTRAL3 |= dict(sliding_window=None, rope_parameters=dict(YARN, type="yarn", factor=16.0, rope_theta=1e6))
MINISTRAL3["rope_parameters"] |= dict(beta_fast=32.0, beta_slow=1.0, mscale=1.0, mscale_all_dim=1.0)
MINISTRAL3["rope_parameters"] |= dict(llama_4_scaling_beta=0.3)
PIXTRAL = dict(VISION, model_type="pixtral", head_dim=8)
PHI = dict(LLAMA, pad_token_id=0, max_position_embeddings=4096, original_max_position_embeddings=4096, rope_theta=1e4)
LONGROPE = dict(type="longrope", short_factor=[1.0] * 12, long_factor=[1.0 + i * i / 4 for i in range(12)])
PHI4 = dict(PHI, num_attention_heads=2, num_key_value_heads=1, partial_rotary_factor=0.75, tie_word_embeddings=True)
PHI4 |= dict(original_max_position_embeddings=64, rope_scaling=LONGROPE, sliding_window=262144)
SMOLLM3 = dict(QWEN, pad_token_id=0, max_position_embeddings=65536, rope_theta=5e6, sliding_window=None)
SMOLLM3 |= dict(num_hidden_layers=4, no_rope_layer_interval=4, no_rope_layers=[1, 1, 1, 0])
HYBRID = dict(hidden_act="silu", rms_norm_eps=1e-6, head_dim=64, max_position_embeddings=262144, num_hidden_layers=3)
HYBRID |= dict(linear_conv_kernel_dim=4, linear_key_head_dim=16, linear_value_head_dim=24, linear_num_key_heads=2)
HYBRID |= dict(linear_num_value_heads=4, full_attention_interval=2)
MROPE = dict(rope_type="default", rope_theta=1e7, partial_rotary_factor=0.25, mrope_interleaved=True)
QWEN35 = dict(HYBRID, rope_parameters=dict(MROPE, mrope_section=[3, 3, 2]), attn_output_gate=True)
QWEN35 |= dict(layer_types=["linear_attention", "full_attention", "linear_attention"], tie_word_embeddings=True)
SHARED = dict(num_experts=6, num_experts_per_tok=2, moe_intermediate_size=32, shared_expert_intermediate_size=64)
QWEN_VISION = dict(depth=1, hidden_size=8, intermediate_size=8, num_heads=1, out_hidden_size=64, patch_size=2)
QWEN_VISION |= dict(num_position_embeddings=4)
GEMMA4 = dict(head_dim=32, global_head_dim=64, hidden_activation="gelu_pytorch_tanh", rms_norm_eps=1e-6)
GEMMA4 |= dict(max_position_embeddings=131072, sliding_window=24, final_logit_softcapping=6.0, tie_word_embeddings=True)
GEMMA4 |= dict(layer_types=["sliding_attention", "full_attention"], num_kv_shared_layers=0)
GEMMA4 |= dict(hidden_size_per_layer_input=0, vocab_size_per_layer_input=270)
GEMMA4["rope_parameters"] = dict(
    full_attention=dict(rope_type="proportional", partial_rotary_factor=0.25, rope_theta=1e6),
    sliding_attention=dict(rope_type="default", rope_theta=1e4),
)
GEMMA4_SMALL = dict(GEMMA4, num_hidden_layers=4, layer_types=GEMMA4["layer_types"] * 2, num_kv_shared_layers=2)
GEMMA4_SMALL |= dict(hidden_size_per_layer_input=32, use_double_wide_mlp=True)
GEMMA4_DENSE = dict(GEMMA4, attention_k_eq_v=True, num_global_key_value_heads=1, use_bidirectional_attention="vision")
GEMMA4_MOE = dict(GEMMA4_DENSE, enable_moe_block=True, num_experts=6, top_k_experts=2, moe_intermediate_size=32)
GEMMA4_VISION = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1, head_dim=8)
GEMMA4_VISION |= dict(num_key_value_heads=1, patch_size=2, position_embedding_size=4)
OSS = dict(LLAMA, attention_bias=True, head_dim=32, max_position_embeddings=131072, sliding_window=24, rope_theta=1.5e5)
OSS |= dict(num_local_experts=6, num_experts_per_tok=2, swiglu_limit=7.0, pad_token_id=0)
OSS |= dict(layer_types=["sliding_attention", "full_attention"])
OSS |= dict(rope_scaling=dict(YARN, factor=32.0, original_max_position_embeddings=64, truncate=False))
GRANITE = dict(LLAMA, max_position_embeddings=131072, rope_theta=1e7, tie_word_embeddings=True, pad_token_id=0)
GRANITE |= dict(attention_multiplier=0.125, embedding_multiplier=3, logits_scaling=2, residual_multiplier=0.4)
MAMBA = dict(GRANITE, mamba_n_heads=8, mamba_d_head=16, mamba_d_state=24, mamba_n_groups=1, mamba_expand=2)
MAMBA |= dict(mamba_d_conv=4, mamba_conv_bias=True, mamba_proj_bias=False, position_embedding_type="nope")
MAMBA |= dict(num_hidden_layers=3, layer_types=["mamba", "attention", "mamba"], shared_intermediate_size=96)
NEMOTRON = dict(head_dim=32, max_position_embeddings=262144, layer_norm_epsilon=1e-5, mlp_hidden_act="relu2")
NEMOTRON |= dict(mamba_num_heads=8, mamba_head_dim=8, ssm_state_size=16, n_groups=2, conv_kernel=4, use_conv_bias=True)
NEMOTRON |= dict(num_hidden_layers=5, hybrid_override_pattern="M-*M-", tie_word_embeddings=False)
NEMOTRON_MOE = dict(NEMOTRON, hybrid_override_pattern="ME*ME", n_routed_experts=6, num_experts_per_tok=2, n_group=1)
NEMOTRON_MOE |= dict(moe_intermediate_size=32, moe_shared_expert_intermediate_size=64, n_shared_experts=1)
NEMOTRON_MOE |= dict(routed_scaling_factor=2.5, norm_topk_prob=True, topk_group=1)
LFM2 = dict(conv_L_cache=3, conv_bias=False, max_position_embeddings=128000, norm_eps=1e-5, rope_theta=1e6)
LFM2 |= dict(num_hidden_layers=3, layer_types=["conv", "full_attention", "conv"])
LFM2_DENSE = dict(LFM2, block_auto_adjust_ff_dim=True, block_ff_dim=130, block_multiple_of=32)
LFM2_DENSE |= dict(block_ffn_dim_multiplier=1.0)
LFM2_MOE = dict(LFM2, num_dense_layers=1, num_experts=5, num_experts_per_tok=2, moe_intermediate_size=32)
LFM2_MOE |= dict(norm_topk_prob=True, routed_scaling_factor=1.0, use_expert_bias=True)
GLM = dict(LLAMA, attention_bias=False, max_position_embeddings=202752, rope_theta=1e6, rope_scaling=None)
GLM |= dict(num_hidden_layers=3, num_attention_heads=5, num_key_value_heads=5, partial_rotary_factor=1.0)
GLM |= dict(q_lora_rank=32, kv_lora_rank=96, qk_nope_head_dim=32, qk_rope_head_dim=16, v_head_dim=64)
GLM |= dict(first_k_dense_replace=1, moe_intermediate_size=32, n_routed_experts=6, n_shared_experts=1, n_group=1)
GLM |= dict(num_experts_per_tok=2, routed_scaling_factor=1.8, norm_topk_prob=True, topk_method="noaux_tc", topk_group=1)
GLM_PLAIN = dict(GLM, q_lora_rank=None, rope_interleave=False, attention_bias=True, n_shared_experts=2)
GLM_PLAIN |= dict(mlp_layer_types=["sparse", "dense", "sparse"], norm_topk_prob=False)


def wrapped(kind, name, text, vision, **fields):
    """The config of a model that also sees."""
    head = dict(architectures=[f"{name}ForConditionalGeneration"], model_type=kind)
    return dict(head, text_config={**SMALL, **text}, vision_config=vision, **fields)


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
    "gemma3": wrapped("gemma3", "Gemma3", GEMMA_TEXT, VISION, mm_tokens_per_image=4),
    # Qwen3 with the scaling that its authors give for long contexts
    "qwen3_yarn": config("qwen3", "Qwen3", QWEN3, rope_scaling=YARN, max_position_embeddings=128),
    # Mixtral-8x7B
    "mixtral": config("mixtral", "Mixtral", LLAMA, num_local_experts=6, num_experts_per_tok=2, rope_theta=1e6)
    | dict(max_position_embeddings=32768),
    # Ministral-3-8B
    "ministral3": wrapped("mistral3", "Mistral3", MINISTRAL3, PIXTRAL, tie_word_embeddings=False),
    # Phi-3-mini-4k, and Phi-4-mini
    "phi3": config("phi3", "Phi3", PHI, sliding_window=24),
    "phi4": config("phi3", "Phi3", PHI4),
    # SmolLM3-3B
    "smollm3": config("smollm3", "SmolLM3", SMOLLM3),
    # Qwen3.5-4B, and Qwen3.5-35B-A3B
    "qwen3_5_text": config("qwen3_5_text", "Qwen3_5", QWEN35),
    "qwen3_5": wrapped("qwen3_5", "Qwen3_5", dict(QWEN35, model_type="qwen3_5_text"), QWEN_VISION)
    | dict(tie_word_embeddings=True),
    "qwen3_5_moe_text": config("qwen3_5_moe_text", "Qwen3_5Moe", QWEN35, SHARED, tie_word_embeddings=False),
    # Qwen3-Next-80B-A3B
    "qwen3_next": config("qwen3_next", "Qwen3Next", HYBRID, SHARED, partial_rotary_factor=0.25, rope_theta=1e7),
    # gemma-4-E2B, gemma-4-31B and gemma-4-26B-A4B
    "gemma4_small": config("gemma4_text", "Gemma4", GEMMA4_SMALL),
    "gemma4": wrapped("gemma4", "Gemma4", dict(GEMMA4_DENSE, model_type="gemma4_text"), GEMMA4_VISION),
    "gemma4_moe": config("gemma4_text", "Gemma4", GEMMA4_MOE),
    # gpt-oss-20b
    "gpt_oss": config("gpt_oss", "GptOss", OSS),
    "gpt_oss_clamped": config("gpt_oss", "GptOss", OSS, swiglu_limit=1.5),
    # granite-3.3-2b, granite-4.0-h-micro and granite-4.0-h-tiny
    "granite": config("granite", "Granite", GRANITE),
    "granite_hybrid": config("granitemoehybrid", "GraniteMoeHybrid", MAMBA, num_local_experts=0, num_experts_per_tok=0),
    "granite_moe": config("granitemoehybrid", "GraniteMoeHybrid", MAMBA, num_local_experts=6, num_experts_per_tok=2)
    | dict(intermediate_size=32),
    # Nemotron-3-Nano-4B, Nemotron-3-Nano-30B-A3B and Nemotron-3-Super
    "nemotron": config("nemotron_h", "NemotronH", NEMOTRON),
    "nemotron_moe": config("nemotron_h", "NemotronH", NEMOTRON_MOE),
    "nemotron_latent": config("nemotron_h", "NemotronH", NEMOTRON_MOE, moe_latent_size=32),
    # LFM2-1.2B, and LFM2-8B-A1B
    "lfm2": config("lfm2", "Lfm2", LFM2_DENSE),
    "lfm2_moe": config("lfm2_moe", "Lfm2Moe", LFM2_MOE),
    # GLM-4.7-Flash, and the other side of each of its switches
    "glm": config("glm4_moe_lite", "Glm4MoeLite", GLM),
    "glm_plain": config("glm4_moe_lite", "Glm4MoeLite", GLM_PLAIN),
}
PATTERNS = dict(rank_pattern={"layers.1.self_attn.v_proj": 3}, alpha_pattern={"q_proj": 2})
ADAPTERS = {
    "every_matrix": ("qwen2", dict(r=8, lora_alpha=8, target_modules="all-linear")),
    "patterned": ("qwen2", dict(r=4, lora_alpha=3, target_modules=["q_proj", "v_proj"], use_rslora=True, **PATTERNS)),
    "over_qwen3_5": ("qwen3_5_text", dict(r=4, lora_alpha=2, target_modules="all-linear")),
    "over_phi4": ("phi4", dict(r=4, lora_alpha=2, target_modules="all-linear")),
    "over_glm": ("glm", dict(r=4, lora_alpha=4, target_modules=["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa"])),
    "over_gemma3": ("gemma3", dict(r=4, lora_alpha=4, target_modules=["k_proj", "down_proj"])),
}


def weights(name: str, shape: list[int]) -> torch.Tensor:
    """Multiples of 1/256, which bfloat16 holds exactly."""
    x = np.arange(np.prod(shape), dtype=np.uint32) * np.uint32(0x9E3779B9) + np.uint32(zlib.adler32(name.encode()))
    for shift, factor in [(16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)]:
        x = (x ^ (x >> shift)) * np.uint32(factor)
    values = ((x % 81).astype(np.float32) - 40) / (256 if len(shape) > 1 and shape[-1] > 64 else 128)
    is_factor = name.endswith(("norm.weight", "norm_f.weight", "layer_scalar", "scale")) or "layernorm_" in name
    return torch.from_numpy(values + np.float32(is_factor)).reshape(shape)


def refill(file: Path) -> dict[str, list[int]]:
    """Replaces a file's tensors by the formula's, and returns their shapes."""
    shapes = {name: list(tensor.shape) for name, tensor in sorted(load_file(file).items())}
    save_file({name: weights(name, shape) for name, shape in shapes.items()}, file, {"format": "pt"})
    return shapes


def model_class(settings):
    sees = settings.architectures[0].endswith("ConditionalGeneration")
    return transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM


def load(folder: Path) -> transformers.PreTrainedModel:
    return model_class(transformers.AutoConfig.from_pretrained(folder)).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )


@torch.no_grad()
def logprobs(model):
    """That of each of the prompt's tokens but the first."""
    ids = torch.tensor([PROMPT])
    rows = model(input_ids=ids).logits[0, :-1].log_softmax(-1)
    return [round(value, 3) for value in rows.gather(1, ids[0, 1:, None])[:, 0].tolist()]


def main(out):
    cases = {}
    for name, published in MODELS.items():
        folder = Path(out, name)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(published))
        settings = transformers.AutoConfig.from_pretrained(folder)
        model_class(settings).from_config(settings, dtype=torch.float32).save_pretrained(folder)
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


if __name__ == "__main__":
    main(*sys.argv[1:])
