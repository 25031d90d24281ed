"""The CPU's paged attention, KV cache writes and attention merging, against their references."""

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
from tests.support.kv_caches import blank_kv_cache, kv_quantizations, random_block_table
from vllm_piton import ops
from vllm_piton.kv_cache.spec import KVBlockShape


@dataclass
class Case:
    """A batch of requests, with the keys and values of all their tokens and their queries."""

    shape: KVBlockShape
    seq_lens: list
    query_lens: list
    block_table: torch.Tensor
    slot_mapping: torch.Tensor
    keys: torch.Tensor
    values: torch.Tensor
    query: torch.Tensor
    options: tuple

    def blank_cache(self, device):
        return blank_kv_cache(device, self.shape, self.block_table.numel())

    def attend(self, device, query=None, requests=None, causal=True, has_lse=True):
        """Write the KV cache, run attention, and return the output and the log-sum-exp.

        Without a `device` the references run. A request is (index, seq_len, query_len).
        """
        query = self.query if query is None else query
        requests = requests or zip(
            range(len(self.block_table)), self.seq_lens, self.query_lens, strict=True
        )
        indices, seq_lens, query_lens = zip(*requests, strict=True)
        kv_cache = self.blank_cache(device)
        out = query.new_empty((*query.shape[:2], self.shape.head_size_v))
        log_sum_exp = torch.empty(query.shape[:2]) if has_lse else None
        with ops.use_kernels(device.kernels if device else {}):
            ops.write_kv_cache(self.keys, self.values, *kv_cache, self.slot_mapping)
            ops.paged_attention(
                out,
                log_sum_exp,
                query,
                *kv_cache,
                torch.tensor([0, *accumulate(query_lens)], dtype=torch.int32),
                torch.tensor(seq_lens, dtype=torch.int32),
                self.block_table[list(indices)],
                *self.options,
                causal,
            )
        return out, log_sum_exp


@st.composite
def cases(draw):
    generator, dtype = draw(generators), draw(float_types)
    head_sizes = st.sampled_from([1, 7, 32, 40, 64, 129])
    block_size, num_kv_heads = draw(st.sampled_from([32, 64, 96])), draw(st.integers(1, 3))
    shape = KVBlockShape(
        block_size,
        num_kv_heads,
        draw(head_sizes),
        draw(head_sizes),
        dtype,
        **draw(kv_quantizations),
    )
    query_heads = num_kv_heads * draw(st.sampled_from([1, 2, 3, 7, 13]))

    seq_len = st.one_of(st.integers(1, 70), st.sampled_from([256, 257, 300, 601]))
    seq_lens = draw(st.lists(seq_len, min_size=1, max_size=3))
    query_lens = [draw(st.one_of(st.just(1), st.integers(1, min(n, 120)))) for n in seq_lens]
    block_table, slot_mapping = random_block_table(generator, seq_lens, block_size)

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
        seq_lens,
        query_lens,
        block_table,
        slot_mapping,
        strided(normal(generator, len(slot_mapping), num_kv_heads, shape.head_size, dtype=dtype)),
        strided(normal(generator, len(slot_mapping), num_kv_heads, shape.head_size_v, dtype=dtype)),
        strided(
            normal(generator, sum(query_lens), query_heads, shape.head_size, dtype=dtype, scale=2)
        ),
        options,
    )


def assert_equals_reference(device, case, **options):
    out, log_sum_exp = case.attend(device, **options)
    expected, expected_log_sum_exp = case.attend(None, **options)
    # Softmax weights are rounded to the KV cache's dtype before they multiply the values.
    epsilon, lse_epsilon = max(torch.finfo(out.dtype).eps, 1e-5), 1e-5
    if case.shape.scaled_by and out.dtype == torch.bfloat16:
        # The dequantized keys and values of an int8 KV cache may be rounded to bfloat16 too.
        epsilon = lse_epsilon = 6 * epsilon
    torch.testing.assert_close(out, expected, rtol=epsilon, atol=epsilon)
    torch.testing.assert_close(
        log_sum_exp, expected_log_sum_exp, rtol=lse_epsilon, atol=lse_epsilon
    )


@given(cases())
def test_paged_attention_equals_its_reference(device, case):
    assert_equals_reference(device, case)


@given(cases())
def test_non_causal_attention_keeps_the_sliding_window(device, case):
    case.options = *case.options[:4], None
    assert_equals_reference(device, case, causal=False)


@given(cases(), st.booleans(), st.data())
def test_attention_to_a_part_of_the_keys_equals_its_reference(device, case, causal, data):
    scale, _, soft_cap, *_ = case.options
    case.options = scale, 0, soft_cap, None, None
    seq_lens = [data.draw(st.sampled_from([0, n, n if causal else 1])) for n in case.seq_lens]
    requests = list(zip(range(len(seq_lens)), seq_lens, case.query_lens, strict=True))
    assert_equals_reference(device, case, requests=requests, causal=causal)


@given(generators, float_types, st.integers(1, 20), st.sampled_from([1, 40, 129, 300]))
def test_merging_equals_its_reference(device, generator, dtype, parts, head_size):
    partial_out = normal(generator, 5, parts, 3, head_size, dtype=dtype)
    partial_lse = normal(generator, 5, parts, 3, scale=30)
    partial_lse[partial_lse < -20], partial_lse[0] = -torch.inf, -torch.inf
    actual, expected = (
        (partial_out.new_empty(5, 3, head_size), strided(torch.empty(5, 3))) for _ in range(2)
    )
    run_on(device, ops.merge_attention, *actual, partial_out, partial_lse)
    ops.merge_attention.reference(*expected, partial_out, partial_lse)
    assert not actual[0][0].any()
    epsilon = max(torch.finfo(dtype).eps, 1e-5)
    torch.testing.assert_close(actual, expected, rtol=epsilon, atol=epsilon)


@given(cases(), st.sampled_from([1, 3, 16]), st.data())
def test_a_query_has_the_same_bits_in_any_chunk_on_any_threads(device, case, threads, data):
    together = case.attend(device)
    query_len, seq_len = case.query_lens[0], case.seq_lens[0]
    start = data.draw(st.integers(0, query_len - 1))
    for end in (start + 1, query_len):
        request = 0, seq_len - (query_len - end), end - start
        apart = case.attend(cpu(device.instruction_set, threads), case.query[start:end], [request])
        assert_same_bits(apart[0], together[0][start:end])
        assert_same_bits(apart[1], together[1][start:end])


@given(cases())
def test_a_token_with_slot_minus_one_writes_nothing(device, case):
    kv_cache = case.blank_cache(device)
    run_on(
        device,
        ops.write_kv_cache,
        case.keys,
        case.values,
        *kv_cache,
        torch.full_like(case.slot_mapping, -1),
    )
    assert all((view.view(torch.uint8) == 255).all() for view in kv_cache.views)


@given(cases().filter(lambda case: case.shape.head_size > 1), generators, st.booleans())
def test_rope_write_kv_cache_has_the_bits_of_the_unfused_operators(
    device, case, generator, interleaved
):
    num_tokens, head_size = len(case.slot_mapping), case.shape.head_size
    query = normal(generator, num_tokens, 2, head_size, dtype=case.shape.dtype)
    cos_sin = normal(generator, 9, head_size // 2 * 2, dtype=case.shape.dtype)
    rotation = torch.randint(9, (num_tokens,), generator=generator), cos_sin, interleaved
    rotated_query, key = ops.rotary.reference(query, case.keys, *rotation)

    for backend in (device, None):
        apart, fused = case.blank_cache(backend), case.blank_cache(backend)
        with ops.use_kernels(backend.kernels if backend else {}):
            ops.write_kv_cache(key, case.values, *apart, case.slot_mapping)
            out = ops.rope_write_kv_cache(
                query, case.keys, *rotation, case.values, *fused, case.slot_mapping
            )
        assert_same_bits(out, rotated_query)
        for views in zip(fused.views, apart.views, strict=True):
            assert_same_bits(*views)


@pytest.mark.parametrize("at", [32, 18, 41])
def test_a_nan_value_does_not_reach_earlier_tokens_around_a_block_boundary(device, at):
    shape = KVBlockShape(32, 1, 8, 8, torch.float32)
    keys, values = normal(torch.Generator(), 2, 45, 1, 8)
    query, values[at, 0, 5] = normal(torch.Generator(), 45, 5, 8), torch.nan
    block_table, options = torch.tensor([[0, 1]], dtype=torch.int32), (1.0, 0, 0.0, None, None)
    out, _ = Case(
        shape, [45], [45], block_table, torch.arange(45), keys, values, query, options
    ).attend(device)
    assert out[:at].isfinite().all()
    assert out[at:, :, 5].isnan().all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_draft_whose_value_overflows_leaves_the_bits_of_earlier_tokens(device, dtype):
    generator = torch.Generator()
    keys, values = normal(generator, 2, 45, 1, 8, dtype=dtype)
    query, values[43, 0, 5] = normal(generator, 5, 2, 8, dtype=dtype), torch.inf
    blocks = torch.tensor([[0, 1]], dtype=torch.int32), torch.arange(45)
    options = 1.0, 0, 0.0, None, None
    case = Case(KVBlockShape(32, 1, 8, 8, dtype), [45], [5], *blocks, keys, values, query, options)
    with_drafts, _ = case.attend(device, has_lse=False)
    without, _ = case.attend(device, query[:3], [(0, 43, 3)], has_lse=False)
    assert without.isfinite().all()
    assert_same_bits(with_drafts[:3], without)
