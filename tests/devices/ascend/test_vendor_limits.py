"""Piton's calls follow CANN's source and vllm-ascend where they are stricter than the docs."""

from dataclasses import replace

import pytest
import torch
import torch_npu

from tests.support.ascend.state import NZ, RefusedError, npu_state
from tests.support.npu import DTYPES, fresh_npu, npu  # noqa: F401
from vllm_piton import ops
from vllm_piton.devices.interface.weights import WeightRole
from vllm_piton.kv_cache.spec import KVBlockShape, LayerRegion
from vllm_piton.quant.matrix import stack_matrices
from vllm_piton.selftest.compare import Bench, Pair, on_host
from vllm_piton.selftest.gemm import matrix

pytestmark = pytest.mark.ascend
BLOCK, HEAD = 128, 128


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype).to("npu")


def fused_swiglu(scales_dtype=torch.float32, depth=32):
    weight = torch_npu.npu_format_cast(ones(1, depth, 64, dtype=torch.int8), NZ)
    x, scales = ones(1, depth, dtype=torch.int8), ones(1, 64, dtype=scales_dtype)
    torch_npu.npu_grouped_matmul_swiglu_quant_v2(
        x, [weight], [scales], ones(1), ones(1, dtype=torch.int64)
    )


def init_routing(expert_tokens_num_type=1):
    torch_npu.npu_moe_init_routing_v2(
        ones(1, 32),
        ones(1, 1, dtype=torch.int32),
        active_num=1,
        expert_num=2,
        expert_tokens_num_type=expert_tokens_num_type,
        expert_tokens_num_flag=True,
        active_expert_range=[0, 2],
    )


def quantize(factors_dtype=torch.bfloat16, div_mode=False):
    factors = ones(32, dtype=factors_dtype)
    x = ones(2, 32, dtype=torch.bfloat16)
    torch_npu.npu_quantize(x, factors, factors, torch.qint8, -1, div_mode)


def attention_update(dtype=torch.float32, update_type=0):
    torch_npu.npu_attention_update([ones(2)] * 2, [ones(2, 8, dtype=dtype)] * 2, update_type)


def mrope(positions_dtype=torch.int64, stride=48):
    x = ones(2, stride)[:, :32]
    torch_npu.npu_mrope(ones(2, dtype=positions_dtype), x, x, ones(2, 32), 32)


@pytest.mark.parametrize(
    ("call", "change", "rule"),
    [
        (fused_swiglu, {"scales_dtype": torch.bfloat16}, "float32 weight scales"),
        (fused_swiglu, {"scales_dtype": torch.float16}, "float32 weight scales"),
        (fused_swiglu, {"depth": 40}, "whole tiles"),
        (init_routing, {"expert_tokens_num_type": 0}, "a count for each expert"),
        (quantize, {"div_mode": True}, "multiplies"),
        (quantize, {"factors_dtype": torch.float32}, "the input's type"),
        (attention_update, {"dtype": torch.bfloat16}, "float32 results"),
        (attention_update, {"update_type": 1}, "no log-sum-exp"),
        (mrope, {"positions_dtype": torch.int32}, "int64"),
        (mrope, {"stride": 36}, "32 bytes apart"),
    ],
)
def test_the_emulation_rejects_what_only_the_documentation_allows(call, change, rule):
    npu()
    call()
    with pytest.raises(RefusedError, match=rule):
        call(**change)


@pytest.mark.parametrize("nz_mode", [0, 2])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_logits_are_not_rounded_to_the_model_dtype(dtype, nz_mode):
    bench = Bench(npu(weight_nz_mode=nz_mode), dtype)
    lm_head, x = bench.normal(320, 128), bench.normal(3, 128)
    logits, _ = bench.run(ops.linear, x, bench.weight(lm_head), None, 320, torch.float32)
    torch.testing.assert_close(logits.cpu(), (x.double() @ lm_head.double().T).float())


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [
        # Its reciprocal lies halfway between two bfloat16 values.
        (torch.bfloat16, 1 / 32.125),
        # Its reciprocal is beyond float16.
        (torch.float16, 1e-5),
    ],
)
def test_rounding_a_static_input_scale_to_16_bits_does_not_bias_the_gemm(dtype, scale):
    bench = Bench(npu(), dtype)
    weight = matrix(bench, "W8A8 static", 64, 256)
    weight = replace(
        weight, scales=weight.scales * 64, input_scale_offset=torch.tensor([scale, -9])
    )
    x = bench.normal(200, 256, scale=25 * scale)
    product, _ = bench.run(ops.linear, x, bench.weight(weight), None, 64, torch.float32)
    exact = x.float() @ weight.dequantized().T
    gain = (product.cpu() * exact).sum() / exact.square().sum()
    assert abs(gain - 1) < 1e-3


@pytest.mark.parametrize(("chip", "format"), [("A2", "W8A8"), ("310P", "float")])
def test_experts_that_do_not_fill_whole_tiles_stay_out_of_nz(chip, format):
    """TP produces such sizes: an intermediate size of 1,408 on 16 ranks is 88."""
    bench, intermediate_size, padded, hidden_size = Bench(npu(chip), DTYPES[chip]), 88, 96, 64
    stack = torch.stack if format == "float" else stack_matrices
    gate_up, down = (
        bench.weight(stack([matrix(bench, format, *sides) for _ in range(3)]), WeightRole.EXPERTS)
        for sides in ((2 * padded, hidden_size), (hidden_size, intermediate_size))
    )
    routing = torch.ones(4, 1), torch.tensor([[2], [0], [-1], [2]]).int()
    experts = gate_up, None, down, None, 3, intermediate_size, "silu", 0.0, 0.0
    result = bench.run(ops.moe_experts, bench.normal(4, hidden_size), *routing, *experts)
    assert bench.compare([result], 0.04 * (format == "W8A8")).passed
    gemms = "npu_grouped_matmul", "npu_grouped_matmul_swiglu_quant_v2"
    assert [
        sum(map(counts.__getitem__, gemms)) for counts in (npu_state.tiled, npu_state.calls)
    ] == [1, 2]


def _view(bench, tensor, pick):
    return Pair(*map(pick, bench.both(tensor)))


def test_rope_takes_views_that_its_kernel_would_misread():
    bench = Bench(npu(), torch.bfloat16)
    query = _view(bench, bench.normal(5, 1, 68), lambda x: x[..., :64])
    key = _view(bench, bench.normal(5, 1, 128), lambda x: x[..., ::2])
    positions = _view(bench, torch.arange(10), lambda x: x[::2])
    result = bench.run(ops.rotary, query, key, positions, bench.normal(10, 64), False)
    assert bench.compare([result]).passed and npu_state.calls["npu_mrope"] == 1


def _attention(bench, query, key, value, step, block_table, scale):
    """Cache K and V from block 1 on, and attend. `step` has each (query_len, seq_len)."""
    shape, num_blocks = KVBlockShape(BLOCK, 1, HEAD, HEAD, bench.dtype), 1 + -(-len(key) // BLOCK)
    size = bench.device.kv_cache.page_size_bytes(shape)
    pool = bench.device.kv_cache.allocate(
        num_blocks * size, num_blocks, {"": LayerRegion(0, size, shape)}
    )
    reference = (torch.zeros(num_blocks, BLOCK, 1, HEAD, dtype=bench.dtype) for _ in range(2))
    cache = *map(Pair, pool.layers[""][:2], reference), None, None
    bench.run(ops.write_kv_cache, key, value, *cache, BLOCK + torch.arange(len(key)))

    tokens, lengths = torch.tensor(step).int().T.contiguous()
    starts = torch.cat((tokens.new_zeros(1), tokens.cumsum(0).int()))
    requests = on_host(starts), on_host(lengths), torch.tensor(block_table).int()
    out, options = bench.both(torch.zeros_like(query)), (scale, 0, 0.0, None, None, True)
    bench.run(ops.paged_attention, out, None, query, *cache, *requests, *options)
    return bench.compare([out])


def test_requests_that_share_blocks_are_split_to_fit_the_kv_cache():
    bench = Bench(npu(), torch.bfloat16)
    step = [(1, 300), (3, 100), (1, 129), (2, 200), (1, 384)]
    query, key, value = bench.normal(8, 2, HEAD), *(bench.normal(384, 1, HEAD) for _ in range(2))
    assert _attention(bench, query, key, value, step, [[1, 2, 3]] * 5, 0.1).passed
    # The KV cache has four blocks, and the three calls reference 3 + 1, 2 + 2 and 3.
    assert npu_state.calls["npu_fused_infer_attention_score_v2"] == 3


def test_a_310p_masks_a_future_token_whatever_its_attention_score():
    bench = Bench(npu("310P"), torch.float16)
    query, key = torch.ones(2, 1, HEAD).half(), torch.zeros(2, 1, HEAD).half()
    key[1] = 20_000 / HEAD
    assert _attention(bench, query, key, bench.normal(2, 1, HEAD), [(2, 2)], [[1]], 1.0).passed
