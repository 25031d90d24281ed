"""LoRA on the layers that are not linear layers of the backbone.

Those are the token embedding, the `lm_head`, the routed experts, and the layers of a pooler.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from vllm.forward_context import is_forward_context_available

from vllm_piton import ops
from vllm_piton.batch.staging_buffer import StagingBuffer
from vllm_piton.plugin.layers.step_context import forward_pass_scratch
from vllm_piton.plugin.lora.adapter import Adapter
from vllm_piton.plugin.lora.base_matrix import BaseMatrix, MatrixKind
from vllm_piton.plugin.lora.peft_tensors import LoRAWeights, expert_projection_name

# The key of each token's slot index in `forward_pass_scratch`. A drafter's pass has none.
TOKEN_SLOTS = "LoRA slots"


class SlotShape(NamedTuple):
    """How many adapters the device holds, their largest rank, and where and how it holds them."""

    num_slots: int
    max_rank: int
    dtype: torch.dtype
    device: torch.device

    def zeros(self, *shape: int) -> Tensor:
        """Return zeros of the adapters' dtype on the device."""
        return torch.zeros(shape, dtype=self.dtype, device=self.device)


def _padded(pair: LoRAWeights | None, max_rank: int, n: int, k: int) -> tuple[Tensor, Tensor, int]:
    """Return A [max_rank, K] and B^T [max_rank, N] on the host, and the rank. None gives zeros."""
    lora_a, lora_b, rank = torch.zeros(max_rank, k), torch.zeros(max_rank, n), 0
    if pair:
        rank = len(pair.lora_a)
        lora_a[:rank], lora_b[:rank, : len(pair.lora_b)] = pair.lora_a, pair.lora_b.T
    return lora_a, lora_b, rank


class EmbeddingLoRA:
    """Adds to a token's embedding. All adapters' A are one table, with a row for each token."""

    def __init__(self, layer: nn.Module, matrix: BaseMatrix, shape: SlotShape) -> None:
        self._matrix, (vocab_size, hidden_size), (num_slots, max_rank, *_) = (
            matrix,
            matrix.shape,
            shape,
        )
        width = num_slots * max_rank
        self._table = shape.zeros(vocab_size, width)
        # As an A, each of these picks one adapter's columns of the table.
        self._selectors = (
            shape.zeros(width, width).copy_(torch.eye(width)).view(num_slots, -1, width)
        )
        self._lora_b = shape.zeros(num_slots, max_rank, hidden_size)
        self._ranks = torch.zeros(num_slots, dtype=torch.int32, device=shape.device)
        self._bounds = torch.tensor([0, hidden_size], dtype=torch.int32)
        self.tensors = [self._table, self._selectors, self._lora_b, self._ranks]
        # Fine-grained TP has hooks between these two, which exchange tokens with other ranks.
        layer.register_forward_pre_hook(self._look_up, prepend=True)
        layer.register_forward_hook(self._add)

    def _look_up(self, layer: nn.Module, inputs: tuple[Tensor]) -> None:
        if is_forward_context_available() and TOKEN_SLOTS in (scratch := forward_pass_scratch()):
            scratch[self] = torch.embedding(self._table, inputs[0].flatten())

    def _add(self, layer: nn.Module, inputs: tuple[Tensor], base: Tensor) -> Tensor:
        scratch = forward_pass_scratch() if is_forward_context_available() else {}
        if (rows := scratch.pop(self, None)) is None:
            return base
        weights = self._selectors, self._lora_b, self._ranks, self._bounds
        added = ops.apply_lora(base.flatten(0, -2), rows, *weights, scratch[TOKEN_SLOTS])
        return added.view(base.shape)

    def load(self, slot: int, adapter: Adapter) -> None:
        """Copy an adapter into a slot."""
        pair, max_rank = adapter.weights.get(self._matrix.name), self._lora_b.shape[1]
        lora_a, self._lora_b[slot], self._ranks[slot] = _padded(
            pair, max_rank, *self._matrix.shape[::-1]
        )
        self._table[:, slot * max_rank : (slot + 1) * max_rank] = lora_a.T.contiguous()


class LmHeadLoRA:
    """Adds to the logits, before any soft cap. `slots` has the slot index for each row of them."""

    def __init__(
        self, processor: Any, matrix: BaseMatrix, shape: SlotShape, slots: StagingBuffer
    ) -> None:
        self._matrix, self._slots, (vocab_size, hidden_size) = matrix, slots, matrix.shape
        self._lora_a = shape.zeros(shape.num_slots, shape.max_rank, hidden_size)
        self._lora_b = shape.zeros(shape.num_slots, shape.max_rank, vocab_size)
        self._ranks = torch.zeros(shape.num_slots, dtype=torch.int32, device=shape.device)
        self._bounds = torch.tensor([0, vocab_size], dtype=torch.int32)
        self.tensors = [self._lora_a, self._lora_b, self._ranks]
        processor.apply_lora = self._add

    def _add(self, logits: Tensor, x: Tensor) -> Tensor:
        weights = self._lora_a, self._lora_b, self._ranks, self._bounds
        return ops.apply_lora(
            logits, x.to(self._lora_a.dtype), *weights, self._slots.tensor[: x.shape[0]]
        )

    def load(self, slot: int, adapter: Adapter) -> None:
        """Copy an adapter into a slot."""
        pair, max_rank = adapter.weights.get(self._matrix.name), self._lora_b.shape[1]
        self._lora_a[slot], self._lora_b[slot], self._ranks[slot] = _padded(
            pair, max_rank, *self._matrix.shape
        )


class ExpertsLoRA:
    """Holds this rank's share of the adapters of one MoE layer, for `ops.moe_experts_with_lora`."""

    def __init__(
        self, layer: Any, matrix: BaseMatrix, shape: SlotShape, token_slots: Callable[[int], Tensor]
    ) -> None:
        method, hidden_size = layer.quant_method, matrix.shape[2]
        size, max_rank, count = (
            method.intermediate_size,
            shape.max_rank,
            shape.num_slots * method.num_experts,
        )
        self._name, self._experts = matrix.name, list(range(method.num_experts))
        if method.exchange:
            placement = method.exchange.expert_map
            self._experts = [
                placement.physical_to_logical[index] for index in placement.local_range
            ]
        self._channels = slice(start := layer.moe_config.tp_rank * size, start + size)
        self._inputs = ("up",) if matrix.kind is MatrixKind.UNGATED_EXPERTS else ("gate", "up")
        self._padded_size = size + -size % ops.GATE_MULTIPLE
        self.tensors = [
            shape.zeros(count, len(self._inputs) * max_rank, hidden_size),
            shape.zeros(count, max_rank, len(self._inputs) * self._padded_size),
            shape.zeros(count, max_rank, size),
            shape.zeros(count, max_rank, hidden_size),
            torch.zeros(count, dtype=torch.int32, device=shape.device),
        ]
        method.lora_args = lambda num_tokens: (*self.tensors, token_slots(num_tokens))

    def load(self, slot: int, adapter: Adapter) -> None:
        """Copy an adapter into a slot."""
        by_tensor = zip(
            *(self._matrices_of(expert, adapter) for expert in self._experts), strict=True
        )
        for tensor, matrices in zip(self.tensors, by_tensor, strict=True):
            tensor.unflatten(0, (-1, len(self._experts)))[slot] = torch.stack(matrices).to(
                tensor.dtype
            )

    def _matrices_of(self, expert: int, adapter: Adapter) -> tuple[Tensor, ...]:
        (max_rank, size), hidden_size = self.tensors[2].shape[1:], self.tensors[3].shape[2]

        def shard(projection: str) -> LoRAWeights | None:
            if not (
                pair := adapter.weights.get(expert_projection_name(self._name, expert, projection))
            ):
                return None
            if projection == "down":
                return pair._replace(lora_a=pair.lora_a[:, self._channels])
            return pair._replace(lora_b=pair.lora_b[self._channels])

        inputs = (_padded(shard(x), max_rank, self._padded_size, hidden_size) for x in self._inputs)
        input_a, input_b, ranks = zip(*inputs, strict=True)
        down_a, down_b, rank = _padded(shard("down"), max_rank, hidden_size, size)
        return (
            torch.cat(input_a),
            torch.cat(input_b, 1),
            down_a,
            down_b,
            torch.tensor(max(rank, *ranks)),
        )


@contextmanager
def adapting_pooler(layers: Mapping[nn.Module, BaseMatrix], adapter: Adapter) -> Iterator[None]:
    """Apply an adapter to the linear `layers` of a pooler while the body runs."""
    with ExitStack() as hooks:
        for layer, matrix in layers.items():
            hooks.enter_context(
                layer.register_forward_hook(partial(_adapted, adapter, matrix.name))
            )
        yield


def _adapted(
    adapter: Adapter, name: str, layer: nn.Module, inputs: tuple[Tensor], result: Any
) -> Any:
    # vLLM's linear layers may return their bias too.
    base, *rest = result if isinstance(result, tuple) else (result,)
    x, out = inputs[0].float(), base.float()
    if replacement := adapter.replacements.get(name):
        bias: Any = layer.bias if replacement.bias is None else replacement.bias
        out = functional.linear(x, replacement.weight.to(x), None if bias is None else bias.to(x))
    if pair := adapter.weights.get(name):
        out = out + x @ pair.lora_a.to(x).T @ pair.lora_b.to(x).T
    return (out.to(base.dtype), *rest) if isinstance(result, tuple) else out.to(base.dtype)
