"""Linear layers for MindSpore Cells, on packed weights in any of Piton's formats.

A checkpoint stores a weight as [outputs, inputs], as torch does.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import mindspore
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.linear import ReplicatedLinear

from vllm_piton import ops
from vllm_piton.errors import StartupError
from vllm_piton.ops.activation import ACTIVATIONS
from vllm_piton.plugin.models.mindspore.attention import Attention
from vllm_piton.plugin.models.mindspore.layers.base import KernelLayer, sibling
from vllm_piton.plugin.models.mindspore.parameters import LoadTarget, ShardedParameter, TPShard
from vllm_piton.plugin.models.mindspore.rank import Rank
from vllm_piton.plugin.models.mindspore.runtime import to_mindspore


class _Projection(NamedTuple):
    """One linear layer of the checkpoint, and the `shard` of it that gives `size` outputs here."""

    size: int
    shard: TPShard
    # The name beside the layer, or None for the layer's own.
    name: str | None = None


def _by_outputs(rank: Rank, parts: int) -> TPShard:
    return TPShard(0, rank.index * parts // rank.size, parts)


class _Linear(KernelLayer):
    """One GEMM from this rank's `inputs` to the concatenated outputs of its `projections`."""

    has_matrices = True

    def __init__(
        self, rank: Rank, inputs: int, projections: Sequence[_Projection], bias: bool
    ) -> None:
        super().__init__(rank, sum(projection.size for projection in projections))
        self.inputs, self.projections, self.has_bias = inputs, projections, bool(bias)

    def create_module(self, path: str, config: VllmConfig) -> nn.Module:
        sizes = self.inputs, self.output_size
        return ReplicatedLinear(*sizes, self.has_bias, prefix=path, disable_tp=True)

    def load_targets(self, path: str) -> Mapping[str, LoadTarget]:
        targets, start = {}, 0
        for size, shard, name in self.projections:
            prefix, rows = sibling(path, name) if name else path, slice(start, start + size)
            targets[f"{prefix}.weight"] = ShardedParameter(self.module.weight.data[rows], shard)
            if self.has_bias:
                bias_shard = shard if shard.axis == 0 else TPShard()
                targets[f"{prefix}.bias"] = ShardedParameter(
                    self.module.bias.data[rows], bias_shard
                )
            start += size
        return targets

    def gemm(self, x: Tensor, adds_bias: bool = True) -> Tensor:
        """Map [num_tokens, inputs] to [num_tokens, output_size]."""
        module = self.module
        return module.quant_method.apply(module, x, module.bias if adds_bias else None)

    def construct(self, x: mindspore.Tensor) -> mindspore.Tensor:
        """Map [num_tokens, inputs] to this TP rank's outputs [num_tokens, output_size]."""
        return to_mindspore(self.gemm(self.checked(x, self.inputs)))


class Linear(_Linear):
    """A linear layer of which every TP rank holds and computes the whole."""

    def __init__(self, rank: Rank, inputs: int, outputs: int, bias: bool = False) -> None:
        super().__init__(rank, inputs, [_Projection(outputs, TPShard())], bias)


class ColumnParallelLinear(_Linear):
    """A linear layer in which each TP rank computes its share of the `outputs`."""

    def __init__(self, rank: Rank, inputs: int, outputs: int, bias: bool = False) -> None:
        projection = _Projection(rank.share(outputs), _by_outputs(rank, rank.size))
        super().__init__(rank, inputs, [projection], bias)


class RowParallelLinear(_Linear):
    """A linear layer in which each TP rank has its share of the `inputs`, and all get the sum."""

    def __init__(self, rank: Rank, inputs: int, outputs: int, bias: bool = False) -> None:
        projection = _Projection(outputs, TPShard(1, rank.index, rank.size))
        super().__init__(rank, rank.share(inputs), [projection], bias)

    def construct(self, x: mindspore.Tensor) -> mindspore.Tensor:
        """Map this rank's [num_tokens, inputs / tp_size] to [num_tokens, outputs]."""
        partial = self.gemm(self.checked(x, self.inputs), adds_bias=self.tp_group.rank == 0)
        return to_mindspore(self.tp_group.all_reduce(partial))


class QKVParallelLinear(_Linear):
    """The query, key and value projections for this TP rank's heads of `attention`, as one GEMM.

    `names` are the three layers of the checkpoint, which lie beside this one.
    """

    def __init__(
        self,
        rank: Rank,
        inputs: int,
        attention: Attention,
        bias: bool = False,
        names: tuple[str, str, str] = ("q_proj", "k_proj", "v_proj"),
    ) -> None:
        heads = attention.heads, attention.kv_heads, attention.kv_heads
        shards = (_by_outputs(rank, n) for n in (rank.size, attention.kv_parts, attention.kv_parts))
        projections = [
            _Projection(count * attention.head_size, shard, name)
            for count, shard, name in zip(heads, shards, names, strict=True)
        ]
        super().__init__(rank, inputs, projections, bias)
        self.heads, self.head_size = heads, attention.head_size

    def construct(self, x: mindspore.Tensor) -> tuple[mindspore.Tensor, ...]:
        """Map [num_tokens, inputs] to query, key and value, each [num_tokens, heads, head_size]."""
        qkv = self.gemm(self.checked(x, self.inputs)).view(-1, sum(self.heads), self.head_size)
        return tuple(map(to_mindspore, qkv.split_with_sizes(self.heads, 1)))


class GatedLinear(_Linear):
    """`activation(gate(x)) * up(x)`, as in SwiGLU, for this TP rank's share of the `outputs`.

    `names` are the checkpoint's gate and up projections, which lie beside this layer.
    """

    def __init__(
        self,
        rank: Rank,
        inputs: int,
        outputs: int,
        bias: bool = False,
        activation: str = "silu",
        names: tuple[str, str] = ("gate_proj", "up_proj"),
    ) -> None:
        if activation not in ACTIVATIONS:
            raise StartupError(
                f"GatedLinear has no activation {activation}. Choose one of "
                f"{', '.join(ACTIVATIONS)}."
            )
        size, shard, (gate, up) = rank.share(outputs), _by_outputs(rank, rank.size), names
        super().__init__(rank, inputs, [_Projection(size, shard, x) for x in (gate, up)], bias)
        self.activation = activation

    def construct(self, x: mindspore.Tensor) -> mindspore.Tensor:
        """Map [num_tokens, inputs] to this rank's [num_tokens, outputs / tp_size]."""
        tensor, module, size = self.checked(x, self.inputs), self.module, self.output_size
        weight, *other_formats = module.quant_method.weights
        if other_formats or size % (2 * ops.GATE_MULTIPLE):
            return to_mindspore(ops.gated_activation(self.gemm(tensor), self.activation))
        return to_mindspore(ops.gated_linear(tensor, weight, module.bias, size, self.activation))
