"""The CPU's shared-memory collectives. Each rank is a thread that opens the file separately."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.kernels import (
    assert_same_bits,
    float_types,
    generators,
    normal,
    run_on,
    strided,
)
from vllm_piton import ops
from vllm_piton.devices.cpu import _native
from vllm_piton.devices.cpu.collectives import collective_kernels
from vllm_piton.devices.cpu.kernels import eager_kernels

world_sizes = st.integers(2, 4)
# The larger shapes take several rounds through the shared memory, across tokens and within one.
shapes = st.sampled_from([(1, 1), (3, 97), (70, 4100), (2, 300_001)])


def links(world_size):
    """Yield a link for each rank of a new group."""
    file = os.memfd_create("test")
    try:
        os.ftruncate(file, _native.Link.file_bytes(world_size))
        for rank in range(world_size):
            with Path(f"/proc/self/fd/{file}").open("r+b") as rank_file:
                yield _native.Link(rank_file.fileno(), rank, world_size)
    finally:
        os.close(file)


def on_all_ranks(device, world_size, function):
    """Call `function(rank)` on every rank at once, and return the results."""

    def as_rank(rank, link):
        runtime = _native.Runtime(device.instruction_set, 1 + rank % 2)
        with ops.use_kernels(
            {**eager_kernels(runtime), **collective_kernels(runtime, {"g": link})}
        ):
            return function(rank)

    with ThreadPoolExecutor(world_size) as pool:
        return list(pool.map(as_rank, range(world_size), list(links(world_size))))


def sum_in_rank_order(terms):
    """Sum in rank order in float32, and round once."""
    return sum(term.float() for term in terms).to(terms[0].dtype)


@given(generators, world_sizes, shapes, float_types)
def test_each_rank_gets_its_part_with_the_same_bits(device, generator, world_size, shape, dtype):
    x = normal(generator, world_size, shape[0], world_size, shape[1], dtype=dtype)

    def all_five(rank):
        first = strided(x[rank, :, 0])
        return (
            ops.all_reduce(first, "g"),
            ops.all_gather(first, world_size, "g"),
            ops.reduce_scatter(strided(x[rank]), "g"),
            ops.all_to_all(x[rank], "g"),
            ops.ring_shift(first, "g"),
        )

    for rank, results in enumerate(on_all_ranks(device, world_size, all_five)):
        firsts, shards = x[:, :, 0], x[:, :, rank]
        expected = (
            sum_in_rank_order(firsts),
            firsts.transpose(0, 1),
            sum_in_rank_order(shards),
            shards.transpose(0, 1),
        )
        for pair in zip(results, (*expected, firsts[rank - 1]), strict=True):
            assert_same_bits(*pair)


@given(generators, world_sizes, shapes, float_types)
def test_dispatch_and_combine_move_tokens_only_to_and_from_their_experts(
    device, generator, world_size, shape, dtype
):
    x = normal(generator, world_size, *shape, dtype=dtype)
    experts = torch.randint(
        -1, 3 * world_size, (shape[0], world_size, 2), generator=generator
    ).int()

    def there_and_back(rank):
        arrived = ops.dispatch(x[rank], experts, 3, "g")
        is_local = (experts // 3 == rank).any(-1, keepdim=True)
        return ops.combine((arrived * 2**rank).where(is_local, torch.nan), experts, 3, "g")

    for rank, result in enumerate(on_all_ranks(device, world_size, there_and_back)):
        visits = [
            (experts[:, rank] // 3 == owner).any(-1, keepdim=True) for owner in range(world_size)
        ]
        terms = [(x[rank] * 2**owner).where(went, 0) for owner, went in enumerate(visits)]
        assert_same_bits(result, sum_in_rank_order(terms))


@pytest.mark.parametrize("count", [1, (3 << 20) + 5])
def test_broadcast_copies_the_root_to_all_ranks(device, count):
    x = torch.randint(256, (3, count), generator=torch.Generator().manual_seed(0)).to(torch.uint8)
    expected = x[1].clone()
    on_all_ranks(device, 3, lambda rank: ops.broadcast(x[rank], 1, "g"))
    assert (x == expected).all()


@given(generators, st.sampled_from([1, 5, 700]), float_types)
def test_linear_all_reduce_has_the_bits_of_the_unfused_operators(
    device, generator, num_tokens, dtype
):
    x, bias = normal(generator, 2, num_tokens, 40, dtype=dtype), normal(generator, 800, dtype=dtype)
    weights = [device.weights.pack(normal(generator, 800, 40, dtype=dtype)) for _ in range(2)]

    def both_ways(rank):
        args = x[rank], weights[rank], None if rank else bias, 800, dtype
        return ops.linear_all_reduce(*args, "g"), ops.all_reduce(ops.linear(*args), "g")

    for fused, apart in on_all_ranks(device, 2, both_ways):
        assert_same_bits(fused, apart)


def test_a_rank_that_has_ended_is_an_error_and_no_hang(device):
    link, other = links(2)
    del other
    with pytest.raises(ValueError, match="another rank of the group has ended"):
        device.runtime.all_reduce(link, torch.ones(1, 4), torch.ones(1, 4), "g")


@given(generators, st.integers(1, 30), st.integers(1, 5))
def test_map_experts_equals_its_reference(device, generator, num_tokens, num_replicas):
    table = torch.randint(-1, 50, (9, num_replicas), generator=generator).int()
    topk_ids = torch.randint(-1, 9, (num_tokens, 2, 3), generator=generator).int()[:, 1]
    replica_keys = torch.randint(-1, 20, (num_tokens, 2, 1), generator=generator)[:, 1]
    loads = torch.ones(2, 9, dtype=torch.int64)
    for maybe_keys in (replica_keys, None):
        result = run_on(device, ops.map_experts, topk_ids, table, maybe_keys, loads[0])
        assert torch.equal(result, ops.map_experts.reference(topk_ids, table, maybe_keys, loads[1]))
    assert torch.equal(*loads)
    with pytest.raises(ValueError, match="an expert is outside the table"):
        run_on(device, ops.map_experts, topk_ids + 10, table, replica_keys, None)


def test_an_embedding_shard_gives_zeros_for_other_ids(device):
    table = normal(torch.Generator().manual_seed(0), 40, 24)
    arguments = 40, 24, torch.float32, 100
    ids = torch.tensor([0, 99, 100, 139, 140])
    embeddings = run_on(device, ops.embedding, ids, device.weights.pack(table.clone()), *arguments)
    assert torch.equal(embeddings[2:4], table[[0, 39]]) and not embeddings[[0, 1, 4]].any()
    assert torch.equal(
        embeddings, ops.embedding.reference(ids, ops.unpacked_weight(table), *arguments)
    )
