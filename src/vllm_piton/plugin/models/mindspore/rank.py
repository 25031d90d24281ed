"""`Rank`, the public API through which a MindSpore Cell gets attention, TP and collectives."""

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
from vllm_piton.plugin.models.mindspore.parameters import TPShard
from vllm_piton.plugin.models.mindspore.runtime import to_mindspore, to_torch
from vllm_piton.plugin.models.mindspore.traced import mindspore_dtype


@dataclass
class Declarations:
    """The attention layers and TP shards that a Cell has asked its `Rank` for."""

    attention: nn.ModuleList = field(default_factory=nn.ModuleList)
    # This and `mla_weights` are keyed by the `id` of a Cell's parameter.
    shards: dict[int, TPShard] = field(default_factory=dict)
    # The torch parameters that stand for each `kv_b_proj` weight, which Piton's MLA takes over.
    mla_weights: dict[int, Any] = field(default_factory=dict)
    # The indices of the attention layers that the running forward pass has called.
    calls: list[int] = field(default_factory=list)

    @property
    def next_name(self) -> str:
        """The layer name for the next attention layer."""
        return f"model.layers.{len(self.attention)}.attention"

    def add(self, layer: nn.Module) -> Callable[..., Tensor]:
        """Append an attention layer, and return a function that calls it.

        The function finds the layer by its index, since loading may replace the module.
        """
        index = len(self.attention)
        self.attention.append(layer)

        def call(*tensors: Tensor) -> Tensor:
            self.calls.append(index)
            return self.attention[index](*tensors)

        return call

    def begin_pass(self) -> None:
        """Forget the calls of the last forward pass, which may have ended in an error."""
        self.calls.clear()

    def end_pass(self) -> None:
        """Raise `ValueError` unless the forward pass has called each attention layer once.

        A second call would overwrite the layer's KV cache, and a missing call leave it unwritten.
        """
        if sorted(self.calls) != list(range(len(self.attention))):
            raise ValueError(
                f"The Cell must call each of its {len(self.attention)} attentions once, but it "
                f"calls {self.calls}. Give each layer its own."
            )


class Rank:
    """What a Cell builds itself with: TP rank `index` of `size`, and the activations' `dtype`."""

    def __init__(self, config: VllmConfig, tp_group: Group, declared: Declarations) -> None:
        self._config, self._tp_group, self._declared = config, tp_group, declared
        self.index, self.size = tp_group.rank, tp_group.size
        # vLLM would give the sliding window of config.json to each layer that asks for none.
        self._cache_config = copy(config.cache_config)
        self._cache_config.sliding_window = None
        self.dtype = mindspore_dtype(dtype_of(config))

    def share(self, count: int) -> int:
        """Return each TP rank's share of `count` heads or columns, which `size` must divide."""
        if count % self.size:
            raise StartupError(
                f"The Cell cannot split a size of {count} over {self.size} TP ranks. Choose a "
                "--tensor-parallel-size that divides it."
            )
        return count // self.size

    def cut(
        self, parameter: Any, axis: int, parts: int | None = None, sections: Sequence[int] = ()
    ) -> Any:
        """Mark `parameter` to load this rank's shard of its tensor along `axis`, and return it.

        With fewer `parts` than ranks, neighbouring ranks get the same shard. For a fused tensor
        such as QKV, `sections` are the sizes of its pieces on this rank, and each piece is sharded.
        """
        parts, shape = parts or self.size, parameter.shape
        has_axis = -len(shape) <= axis < len(shape)
        if self.size % parts or not has_axis or (sections and sum(sections) != shape[axis]):
            raise StartupError(
                f"A parameter of {list(shape)} cannot be one of {parts} parts for {self.size} "
                f"ranks, with the sections {list(sections)} along the axis {axis}."
            )
        part = self.index * parts // self.size
        shard = TPShard(axis % len(shape), part, parts, tuple(sections))
        self._declared.shards[id(parameter)] = shard
        return parameter

    def attention(
        self,
        heads: int,
        kv_heads: int,
        head_size: int,
        scale: float | None = None,
        window: int | None = None,
    ) -> Attention:
        """Create the next layer's causal MHA or GQA. `heads` and `kv_heads` count all TP ranks.

        `scale` defaults to `head_size**-0.5`, and `window` is a sliding window in tokens.
        """
        if kv_heads != (configured := self._config.model_config.get_total_num_kv_heads()):
            raise StartupError(
                f"The Cell has {kv_heads} KV heads, but vLLM reads {configured} from config.json. "
                "State num_key_value_heads there."
            )
        num_heads, parts = self.share(heads), min(kv_heads, self.size)
        layer = layers.Attention(
            num_heads,
            head_size,
            scale or head_size**-0.5,
            kv_heads // parts,
            cache_config=self._cache_config,
            per_layer_sliding_window=window,
            prefix=self._declared.next_name,
        )
        return Attention(
            num_heads, kv_heads // parts, parts, head_size, self.dtype, self._declared.add(layer)
        )

    def latent_attention(
        self, heads: int, plain_size: int, rotary_size: int, expansion: Any, scale: float
    ) -> LatentAttention:
        """Create the next layer's MLA. `heads` counts all TP ranks.

        `plain_size` is `qk_nope_head_dim`, and `rotary_size` is `qk_rope_head_dim`. `expansion` is
        this rank's `kv_b_proj` weight [num_heads * (plain_size + v_head_dim), kv_lora_rank]. Piton
        takes that parameter over, and the Cell must not compute with it.
        """
        num_heads = self.share(heads)
        out_features, latent_size = expansion.shape
        name = self._declared.next_name
        linear = ColumnParallelLinear(
            latent_size, out_features * self.size, bias=False, prefix=name
        )
        self._declared.mla_weights[id(self.cut(expansion, 0))] = linear.weight
        sizes = plain_size, rotary_size, out_features // num_heads - plain_size, None, latent_size
        layer = layers.MLAAttention(
            num_heads, scale, *sizes, linear, cache_config=self._cache_config, prefix=name
        )
        return LatentAttention(
            num_heads, latent_size, plain_size, rotary_size, self.dtype, self._declared.add(layer)
        )

    def all_reduce(self, x: mindspore.Tensor) -> mindspore.Tensor:
        """Return the sum of `x` over the TP ranks."""
        return self._collective(self._tp_group.all_reduce, x)

    def all_gather(self, x: mindspore.Tensor) -> mindspore.Tensor:
        """Return the `x` of all TP ranks, concatenated along the last axis."""
        return self._collective(self._tp_group.all_gather_columns, x)

    def _collective(
        self, call: Callable[[Tensor], Tensor], x: mindspore.Tensor
    ) -> mindspore.Tensor:
        if self.size == 1:
            return x
        flat = to_torch(x).reshape(-1, x.shape[-1]).contiguous()
        return to_mindspore(call(flat).view(*x.shape[:-1], -1))
