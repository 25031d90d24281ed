"""Checkpoints at the widths of published models, with few layers. Their matrices are zeros.

A matrix is a hole in its file, so a checkpoint of many gigabytes takes no time and no disk.
"""

import json
import math
import struct
from pathlib import Path

import numpy as np

QWEN3_8B = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "num_hidden_layers": 36,
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
    "rope_theta": 1e6,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
    "dtype": "bfloat16",
}
DEEPSEEK_V3 = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "num_hidden_layers": 3,
    "first_k_dense_replace": 0,
    "num_nextn_predict_layers": 1,
    # The model has 256 experts in 8 groups. No count of a step depends on that.
    "n_routed_experts": 12,
    "n_group": 4,
    "topk_group": 3,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "vocab_size": 129280,
    "max_position_embeddings": 163840,
    "rope_theta": 10000,
    "rope_scaling": {
        "type": "yarn",
        "factor": 40,
        "original_max_position_embeddings": 4096,
        "beta_fast": 32,
        "beta_slow": 1,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "dtype": "bfloat16",
}
DEEPSEEK_V3_2 = DEEPSEEK_V3 | {
    "architectures": ["DeepseekV32ForCausalLM"],
    "model_type": "deepseek_v32",
    "index_head_dim": 128,
    "index_n_heads": 64,
    "index_topk": 2048,
}
_ITEM_SIZES = {"I8": 1, "BF16": 2, "F32": 4, "I32": 4}


class _Tensors:
    """The dtype and shape of each tensor, and the ModelSlim scheme of each quantized weight."""

    def __init__(self):
        self.shapes, self.schemes = {}, {}

    def float(self, name, *shape, dtype="BF16"):
        self.shapes[name] = dtype, shape

    def linear(self, name, n, k, scheme):
        if scheme == "FLOAT":
            return self.float(f"{name}.weight", n, k)
        self.schemes[f"{name}.weight"] = scheme
        parts = {"weight_scale": ("F32", (n, 1)), "weight_offset": ("F32", (n, 1))}
        if scheme == "W8A8":
            parts = {"deq_scale": ("F32", (n,)), "quant_bias": ("I32", (n,))}
            parts |= dict.fromkeys(("input_scale", "input_offset"), ("F32", (1,)))
        parts["weight"] = "I8", (n, k)
        self.shapes |= {f"{name}.{part}": shape for part, shape in parts.items()}
        return None

    def mlp(self, name, width, hidden, scheme):
        for part in ("gate", "up"):
            self.linear(f"{name}.{part}_proj", width, hidden, scheme)
        self.linear(f"{name}.down_proj", hidden, width, scheme)

    def write(self, folder, config):
        header, end = {}, 0
        for name, (dtype, shape) in self.shapes.items():
            start, end = end, end + math.prod(shape) * _ITEM_SIZES[dtype]
            header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        with Path(folder, "model.safetensors").open("wb") as file:
            first = file.write(struct.pack("<Q", len(text)) + text)
            file.truncate(first + end)
            for name in (name for name in header if name.endswith("_scale")):
                file.seek(first + header[name]["data_offsets"][0])
                file.write(np.ones(header[name]["shape"], np.float32).tobytes())
        Path(folder, "config.json").write_text(json.dumps(config))
        if self.schemes:
            Path(folder, "quant_model_description.json").write_text(json.dumps(self.schemes))
        return folder


def write_qwen3(folder, scheme="FLOAT", **changes):
    """Write Qwen3-8B with `changes` to its config, and its projections in a ModelSlim `scheme`."""
    config, tensors = QWEN3_8B | changes, _Tensors()
    hidden, head = config["hidden_size"], config["head_dim"]
    query, key = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    tensors.float("model.embed_tokens.weight", config["vocab_size"], hidden)
    tensors.float("model.norm.weight", hidden)
    for layer in (f"model.layers.{index}" for index in range(config["num_hidden_layers"])):
        for name, shape in {"q": (query, hidden), "k": (key, hidden), "v": (key, hidden)}.items():
            tensors.linear(f"{layer}.self_attn.{name}_proj", *shape, scheme)
        tensors.linear(f"{layer}.self_attn.o_proj", hidden, query, scheme)
        tensors.mlp(f"{layer}.mlp", config["intermediate_size"], hidden, scheme)
        for name in ("self_attn.q_norm", "self_attn.k_norm"):
            tensors.float(f"{layer}.{name}.weight", head)
        for name in ("input_layernorm", "post_attention_layernorm"):
            tensors.float(f"{layer}.{name}.weight", hidden)
    return tensors.write(folder, config)


def _add_mla(tensors, name, config):
    """Add an attention layer in static W8A8, as the published ModelSlim checkpoints have it."""
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    q_rank, kv_rank, rope = (config[x] for x in ("q_lora_rank", "kv_lora_rank", "qk_rope_head_dim"))
    nope, value = config["qk_nope_head_dim"], config["v_head_dim"]
    tensors.linear(f"{name}.q_a_proj", q_rank, hidden, "W8A8")
    tensors.linear(f"{name}.q_b_proj", heads * (nope + rope), q_rank, "W8A8")
    tensors.linear(f"{name}.kv_a_proj_with_mqa", kv_rank + rope, hidden, "W8A8")
    tensors.linear(f"{name}.kv_b_proj", heads * (nope + value), kv_rank, "FLOAT")
    tensors.linear(f"{name}.o_proj", hidden, heads * value, "W8A8")
    tensors.float(f"{name}.q_a_layernorm.weight", q_rank)
    tensors.float(f"{name}.kv_a_layernorm.weight", kv_rank)
    if size := config.get("index_head_dim"):
        tensors.linear(f"{name}.indexer.wq_b", config["index_n_heads"] * size, q_rank, "W8A8")
        tensors.linear(f"{name}.indexer.wk", size, hidden, "FLOAT")
        tensors.linear(f"{name}.indexer.weights_proj", config["index_n_heads"], hidden, "FLOAT")
        for part in ("weight", "bias"):
            tensors.float(f"{name}.indexer.k_norm.{part}", size)


def write_deepseek(folder, config=DEEPSEEK_V3, experts="W8A8_DYNAMIC", **changes):
    """Write a DeepSeek in W8A8 with its MTP layer. `experts` is the routed experts' scheme."""
    config, tensors = config | changes, _Tensors()
    hidden, width = config["hidden_size"], config["moe_intermediate_size"]
    vocabulary, num_experts = (config["vocab_size"], hidden), config["n_routed_experts"]
    for name in ("model.embed_tokens", "lm_head"):
        tensors.float(f"{name}.weight", *vocabulary)
    tensors.float("model.norm.weight", hidden)
    for index in range(config["num_hidden_layers"] + 1):
        layer = f"model.layers.{index}"
        _add_mla(tensors, f"{layer}.self_attn", config)
        for name in ("input_layernorm", "post_attention_layernorm"):
            tensors.float(f"{layer}.{name}.weight", hidden)
        if index < config["first_k_dense_replace"]:
            tensors.mlp(f"{layer}.mlp", config["intermediate_size"], hidden, "W8A8_DYNAMIC")
            continue
        tensors.float(f"{layer}.mlp.gate.weight", num_experts, hidden)
        tensors.float(f"{layer}.mlp.gate.e_score_correction_bias", num_experts, dtype="F32")
        tensors.mlp(f"{layer}.mlp.shared_experts", width, hidden, "W8A8_DYNAMIC")
        for expert in range(num_experts):
            tensors.mlp(f"{layer}.mlp.experts.{expert}", width, hidden, experts)
    for name in ("enorm", "hnorm", "shared_head.norm"):
        tensors.float(f"{layer}.{name}.weight", hidden)
    for name in ("embed_tokens", "shared_head.head"):
        tensors.float(f"{layer}.{name}.weight", *vocabulary)
    tensors.float(f"{layer}.eh_proj.weight", hidden, 2 * hidden)
    return tensors.write(folder, config)
