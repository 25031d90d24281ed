from dataclasses import dataclass
from itertools import accumulate

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.kernels import assert_same_bits, cpu, float_types, generators, normal, strided
from tests.support.kv_caches import blank_kv_cache, kv_scale_modes, random_block_table
from tests.support.matrices import packed
from vllm_piton import ops
from vllm_piton.kv_cache.spec import KVBlockShape


@dataclass
class Case:
    shape: KVBlockShape
    sizes: tuple  # Heads, and the widths of their keys and values without the rotary part.
    lengths: list
    counts: list
    generator: torch.Generator

    def __post_init__(self):
        shape, (heads, plain, value) = self.shape, self.sizes
        latent, rotary = shape.head_size, shape.head_size_v

        def random(*sizes, scale=1.0):
            return normal(self.generator, *sizes, dtype=shape.dtype, scale=scale)

        self.table, self.slots = random_block_table(self.generator, self.lengths, shape.block_size)
        self.cached = [strided(random(len(self.slots), 1, width)) for width in (latent, rotary)]
        self.query = random(sum(self.counts), heads, plain + rotary, scale=2)
        keys, values = (
            random(heads, width, latent, scale=latent**-0.5) for width in (plain, value)
        )
        self.weights = keys.transpose(1, 2), keys, values

    def attend(self, device, expand_from, rows=slice(None), requests=None, sums=None, causal=True):
        """On the references if there is no device. A request is (index, length, query count)."""
        requests = requests or zip(range(len(self.table)), self.lengths, self.counts, strict=True)
        indices, lengths, counts = zip(*requests, strict=True)
        query, (heads, plain, value) = self.query[rows], self.sizes
        cache = blank_kv_cache(device, self.shape, self.table.numel())
        out = query.new_full((len(query), heads, value), torch.nan)
        with ops.use_kernels(device.kernels if device else {}):
            ops.write_kv_cache(*self.cached, *cache, self.slots)
            ops.mla_attention(
                out,
                sums,
                query[..., :plain],
                query[..., plain:],
                *cache,
                torch.tensor([0, *accumulate(counts)], dtype=torch.int32),
                torch.tensor(lengths, dtype=torch.int32),
                self.table[list(indices)],
                *(
                    packed(device, each) if device else ops.unpacked_weight(each)
                    for each in self.weights
                ),
                self.shape.head_size,
                query.shape[-1] ** -0.5,
                expand_from,
                causal,
            )
        return out

    @property
    def bound(self):
        """Projections, on either side of the attention, are rounded to the type too."""
        return 8 * max(torch.finfo(self.shape.dtype).eps, 3e-6)

    def assert_equals_reference(self, device, expand_from):
        out, expected = self.attend(device, expand_from), self.attend(None, 0)
        torch.testing.assert_close(out, expected, rtol=self.bound, atol=self.bound)


@st.composite
def cases(draw):
    widths = st.sampled_from([7, 32, 40, 96])
    size = draw(st.sampled_from([32, 96]))
    scaled_by = draw(kv_scale_modes.filter(lambda by: by != "channel"))
    shape = KVBlockShape(size, 1, draw(widths), draw(widths), draw(float_types), True, scaled_by)
    length = st.one_of(st.integers(1, 70), st.sampled_from([257, 300, 601]))
    lengths = draw(st.lists(length, min_size=1, max_size=4))
    counts = [draw(st.one_of(st.just(1), st.integers(1, min(n, 290)))) for n in lengths]
    sizes = draw(st.sampled_from([1, 3, 7])), draw(widths), draw(widths)
    return Case(shape, sizes, lengths, counts, draw(generators))


@given(cases(), st.sampled_from([0, 1, 2, 30]))
def test_both_forms_equal_the_reference(device, case, expand_from):
    case.assert_equals_reference(device, expand_from)


@given(cases(), st.sampled_from([0, 1, 30]), st.booleans(), st.data())
def test_a_part_of_the_keys_gives_its_log_sum_exp(device, case, expand_from, causal, data):
    lengths = [data.draw(st.sampled_from([0, n, n if causal else 1])) for n in case.lengths]
    requests = list(zip(range(len(lengths)), lengths, case.counts, strict=True))

    def attend(device):
        sums = strided(torch.full(case.query.shape[:2], torch.nan))
        return case.attend(device, expand_from, requests=requests, sums=sums, causal=causal), sums

    torch.testing.assert_close(attend(device), attend(None), rtol=case.bound, atol=case.bound)


@pytest.mark.parametrize("expand_from", [0, 20])
def test_deepseeks_sizes_are_taken_a_few_rows_or_heads_at_a_time(expand_from):
    shape = KVBlockShape(32, 1, 512, 64, torch.float32, is_mla=True)
    case = Case(shape, (128, 128, 128), [33, 100, 5], [1, 60, 2], torch.Generator())
    case.assert_equals_reference(cpu(), expand_from)


@given(cases(), st.sampled_from([1, 3]), st.data())
def test_an_absorbed_row_has_the_same_bits_in_any_chunk(device, case, threads, data):
    count, length = case.counts[0], case.lengths[0]
    start = data.draw(st.integers(0, count - 1))
    together, other = case.attend(device, 0), cpu(device.instruction_set, threads, compress=True)
    for end in (start + 1, count):
        request = 0, length - (count - end), end - start
        assert_same_bits(case.attend(other, 0, slice(start, end), [request]), together[start:end])


def test_only_a_request_of_enough_rows_is_expanded(device):
    shape = KVBlockShape(32, 1, 64, 8, torch.float32, is_mla=True)
    case = Case(shape, (2, 16, 16), [50, 50], [9, 10], torch.Generator())
    absorbed, expanded, mixed = (case.attend(device, fewest) for fewest in (0, 1, 10))
    assert not torch.equal(absorbed, expanded)
    assert_same_bits(mixed, torch.cat((absorbed[:9], expanded[9:])))


def test_expanding_repays_from_171_rows_at_deepseeks_sizes():
    assert ops.mla_expand_threshold(512, 128, 128) == 171
    assert ops.mla_expand_threshold(64, 64, 64) == 0
