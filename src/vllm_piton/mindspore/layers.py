"""Layers for MindSpore Cells that compute on Piton's kernels. See docs/guides/mindspore.md.

Each class is a `mindspore.nn.Cell` that takes and returns MindSpore tensors. Piton loads its
weights by its path in the model, shards them over the TP ranks, and keeps them quantized.
"""

from vllm_piton.plugin.models.mindspore.layers.concat import concat
from vllm_piton.plugin.models.mindspore.layers.linear import (
    ColumnParallelLinear,
    GatedLinear,
    Linear,
    QKVParallelLinear,
    RowParallelLinear,
)
from vllm_piton.plugin.models.mindspore.layers.moe import FusedMoE
from vllm_piton.plugin.models.mindspore.layers.norm import RMSNorm
from vllm_piton.plugin.models.mindspore.layers.rope import RotaryEmbedding
from vllm_piton.plugin.models.mindspore.layers.vocab import Embedding, LMHead

__all__ = [
    "ColumnParallelLinear",
    "Embedding",
    "FusedMoE",
    "GatedLinear",
    "LMHead",
    "Linear",
    "QKVParallelLinear",
    "RMSNorm",
    "RotaryEmbedding",
    "RowParallelLinear",
    "concat",
]
