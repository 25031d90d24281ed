"""The CPU's MLA kernel, absorbed (decode) and expanded (prefill), against its reference."""

from dataclasses import dataclass
from itertools import accumulate

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.kernels import assert_same_bits, cpu, float_types, generators, normal, strided
from tests.support.kv_caches import blank_kv_cache, kv_quantizations, random_block_table
from tests.support.matrices import packed
from vllm_piton import ops
from vllm_piton.kv_cache.spec import KVBlockShape


@dataclass
class Case:
    """A batch of MLA requests, with random latents, queries and projection weights."""

    shape: KVBlockShape
    sizes: tuple  # num_heads, qk_nope_head_dim and v_head_dim.
    seq_lens: list
    query_lens: list
    generator: torch.Generator

    def __post_init__(self):
        shape, (num_heads, nope_dim, v_head_dim) = self.shape, self.sizes
        kv_lora_rank, rope_dim = shape.head_size, shape.head_size_v

        def random(*sizes, scale=1.0):
            return normal(self.generator, *sizes, dtype=shape.dtype, scale=scale)

        self.block_table, self.slot_mapping = random_block_table(
            self.generator, self.seq_lens, shape.block_size
        )
        self.cached = [
            strided(random(len(self.slot_mapping), 1, width)) for width in (kv_lora_rank, rope_dim)
        ]
        self.query = random(sum(self.query_lens), num_heads, nope_dim + rope_dim, scale=2)
        keys, values = (
            random(num_heads, width, kv_lora_rank, scale=kv_lora_rank**-0.5)
            for width in (nope_dim, v_head_dim)
        )
        self.weights = keys.transpose(1, 2), keys, values

    def attend(
        self, device, expand_threshold, tokens=slice(None), requests=None, lse=None, causal=True
    ):
        """Write the KV cache, run MLA for the queries `tokens`, and return the output.

        Without a `device` the references run. A request is (index, seq_len, query_len).
        """
        requests = requests or zip(
            range(len(self.block_table)), self.seq_lens, self.query_lens, strict=True
        )
        indices, seq_lens, query_lens = zip(*requests, strict=True)
        query, (num_heads, nope_dim, v_head_dim) = self.query[tokens], self.sizes
        kv_cache = blank_kv_cache(device, self.shape, self.block_table.numel())
        out = query.new_full((len(query), num_heads, v_head_dim), torch.nan)
        with ops.use_kernels(device.kernels if device else {}):
            ops.write_kv_cache(*self.cached, *kv_cache, self.slot_mapping)
            ops.mla_attention(
                out,
                lse,
                query[..., :nope_dim],
                query[..., nope_dim:],
                *kv_cache,
                torch.tensor([0, *accumulate(query_lens)], dtype=torch.int32),
                torch.tensor(seq_lens, dtype=torch.int32),
                self.block_table[list(indices)],
                *(
                    packed(device, stack) if device else ops.unpacked_weight(stack)
                    for stack in self.weights
                ),
                self.shape.head_size,
                query.shape[-1] ** -0.5,
                expand_threshold,
                causal,
            )
        return out

    @property
    def bound(self):
        """The error bound, which allows for rounding the projections before and after attention."""
        return 8 * max(torch.finfo(self.shape.dtype).eps, 3e-6)

    def assert_equals_reference(self, device, expand_threshold):
        out, expected = self.attend(device, expand_threshold), self.attend(None, 0)
        torch.testing.assert_close(out, expected, rtol=self.bound, atol=self.bound)


@st.composite
def cases(draw):
    widths = st.sampled_from([7, 32, 40, 96])
    block_size = draw(st.sampled_from([32, 96]))
    quantization = draw(kv_quantizations.filter(lambda x: x.get("scaled_by") != "channel"))
    shape = KVBlockShape(
        block_size, 1, draw(widths), draw(widths), draw(float_types), True, **quantization
    )
    seq_len = st.one_of(st.integers(1, 70), st.sampled_from([257, 300, 601]))
    seq_lens = draw(st.lists(seq_len, min_size=1, max_size=4))
    query_lens = [draw(st.one_of(st.just(1), st.integers(1, min(n, 290)))) for n in seq_lens]
    sizes = draw(st.sampled_from([1, 3, 7])), draw(widths), draw(widths)
    return Case(shape, sizes, seq_lens, query_lens, draw(generators))


@given(cases(), st.sampled_from([0, 1, 2, 30]))
def test_absorbed_and_expanded_mla_equal_the_reference(device, case, expand_threshold):
    case.assert_equals_reference(device, expand_threshold)


@given(cases(), st.sampled_from([0, 1, 30]), st.booleans(), st.data())
def test_a_part_of_the_keys_gives_its_log_sum_exp(device, case, expand_threshold, causal, data):
    seq_lens = [data.draw(st.sampled_from([0, n, n if causal else 1])) for n in case.seq_lens]
    requests = list(zip(range(len(seq_lens)), seq_lens, case.query_lens, strict=True))

    def attend(device):
        lse = strided(torch.full(case.query.shape[:2], torch.nan))
        return case.attend(device, expand_threshold, requests=requests, lse=lse, causal=causal), lse

    torch.testing.assert_close(attend(device), attend(None), rtol=case.bound, atol=case.bound)


@pytest.mark.parametrize("expand_threshold", [0, 20])
def test_deepseeks_sizes_run_in_chunks_of_tokens_or_heads(expand_threshold):
    shape = KVBlockShape(32, 1, 512, 64, torch.float32, is_mla=True)
    case = Case(shape, (128, 128, 128), [33, 100, 5], [1, 60, 2], torch.Generator())
    case.assert_equals_reference(cpu(), expand_threshold)


@given(cases(), st.sampled_from([1, 3]), st.data())
def test_an_absorbed_token_has_the_same_bits_in_any_chunk(device, case, threads, data):
    query_len, seq_len = case.query_lens[0], case.seq_lens[0]
    start = data.draw(st.integers(0, query_len - 1))
    together, other = case.attend(device, 0), cpu(device.instruction_set, threads, compress=True)
    for end in (start + 1, query_len):
        request = 0, seq_len - (query_len - end), end - start
        assert_same_bits(case.attend(other, 0, slice(start, end), [request]), together[start:end])


def test_only_a_request_with_enough_query_tokens_is_expanded(device):
    shape = KVBlockShape(32, 1, 64, 8, torch.float32, is_mla=True)
    case = Case(shape, (2, 16, 16), [50, 50], [9, 10], torch.Generator())
    absorbed, expanded, mixed = (case.attend(device, threshold) for threshold in (0, 1, 10))
    assert not torch.equal(absorbed, expanded)
    assert_same_bits(mixed, torch.cat((absorbed[:9], expanded[9:])))


def test_the_expand_threshold_is_171_tokens_at_deepseeks_sizes():
    assert ops.mla_expand_threshold(512, 128, 128) == 171
    assert ops.mla_expand_threshold(64, 64, 64) == 0
