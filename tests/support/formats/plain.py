"""transformers models with one `nn.Linear` for each matrix of a checkpoint, even in a MoE."""

import json

import torch
import transformers
from torch import nn

_MIXTRAL = {"mlp": "block_sparse_moe", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}


class Expert(nn.Module):
    """One MoE expert, as a gated MLP."""

    def __init__(self, hidden, inner, dtype):
        super().__init__()
        self.gate_proj = nn.Linear(hidden, inner, bias=False, dtype=dtype)
        self.up_proj = nn.Linear(hidden, inner, bias=False, dtype=dtype)
        self.down_proj = nn.Linear(inner, hidden, bias=False, dtype=dtype)

    def forward(self, x):
        return self.down_proj(nn.functional.silu(self.gate_proj(x)) * self.up_proj(x))


class Experts(nn.ModuleList):
    """Replaces transformers' stacked MoE experts with one module per expert."""

    def forward(self, x, chosen, weights):
        """x is [num_tokens, hidden_size]; chosen and weights are [num_tokens, top_k]."""
        total = torch.zeros_like(x)
        for index, expert in enumerate(self):
            rows, slots = torch.where(chosen == index)
            total[rows] += (expert(x[rows]) * weights[rows, slots, None]).to(x.dtype)
        return total


def plain_model(folder, dtype):
    """Build the model that a folder's config.json describes, without loading its weights."""
    keys = json.loads((folder / "config.json").read_text())
    keys.pop("quantization_config", None)
    config = transformers.AutoConfig.for_model(**keys)
    model = transformers.AutoModelForCausalLM.from_config(
        config, dtype=dtype, attn_implementation="eager"
    )
    for layer in model.model.layers:
        if hasattr(layer.mlp, "experts"):
            count, hidden, inner = layer.mlp.experts.down_proj.shape
            layer.mlp.experts = Experts(Expert(hidden, inner, dtype) for _ in range(count))
    return model.eval().requires_grad_(False)


def published_name(name, model_type):
    """Return the checkpoint's name for a module or tensor of a `plain_model`."""
    renames = _MIXTRAL if model_type == "mixtral" else {}
    return ".".join(renames.get(part, part) for part in name.split("."))
