"""The list of self-test checks, and the report that `piton doctor --selftest` prints."""

import traceback
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import MappingProxyType

from vllm_piton.devices.interface.device import Device
from vllm_piton.errors import UnsupportedError
from vllm_piton.selftest import attention, checkpoints, dsa, elementwise, gemm, models, replays, ssm
from vllm_piton.selftest.attention import paged_attention
from vllm_piton.selftest.compare import Bench, Outcome

OPERATOR_CHECKS: Mapping[str, Callable[[Bench], Outcome]] = MappingProxyType(
    {
        **{f"linear, {name}": partial(gemm.linear, format=name) for name in gemm.FORMATS},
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
        "MLA": attention.mla_attention,
        "partial attention": attention.partial_attention,
        "partial MLA": partial(attention.partial_attention, is_mla=True),
        "encoder attention": attention.dense_attention,
        "encoder attention, window": partial(attention.dense_attention, window=20),
        "DSA indexer": dsa.indexer_topk,
        "DSA indexer, int8": partial(dsa.indexer_topk, int8=True),
        "DSA": dsa.topk_attention,
        "DSA, int8": partial(dsa.topk_attention, int8=True),
        "partial DSA": dsa.partial_attention,
        "KV compression": dsa.compress_kv,
        "hyper-connections": elementwise.hyper_connections,
        "causal conv1d": ssm.causal_conv1d,
        "SSM scan, delta rule": partial(ssm.ssm_scan, delta_rule=True),
        "SSM scan, linear": partial(ssm.ssm_scan, delta_rule=False),
        "MoE routing": gemm.moe_route,
        "expert map": gemm.map_experts,
        **{f"experts, {name}": partial(gemm.moe_experts, format=name) for name in gemm.FORMATS},
        "experts, clamped": partial(gemm.moe_experts, format="float", clamped=True),
        "penalties": elementwise.penalize,
        "sampling": elementwise.sample,
        "GEMMs, replayed": replays.gemms,
        "device_print, replayed": replays.device_print,
    }
)
# Each check's name, its model config, and whether it runs eagerly.
_MODELS = (
    ("dense model, eager", checkpoints.dense, True),
    ("dense model, replayed", checkpoints.dense, False),
    ("windowed model, replayed", checkpoints.windowed, False),
    ("DeepSeek, eager", checkpoints.deepseek, True),
    ("DeepSeek, replayed", checkpoints.deepseek, False),
)


def _checks(device: Device, settings: object) -> Iterator[tuple[str, Callable[[], Outcome]]]:
    dtype = device.dtypes[0]
    for name, check in OPERATOR_CHECKS.items():
        yield name, partial(check, Bench(device, dtype))
    for name, config, eager in _MODELS:
        yield name, partial(models.model, config(), dtype, eager, settings)


def selftest(device: Device, settings: object, say: Callable[[str], None]) -> list[str]:
    """Run every check, pass the report's lines to `say`, and return the names that failed.

    A failure does not stop the other checks. An unsupported feature is reported as "none".
    """
    failed = []
    title = f"check, in {device.dtypes[0]}".replace("torch.", "")
    say(f"{title:<28}{'result':<8}error / bound")
    for name, check in _checks(device, settings):
        try:
            outcome = check()
            passed, detail = outcome.passed, f"{outcome.error:.1e} / {outcome.bound:.1e}"
            say(f"{name:<28}{'ok' if passed else 'FAILED':<8}{detail}  {outcome.remark}".rstrip())
        except UnsupportedError as error:
            passed = True
            say(f"{name:<28}{'none':<8}{str(error).partition('. ')[0]}.")
        except Exception as error:
            passed = False
            say(f"{name:<28}FAILED\n{''.join(traceback.format_exception(error, limit=-4))}")
        failed += [] if passed else [name]
    return failed
