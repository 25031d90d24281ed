"""The CPU's `read_tokens` and `stage_tokens` move KV cache entries bit for bit."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from tests.support.kernels import (
    INSTRUCTION_SETS,
    assert_same_bits,
    cpu,
    float_types,
    generators,
    normal,
    run_on,
)
from tests.support.kv_caches import blank_kv_cache, kv_quantizations
from vllm_piton import ops
from vllm_piton.kv_cache.spec import KVBlockShape

head_sizes = st.sampled_from([7, 32, 40, 96])
shapes = st.builds(
    lambda *fields: KVBlockShape(*fields[:-1], **fields[-1]),
    st.sampled_from([32, 96]),
    st.integers(1, 3),
    head_sizes,
    head_sizes,
    float_types,
    st.booleans(),
    kv_quantizations,
)


@pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS)
@given(shapes, generators, st.none() | st.integers(0, 46))
@example(KVBlockShape(32, 2, 32, 96, torch.bfloat16), torch.Generator(), 16)
@example(KVBlockShape(96, 2, 96, 32, torch.float32), torch.Generator(), 32)
def test_read_tokens_matches_the_reference_and_stage_tokens_restores_it(
    instruction_set, shape, generator, first_slot
):
    device = cpu(instruction_set)
    slot_mapping = torch.randperm(3 * shape.block_size, generator=generator)[:50]
    if first_slot is not None:
        slot_mapping = torch.arange(first_slot, first_slot + 50)
    keys_and_values = [
        normal(generator, 50, shape.num_heads, n, dtype=shape.dtype)
        for n in (shape.head_size, shape.head_size_v)
    ]
    source, target, reference = (blank_kv_cache(x, shape, 3) for x in (device, device, None))
    run_on(device, ops.write_kv_cache, *keys_and_values, *source, slot_mapping)
    ops.write_kv_cache.reference(*keys_and_values, *reference, slot_mapping)

    where = shape, slot_mapping, slice(0, shape.num_heads)
    parts = device.kv_transfer.read_tokens(source, *where)()
    for part, view in zip(parts, reference.views, strict=True):
        assert_same_bits(part, view.flatten(0, 1)[slot_mapping])
    device.kv_transfer.stage_tokens(target, *where, [x.contiguous() for x in parts])()
    # Static scales turn padding into zeros. Any other KV cache must have identical bytes.
    read_back = device.kv_transfer.read_tokens(target, *where)()
    pairs = (parts, read_back) if shape.scaled_by == "channel" else (source.views, target.views)
    for pair in zip(*pairs, strict=True):
        assert_same_bits(*pair)
