"""The CPU's SSM, DSA, LoRA and other model-specific kernels equal their references.

The sizes include some that fill no whole SIMD vector.
"""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.kernels import float_types
from vllm_piton.attention_metadata.block_sparse import BlockSelection
from vllm_piton.selftest import attention, block_sparse, dsa, elementwise, gemm, ssm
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
    "expand_pools": (
        dsa.expand_pools,
        st.sampled_from([1, 8, 512]),
        st.sampled_from([2, 4, 7, 16]),
    ),
    "dsa_topk_attention": (dsa.topk_attention, flags, heads, st.tuples(widths, widths)),
    "dsa_partial_attention": (dsa.partial_attention, flags, heads, widths),
    "compress_kv": (dsa.compress_kv, widths),
    "block_topk": (
        block_sparse.block_topk,
        flags,
        st.sampled_from([1, 4, 9, 100]),
        widths,
        st.builds(
            BlockSelection,
            st.sampled_from([32, 128]),
            st.sampled_from([2, 3, 16]),
            st.integers(1, 2),
        ),
    ),
    "block_sparse_attention": (
        lambda bench, heads, *rest: block_sparse.block_sparse_attention(bench, *heads[::-1], *rest),
        groups,
        widths,
        st.sampled_from([None, "token", "channel"]),
        st.sampled_from([128, 256]),
    ),
    "hyper_connections": (elementwise.hyper_connections, st.integers(2, 6), widths),
    "linear_by_head": (gemm.linear_by_head, heads, widths, widths),
    "lora": (gemm.lora, widths, st.lists(widths, min_size=1, max_size=3)),
    "dense_attention": (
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
