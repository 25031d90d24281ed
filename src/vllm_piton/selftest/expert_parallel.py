"""Self-tests of MoE layers across ranks, by all-gather and by all-to-all (MC2 on Ascend).

Each rank has all experts for its reference, and so computes its expected result alone.
"""

from typing import Any, Literal

import torch
from torch import Tensor

from vllm_piton import ops
from vllm_piton.batch.staging_buffer import StagingBuffer
from vllm_piton.devices.interface.collectives import MoEShape
from vllm_piton.devices.interface.weights import WeightRole
from vllm_piton.errors import UnsupportedError
from vllm_piton.graph.capture import MAX_TRACE_TOKENS
from vllm_piton.parallel.expert_parallel import ExpertMap
from vllm_piton.parallel.ranks import Ranks
from vllm_piton.selftest.calls import signature
from vllm_piton.selftest.compare import Bench, Outcome, Pair
from vllm_piton.selftest.gemm import bound_of, matrix, stacked
from vllm_piton.selftest.graphs import NUM_TOKENS, GraphTrial, Inputs

Exchange = Literal["all-gather", "all-to-all"]
# MC2 takes no smaller hidden size on most chips.
_HIDDEN_SIZE, _INTERMEDIATE_SIZE, _NUM_LOCAL_EXPERTS, _TOP_K = 1024, 64, 2, 3
_GATE = _INTERMEDIATE_SIZE, "silu", 0.0, 0.0
# The last tokens of each step are padding.
_NUM_PADDING = 2
# Each rank must send 2 MiB to use fused MC2.
_FUSED_NUM_TOKENS = 512


class _Layer:
    """An MoE layer's routed experts, sharded over all ranks."""

    def __init__(self, bench: Bench, ranks: Ranks, exchange: Exchange, format: str) -> None:
        rank, size, device = ranks.tp_group.rank, ranks.tp_group.size, bench.device
        self._bench, self._exchange, self.group = bench, exchange, ranks.tp_group
        if exchange == "all-to-all":
            shape = MoEShape(size, _NUM_LOCAL_EXPERTS, _TOP_K, _HIDDEN_SIZE)
            if not device.collectives.all_to_all_token_range(shape):
                raise UnsupportedError(f"This device has no MoE all-to-all for {size} ranks")
            self.group = ranks.ep_group
        self.fused_group = ""
        self._num_experts = size * _NUM_LOCAL_EXPERTS
        # Round-robin, so that an expert's physical id differs from its logical one.
        by_rank = [range(first, self._num_experts, size) for first in range(size)]
        self._map = ExpertMap(by_rank, rank, device.torch_device)
        self._local, self._all = list[Any](), list[Any]()
        for sides in ((2 * _INTERMEDIATE_SIZE, _HIDDEN_SIZE), (_HIDDEN_SIZE, _INTERMEDIATE_SIZE)):
            matrices = [matrix(bench, format, *sides) for _ in range(self._num_experts)]
            local = bench.weight(stacked(matrices[rank::size]), WeightRole.EXPERTS)
            self._local += local.on_device, None
            self._all += ops.unpacked_weight(stacked(matrices)), None
        bench.generator.manual_seed(1 + rank)

    @property
    def weights(self) -> list[ops.PackedWeight]:
        """This rank's two stacks of experts."""
        return self._local[::2]

    def routing(self, num_tokens: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return random topk_weights, topk_ids and routing positions."""
        noise = torch.rand(num_tokens, self._num_experts, generator=self._bench.generator)
        weights, ids = noise.topk(_TOP_K)
        positions = torch.arange(num_tokens)[:, None]
        positions[-_NUM_PADDING:] = -1
        return weights, ids.int(), positions

    def __call__(
        self,
        x: Tensor,
        weights: Tensor,
        ids: Tensor,
        positions: Tensor,
        dp_num_tokens: Tensor | None = None,
        max_num_tokens: int = 0,
    ) -> Tensor:
        tables = self._map.logical_to_physical, self._map.physical_to_local
        placement = positions, *tables, self._map.is_identity, None, dp_num_tokens
        args: Any = x, weights, ids, *self._local, _NUM_LOCAL_EXPERTS, *_GATE, *placement
        group: Any = self.group.size, self.group.name
        if self._exchange == "all-gather":
            args += self.fused_group, 0
            result = ops.moe_all_gather(*args + group)
        else:
            args += (max_num_tokens,)
            result = ops.moe_all_to_all(*args + group)
        # A padding token's result is undefined.
        return result.masked_fill(positions < 0, 0)

    def reference(self, x: Tensor, weights: Tensor, ids: Tensor, positions: Tensor) -> Tensor:
        """Return the layer's result for this rank's tokens, from all experts."""
        args: Any = x, weights, ids, *self._all, self._num_experts, *_GATE
        return ops.moe_experts.reference(*args).masked_fill(positions < 0, 0)


def experts(
    bench: Bench, ranks: Ranks, exchange: Exchange, format: str = "float", uneven: bool = False
) -> Outcome:
    """Check the layer with as many tokens on each rank, or with `uneven` counts.

    MC2 leaves out padding tokens by a mask, but only if the counts are equal.
    """
    layer, results = _Layer(bench, ranks, exchange, format), []
    if uneven and not bench.device.collectives.supports_uneven_tokens:
        raise UnsupportedError("On this device all ranks pass equally many tokens")
    bounds: list[tuple[Any, ...]] = [()]
    if uneven:
        # The most tokens of a rank come with the step, or are a constant of the graph.
        bounds = [(torch.tensor([NUM_TOKENS]).int(),), (None, NUM_TOKENS)]
        bounds = bounds[: 1 + (exchange == "all-to-all")]
    num_tokens = NUM_TOKENS - uneven * (layer.group.rank * 3 % 5)
    for bound in bounds:
        x, (weights, ids, positions) = (
            bench.normal(num_tokens, _HIDDEN_SIZE),
            layer.routing(num_tokens),
        )
        args: Any = *(bench.both(t).on_device for t in (x, weights, ids, positions)), *bound
        with bench.calling(signature(f"experts by {exchange}", [x])) as call:
            result = layer(*args)
        call.references = layer.reference(x, weights, ids, positions)
        results.append(Pair(result, call.references))
    return bench.compare(results, bound_of(format))


def fused(bench: Bench, ranks: Ranks) -> Outcome:
    """Check the all-to-alls that `enable_fused_mc2` fuses with the GEMMs, on uneven counts."""
    layer, size = _Layer(bench, ranks, "all-gather", "float"), ranks.tp_group.size
    shape = MoEShape(size, _NUM_LOCAL_EXPERTS, _TOP_K, _HIDDEN_SIZE)
    if not bench.device.collectives.can_fuse_all_to_all(shape, layer.weights):
        raise UnsupportedError(f"This device has no fused MC2 for {size} ranks")
    layer.fused_group = ranks.new_group("fused_experts", 0).name
    x = bench.normal(_FUSED_NUM_TOKENS - layer.group.rank, _HIDDEN_SIZE)
    inputs = x, *layer.routing(len(x))
    args: Any = *(bench.both(t).on_device for t in inputs), torch.tensor([_FUSED_NUM_TOKENS]).int()
    with bench.calling(signature("experts by fused MC2", [x])) as call:
        result = layer(*args)
    call.references = layer.reference(*inputs)
    return bench.compare([Pair(result, call.references)], bound_of("float"))


def replayed(bench: Bench, ranks: Ranks, exchange: Exchange) -> Outcome:
    """Check the layer in a graph, with other routes in each replay."""
    layer, device = _Layer(bench, ranks, exchange, "float"), bench.device.torch_device
    ids = StagingBuffer("i", MAX_TRACE_TOKENS * _TOP_K, device)
    inputs = Inputs(bench, _HIDDEN_SIZE, ids, StagingBuffer("q", MAX_TRACE_TOKENS, device))

    def values(num_tokens: int) -> list[list[int]]:
        return [part.flatten().tolist() for part in layer.routing(num_tokens)[1:]]

    def routed(
        x: Tensor, flat_ids: Tensor, positions: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        count, weights = x.shape[0], x[:, :_TOP_K].float().sigmoid()
        return x, weights, flat_ids.view(-1, _TOP_K)[:count], positions[:count, None]

    trial = GraphTrial(
        bench,
        lambda *args: layer(*routed(*args)),
        inputs,
        inputs.vectors,
        values,
        lambda *args: layer.reference(*routed(*args)),
    )
    trial.run([values(NUM_TOKENS) for _ in range(3)])
    return trial.outcome()
