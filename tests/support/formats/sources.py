"""Tiny random float checkpoints, with the config keys and tensor names of published ones."""

import json

import torch
from safetensors.torch import save_file

from tests.support.checkpoints import VOCAB_SIZE
from tests.support.formats.plain import plain_model, published_name

_COMMON = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 256,
    "intermediate_size": 384,
    "hidden_act": "silu",
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def _config(architecture, model_type, **keys):
    names = {"architectures": [f"{architecture}ForCausalLM"], "model_type": model_type}
    return names | _COMMON | keys


_DEEPSEEK = _config(
    "DeepseekV3",
    "deepseek_v3",
    num_attention_heads=4,
    q_lora_rank=128,
    kv_lora_rank=128,
    qk_nope_head_dim=64,
    qk_rope_head_dim=32,
    v_head_dim=32,
    first_k_dense_replace=1,
    moe_layer_freq=1,
    moe_intermediate_size=128,
    n_routed_experts=8,
    n_shared_experts=1,
    num_experts_per_tok=3,
    n_group=4,
    topk_group=2,
    norm_topk_prob=True,
    routed_scaling_factor=2.5,
    topk_method="noaux_tc",
    scoring_func="sigmoid",
    num_nextn_predict_layers=0,
)

_QWEN3_MOE = _config(
    "Qwen3Moe",
    "qwen3_moe",
    head_dim=32,
    moe_intermediate_size=128,
    num_experts=4,
    num_experts_per_tok=2,
    norm_topk_prob=True,
)

# With the head sizes that Ascend's fused attention takes.
_WIDE_DEEPSEEK = _DEEPSEEK | {
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "n_group": 2,
    "topk_group": 1,
}

CONFIGS = {
    "llama": _config("Llama", "llama", tie_word_embeddings=True),
    "qwen2": _config("Qwen2", "qwen2"),
    "qwen3": _config("Qwen3", "qwen3", head_dim=32),
    # The published widths, with two layers.
    "qwen3-1.7b": _config("Qwen3", "qwen3", hidden_size=2048, intermediate_size=6144, head_dim=128)
    | {"num_attention_heads": 16, "num_key_value_heads": 8},
    "qwen3moe": _QWEN3_MOE,
    "mixtral": _config(
        "Mixtral", "mixtral", intermediate_size=128, num_local_experts=4, num_experts_per_tok=2
    ),
    "deepseek": _DEEPSEEK,
    # With the head sizes that Ascend's fused attention takes.
    "qwen2-wide": _config("Qwen2", "qwen2", num_attention_heads=2, num_key_value_heads=1),
    "qwen3moe-wide": _QWEN3_MOE
    | {"head_dim": 128, "num_attention_heads": 4, "num_key_value_heads": 2},
    "deepseek-wide": _WIDE_DEEPSEEK,
    # The smallest hidden_size that MC2 takes on a few ranks.
    "deepseek-mc2": _WIDE_DEEPSEEK | {"hidden_size": 1024},
    # FP8 blocks of 128 are partial along both axes, also where two matrices are fused.
    "deepseek-ragged": _DEEPSEEK
    | {
        "hidden_size": 192,
        "intermediate_size": 320,
        "moe_intermediate_size": 160,
        "q_lora_rank": 160,
        "kv_lora_rank": 96,
    },
}


def write_source(family, dtype, folder):
    """Write a float checkpoint with sharp attention, and no norm or bias at its default value."""
    folder.mkdir(parents=True)
    config = CONFIGS[family] | {"torch_dtype": str(dtype).removeprefix("torch.")}
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    generator = torch.Generator().manual_seed(0)
    tensors = {}
    for name, default in plain_model(folder, torch.float32).state_dict().items():
        value = torch.randn(default.shape, generator=generator)
        if default.dim() == 1:
            value = default + 0.2 * value
        else:
            # Uneven rows and columns give neighbouring groups and blocks different scales.
            rows, columns = (0.75 + 0.5 * torch.rand(n, generator=generator) for n in value.shape)
            value *= 1.3 * len(columns) ** -0.5 * rows[:, None] * columns
        stored = torch.float32 if name.endswith("correction_bias") else dtype
        tensors[published_name(name, config["model_type"])] = value.bfloat16().to(stored)
    if config["tie_word_embeddings"]:
        del tensors["lm_head.weight"]
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
