"""Self-tests of the collectives, eager and in a graph. Each rank runs them.

All ranks draw the same random numbers. So each knows the others' inputs, and computes the expected
result with no collective.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vllm_piton import ops
from vllm_piton.ops import PackedWeight
from vllm_piton.parallel.ranks import Ranks
from vllm_piton.selftest.calls import signature
from vllm_piton.selftest.compare import Bench, Outcome, Pair
from vllm_piton.selftest.graphs import GraphTrial, Inputs

_WIDTH = 256
# A decode step, and a prefill, for which a library may choose another algorithm.
_TOKEN_COUNTS = 1, 300


def _integers(bench: Bench, *shape: int) -> Tensor:
    """Return small integers in the bench's dtype, whose sums are exact in any order."""
    return torch.randint(-3, 4, shape, generator=bench.generator).to(bench.dtype)


def _check(
    bench: Bench,
    ranks: Ranks,
    operator: ops.Operator[..., Tensor],
    sizes: tuple[int, ...],
    expected: Callable[[Tensor], Tensor],
    *options: Any,
) -> Outcome:
    """Check `operator`. `expected` takes all ranks' inputs [world_size, num_tokens, *sizes]."""
    group, results = ranks.tp_group, []
    for num_tokens in _TOKEN_COUNTS:
        inputs = _integers(bench, group.size, num_tokens, *sizes)
        x = bench.both(inputs[group.rank]).on_device
        with bench.calling(signature(operator.name, [x])) as call:
            result = operator(x, *options, group.name)
        call.references = expected(inputs)
        results.append(Pair(result, call.references))
    return bench.compare(results, dtype=torch.float32)


def all_reduce(bench: Bench, ranks: Ranks) -> Outcome:
    """Check the sum over all ranks."""
    return _check(bench, ranks, ops.all_reduce, (_WIDTH,), lambda x: x.sum(0))


def all_gather(bench: Bench, ranks: Ranks) -> Outcome:
    """Check that every rank gets all ranks' inputs, in their order."""
    size = ranks.tp_group.size
    return _check(bench, ranks, ops.all_gather, (_WIDTH,), lambda x: x.transpose(0, 1), size)


def reduce_scatter(bench: Bench, ranks: Ranks) -> Outcome:
    """Check that every rank gets its shard of the sum."""
    rank, sizes = ranks.tp_group.rank, (ranks.tp_group.size, _WIDTH)
    return _check(bench, ranks, ops.reduce_scatter, sizes, lambda x: x.sum(0)[:, rank])


def all_to_all(bench: Bench, ranks: Ranks) -> Outcome:
    """Check that every rank gets its shard of each rank's input."""
    rank, sizes = ranks.tp_group.rank, (ranks.tp_group.size, _WIDTH)
    return _check(bench, ranks, ops.all_to_all, sizes, lambda x: x[:, :, rank].transpose(0, 1))


def ring_shift(bench: Bench, ranks: Ranks) -> Outcome:
    """Check that every rank gets the previous rank's input."""
    return _check(bench, ranks, ops.ring_shift, (_WIDTH,), lambda x: x[ranks.tp_group.rank - 1])


def broadcast(bench: Bench, ranks: Ranks) -> Outcome:
    """Check a broadcast of bytes from the last rank."""
    group = ranks.tp_group
    inputs = torch.randint(256, (group.size, 5000), generator=bench.generator, dtype=torch.uint8)
    x = bench.both(inputs[group.rank]).on_device
    with bench.calling(signature("broadcast", [x])):
        ops.broadcast(x, group.size - 1, group.name)
    return bench.compare([Pair(x, inputs[-1])])


def _row_parallel(bench: Bench, ranks: Ranks) -> tuple[Pair, slice]:
    """Return this rank's shard of a weight with the whole for the reference, and its columns.

    Each output is the sum of one input from each rank, so that the ranks' rounding does not add up.
    """
    group = ranks.tp_group
    orders = [torch.randperm(_WIDTH, generator=bench.generator) for _ in range(group.size)]
    shards = [torch.eye(_WIDTH, dtype=bench.dtype)[order] for order in orders]
    whole = ops.unpacked_weight(torch.cat(shards, dim=1))
    columns = slice(group.rank * _WIDTH, (group.rank + 1) * _WIDTH)
    return Pair(bench.weight(shards[group.rank]).on_device, whole), columns


def linear_all_reduce(bench: Bench, ranks: Ranks) -> Outcome:
    """Check the GEMM with an all-reduce, which a device may run as one kernel."""
    group, results = ranks.tp_group, []
    weight, columns = _row_parallel(bench, ranks)
    for num_tokens in _TOKEN_COUNTS:
        inputs, bias = _integers(bench, num_tokens, group.size * _WIDTH), _integers(bench, _WIDTH)
        x, options = bench.both(inputs[:, columns]).on_device, (_WIDTH, bench.dtype)
        # Only one rank adds the bias.
        own_bias = None if group.rank else bench.both(bias).on_device
        with bench.calling(signature("linear_all_reduce", [x])) as call:
            result = ops.linear_all_reduce(x, weight.on_device, own_bias, *options, group.name)
        call.references = ops.linear.reference(inputs, weight.for_reference, bias, *options)
        results.append(Pair(result, call.references))
    return bench.compare(results)


def replayed(bench: Bench, ranks: Ranks, fused: bool = False) -> Outcome:
    """Check a graph with a row-parallel GEMM and its all-reduce, `fused` or apart."""
    group = ranks.tp_group
    weight, columns = _row_parallel(bench, ranks)

    def forward(x: Tensor, shard: PackedWeight) -> Tensor:
        args = x[:, columns].sign(), shard, None, _WIDTH, x.dtype
        if fused:
            return ops.linear_all_reduce(*args, group.name) + 1
        return ops.all_reduce(ops.linear(*args), group.name) + 1

    def reference(x: Tensor, whole: PackedWeight) -> Tensor:
        return ops.linear(x.sign(), whole, None, _WIDTH, x.dtype) + 1

    inputs = Inputs(bench, group.size * _WIDTH)
    trial = GraphTrial(bench, forward, inputs, [weight], reference=reference)
    trial.run()
    return trial.outcome()


def replayed_exchanges(bench: Bench, ranks: Ranks) -> Outcome:
    """Check a graph with an all-to-all, a reduce-scatter and an all-gather."""
    group = ranks.tp_group
    shape = group.size, group.size, _WIDTH

    def forward(x: Tensor) -> Tensor:
        exchanged = ops.all_to_all(x.unflatten(1, shape)[:, group.rank].sign(), group.name)
        shard = ops.reduce_scatter(exchanged, group.name)
        return ops.all_gather(shard, group.size, group.name).flatten(1)

    def reference(x: Tensor) -> Tensor:
        return x.unflatten(1, shape).sign().sum(2).flatten(1)

    trial = GraphTrial(bench, forward, Inputs(bench, group.size**2 * _WIDTH), reference=reference)
    trial.run()
    return trial.outcome()
