"""What a Cell is given to build itself with."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, field
from typing import Any

import mindspore
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers import attention as layers
from vllm.model_executor.layers.linear import ColumnParallelLinear

from vllm_piton.errors import StartupError
from vllm_piton.parallel.group import Group
from vllm_piton.plugin.config.preflight import dtype_of
from vllm_piton.plugin.models.mindspore.attention import Attention, LatentAttention
from vllm_piton.plugin.models.mindspore.parameters import Cut
from vllm_piton.plugin.models.mindspore.runtime import to_mindspore, to_torch


@dataclass
class Declared:
    """What a Cell has asked for. Its parameters are known by their `id`."""

    attention: nn.ModuleList = field(default_factory=nn.ModuleList)
    cuts: dict[int, Cut] = field(default_factory=dict)
    # Those that latent attention multiplies with.
    taken: dict[int, Any] = field(default_factory=dict)
    # The attention layers that the present pass has called.
    calls: list[int] = field(default_factory=list)

    @property
    def next_name(self) -> str:
        return f"model.layers.{len(self.attention)}.attention"

    def add(self, layer: nn.Module) -> Callable[..., Tensor]:
        """Loading may put another module in the layer's place."""
        nth = len(self.attention)
        self.attention.append(layer)

        def call(*tensors: Tensor) -> Tensor:
            self.calls.append(nth)
            return self.attention[nth](*tensors)

        return call

    def end_pass(self) -> None:
        """A second call would overwrite the first's keys, and a missing one leave none."""
        calls, self.calls = self.calls, []
        if sorted(calls) != list(range(len(self.attention))):
            raise ValueError(
                f"The Cell must call each of its {len(self.attention)} attentions once, but it "
                f"calls {calls}. Give each layer its own."
            )


class Rank:
    """The `index`-th of `size` tensor-parallel ranks. Activations have the type `dtype`."""

    def __init__(self, config: VllmConfig, group: Group, declared: Declared) -> None:
        self._config, self._group, self._declared = config, group, declared
        self.index, self.size = group.rank, group.size
        # vLLM would give the window of config.json to each layer that asks for none.
        self._cache = copy(config.cache_config)
        self._cache.sliding_window = None
        self.dtype = getattr(mindspore, str(dtype_of(config)).removeprefix("torch."))

    def share(self, count: int) -> int:
        """How many of so many heads or columns each rank has."""
        if count % self.size:
            raise StartupError(
                f"The Cell cannot cut {count} among {self.size} ranks. Choose a "
                "--tensor-parallel-size that divides it."
            )
        return count // self.size

    def cut(
        self, parameter: Any, axis: int, parts: int | None = None, sections: Sequence[int] = ()
    ) -> Any:
        """Has `parameter` loaded with this rank's part of the stored tensor, and returns it.

        With fewer `parts` than ranks, neighbours get the same. If it joins several, such as a
        query, a key and a value, `sections` are their sizes on this rank, and each is cut.
        """
        parts, shape = parts or self.size, parameter.shape
        has_axis = -len(shape) <= axis < len(shape)
        if self.size % parts or not has_axis or (sections and sum(sections) != shape[axis]):
            raise StartupError(
                f"A parameter of {list(shape)} cannot be one of {parts} parts for {self.size} "
                f"ranks, with the sections {list(sections)} along the axis {axis}."
            )
        part = self.index * parts // self.size
        self._declared.cuts[id(parameter)] = Cut(axis % len(shape), part, parts, tuple(sections))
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
            cache_config=self._cache,
            per_layer_sliding_window=window,
            prefix=self._declared.next_name,
        )
        return Attention(
            own, kv_heads // parts, parts, head_size, self.dtype, self._declared.add(layer)
        )

    def latent_attention(
        self, heads: int, plain_size: int, rotary_size: int, expansion: Any, scale: float
    ) -> LatentAttention:
        """Multi-head latent attention of the next layer, with `heads` on all ranks together.

        `expansion` is the parameter [own heads * (plain + value size), latent size] from a latent
        to keys and values. Piton takes it over, and the Cell must not compute with it.
        """
        own = self.share(heads)
        rows, latent_size = expansion.shape
        name = self._declared.next_name
        linear = ColumnParallelLinear(latent_size, rows * self.size, bias=False, prefix=name)
        self._declared.taken[id(self.cut(expansion, 0))] = linear.weight
        sizes = plain_size, rotary_size, rows // own - plain_size, None, latent_size
        layer = layers.MLAAttention(
            own, scale, *sizes, linear, cache_config=self._cache, prefix=name
        )
        return LatentAttention(
            own, latent_size, plain_size, rotary_size, self.dtype, self._declared.add(layer)
        )

    def all_reduce(self, x: mindspore.Tensor) -> mindspore.Tensor:
        """The sum of all ranks' x."""
        return self._collective(self._group.all_reduce, x)

    def all_gather(self, x: mindspore.Tensor) -> mindspore.Tensor:
        """All ranks' x, side by side in the last axis."""
        return self._collective(self._group.all_gather_columns, x)

    def _collective(
        self, call: Callable[[Tensor], Tensor], x: mindspore.Tensor
    ) -> mindspore.Tensor:
        if self.size == 1:
            return x
        rows = to_torch(x).reshape(-1, x.shape[-1]).contiguous()
        return to_mindspore(call(rows).view(*x.shape[:-1], -1))
