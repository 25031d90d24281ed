"""The checks, and their report."""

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
        **{f"linear, {each}": partial(gemm.linear, format=each) for each in gemm.FORMATS},
        "linear by head": gemm.linear_by_head,
        "LoRA": gemm.lora,
        "embedding": gemm.embedding,
        "norms": elementwise.norms,
        "activations": elementwise.activations,
        "rotary": attention.rotary,
        "rotary and cache write": attention.rope_write_kv_cache,
        "attention": paged_attention,
        "attention, heads of 64": partial(paged_attention, width=64),
        "attention, window": partial(paged_attention, window=100),
        "attention, sinks": partial(paged_attention, sinks=True),
        "attention, int8 by token": partial(paged_attention, scaled_by="token"),
        "attention, int8 by channel": partial(paged_attention, scaled_by="channel"),
        "latent attention": attention.latent_attention,
        "attention in parts": attention.partial_attention,
        "latent attention in parts": partial(attention.partial_attention, latent=True),
        "encoder's attention": attention.dense_attention,
        "encoder's attention, window": partial(attention.dense_attention, window=20),
        "indexer": dsa.indexer_topk,
        "indexer, int8": partial(dsa.indexer_topk, int8=True),
        "sparse attention": dsa.topk_attention,
        "sparse attention, int8": partial(dsa.topk_attention, int8=True),
        "sparse attention in parts": dsa.partial_attention,
        "compression": dsa.compress,
        "hyper-connections": elementwise.hyper_connections,
        "convolution": ssm.causal_conv1d,
        "delta rule": partial(ssm.ssm_scan, corrects=True),
        "linear recurrence": partial(ssm.ssm_scan, corrects=False),
        "route": gemm.route,
        "assign": gemm.assign,
        **{f"experts, {each}": partial(gemm.experts, format=each) for each in gemm.FORMATS},
        "experts, clamped": partial(gemm.experts, format="float", clamped=True),
        "penalize": elementwise.penalize,
        "sample": elementwise.sample,
        "multiplies, replayed": replays.gemms,
        "device_print, replayed": replays.device_print,
    }
)
# Each with whether it runs eagerly.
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
    """Returns the names of the checks that failed. One that fails does not stop the others."""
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
