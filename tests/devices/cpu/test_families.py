"""The kernels that only some families need equal their references, at sizes that fit no vector."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.kernels import float_types
from vllm_piton.selftest import attention, dsa, elementwise, gemm, ssm
from vllm_piton.selftest.compare import Bench

widths, heads, flags = st.sampled_from([7, 32, 40, 128]), st.sampled_from([1, 3, 9]), st.booleans()
groups = st.sampled_from([(1, 1), (2, 6), (3, 3)])
CHECKS = {
    "causal_conv1d": (
        ssm.causal_conv1d,
        widths,
        st.integers(2, 5),
        st.sampled_from(["silu", "identity"]),
    ),
    "ssm_scan": (ssm.ssm_scan, flags, groups, st.tuples(widths, widths)),
    "indexer_topk": (dsa.indexer_topk, flags, heads, widths, st.sampled_from([1, 32, 200])),
    "chosen": (dsa.topk_attention, flags, heads, st.tuples(widths, widths)),
    "in_parts": (dsa.partial_attention, flags, heads, widths),
    "compress": (dsa.compress, widths),
    "streams": (elementwise.hyper_connections, st.integers(2, 6), widths),
    "by_head": (gemm.linear_by_head, heads, widths, widths),
    "low_rank": (gemm.lora, widths, st.lists(widths, min_size=1, max_size=3)),
    "dense": (
        lambda bench, heads, *rest: attention.dense_attention(bench, *heads[::-1], *rest),
        groups,
        widths,
        st.sampled_from([0, 1, 50]),
    ),
}


@pytest.mark.parametrize("name", CHECKS)
@given(float_types, st.data())
def test_a_kernel_equals_its_reference(device, name, dtype, data):
    check, *sizes = CHECKS[name]
    outcome = check(Bench(device, dtype), *map(data.draw, sizes))
    assert outcome.error <= outcome.bound
