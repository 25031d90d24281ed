"""The list of self-test checks, and the report that `piton doctor --selftest` prints."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import MappingProxyType
from typing import Any

import torch

from vllm_piton.devices.interface.device import Device
from vllm_piton.errors import UnsupportedError
from vllm_piton.selftest import (
    attention,
    attention_replays,
    block_sparse,
    checkpoints,
    collectives,
    copies,
    decode_time,
    dsa,
    elementwise,
    expert_parallel,
    gemm,
    models,
    replays,
    sampling,
    ssm,
)
from vllm_piton.selftest.attention import PROMPTS, STEPS, paged_attention
from vllm_piton.selftest.attention_replays import DRAFTS
from vllm_piton.selftest.compare import Bench, Outcome
from vllm_piton.selftest.ranks import RankChecks, run_on_ranks
from vllm_piton.selftest.target import Target
from vllm_piton.selftest.verdicts import NAME_WIDTH, Verdict, stack_on_stall, verdict_of

Check = Callable[[Bench], Outcome]
_STALL_SECONDS = 300


def _in_float16(check: Check) -> Check:
    """Return `check` in float16, for which a device may call other operators."""

    def run(bench: Bench) -> Outcome:
        bench.dtype = torch.float16
        return check(bench)

    return run


OPERATOR_CHECKS: Mapping[str, Check] = MappingProxyType(
    {
        **{f"linear, {name}": partial(gemm.linear, format=name) for name in gemm.FORMATS},
        "linear, W8A8 static, float16": _in_float16(partial(gemm.linear, format="W8A8 static")),
        "linear by head": gemm.linear_by_head,
        "LoRA": gemm.lora,
        "embedding": gemm.embedding,
        "norms": elementwise.norms,
        "activations": elementwise.activations,
        "RoPE": attention.rotary,
        "RoPE and KV cache write": attention.rope_write_kv_cache,
        "attention": paged_attention,
        "attention, head size 64": partial(paged_attention, head_size=64),
        "attention, sliding window": partial(paged_attention, window=100),
        "attention, sinks": partial(paged_attention, sinks=True),
        "attention, int8 per token": partial(paged_attention, scaled_by="token"),
        "attention, int8 per channel": partial(paged_attention, scaled_by="channel"),
        "attention, prompts": partial(paged_attention, head_size=64, steps=PROMPTS),
        "attention, prompts in a window": partial(paged_attention, window=100, steps=PROMPTS),
        "attention, bidirectional": partial(attention.paged_attention, causal=False),
        "attention, bidirectional window": partial(
            attention.paged_attention, window=20, steps=STEPS + PROMPTS, causal=False
        ),
        "MLA": attention.mla_attention,
        "MLA, prompts": partial(attention.mla_attention, steps=PROMPTS),
        "MLA, prompts, float16": _in_float16(partial(attention.mla_attention, steps=PROMPTS)),
        "partial attention": attention.partial_attention,
        "partial MLA": partial(attention.partial_attention, is_mla=True),
        "encoder attention": attention.dense_attention,
        "encoder attention, window": partial(attention.dense_attention, window=20),
        "DSA indexer": dsa.indexer_topk,
        "DSA indexer, int8": partial(dsa.indexer_topk, int8=True),
        "DSA pools": dsa.expand_pools,
        "DSA": dsa.topk_attention,
        "DSA, int8": partial(dsa.topk_attention, int8=True),
        "partial DSA": dsa.partial_attention,
        "KV compression": dsa.compress_kv,
        "block top-k": block_sparse.block_topk,
        "block top-k, int8": partial(block_sparse.block_topk, int8=True),
        "block-sparse attention": partial(block_sparse.block_sparse_attention, num_kv_heads=1),
        "block-sparse attention, int8": partial(
            block_sparse.block_sparse_attention, scaled_by="token"
        ),
        "hyper-connections": elementwise.hyper_connections,
        "causal conv1d": ssm.causal_conv1d,
        "SSM scan, delta rule": partial(ssm.ssm_scan, delta_rule=True),
        "SSM scan, KDA": partial(ssm.ssm_scan, delta_rule=True, decay_by_row=True),
        "SSM scan, linear": partial(ssm.ssm_scan, delta_rule=False),
        "MoE routing": gemm.moe_route,
        "expert map": gemm.map_experts,
        **{f"experts, {name}": partial(gemm.moe_experts, format=name) for name in gemm.FORMATS},
        "experts, clamped": partial(gemm.moe_experts, format="float", clamped=True),
        "experts, other activations": gemm.expert_activations,
        "experts, LoRA": gemm.expert_lora,
        "logit biases": sampling.bias_logits,
        "logit masks": sampling.restrict_logits,
        "penalties": sampling.penalize,
        "processed logits": sampling.processed_logits,
        "sampling, greedy": sampling.greedy,
        "sampling, extremes": sampling.extremes,
        "sampling, support": sampling.support,
        "sampling, frequencies": sampling.frequencies,
        "sampling, alone and batched": sampling.batch_invariance,
        "copies": copies.round_trips,
        "step inputs": copies.step_inputs,
        "GEMMs, replayed": replays.gemms,
        "norm and W8A8, replayed": partial(replays.norm_and_gemm, format="W8A8"),
        "norm and W8A8 static, replayed": partial(replays.norm_and_gemm, format="W8A8 static"),
        "SwiGLU and W8A8, replayed": partial(replays.mlp, format="W8A8"),
        "attention, replayed": attention_replays.gqa,
        "attention, drafts, replayed": partial(attention_replays.gqa, steps=DRAFTS),
        "attention, window, replayed": partial(attention_replays.gqa, window=100),
        "QK norm and RoPE, replayed": partial(attention_replays.gqa, qk_norm=True),
        "MLA, replayed": attention_replays.mla,
        "MLA, drafts, replayed": partial(attention_replays.mla, steps=DRAFTS),
        "device_print, replayed": replays.device_print,
    }
)
# Checks of what only a setting turns on: each one's name, the setting, its value, and the check.
SETTING_CHECKS = (
    ("linear, NZ", "weight_nz_mode", 2, partial(gemm.linear, format="float")),
    ("experts, NZ", "weight_nz_mode", 2, partial(gemm.moe_experts, format="float")),
    (
        "weight prefetch, replayed",
        "weight_prefetch_config",
        {"enabled": True},
        partial(replays.mlp, format="float"),
    ),
)
_by_all_gather = partial(expert_parallel.experts, exchange="all-gather")
_by_all_to_all = partial(expert_parallel.experts, exchange="all-to-all")
RANK_CHECKS: RankChecks = MappingProxyType(
    {
        "all-reduce": collectives.all_reduce,
        "all-gather": collectives.all_gather,
        "reduce-scatter": collectives.reduce_scatter,
        "all-to-all": collectives.all_to_all,
        "broadcast": collectives.broadcast,
        "ring shift": collectives.ring_shift,
        "GEMM and all-reduce": collectives.linear_all_reduce,
        "EP all-gather": _by_all_gather,
        "EP all-gather, uneven": partial(_by_all_gather, uneven=True),
        "all-reduce, replayed": collectives.replayed,
        "GEMM and all-reduce, replayed": partial(collectives.replayed, fused=True),
        "other collectives, replayed": collectives.replayed_exchanges,
        "EP all-gather, replayed": partial(expert_parallel.replayed, exchange="all-gather"),
        # MC2 comes last: it is the likeliest to hang, which ends the checks.
        "EP all-to-all": _by_all_to_all,
        "EP all-to-all, W8A8": partial(_by_all_to_all, format="W8A8"),
        "EP all-to-all, W4A8": partial(_by_all_to_all, format="W4A8"),
        "EP all-to-all, uneven": partial(_by_all_to_all, uneven=True),
        "EP all-to-all, replayed": partial(expert_parallel.replayed, exchange="all-to-all"),
        "EP all-to-all, fused": expert_parallel.fused,
    }
)
# Each check's name, its model config, and whether it runs eagerly.
MODELS = (
    ("dense model, eager", checkpoints.dense, True),
    ("dense model, replayed", checkpoints.dense, False),
    ("windowed model, replayed", checkpoints.windowed, False),
    ("DeepSeek, eager", checkpoints.deepseek, True),
    ("DeepSeek, replayed", checkpoints.deepseek, False),
)


def _with_setting(target: Target, key: str, value: object, check: Check, bench: Bench) -> Outcome:
    bench.device = target.with_settings(**{key: value}).claim()
    for note in bench.device.advice():
        if note.startswith(f"{key} has no effect"):
            raise UnsupportedError(note)
    return check(bench)


def _model(target: Target, config: Callable[[], Any], eager: bool, bench: Bench) -> Outcome:
    target.unbind()
    return models.model(config(), bench.dtype, eager, target.additional_config)


def _checks(target: Target) -> Iterator[tuple[str, Callable[[Bench], Outcome | str]]]:
    yield from OPERATOR_CHECKS.items()
    for name, key, value, check in SETTING_CHECKS:
        yield name, partial(_with_setting, target, key, value, check)
    for name, config, eager in MODELS:
        yield name, partial(_model, target, config, eager)
    yield "decode step", partial(decode_time.decode_step, target=target)


def _verdicts(target: Target, device: Device, num_ranks: int) -> Iterator[tuple[str, Verdict]]:
    for name, check in _checks(target):
        bench = Bench(device, device.dtypes[0])
        with stack_on_stall(_STALL_SECONDS):
            verdict = verdict_of(partial(check, bench), bench.calls)
        yield name, verdict
    if num_ranks > 1:
        target.unbind()
        yield from run_on_ranks(target, num_ranks, RANK_CHECKS)


def selftest(
    target: Target, device: Device, num_ranks: int, say: Callable[[str], None]
) -> list[str]:
    """Run every check, pass the report's lines to `say`, and return the names that failed.

    `device` is the claimed `target`. A failure does not stop the other checks.
    """
    failed = []
    title = f"check, in {device.dtypes[0]}".replace("torch.", "")
    say(f"{title:<{NAME_WIDTH}}{'result':<8}error / bound")
    for name, verdict in _verdicts(target, device, num_ranks):
        say(verdict.text(name))
        failed += [name] * (verdict.result == "FAILED")
    return failed
