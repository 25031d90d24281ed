"""What a Cell is given to build itself with."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import mindspore
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers import attention as layers
from vllm.model_executor.layers.linear import ColumnParallelLinear

from vllm_piton.errors import StartupError
from vllm_piton.parallel.group import Group
from vllm_piton.plugin.checkpoint import dtype_of
from vllm_piton.plugin.mindspore.attention import Attention, LatentAttention
from vllm_piton.plugin.mindspore.parameters import Cut
from vllm_piton.plugin.mindspore.runtime import to_mindspore, to_torch


@dataclass
class Declared:
    """What a Cell has asked for. Its parameters are known by their `id`."""

    attention: nn.ModuleList = field(default_factory=nn.ModuleList)
    cuts: dict[int, Cut] = field(default_factory=dict)
    # Those that latent attention multiplies with.
    taken: dict[int, Any] = field(default_factory=dict)

    @property
    def next_name(self) -> str:
        return f"model.layers.{len(self.attention)}.attention"

    def add(self, layer: nn.Module) -> Callable[..., Tensor]:
        """Loading may put another module in the layer's place."""
        nth = len(self.attention)
        self.attention.append(layer)
        return lambda *tensors: self.attention[nth](*tensors)


class Rank:
    """The `index`-th of `size` tensor-parallel ranks. Activations have the type `dtype`."""

    def __init__(self, config: VllmConfig, group: Group, declared: Declared) -> None:
        self._config, self._group, self._declared = config, group, declared
        self.index, self.size = group.rank, group.size
        self.dtype = getattr(mindspore, str(dtype_of(config)).removeprefix("torch."))

    def share(self, count: int) -> int:
        """How many of so many heads or columns each rank has."""
        if count % self.size:
            raise StartupError(
                f"The Cell cannot cut {count} among {self.size} ranks. Choose a "
                "--tensor-parallel-size that divides it."
            )
        return count // self.size

    def cut(self, parameter: Any, axis: int, parts: int | None = None, sections: int = 1) -> Any:
        """Has `parameter` loaded with this rank's part of the stored tensor, and returns it.

        With fewer `parts` than ranks, neighbours get the same. A tensor that joins several, such
        as a query, a key and a value of one size, has as many `sections`, and each is cut.
        """
        parts, shape = parts or self.size, parameter.shape
        if self.size % parts or not -len(shape) <= axis < len(shape) or shape[axis] % sections:
            raise StartupError(
                f"A parameter of {list(shape)} cannot be one of {parts} parts for {self.size} "
                f"ranks, with {sections} sections along the axis {axis}."
            )
        part = self.index * parts // self.size
        self._declared.cuts[id(parameter)] = Cut(axis % len(shape), part, parts, sections)
        return parameter

    def attention(
        self,
        heads: int,
        kv_heads: int,
        head_size: int,
        scale: float | None = None,
        window: int | None = None,
    ) -> Attention:
        """Causal attention of the next layer. The heads are those of all ranks together."""
        if kv_heads != (stated := self._config.model_config.get_total_num_kv_heads()):
            raise StartupError(
                f"The Cell has {kv_heads} heads of keys, but vLLM reads {stated} from config.json. "
                "State num_key_value_heads there."
            )
        own, parts = self.share(heads), min(kv_heads, self.size)
        layer = layers.Attention(
            own,
            head_size,
            scale or head_size**-0.5,
            kv_heads // parts,
            cache_config=self._config.cache_config,
            per_layer_sliding_window=window,
            prefix=self._declared.next_name,
        )
        return Attention(own, kv_heads // parts, parts, head_size, self._declared.add(layer))

    def latent_attention(
        self, heads: int, plain_size: int, rotary_size: int, expansion: Any, scale: float
    ) -> LatentAttention:
        """Multi-head latent attention of the next layer, with `heads` on all ranks together.

        `expansion` is the parameter [own heads * (plain + value size), latent size] from a latent
        to keys and values. Piton takes it over, and the Cell must not compute with it.
        """
        own, (rows, latent_size), name = (
            self.share(heads),
            expansion.shape,
            self._declared.next_name,
        )
        linear = ColumnParallelLinear(latent_size, rows * self.size, bias=False, prefix=name)
        self._declared.taken[id(self.cut(expansion, 0))] = linear.weight
        sizes = plain_size, rotary_size, rows // own - plain_size, None, latent_size
        layer = layers.MLAAttention(
            own, scale, *sizes, linear, cache_config=self._config.cache_config, prefix=name
        )
        return LatentAttention(own, latent_size, plain_size, rotary_size, self._declared.add(layer))

    def all_reduce(self, x: mindspore.Tensor) -> mindspore.Tensor:
        """The sum of all ranks' x."""
        return self._collective(self._group.all_reduce, x)

    def all_gather(self, x: mindspore.Tensor) -> mindspore.Tensor:
        """All ranks' x, side by side in the last axis."""
        return self._collective(self._group.gather_columns, x)

    def _collective(
        self, call: Callable[[Tensor], Tensor], x: mindspore.Tensor
    ) -> mindspore.Tensor:
        if self.size == 1:
            return x
        rows = to_torch(x).reshape(-1, x.shape[-1]).contiguous()
        return to_mindspore(call(rows).view(*x.shape[:-1], -1))
