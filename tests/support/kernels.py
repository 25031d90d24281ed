"""Devices, random tensors and comparisons for the tests of the CPU kernels."""

from functools import cache

import torch
from hypothesis import strategies as st

from vllm_piton import ops
from vllm_piton.devices.cpu import _native
from vllm_piton.devices.cpu.device import CpuDevice
from vllm_piton.devices.interface.weights import WeightRole
from vllm_piton.quant.online import WeightSite
from vllm_piton.settings import Settings

INSTRUCTION_SETS = _native.instruction_sets()
FLOAT_TYPES = [torch.float32, torch.bfloat16, torch.float16]

float_types = st.sampled_from(FLOAT_TYPES)
generators = st.integers(0, 2**31).map(lambda seed: torch.Generator().manual_seed(seed))


@cache
def cpu(instruction_set="auto", threads=2, compress=False):
    """Return a CPU device with these settings, shared by all tests of the process."""
    return CpuDevice(
        Settings(
            cpu_instruction_set=instruction_set, cpu_threads=threads, compress_weights=compress
        )
    )


def run_on(device, operator, *args):
    """Run `operator` on the device's kernel, which must exist."""
    assert operator.name in device.kernels
    with ops.use_kernels(device.kernels):
        return operator(*args)


def normal(generator, *shape, dtype=torch.float32, scale=1.0):
    """Return a tensor of normally distributed values with the standard deviation `scale`."""
    return (torch.randn(shape, generator=generator) * scale).to(dtype)


def strided(x):
    """Return x's values as a slice of a wider tensor, with NaN on both sides."""
    wide = x.new_full((*x.shape[:-1], x.shape[-1] + 3), torch.nan)
    return wide[..., 1:-2].copy_(x)


def assert_rounds_alike(actual, expected, absolute=2e-5):
    """Assert equality up to float32's summation order and one rounding to the result's dtype."""
    relative = max(torch.finfo(expected.dtype).eps, 2e-6)
    torch.testing.assert_close(actual, expected, rtol=relative, atol=absolute)


def assert_same_bits(actual, expected):
    """Assert that two tensors have the same dtype and the same bytes."""
    assert actual.dtype == expected.dtype
    assert torch.equal(
        *(x.new_empty(x.shape).copy_(x).view(torch.uint8) for x in (actual, expected))
    )


def quantize_online(*shards, method="int8", is_lm_head=False):
    """Return what `--quantization` makes of the weight whose rows are `shards`."""
    site = WeightSite(is_lm_head=is_lm_head)
    return cpu().weights.quantizer(method, WeightRole.LINEAR, site)(shards)
