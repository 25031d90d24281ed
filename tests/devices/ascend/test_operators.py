"""Each operator's Ascend kernel matches its reference, and calls the expected vendor operators."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import torch_npu

from tests.support.ascend.state import RefusedError, npu_state
from tests.support.matrices import QuantSpec
from tests.support.npu import DTYPES, OPERATORS, fresh_npu, npu, vendor_calls  # noqa: F401
from vllm_piton import ops
from vllm_piton.devices.ascend import mla, nz_attention
from vllm_piton.devices.interface.weights import WeightRole
from vllm_piton.errors import UnsupportedError
from vllm_piton.quant.matrix import ActivationQuant
from vllm_piton.selftest import gemm
from vllm_piton.selftest.attention import mla_attention, paged_attention
from vllm_piton.selftest.compare import Bench
from vllm_piton.selftest.suite import OPERATOR_CHECKS

pytestmark = pytest.mark.ascend
full = pytest.mark.full

FIA = "scatter_pa_kv_cache fused_infer_attention_score_v2"
NZ_ATTENTION = "reshape_and_cache paged_attention paged_attention_splitfuse format_cast"
GROUPED = "moe_init_routing_v2 grouped_matmul"
EXPERTS = f"{GROUPED} swiglu moe_token_unpermute"
WEIGHT_ONLY = "weight_quant_batchmatmul"
STATIC = "format_cast quantize quant_matmul"
SCATTER = "scatter_nd_update_"
# For each check, the vendor operators called on an A2 and on a 310P. None means unsupported.
CALLS = {
    "linear, float": ("swiglu", "format_cast"),
    "linear, W8A8": ("format_cast dynamic_quant quant_matmul swiglu", WEIGHT_ONLY),
    "linear, W8A8 static": (
        "format_cast quantize quant_matmul swiglu",
        "format_cast quantize quant_matmul trans_quant_param",
    ),
    "linear, W8A16": (f"{WEIGHT_ONLY} swiglu", WEIGHT_ONLY),
    "linear, W4A16": (f"convert_weight_to_int4pack {WEIGHT_ONLY} swiglu", WEIGHT_ONLY),
    "linear, FP8": ("swiglu", "format_cast"),
    "linear by head": ("", ""),
    "LoRA": ("", ""),
    "embedding": ("", "format_cast"),
    "norms": ("rms_norm add_rms_norm", "rms_norm add_rms_norm"),
    "activations": ("swiglu gelu", "gelu"),
    "RoPE": ("mrope", ""),
    "RoPE and KV cache write": (f"mrope {FIA}", "reshape_and_cache paged_attention"),
    "attention": (FIA, NZ_ATTENTION),
    "attention, head size 64": (FIA, NZ_ATTENTION),
    "attention, sliding window": (FIA, "reshape_and_cache paged_attention_splitfuse format_cast"),
    "attention, sinks": (FIA, None),
    "attention, int8 per token": (f"{FIA} dynamic_quant scatter_nd_update_", None),
    "attention, int8 per channel": (FIA, None),
    "MLA": (FIA, None),
    "partial attention": (f"{FIA} attention_update", None),
    "partial MLA": (f"{FIA} attention_update", None),
    "encoder attention": ("fused_infer_attention_score_v2", "prompt_flash_attention"),
    "encoder attention, window": ("fused_infer_attention_score_v2", None),
    "DSA indexer": (f"{SCATTER} lightning_indexer", SCATTER),
    "DSA indexer, int8": (f"{SCATTER} quant_lightning_indexer", SCATTER),
    "DSA": (f"{SCATTER} sparse_flash_attention", SCATTER),
    "DSA, int8": (f"{SCATTER} kv_quant_sparse_flash_attention", SCATTER),
    "partial DSA": (SCATTER, SCATTER),
    "KV compression": (SCATTER, SCATTER),
    "hyper-connections": ("", ""),
    "causal conv1d": (SCATTER, SCATTER),
    "SSM scan, delta rule": (f"{SCATTER} recurrent_gated_delta_rule", SCATTER),
    "SSM scan, linear": (SCATTER, SCATTER),
    "MoE routing": ("moe_gating_top_k", ""),
    "expert map": ("", ""),
    "experts, float": (EXPERTS, f"{GROUPED} format_cast"),
    "experts, W8A8": (f"{EXPERTS} format_cast dynamic_quant", f"{GROUPED} format_cast"),
    "experts, W8A8 static": (f"{EXPERTS} format_cast", f"{GROUPED} format_cast"),
    "experts, W8A16": (EXPERTS, f"{GROUPED} format_cast"),
    "experts, W4A16": (f"{EXPERTS} convert_weight_to_int4pack", f"{GROUPED} format_cast"),
    "experts, FP8": (EXPERTS, f"{GROUPED} format_cast"),
    "experts, clamped": (f"{GROUPED} moe_token_unpermute", f"{GROUPED} format_cast"),
    "penalties": ("", ""),
    "sampling": ("top_k_top_p", ""),
    "GEMMs, replayed": (
        f"{STATIC} dynamic_quant {WEIGHT_ONLY} convert_weight_to_int4pack",
        f"{STATIC} trans_quant_param {WEIGHT_ONLY}",
    ),
    "device_print, replayed": ("", ""),
}

ON_A5 = {"hyper-connections": "mhc_pre mhc_sinkhorn mhc_post", "SSM scan, delta rule": SCATTER}


def bench_on(chip="A2", dtype=None, **settings):
    return Bench(npu(chip, **settings), dtype or DTYPES[chip])


def test_every_operator_has_a_kernel():
    assert set(npu().kernels) == {operator.name for operator in OPERATORS}


@pytest.mark.parametrize(
    "chip", ["A2", "310P", *(pytest.param(c, marks=full) for c in ("A3", "A5"))]
)
@pytest.mark.parametrize("name", OPERATOR_CHECKS)
def test_an_operator_agrees_through_the_expected_calls(name, chip):
    if (expected := CALLS[name][chip == "310P"]) is None:
        with pytest.raises(UnsupportedError, match="The Ascend 310P cannot run"):
            OPERATOR_CHECKS[name](bench_on(chip))
        return
    outcome = OPERATOR_CHECKS[name](bench_on(chip))
    assert outcome.error <= outcome.bound
    assert bool(outcome.remark) == ((name, chip) == ("experts, W8A8 static", "310P"))
    assert vendor_calls() == set((ON_A5.get(name, expected) if chip == "A5" else expected).split())


@pytest.mark.parametrize("name", OPERATOR_CHECKS)
def test_float16_agrees_with_every_weight_in_nz(name):
    assert OPERATOR_CHECKS[name](bench_on(dtype=torch.float16, weight_nz_mode=2)).passed


@pytest.mark.parametrize(
    ("check", "fused"),
    [
        (partial(paged_attention, num_kv_heads=4, head_size=64), True),
        (partial(paged_attention, head_size=256, window=128), True),
        (partial(paged_attention, head_size=80, window=1, sinks=True), True),
        (partial(paged_attention, head_size=64, window=130, scaled_by="token"), True),
        (partial(paged_attention, head_size=40), False),
        (partial(paged_attention, soft_cap=2.0, scaled_by="token"), False),
        (partial(mla_attention, num_heads=5, qk_nope_head_dim=192, v_head_dim=256), True),
        (partial(mla_attention, kv_lora_rank=128), False),
    ],
)
def test_attention_uses_fia_exactly_for_the_sizes_that_it_supports(check, fused):
    assert check(bench_on()).passed
    assert ("fused_infer_attention_score_v2" in vendor_calls()) == fused


@pytest.mark.parametrize(("parts", "width"), [(40, 128), (3, 20)])
def test_merge_attention_exceeds_the_operators_part_and_head_size_limits(parts, width):
    bench = bench_on()
    lses = bench.normal(5, parts, 2).float()
    lses[:, : min(parts - 1, 17)] = -torch.inf
    merged = bench.both(bench.normal(5, 2, width)), bench.both(torch.zeros(5, 2))
    bench.run(ops.merge_attention, *merged, bench.normal(5, parts, 2, width), lses)
    assert bench.compare(merged).passed and vendor_calls() == {"attention_update"}


def test_a_long_context_is_split_to_bound_its_memory(monkeypatch):
    monkeypatch.setattr(mla, "_EXPANDED_BYTES", 290 * 192 * 2 * 3)
    assert mla_attention(bench_on()).passed
    monkeypatch.setattr(nz_attention, "_MAX_QUERY_LEN", 25)
    assert paged_attention(bench_on("310P"), window=50).passed


@pytest.mark.parametrize(
    ("chip", "mode", "tiled"),
    [
        ("A2", 0, set()),
        ("A2", 1, {"npu_quant_matmul"}),
        ("A2", 2, {"npu_quant_matmul", "mm", "npu_grouped_matmul"}),
        ("310P", 0, {"npu_quant_matmul", "mm", "npu_grouped_matmul"}),
    ],
)
def test_weight_nz_mode_selects_the_weights_in_nz(chip, mode, tiled):
    assert _gemms_in_nz(bench_on(chip, weight_nz_mode=mode)) == tiled


def _gemms_in_nz(bench):
    for format in ("float", "W8A8 static", "W8A16"):
        gemm.linear(bench, format)
    gemm.moe_experts(bench, "float")
    return set(+npu_state.tiled)


def test_the_moe_router_gemm_is_float32_and_never_nz():
    bench = bench_on("310P")
    weight = bench.weight(bench.normal(16, 256), WeightRole.MOE_ROUTER)
    actual, expected = bench.run(ops.linear, bench.normal(3, 256), weight, None, 16, torch.float32)
    torch.testing.assert_close(actual.cpu(), expected)
    assert not +npu_state.tiled


@pytest.mark.parametrize(
    ("chip", "change", "shape", "line"),
    [
        ("A2", {"has_perm": True, "format": "int4", "group_size": 32}, (64, 96), None),
        ("A2", {"has_zeros": True, "group_size": 64}, (64, 128), None),
        ("A2", {"format": "float8"}, (64, 128), "FP8 weights, so Piton converts those to bfloat16"),
        ("A2", {"group_size": 64}, (64, 96), "a short last group"),
        ("A2", {}, (65536, 32), "a side over 65535"),
        ("A2", {"format": "int4"}, (60, 96), "int4 weights, so Piton converts those to int8"),
        ("310P", {"format": "int4"}, (64, 96), "int4 weights, so Piton converts those to int8"),
        (
            "310P",
            {"act_quant": ActivationQuant.PER_TOKEN},
            (64, 96),
            "leaves their inputs in float16",
        ),
        (
            "A2",
            {"act_quant": ActivationQuant.PER_GROUP},
            (64, 96),
            "leaves their inputs in bfloat16",
        ),
        ("A2", {"group_size": 32}, (3, 64, 32 * 2), "int8 experts in groups"),
        ("A2", {"has_perm": True}, (3, 64, 64), "experts in activation order"),
        ("310P", {}, (3, 64, 64), "has no GEMM for quantized experts"),
    ],
)
def test_an_unsupported_weight_format_is_converted_with_one_warning(
    monkeypatch, chip, change, shape, line
):
    lines = []
    monkeypatch.setattr(
        "vllm_piton.devices.ascend.weights._logger.warning", lambda text, *a: lines.append(text % a)
    )
    bench = bench_on(chip)
    kind = replace(
        QuantSpec("int8", 2**20, ActivationQuant.NONE, False, False, torch.float32), **change
    )
    for _ in range(2):
        if len(shape) == 2:
            weight = bench.weight(kind.matrix(bench.generator, *shape))
            result = bench.run(
                ops.linear, bench.normal(4, shape[1]), weight, None, shape[0], bench.dtype
            )
        else:
            up, down = (
                bench.weight(kind.stack(bench.generator, 3, n, 64), WeightRole.EXPERTS)
                for n in (128, 64)
            )
            routing = torch.ones(4, 1), torch.tensor([[2], [0], [1], [2]]).int()
            gate = 3, 64, "silu", 0.0, 0.0
            result = bench.run(
                ops.moe_experts, bench.normal(4, 64), *routing, up, None, down, None, *gate
            )
        assert bench.compare([result], 0.02 * (kind.act_quant is not ActivationQuant.NONE)).passed
    assert [line in logged for logged in lines] == ([True] if line else [])


def _swapped(name, first, second):
    """Return the torch_npu operator `name` with two of its arguments swapped."""
    operator = getattr(torch_npu, name)

    def swapping(*args, **kwargs):
        arguments = dict(enumerate(args)) | kwargs
        arguments[first], arguments[second] = arguments[second], arguments[first]
        return operator(
            *(arguments[i] for i in range(len(args))), **{key: arguments[key] for key in kwargs}
        )

    return swapping


@pytest.mark.parametrize(
    ("check", "name", "first", "second"),
    [
        ("attention", "npu_scatter_pa_kv_cache", 0, 1),
        ("attention", "npu_fused_infer_attention_score_v2", "key", "value"),
        ("attention", "npu_fused_infer_attention_score_v2", "actual_seq_qlen", "actual_seq_kvlen"),
        ("linear, W4A16", "npu_weight_quant_batchmatmul", 2, 3),
        ("linear, W8A8 static", "npu_quantize", 1, 2),
        ("MoE routing", "npu_moe_gating_top_k", "k_group", "group_count"),
        ("RoPE", "npu_mrope", 1, 2),
    ],
)
def test_swapping_two_arguments_fails_a_check(monkeypatch, check, name, first, second):
    monkeypatch.setattr(torch_npu, name, _swapped(name, first, second))
    try:
        passed = OPERATOR_CHECKS[check](bench_on()).passed
    except (RefusedError, RuntimeError):
        passed = False
    assert not passed


def test_dropping_the_nz_cast_fails_a_check(monkeypatch):
    monkeypatch.setattr(torch_npu, "npu_format_cast", lambda tensor, format: tensor)
    assert _gemms_in_nz(bench_on("310P")) == set()
    with pytest.raises(RefusedError, match="the mask is NZ"):
        paged_attention(bench_on("310P"))
