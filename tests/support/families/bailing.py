"""An oracle and a checkpoint of Bailing 2.5, which transformers lacks.

The model is DeepSeek V3 with linear attention in every second layer.
"""

import json

import torch
import transformers
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional

from tests.support.families.configs import MLA_MOE
from vllm_piton.selftest.checkpoints import randomize_weights

_NUM_HEADS, _HEAD_SIZE, _ROTARY_DIM, _NORM_GROUPS, _EPSILON = 4, 32, 16, 2, 1e-6


class LinearAttention(nn.Module):
    """Linear attention in its quadratic form, which needs no SSM state."""

    def __init__(self, config, layer):
        super().__init__()
        hidden, inner = config.hidden_size, _NUM_HEADS * _HEAD_SIZE
        self.query_key_value = nn.Linear(hidden, 3 * inner, bias=False)
        self.g_proj, self.dense = nn.Linear(hidden, inner, False), nn.Linear(inner, hidden, False)
        self.query_layernorm, self.key_layernorm = (
            nn.RMSNorm(_HEAD_SIZE, _EPSILON) for _ in range(2)
        )
        self.g_norm = nn.RMSNorm(inner)
        layer_scale = 1 - layer / (config.num_hidden_layers - 1) + 1e-5
        self.slopes = 2 ** (-8 * torch.arange(1, _NUM_HEADS + 1) / _NUM_HEADS) * layer_scale

    def forward(self, hidden_states, position_ids, **_):
        x, positions = hidden_states[0], position_ids[0]
        query, key, value = (
            self.query_key_value(x).view(len(x), 3, _NUM_HEADS, _HEAD_SIZE).unbind(1)
        )
        query = self._apply_rope(self.query_layernorm(query), positions)
        key = self._apply_rope(self.key_layernorm(key), positions)
        distance = torch.arange(len(x))[:, None] - torch.arange(len(x))
        decay = torch.exp(-self.slopes[:, None, None] * distance.clamp(min=0)).tril()
        scores = torch.einsum("qhd,khd->hqk", query, key) * decay.to(x.dtype) * _HEAD_SIZE**-0.5
        groups = torch.einsum("hqk,khd->qhd", scores, value).reshape(len(x), _NORM_GROUPS, -1)
        normed = functional.rms_norm(groups, groups.shape[-1:], eps=_EPSILON).flatten(1)
        return self.dense(normed * self.g_norm.weight * self.g_proj(x).sigmoid())[None], None

    @staticmethod
    def _apply_rope(x, positions):
        angles = positions[:, None, None] * 1e4 ** -(torch.arange(0, _ROTARY_DIM, 2) / _ROTARY_DIM)
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        first, second = x[..., :_ROTARY_DIM].chunk(2, dim=-1)
        rotated = first * cos - second * sin, second * cos + first * sin
        return torch.cat((*rotated, x[..., _ROTARY_DIM:]), dim=-1)


def model(dtype=torch.float32):
    """Return the tiny reference model in `dtype`, with the same random weights in every call."""
    config = transformers.DeepseekV3Config(**MLA_MOE, use_cache=False)
    built = transformers.AutoModelForCausalLM.from_config(
        config, dtype=dtype, attn_implementation="eager", experts_implementation="eager"
    )
    for layer in range(0, config.num_hidden_layers, 2):
        built.model.layers[layer].self_attn = LinearAttention(config, layer).to(dtype)
    randomize_weights(built)
    return built.eval()


def _published_tensors(name, tensor):
    """Yield a tensor under its published name, or a stack of experts as one tensor for each."""
    name = name.replace("embed_tokens", "word_embeddings").replace("self_attn", "attention")
    name = name.replace("o_proj", "dense").replace("e_score_correction_bias", "expert_bias")
    prefix, _, stack = name.partition("mlp.experts.")
    if not stack:
        yield name, tensor
    for expert, weights in enumerate(tensor if stack else ()):
        kinds = stack.removesuffix("_proj").split("_")
        for kind, part in zip(kinds, weights.chunk(len(kinds)), strict=True):
            yield f"{prefix}mlp.experts.{expert}.{kind}_proj.weight", part


def write(folder):
    """Write `model()` to `folder` as a checkpoint in the published layout, and return the path."""
    built = model()
    tensors = (
        item for stored in built.state_dict().items() for item in _published_tensors(*stored)
    )
    save_file({name: tensor.clone() for name, tensor in tensors}, folder / "model.safetensors")
    config = MLA_MOE | {
        "architectures": ["BailingMoeV2_5ForCausalLM"],
        "model_type": "bailing_hybrid",
        "auto_map": {"AutoConfig": "configuration.Config"},
        "dtype": "float32",
        "hidden_act": "silu",
        "rms_norm_eps": _EPSILON,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e4,
            "partial_rotary_factor": _ROTARY_DIM / _HEAD_SIZE,
        },
        "layer_group_size": 2,
        "head_dim": _HEAD_SIZE,
        "group_norm_size": _NORM_GROUPS,
        "use_qk_norm": True,
        "use_bias": False,
        "use_qkv_bias": False,
        "tie_word_embeddings": False,
        "num_experts": MLA_MOE["n_routed_experts"],
        "num_shared_experts": 1,
        "score_function": "sigmoid",
        "moe_router_enable_expert_bias": True,
    }
    for name in (
        "kv_lora_rank",
        "qk_nope_head_dim",
        "qk_rope_head_dim",
        "v_head_dim",
        "routed_scaling_factor",
    ):
        config[name] = getattr(built.config, name)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "configuration.py").write_text(
        "from transformers import PreTrainedConfig\n"
        "class Config(PreTrainedConfig):\n"
        "    model_type = 'bailing_hybrid'\n"
    )
    return str(folder)
