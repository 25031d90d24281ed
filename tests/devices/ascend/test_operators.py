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
from vllm_piton.devices.ascend import attention_tasks, fused_ops, mla, nz_attention, sampling
from vllm_piton.devices.interface.weights import WeightRole
from vllm_piton.errors import UnsupportedError
from vllm_piton.quant.matrix import ActivationQuant
from vllm_piton.selftest import gemm
from vllm_piton.selftest.attention import mla_attention, paged_attention
from vllm_piton.selftest.attention_replays import DRAFTS
from vllm_piton.selftest.compare import Bench
from vllm_piton.selftest.suite import OPERATOR_CHECKS
from vllm_piton.selftest.verdicts import verdict_of

pytestmark = pytest.mark.ascend
full = pytest.mark.full

FIA = "scatter_pa_kv_cache fused_infer_attention_score_v2"
NZ_ATTENTION = "reshape_and_cache paged_attention paged_attention_splitfuse format_cast"
GROUPED = "moe_init_routing_v2 grouped_matmul"
EXPERTS = f"{GROUPED} swiglu moe_token_unpermute"
WEIGHT_ONLY = "weight_quant_batchmatmul"
STATIC = "format_cast quantize quant_matmul"
SCATTER = "scatter_nd_update_"
ABSORBED = f"{FIA} transpose_batchmatmul"
MLA_PROLOGUE = f"{ABSORBED} kv_rmsnorm_rope_cache interleave_rope"
NZ_DECODE = "reshape_and_cache paged_attention"
NZ_PREFILL = "reshape_and_cache paged_attention_splitfuse format_cast"
W8A8 = "format_cast quant_matmul"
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
    "linear, W4A8": (f"convert_weight_to_int4pack {WEIGHT_ONLY} swiglu", WEIGHT_ONLY),
    "linear, W8A8 static, float16": (
        f"{STATIC} trans_quant_param swiglu",
        f"{STATIC} trans_quant_param",
    ),
    "linear, FP8": ("swiglu", "format_cast"),
    "linear, MXFP8": ("swiglu", "format_cast"),
    "linear, MXFP4": (f"{WEIGHT_ONLY} swiglu", "format_cast"),
    "linear by head": ("", ""),
    "LoRA": ("", ""),
    "embedding": ("", "format_cast"),
    "norms": ("rms_norm add_rms_norm", "rms_norm add_rms_norm"),
    "activations": ("swiglu gelu", "gelu"),
    "RoPE": ("mrope", ""),
    "RoPE and KV cache write": (f"mrope {FIA}", NZ_DECODE),
    "attention": (FIA, NZ_ATTENTION),
    "attention, head size 64": (FIA, NZ_ATTENTION),
    "attention, sliding window": (FIA, NZ_PREFILL),
    "attention, sinks": (FIA, None),
    "attention, int8 per token": (f"{FIA} dynamic_quant scatter_nd_update_", None),
    "attention, int8 per channel": (FIA, None),
    "attention, prompts": (FIA, NZ_PREFILL),
    "attention, prompts in a window": (FIA, NZ_PREFILL),
    "attention, bidirectional": (FIA, None),
    "attention, bidirectional window": (FIA, None),
    "MLA": (ABSORBED, None),
    "MLA, prompts": (FIA, None),
    "MLA, prompts, float16": (FIA, None),
    "partial attention": (f"{FIA} attention_update", None),
    "partial MLA": (f"{ABSORBED} attention_update", None),
    "encoder attention": ("fused_infer_attention_score_v2", "prompt_flash_attention"),
    "encoder attention, window": ("fused_infer_attention_score_v2", None),
    "DSA indexer": (f"{SCATTER} lightning_indexer", SCATTER),
    "DSA indexer, int8": (f"{SCATTER} quant_lightning_indexer", SCATTER),
    "DSA pools": ("", ""),
    "DSA": (f"{SCATTER} sparse_flash_attention", SCATTER),
    "DSA, int8": (f"{SCATTER} kv_quant_sparse_flash_attention", SCATTER),
    "partial DSA": (SCATTER, SCATTER),
    "KV compression": (SCATTER, SCATTER),
    "block top-k": (f"{SCATTER} lightning_indexer", SCATTER),
    "block top-k, int8": (f"{SCATTER} quant_lightning_indexer", SCATTER),
    "block-sparse attention": (FIA, None),
    "block-sparse attention, int8": (f"{FIA} dynamic_quant {SCATTER}", None),
    "hyper-connections": ("", ""),
    "causal conv1d": (SCATTER, SCATTER),
    "SSM scan, delta rule": (f"{SCATTER} recurrent_gated_delta_rule", SCATTER),
    "SSM scan, KDA": (SCATTER, SCATTER),
    "SSM scan, linear": (SCATTER, SCATTER),
    "MoE routing": ("moe_gating_top_k", ""),
    "expert map": ("", ""),
    "experts, float": (EXPERTS, f"{GROUPED} format_cast"),
    "experts, W8A8": (
        f"{GROUPED} grouped_matmul_swiglu_quant_v2 moe_token_unpermute format_cast",
        f"{GROUPED} format_cast",
    ),
    "experts, W8A8 static": (f"{EXPERTS} format_cast", f"{GROUPED} format_cast"),
    "experts, W8A16": (EXPERTS, f"{GROUPED} format_cast"),
    "experts, W4A16": (f"{EXPERTS} convert_weight_to_int4pack", f"{GROUPED} format_cast"),
    "experts, W4A8": (f"{EXPERTS} format_cast dynamic_quant", f"{GROUPED} format_cast"),
    "experts, FP8": (EXPERTS, f"{GROUPED} format_cast"),
    "experts, clamped": (f"{GROUPED} moe_token_unpermute", f"{GROUPED} format_cast"),
    "experts, MXFP8": (EXPERTS, f"{GROUPED} format_cast"),
    "experts, MXFP4": (EXPERTS, f"{GROUPED} format_cast"),
    "experts, other activations": (f"{GROUPED} moe_token_unpermute", f"{GROUPED} format_cast"),
    "experts, LoRA": (EXPERTS, f"{GROUPED} format_cast"),
    "logit biases": (SCATTER, SCATTER),
    "logit masks": (SCATTER, SCATTER),
    "penalties": (SCATTER, SCATTER),
    "processed logits": ("top_k_top_p", ""),
    "sampling, greedy": ("top_k_top_p", ""),
    "sampling, extremes": ("top_k_top_p", ""),
    "sampling, support": ("top_k_top_p", ""),
    "sampling, frequencies": ("top_k_top_p", ""),
    "sampling, alone and batched": ("top_k_top_p", ""),
    "copies": ("", ""),
    "step inputs": ("", ""),
    "GEMMs, replayed": (
        f"{STATIC} dynamic_quant {WEIGHT_ONLY} convert_weight_to_int4pack",
        f"{STATIC} trans_quant_param {WEIGHT_ONLY}",
    ),
    "norm and W8A8, replayed": (
        f"{W8A8} add_rms_norm_dynamic_quant",
        f"add_rms_norm {WEIGHT_ONLY}",
    ),
    "norm and W8A8 static, replayed": (
        f"{W8A8} add_rms_norm_quant",
        f"{STATIC} add_rms_norm trans_quant_param",
    ),
    "SwiGLU and W8A8, replayed": (f"{W8A8} dynamic_quant dequant_swiglu_quant", WEIGHT_ONLY),
    "attention, replayed": (f"mrope {FIA}", f"{NZ_DECODE} format_cast"),
    "attention, drafts, replayed": (f"mrope {FIA}", NZ_ATTENTION),
    "attention, window, replayed": (f"mrope {FIA}", NZ_PREFILL),
    "QK norm and RoPE, replayed": (
        f"qkv_rms_norm_rope_cache {FIA}",
        f"rms_norm {NZ_DECODE} format_cast",
    ),
    "MLA, replayed": (MLA_PROLOGUE, None),
    "MLA, drafts, replayed": (MLA_PROLOGUE, None),
    "device_print, replayed": ("", ""),
}

ON_A5 = {
    "linear, MXFP8": "dynamic_mx_quant quant_matmul swiglu",
    "linear, MXFP4": "dynamic_mx_quant quant_matmul swiglu format_cast",
    "experts, MXFP8": f"{EXPERTS} dynamic_mx_quant",
    "experts, MXFP4": f"{EXPERTS} dynamic_mx_quant format_cast",
    "hyper-connections": "mhc_pre mhc_sinkhorn mhc_post",
    "SSM scan, delta rule": SCATTER,
    "experts, W8A8": f"{EXPERTS} format_cast dynamic_quant",
    "experts, W4A8": f"{EXPERTS} convert_weight_to_int4pack",
    "SwiGLU and W8A8, replayed": f"{W8A8} dynamic_quant swiglu",
}
# The operator that each of these checks must find in its graph, on an A2.
FUSIONS = {
    "norm and W8A8, replayed": "add_rms_norm_quantize",
    "norm and W8A8 static, replayed": "add_rms_norm_quantize",
    "SwiGLU and W8A8, replayed": "int8_swiglu_quantize",
    "QK norm and RoPE, replayed": "qkv_norm_rope",
    "MLA, replayed": "mla_prologue",
    "MLA, drafts, replayed": "mla_prologue",
}


def bench_on(chip="A2", dtype=None, **settings):
    return Bench(npu(chip, **settings), dtype or DTYPES[chip])


def test_every_operator_has_a_kernel():
    assert set(npu().kernels) == {op.name for op in (*OPERATORS, fused_ops.mla_after_prologue)}


@pytest.mark.parametrize(
    "chip", ["A2", "310P", *(pytest.param(c, marks=full) for c in ("A3", "A5"))]
)
@pytest.mark.parametrize("name", OPERATOR_CHECKS)
def test_an_operator_agrees_through_the_expected_calls(name, chip):
    if (expected := CALLS[name][chip == "310P"]) is None:
        with pytest.raises(UnsupportedError, match="The Ascend 310P cannot run"):
            OPERATOR_CHECKS[name](bench_on(chip))
        return
    outcome = OPERATOR_CHECKS[name](bench := bench_on(chip))
    assert outcome.error <= outcome.bound
    assert ("unquantized" in outcome.remark) == ((name, chip) == ("experts, W8A8 static", "310P"))
    names = set((ON_A5.get(name, expected) if chip == "A5" else expected).split())
    recorded = {x.partition("npu_")[2] for call in bench.calls for x in call.vendor_operators}
    assert recorded - {""} == names
    # A graph's capture also runs the operators that a fusion then replaces.
    assert vendor_calls() >= names if name.endswith("replayed") else vendor_calls() == names
    if chip == "A2" and name.endswith("replayed"):
        assert FUSIONS.get(name, "") in outcome.remark
        assert npu_state.replays >= (len(DRAFTS) - 1 if "drafts" in name else 1)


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
        ("QK norm and RoPE, replayed", "npu_qkv_rms_norm_rope_cache", 1, 2),
        ("QK norm and RoPE, replayed", "npu_qkv_rms_norm_rope_cache", 3, 4),
        ("MLA, replayed", "npu_kv_rmsnorm_rope_cache", 2, 3),
        ("MLA, replayed", "npu_interleave_rope", 1, 2),
        ("norm and W8A8 static, replayed", "npu_add_rms_norm_quant", 3, 4),
    ],
)
def test_swapping_two_arguments_fails_a_check_that_names_the_call(
    monkeypatch, check, name, first, second
):
    monkeypatch.setattr(torch_npu, name, _swapped(name, first, second))
    verdict = _verdict(check)
    assert verdict.result == "FAILED"
    # A wrong KV cache write shows only in the attention that reads it.
    is_write = name == "npu_scatter_pa_kv_cache"
    labels = ("also called: ",) if is_write else ("wrong: ", "in: ")
    assert any(line.startswith(labels) and name in line for line in verdict.details), verdict


def _verdict(check):
    bench = bench_on()
    return verdict_of(partial(OPERATOR_CHECKS[check], bench), bench.calls)


@pytest.mark.parametrize("check", ["attention, replayed", "MLA, drafts, replayed"])
def test_a_lost_task_update_is_blamed_on_the_replay_alone(monkeypatch, check):
    monkeypatch.setattr(attention_tasks.Task, "update", lambda task, x: task._updated.record(x))
    wrong = [line for line in _verdict(check).details if line.startswith("wrong")]
    assert wrong == ["wrong: the graph, replayed"]


def test_an_interrupted_replay_leaves_the_npu_free(monkeypatch):
    def interrupted(task, stream):
        raise KeyboardInterrupt

    monkeypatch.setattr(attention_tasks.Task, "update", interrupted)
    with pytest.raises(KeyboardInterrupt):
        OPERATOR_CHECKS["attention, replayed"](bench_on())
    # The emulation refuses this while a replay waits for a task's update.
    torch.npu.synchronize()


def _seeds_without_positions(seeds, positions):
    return ops.sampling.noise_seeds(seeds, 0 * positions)


def _seeds_by_row(seeds, positions):
    return ops.sampling.noise_seeds(seeds + torch.arange(len(seeds)), positions)


@pytest.mark.parametrize(
    ("check", "module", "name", "fault"),
    [
        ("sampling, support", torch_npu, "npu_top_k_top_p", lambda logits, p, k: logits),
        ("sampling, frequencies", sampling, "noise_seeds", _seeds_without_positions),
        ("sampling, frequencies", sampling, "_TO_HALF", 2.0**-33),
        ("sampling, alone and batched", sampling, "noise_seeds", _seeds_by_row),
        ("sampling, extremes", sampling, "_MIN_TEMPERATURE", 0.0),
        ("sampling, extremes", sampling, "NO_TOKEN", 0),
        ("logit masks", sampling, "_flat_indices", lambda logits, indices: indices.int()),
    ],
)
def test_a_faulty_sampler_fails_a_check(monkeypatch, check, module, name, fault):
    monkeypatch.setattr(module, name, fault)
    assert not OPERATOR_CHECKS[check](bench_on()).passed


def test_dropping_the_nz_cast_fails_a_check(monkeypatch):
    monkeypatch.setattr(torch_npu, "npu_format_cast", lambda tensor, format: tensor)
    assert _gemms_in_nz(bench_on("310P")) == set()
    with pytest.raises(RefusedError, match="the mask is NZ"):
        paged_attention(bench_on("310P"))
