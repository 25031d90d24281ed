"""Tokens leave the CPU's pages and enter them bit for bit."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.kernels import assert_same_bits, cpu, float_types, generators, normal, run_on
from tests.support.kv_caches import blank_kv_cache, kv_scale_modes
from vllm_piton import ops
from vllm_piton.kv_cache.spec import KVBlockShape

widths = st.sampled_from([7, 32, 40, 96])
shapes = st.builds(
    KVBlockShape,
    st.sampled_from([32, 96]),
    st.integers(1, 3),
    widths,
    widths,
    float_types,
    st.booleans(),
    kv_scale_modes,
)


@given(shapes, generators)
def test_what_is_read_is_what_the_reference_stores_and_goes_back_unchanged(shape, generator):
    device, slots = cpu(), torch.randperm(3 * shape.block_size, generator=generator)[:50]
    rows = [
        normal(generator, 50, shape.heads, n, dtype=shape.dtype)
        for n in (shape.head_size, shape.head_size_v)
    ]
    first, second, plain = (blank_kv_cache(each, shape, 3) for each in (device, device, None))
    run_on(device, ops.write_kv_cache, *rows, *first, slots)
    ops.write_kv_cache.reference(*rows, *plain, slots)

    parts = device.kv_transfer.read_tokens(first, shape, slots)
    for own, view in zip(parts, plain.views, strict=True):
        assert_same_bits(own, view.flatten(0, 1)[slots])
    device.kv_transfer.write_tokens(second, shape, slots, [each.contiguous() for each in parts])
    # Fixed scales make zeros of any padding. Other pages must have the very same bytes.
    again = device.kv_transfer.read_tokens(second, shape, slots)
    pairs = (parts, again) if shape.scaled_by == "channel" else (first.views, second.views)
    for pair in zip(*pairs, strict=True):
        assert_same_bits(*pair)
