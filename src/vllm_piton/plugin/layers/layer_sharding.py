"""Finds the projections that `layer_sharding` names, and the ranks that hold the same of each."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import ColumnParallelLinear, LinearBase, RowParallelLinear
from vllm.model_executor.models.utils import extract_layer_index

from vllm_piton.errors import StartupError
from vllm_piton.parallel.layer_sharding import WeightStream
from vllm_piton.parallel.ranks import Ranks

# Latent attention holds it in another form.
_ABSORBED = "kv_b_proj"


def tp_shard_of(layer: Any) -> tuple[int, int]:
    is_cut = isinstance(layer, ColumnParallelLinear | RowParallelLinear)
    return (layer.tp_rank, layer.tp_size) if is_cut else (0, 1)


class LayerSharding:
    def __init__(
        self, model: nn.Module, names: Sequence[str], ranks: Ranks, device: torch.device
    ) -> None:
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
        for wanted in dict.fromkeys(names):
            if wanted not in known:
                raise StartupError(
                    f"layer_sharding names {wanted!r}, but this model's projections are: "
                    f"{', '.join(sorted(known))}."
                )
            own = {module: path for path, name, module in linears if name == wanted}
            holders = ranks.new_group(
                "layer_sharding", (ranks.coords.pp_rank, *map(tp_shard_of, own))
            )
            if holders.size == 1:
                raise StartupError(
                    f"layer_sharding names {wanted!r}, but no two ranks hold the same part of it. "
                    "It needs data-parallel ranks of a mixture of experts, or for o_proj "
                    "enable_flashcomm2_parallel_size."
                )
            stream = WeightStream(holders, device)
            for nth, (module, path) in enumerate(own.items()):
                self._streams[module] = stream, extract_layer_index(path)
                module.register_forward_pre_hook(partial(_fetch, stream, nth))

    def __contains__(self, layer: nn.Module) -> bool:
        return layer in self._streams

    def add_weights(self, layer: nn.Module, weights: list[list[Tensor]]) -> None:
        stream, index = self._streams[layer]
        stream.add(index, weights)

    def allocate(self) -> None:
        for stream in {stream for stream, _ in self._streams.values()}:
            stream.allocate()


def _fetch(stream: WeightStream, nth: int, *_: object) -> None:
    stream.prefetch(nth)
