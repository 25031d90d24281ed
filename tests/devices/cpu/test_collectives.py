"""The collectives in shared memory. Each rank is a thread, with its own opening of the file."""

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

sizes = st.integers(2, 4)
# The larger ones take several rounds, by rows and within a row.
shapes = st.sampled_from([(1, 1), (3, 97), (70, 4100), (2, 300_001)])


def links(size):
    file = os.memfd_create("test")
    try:
        os.ftruncate(file, _native.Link.file_bytes(size))
        for rank in range(size):
            with Path(f"/proc/self/fd/{file}").open("r+b") as own:
                yield _native.Link(own.fileno(), rank, size)
    finally:
        os.close(file)


def together(device, size, function):
    def as_rank(rank, link):
        runtime = _native.Runtime(device.instruction_set, 1 + rank % 2)
        with ops.use_kernels(
            {**eager_kernels(runtime), **collective_kernels(runtime, {"g": link})}
        ):
            return function(rank)

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(as_rank, range(size), list(links(size))))


def in_order(terms):
    return sum(each.float() for each in terms).to(terms[0].dtype)


@given(generators, sizes, shapes, float_types)
def test_each_rank_gets_its_part_with_the_same_bits(device, generator, size, shape, dtype):
    x = normal(generator, size, shape[0], size, shape[1], dtype=dtype)

    def all_five(rank):
        first = strided(x[rank, :, 0])
        return (
            ops.all_reduce(first, "g"),
            ops.all_gather(first, size, "g"),
            ops.reduce_scatter(strided(x[rank]), "g"),
            ops.all_to_all(x[rank], "g"),
            ops.ring_shift(first, "g"),
        )

    for rank, results in enumerate(together(device, size, all_five)):
        firsts, own = x[:, :, 0], x[:, :, rank]
        expected = in_order(firsts), firsts.transpose(0, 1), in_order(own), own.transpose(0, 1)
        for pair in zip(results, (*expected, firsts[rank - 1]), strict=True):
            assert_same_bits(*pair)


@given(generators, sizes, shapes, float_types)
def test_rows_pass_only_to_and_from_their_experts(device, generator, size, shape, dtype):
    x = normal(generator, size, *shape, dtype=dtype)
    experts = torch.randint(-1, 3 * size, (shape[0], size, 2), generator=generator).int()

    def there_and_back(rank):
        arrived = ops.dispatch(x[rank], experts, 3, "g")
        is_own = (experts // 3 == rank).any(-1, keepdim=True)
        return ops.combine((arrived * 2**rank).where(is_own, torch.nan), experts, 3, "g")

    for rank, result in enumerate(together(device, size, there_and_back)):
        visits = [(experts[:, rank] // 3 == owner).any(-1, keepdim=True) for owner in range(size)]
        terms = [(x[rank] * 2**owner).where(went, 0) for owner, went in enumerate(visits)]
        assert_same_bits(result, in_order(terms))


@pytest.mark.parametrize("count", [1, (3 << 20) + 5])
def test_a_broadcast(device, count):
    x = torch.randint(256, (3, count), generator=torch.Generator().manual_seed(0)).to(torch.uint8)
    expected = x[1].clone()
    together(device, 3, lambda rank: ops.broadcast(x[rank], 1, "g"))
    assert (x == expected).all()


@given(generators, st.sampled_from([1, 5, 700]), float_types)
def test_a_fused_reduction_has_the_bits_of_its_two_halves(device, generator, rows, dtype):
    x, bias = normal(generator, 2, rows, 40, dtype=dtype), normal(generator, 800, dtype=dtype)
    weights = [device.weights.pack(normal(generator, 800, 40, dtype=dtype)) for _ in range(2)]

    def both_ways(rank):
        given = x[rank], weights[rank], None if rank else bias, 800, dtype
        return ops.linear_all_reduce(*given, "g"), ops.all_reduce(ops.linear(*given), "g")

    for fused, apart in together(device, 2, both_ways):
        assert_same_bits(fused, apart)


def test_a_rank_that_has_ended_is_an_error_and_no_hang(device):
    link, other = links(2)
    del other
    with pytest.raises(ValueError, match="another rank of the group has ended"):
        device.runtime.all_reduce(link, torch.ones(1, 4), torch.ones(1, 4), "g")


@given(generators, st.integers(1, 30), st.integers(1, 5))
def test_assign(device, generator, rows, columns):
    table = torch.randint(-1, 50, (9, columns), generator=generator).int()
    chosen = torch.randint(-1, 9, (rows, 2, 3), generator=generator).int()[:, 1]
    keys = torch.randint(-1, 20, (rows, 2, 1), generator=generator)[:, 1]
    loads = torch.ones(2, 9, dtype=torch.int64)
    for own_keys in (keys, None):
        result = run_on(device, ops.map_experts, chosen, table, own_keys, loads[0])
        assert torch.equal(result, ops.map_experts.reference(chosen, table, own_keys, loads[1]))
    assert torch.equal(*loads)
    with pytest.raises(ValueError, match="an expert is outside the table"):
        run_on(device, ops.map_experts, chosen + 10, table, keys, None)


def test_a_part_of_an_embedding_has_zeros_for_other_ids(device):
    table = normal(torch.Generator().manual_seed(0), 40, 24)
    arguments = 40, 24, torch.float32, 100
    ids = torch.tensor([0, 99, 100, 139, 140])
    rows = run_on(device, ops.embedding, ids, device.weights.pack(table.clone()), *arguments)
    assert torch.equal(rows[2:4], table[[0, 39]]) and not rows[[0, 1, 4]].any()
    assert torch.equal(rows, ops.embedding.reference(ids, ops.unpacked_weight(table), *arguments))
