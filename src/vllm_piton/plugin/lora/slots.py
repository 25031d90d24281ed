"""The `--max-loras` adapter slots on the device: fixed buffers that a captured graph reads."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.linear import RowParallelLinear

from vllm_piton import ops
from vllm_piton.attention_metadata.builder import TokenLayout
from vllm_piton.attention_metadata.per_token import PerTokenBuilder
from vllm_piton.batch.inputs import BufferLimits
from vllm_piton.batch.staging_buffer import StagingBuffer, StepInput
from vllm_piton.batch.step import Span
from vllm_piton.parallel.group import Group
from vllm_piton.plugin.layers.basic import PackedLinearMethod
from vllm_piton.plugin.layers.finegrained_tp import finegrained_tp_of
from vllm_piton.plugin.layers.step_context import forward_pass_scratch
from vllm_piton.plugin.lora.adapter import Adapter
from vllm_piton.plugin.lora.base_matrix import LM_HEAD, MatrixKind
from vllm_piton.plugin.lora.other_layers import (
    TOKEN_SLOTS,
    EmbeddingLoRA,
    ExpertsLoRA,
    LmHeadLoRA,
    SlotShape,
    adapting_pooler,
)
from vllm_piton.plugin.lora.targets import LoRATarget, LoRATargets, Submatrix

_NO_ADAPTER = -1


def _shifted(extent: range, offset: int) -> range:
    return range(extent.start + offset, extent.stop + offset)


def _unshard_outputs(targets: Sequence[LoRATarget], dp: Group, n: int) -> list[LoRATarget]:
    """Return a column-parallel layer's targets for the `n` outputs of each DP rank in turn."""
    return [
        LoRATarget(
            name, Submatrix(_shifted(rows, step * len(rows)), columns), _shifted(outputs, peer * n)
        )
        for peer, step in enumerate(range(-dp.rank, dp.size - dp.rank))
        for name, (rows, columns), outputs in targets
    ]


def _unshard_inputs(target: LoRATarget, dp: Group) -> LoRATarget:
    """Return a row-parallel layer's target, widened to the inputs of all DP ranks."""
    rows, columns = target.submatrix
    first = columns.start - dp.rank * len(columns)
    return target._replace(submatrix=Submatrix(rows, range(first, first + dp.size * len(columns))))


class _LayerLoRA:
    """One linear layer's LoRA weights for all slots. A call adds their product to the layer's.

    A DP rank has only the adapters of its own requests. So if fine-grained TP shards the layer
    across DP ranks, each rank computes the whole low-rank product for its own tokens.
    """

    def __init__(
        self,
        layer: Any,
        targets: Sequence[LoRATarget],
        sizes: tuple[int, int],
        limits: BufferLimits,
        token_slots: Callable[[int], Tensor],
    ) -> None:
        """`token_slots` maps a number of tokens to each one's slot index."""
        method, (num_slots, max_rank), tp = layer.quant_method, sizes, finegrained_tp_of(layer)
        k, n = method.in_features, method.out_features
        self._dp, self._token_group = dp, _ = tp.dp_group, tp.token_group
        self._is_row_parallel = isinstance(layer, RowParallelLinear)
        if self._is_row_parallel:
            targets = [_unshard_inputs(target, dp) for target in targets]
            k = k * dp.size
        else:
            targets, n = _unshard_outputs(targets, dp, n), n * dp.size
        self._targets, self._token_slots = targets, token_slots
        self._lora_a = torch.zeros(
            num_slots, len(targets) * max_rank, k, dtype=method.dtype, device=limits.device
        )
        self._lora_b = self._lora_a.new_zeros(num_slots, max_rank, n)
        self._ranks = self._lora_a.new_zeros(num_slots, dtype=torch.int32)
        self._bounds = torch.tensor(
            [0, *(x.outputs.start for x in targets[1:]), n], dtype=torch.int32
        )
        method.apply_lora = self

    @property
    def tensors(self) -> list[Tensor]:
        return [self._lora_a, self._lora_b, self._ranks]

    def __call__(self, base: Tensor, x: Tensor) -> Tensor:
        dp = self._dp
        if dp.size == 1:
            return self._apply(base, x)
        if self._is_row_parallel:
            local_x = dp.to_token_shards(x)
            # The layer's reduction over the DP ranks follows.
            return base + dp.scatter_into_zeros(self._apply(dp.local_tokens(base) * 0, local_x))
        unsharded = self._apply(dp.to_token_shards(base), dp.local_tokens(x))
        return dp.to_column_shards(unsharded)

    def _apply(self, base: Tensor, x: Tensor) -> Tensor:
        group = self._token_group
        slots = group.local_tokens(self._token_slots(x.shape[0] * group.size))
        weights = self._lora_a, self._lora_b, self._ranks, self._bounds
        return ops.apply_lora(base, x, *weights, slots.contiguous())

    def load(self, slot: int, adapter: Adapter) -> None:
        lora_a, lora_b = (
            torch.zeros(x.shape[1:], dtype=x.dtype) for x in (self._lora_a, self._lora_b)
        )
        max_rank = 0
        for target_a, (name, (rows, columns), outputs) in zip(
            lora_a.split(len(lora_b)), self._targets, strict=True
        ):
            if pair := adapter.weights.get(name):
                rank = len(pair.lora_a)
                target_a[:rank] = pair.lora_a[:, columns.start : columns.stop]
                lora_b[:rank, outputs.start : outputs.stop] = pair.lora_b[rows.start : rows.stop].T
                max_rank = max(max_rank, rank)
        self._lora_a[slot], self._lora_b[slot], self._ranks[slot] = lora_a, lora_b, max_rank


class LoRASlots(PerTokenBuilder):
    """Loads a step's adapters into slots, and builds each token's slot index [num_tokens].

    The scheduler never puts more adapters in a step than there are slots.
    """

    def __init__(
        self, targets: LoRATargets, shape: SlotShape, limits: BufferLimits, max_num_logits: int
    ) -> None:
        super().__init__("i", limits, self._slots_of, _NO_ADAPTER)
        shape = shape._replace(max_rank=shape.max_rank + -shape.max_rank % ops.LORA_RANK_MULTIPLE)
        sizes = num_slots, _ = shape.num_slots, shape.max_rank
        # The slot index for each row of the logits, and the step whose tokens those rows are.
        self.logit_buffer = StagingBuffer(
            "i", max(max_num_logits, limits.max_num_tokens), limits.device
        )
        self._layout: TokenLayout | None = None
        self._encoder_slot, self._device = _NO_ADAPTER, limits.device
        self._layers: list[Any] = [
            _LayerLoRA(
                layer,
                layer_targets,
                sizes,
                limits,
                self._encoder_slots if layer in targets.encoder_layers else self.view,
            )
            for layer, layer_targets in targets.by_layer.items()
            if isinstance(layer.quant_method, PackedLinearMethod)
        ]
        self._pooler_layers = {}
        for module, matrix in targets.by_module.items():
            if matrix.kind is MatrixKind.POOLER:
                self._pooler_layers[module] = matrix
            elif matrix.kind is MatrixKind.EMBEDDING:
                self._layers.append(EmbeddingLoRA(module, matrix, shape))
            elif matrix.name == LM_HEAD:
                self._layers.append(LmHeadLoRA(module, matrix, shape, self.logit_buffer))
            else:
                self._layers.append(ExpertsLoRA(module, matrix, shape, self.view))
        self._num_slots = num_slots
        # The least recently used first.
        self._slot_by_digest: dict[str, int] = {}

    @property
    def weights(self) -> list[Tensor]:
        """The device tensors that hold the adapters of all slots."""
        return [tensor for layer in self._layers for tensor in layer.tensors]

    def inputs(self) -> list[StepInput]:
        return [*super().inputs(), *self.weights]

    def fill(self, layout: TokenLayout) -> None:
        adapters = filter(None, (span.request.lora_request for span in layout.step.spans))
        needed = {adapter.digest: adapter for adapter in adapters}
        # Resident adapters go first, so that none of them is evicted for another of this step.
        for digest in sorted(needed, key=lambda digest: digest not in self._slot_by_digest):
            self._use(needed[digest])
        self._layout = layout
        super().fill(layout)

    def model_kwargs(self, token_ids: Tensor) -> dict[str, Any]:
        """Leave the tokens' slots for the embedding, which a drafter may share. Return nothing."""
        forward_pass_scratch()[TOKEN_SLOTS] = self.view(token_ids.shape[0])
        return {}

    def select_logits(self, token_indices: Sequence[int]) -> None:
        """Write the slots of the last step's tokens for which the `lm_head` is about to run."""
        assert self._layout
        slots = [slot for span in self._layout.step.spans for slot in self._slots_of(span)]
        gathered = self._layout.to_gathered(slots, _NO_ADAPTER)
        self.logit_buffer.write([gathered[index] for index in token_indices])

    def adapting_pooler(self, adapter: Adapter) -> AbstractContextManager[None]:
        """Return the context in which the model's pooler computes with an adapter's layers."""
        return adapting_pooler(self._pooler_layers, adapter)

    @contextmanager
    def adapting_encoder(self, adapter: Adapter) -> Iterator[None]:
        """Apply an adapter to an encoder-decoder model's encoder and cross-attention KV."""
        self._encoder_slot = self._use(adapter)
        try:
            yield
        finally:
            self._encoder_slot = _NO_ADAPTER

    def _encoder_slots(self, num_tokens: int) -> Tensor:
        return torch.full((num_tokens,), self._encoder_slot, dtype=torch.int32, device=self._device)

    def _use(self, adapter: Adapter) -> int:
        """Return an adapter's slot, loading it if it has none, and mark that as recently used."""
        slot = self._slot_by_digest.pop(adapter.digest, None)
        self._slot_by_digest[adapter.digest] = slot = self._load(adapter) if slot is None else slot
        return slot

    def _load(self, adapter: Adapter) -> int:
        """Copy an adapter into a free or else the least recently used slot, and return the slot."""
        resident = self._slot_by_digest
        is_full = len(resident) == self._num_slots
        slot = resident.pop(next(iter(resident))) if is_full else len(resident)
        for layer in self._layers:
            layer.load(slot, adapter)
        return slot

    def _slots_of(self, span: Span) -> list[int]:
        adapter = span.request.lora_request
        return [self._slot_by_digest[adapter.digest] if adapter else _NO_ADAPTER] * len(span.tokens)
