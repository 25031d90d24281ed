"""The CPU's SSM, DSA, LoRA and other model-specific kernels equal their references.

The sizes include some that fill no whole SIMD vector.
"""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.kernels import float_types, run_on
from vllm_piton import ops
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


@pytest.mark.parametrize("top_k", [1, 7, 40, 90, 149])
def test_the_indexer_keeps_the_first_of_tied_scores(device, top_k):
    keys = torch.randint(-2, 4, (5, 1, 32, 32), generator=torch.Generator()).float()
    query, weights = torch.zeros(2, 1, 32), torch.tensor([[1.0], [-1.0]])
    query[..., 0] = 1
    contexts = torch.zeros(2).int(), torch.full((2,), 150).int(), torch.arange(5)[None].int()
    indices = run_on(device, ops.indexer_topk, query, weights, keys, None, *contexts, top_k)
    scores = weights * keys[..., 0].flatten()[:150].relu()
    expected = scores.argsort(dim=1, descending=True, stable=True)[:, :top_k].sort().values
    assert indices.tolist() == expected.tolist()
