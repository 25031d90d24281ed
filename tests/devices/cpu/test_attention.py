from dataclasses import dataclass
from itertools import accumulate

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.kernels import (
    assert_same_bits,
    cpu,
    float_types,
    generators,
    normal,
    run_on,
    strided,
)
from tests.support.kv_caches import blank_kv_cache, kv_scale_modes, random_block_table
from vllm_piton import ops
from vllm_piton.kv_cache.spec import KVBlockShape


@dataclass
class Case:
    shape: KVBlockShape
    lengths: list
    counts: list
    table: torch.Tensor
    slots: torch.Tensor
    keys: torch.Tensor
    values: torch.Tensor
    query: torch.Tensor
    options: tuple

    def blank_cache(self, device):
        return blank_kv_cache(device, self.shape, self.table.numel())

    def attend(self, device, query=None, requests=None, causal=True):
        """On the references if there is no device. A request is (index, length, query count)."""
        query = self.query if query is None else query
        requests = requests or zip(range(len(self.table)), self.lengths, self.counts, strict=True)
        indices, lengths, counts = zip(*requests, strict=True)
        cache = self.blank_cache(device)
        out = query.new_empty((*query.shape[:2], self.shape.head_size_v))
        log_sum_exp = torch.empty(query.shape[:2])
        with ops.use_kernels(device.kernels if device else {}):
            ops.write_kv_cache(self.keys, self.values, *cache, self.slots)
            ops.paged_attention(
                out,
                log_sum_exp,
                query,
                *cache,
                torch.tensor([0, *accumulate(counts)], dtype=torch.int32),
                torch.tensor(lengths, dtype=torch.int32),
                self.table[list(indices)],
                *self.options,
                causal,
            )
        return out, log_sum_exp


@st.composite
def cases(draw):
    generator, dtype = draw(generators), draw(float_types)
    widths = st.sampled_from([1, 7, 32, 40, 64, 129])
    size, heads = draw(st.sampled_from([32, 64, 96])), draw(st.integers(1, 3))
    shape = KVBlockShape(
        size, heads, draw(widths), draw(widths), dtype, scaled_by=draw(kv_scale_modes)
    )
    query_heads = heads * draw(st.sampled_from([1, 2, 3, 7, 13]))

    length = st.one_of(st.integers(1, 70), st.sampled_from([256, 257, 300, 601]))
    lengths = draw(st.lists(length, min_size=1, max_size=3))
    counts = [draw(st.one_of(st.just(1), st.integers(1, min(n, 120)))) for n in lengths]
    table, slots = random_block_table(generator, lengths, size)

    def per_head():
        return normal(generator, query_heads) if draw(st.booleans()) else None

    slopes = per_head()
    options = (
        shape.head_size**-0.5,
        draw(st.sampled_from([0, 0, 1, 19, 64, 290])),
        draw(st.sampled_from([0.0, 0.0, 1.5])),
        per_head(),
        None if slopes is None else slopes.abs() / 16,
    )
    return Case(
        shape,
        lengths,
        counts,
        table,
        slots,
        strided(normal(generator, len(slots), heads, shape.head_size, dtype=dtype)),
        strided(normal(generator, len(slots), heads, shape.head_size_v, dtype=dtype)),
        strided(normal(generator, sum(counts), query_heads, shape.head_size, dtype=dtype, scale=2)),
        options,
    )


def assert_equals_reference(device, case, **options):
    out, log_sum_exp = case.attend(device, **options)
    expected, expected_log_sum_exp = case.attend(None, **options)
    # Softmax weights are rounded to the cache's type before they meet the values.
    epsilon, of_scores = max(torch.finfo(out.dtype).eps, 1e-5), 1e-5
    if case.shape.scaled_by and out.dtype == torch.bfloat16:
        # So may be the keys and values that int8 stands for.
        epsilon = of_scores = 6 * epsilon
    torch.testing.assert_close(out, expected, rtol=epsilon, atol=epsilon)
    torch.testing.assert_close(log_sum_exp, expected_log_sum_exp, rtol=of_scores, atol=of_scores)


@given(cases())
def test_attention_over_a_written_cache_equals_its_reference(device, case):
    assert_equals_reference(device, case)


@given(cases())
def test_rows_that_see_later_ones_keep_their_windows(device, case):
    case.options = *case.options[:4], None
    assert_equals_reference(device, case, causal=False)


@given(cases(), st.booleans(), st.data())
def test_attention_to_a_part_of_the_keys_equals_its_reference(device, case, causal, data):
    scale, _, soft_cap, *_ = case.options
    case.options = scale, 0, soft_cap, None, None
    lengths = [data.draw(st.sampled_from([0, n, n if causal else 1])) for n in case.lengths]
    requests = list(zip(range(len(lengths)), lengths, case.counts, strict=True))
    assert_equals_reference(device, case, requests=requests, causal=causal)


@given(generators, float_types, st.integers(1, 20), st.sampled_from([1, 40, 129, 300]))
def test_merging_equals_its_reference(device, generator, dtype, parts, width):
    results = normal(generator, 5, parts, 3, width, dtype=dtype)
    sums = normal(generator, 5, parts, 3, scale=30)
    sums[sums < -20], sums[0] = -torch.inf, -torch.inf
    own, true = ((results.new_empty(5, 3, width), strided(torch.empty(5, 3))) for _ in range(2))
    run_on(device, ops.merge_attention, *own, results, sums)
    ops.merge_attention.reference(*true, results, sums)
    assert not own[0][0].any()
    epsilon = max(torch.finfo(dtype).eps, 1e-5)
    torch.testing.assert_close(own, true, rtol=epsilon, atol=epsilon)


@given(cases(), st.sampled_from([1, 3, 16]), st.data())
def test_a_query_has_the_same_bits_in_any_chunk_on_any_threads(device, case, threads, data):
    together = case.attend(device)
    count, length = case.counts[0], case.lengths[0]
    start = data.draw(st.integers(0, count - 1))
    for end in (start + 1, count):
        request = 0, length - (count - end), end - start
        apart = case.attend(cpu(device.instruction_set, threads), case.query[start:end], [request])
        assert_same_bits(apart[0], together[0][start:end])
        assert_same_bits(apart[1], together[1][start:end])


@given(cases())
def test_a_row_with_slot_minus_one_writes_nothing(device, case):
    cache = case.blank_cache(device)
    run_on(
        device, ops.write_kv_cache, case.keys, case.values, *cache, torch.full_like(case.slots, -1)
    )
    assert all((view.view(torch.uint8) == 255).all() for view in cache.views)


@given(cases().filter(lambda case: case.shape.head_size > 1), generators, st.booleans())
def test_rotary_write_cache_has_the_bits_of_its_two_parts(device, case, generator, interleaved):
    rows, width = len(case.slots), case.shape.head_size
    query = normal(generator, rows, 2, width, dtype=case.shape.dtype)
    cos_sin = normal(generator, 9, width // 2 * 2, dtype=case.shape.dtype)
    rotation = torch.randint(9, (rows,), generator=generator), cos_sin, interleaved
    turned, key = ops.rotary.reference(query, case.keys, *rotation)

    for kernels_of in (device, None):
        apart, fused = case.blank_cache(kernels_of), case.blank_cache(kernels_of)
        with ops.use_kernels(kernels_of.kernels if kernels_of else {}):
            ops.write_kv_cache(key, case.values, *apart, case.slots)
            out = ops.rope_write_kv_cache(
                query, case.keys, *rotation, case.values, *fused, case.slots
            )
        assert_same_bits(out, turned)
        for views in zip(fused.views, apart.views, strict=True):
            assert_same_bits(*views)


@pytest.mark.parametrize("at", [32, 18, 41])
def test_a_nan_does_not_reach_earlier_rows_wherever_a_block_ends_among_a_part(device, at):
    shape = KVBlockShape(32, 1, 8, 8, torch.float32)
    keys, values = normal(torch.Generator(), 2, 45, 1, 8)
    query, values[at, 0, 5] = normal(torch.Generator(), 45, 5, 8), torch.nan
    table, options = torch.tensor([[0, 1]], dtype=torch.int32), (1.0, 0, 0.0, None, None)
    out, _ = Case(shape, [45], [45], table, torch.arange(45), keys, values, query, options).attend(
        device
    )
    assert out[:at].isfinite().all()
    assert out[at:, :, 5].isnan().all()
