"""Applies `layer_sharding` to a model: each named projection is stored on one rank per layer.

This file finds the projections and the ranks that would hold identical copies of them.
`parallel/layer_sharding.py` broadcasts each weight just before it is needed.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.linear import ColumnParallelLinear, LinearBase, RowParallelLinear
from vllm.model_executor.models.utils import extract_layer_index

from vllm_piton.errors import StartupError
from vllm_piton.ops import PackedWeight
from vllm_piton.parallel.layer_sharding import WeightStream
from vllm_piton.parallel.ranks import Ranks

# MLA packs this weight by head, and never calls the linear layer.
_ABSORBED = "kv_b_proj"


def tp_shard_of(layer: Any) -> tuple[int, int]:
    """Return the (TP rank, TP size) of a linear layer's weight, or (0, 1) if it is replicated."""
    is_sharded = isinstance(layer, ColumnParallelLinear | RowParallelLinear)
    return (layer.tp_rank, layer.tp_size) if is_sharded else (0, 1)


class LayerSharding:
    """Streams the weights of a model's projections that are called one of `names`.

    Create it on all ranks before the weights load. Then call `add_weights` as each projection is
    packed, and `allocate` at the end. `layer in sharding` tells whether a layer is streamed.
    """

    def __init__(
        self, model: nn.Module, names: Sequence[str], ranks: Ranks, device: torch.device
    ) -> None:
        # For each streamed projection, its stream and the index of its decoder layer.
        self._streams: dict[nn.Module, tuple[WeightStream, int]] = {}
        if not names:
            return
        linears = [
            (path, path.rpartition(".")[2], module)
            for path, module in model.named_modules()
            if isinstance(module, LinearBase)
            and "layers" in path.split(".")
            and not path.endswith(_ABSORBED)
        ]
        known = set().union(*ranks.world_peers.all_gather_object({name for _, name, _ in linears}))
        for projection in dict.fromkeys(names):
            if projection not in known:
                raise StartupError(
                    f"layer_sharding names {projection!r}, but this model's projections are: "
                    f"{', '.join(sorted(known))}."
                )
            paths = {module: path for path, name, module in linears if name == projection}
            replicas = ranks.new_group(
                "layer_sharding", (ranks.coords.pp_rank, *map(tp_shard_of, paths))
            )
            if replicas.size == 1:
                raise StartupError(
                    f"layer_sharding names {projection!r}, but no two ranks hold the same part of "
                    "it. It needs the DP ranks of an MoE model, or for o_proj "
                    "enable_flashcomm2_parallel_size."
                )
            stream = WeightStream(replicas, device)
            for index, (module, path) in enumerate(paths.items()):
                self._streams[module] = stream, extract_layer_index(path)
                module.register_forward_pre_hook(partial(_prefetch, stream, index))

    def __contains__(self, layer: nn.Module) -> bool:
        return layer in self._streams

    def add_weights(self, layer: nn.Module, weights: list[PackedWeight]) -> None:
        """Hand a streamed layer's packed weights to its stream, which frees other ranks' layers."""
        stream, layer_index = self._streams[layer]
        stream.add(layer_index, weights)

    def allocate(self) -> None:
        """Allocate the buffers that receive other ranks' weights, once all weights are added."""
        for stream in {stream for stream, _ in self._streams.values()}:
            stream.allocate()


def _prefetch(stream: WeightStream, index: int, *_: object) -> None:
    stream.prefetch(index)
