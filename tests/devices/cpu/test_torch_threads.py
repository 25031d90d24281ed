"""torch gets the cores for a piece of work, and shares its threads with the kernels."""

import os
import subprocess
import sys

import pytest
import torch

from tests.devices.cpu.test_threads import linear
from tests.support.kernels import assert_same_bits, cpu, normal
from vllm_piton import ops
from vllm_piton.devices.cpu.device import CpuDevice
from vllm_piton.devices.interface.weights import WeightRole
from vllm_piton.quant.online import WeightSite
from vllm_piton.settings import Settings


def test_torch_has_the_threads_only_within_the_work():
    before = torch.get_num_threads()
    assert cpu(threads=3).on_all_cores(torch.get_num_threads) == 3
    assert torch.get_num_threads() == before


def test_the_work_has_the_callers_modes_and_kernels_and_may_nest():
    device, run = cpu(threads=3), linear(40, 300, 1100)

    def work():
        assert torch.is_inference_mode_enabled() and ops.current_kernels() is device.kernels
        return device.on_all_cores(lambda: run(device))

    with torch.inference_mode(), ops.use_kernels(device.kernels):
        assert_same_bits(device.on_all_cores(work), run(device))


def test_an_error_reaches_the_caller_and_the_next_work_runs():
    with pytest.raises(ZeroDivisionError):
        cpu(threads=3).on_all_cores(lambda: 1 / 0)
    assert cpu(threads=3).on_all_cores(torch.get_num_threads) == 3


def test_batch_invariance_gives_torch_no_more_threads():
    device = CpuDevice(Settings(cpu_threads=torch.get_num_threads() + 1), batch_invariant=True)
    assert device.on_all_cores(torch.get_num_threads) == torch.get_num_threads()


@pytest.mark.parametrize("method", ["int4", "int8", "fp8"])
def test_quantizing_gives_the_same_weight_on_any_threads(method):
    matrix = normal(torch.Generator(), 700, 1100, dtype=torch.bfloat16)

    def quantized(device):
        quantize = device.weights.quantizer(method, WeightRole.LINEAR, WeightSite("layers.0.up", 4))
        return device.on_all_cores(lambda: quantize(matrix.split(600)).dequantized())

    assert_same_bits(quantized(cpu(threads=7)), quantized(CpuDevice(Settings(cpu_threads=1))))


BOUND_BY_OPENMP = """
import os, torch
from vllm_piton.devices.openmp import restore_affinity
from vllm_piton.devices.cpu.device import CpuDevice
from vllm_piton.settings import Settings

restore_affinity()
device = CpuDevice(Settings(cpu_threads=2))
device.claim()
print(device.on_all_cores(lambda: torch.ones(1 << 20).sum() and sorted(os.sched_getaffinity(0))))
"""


@pytest.mark.full
def test_openmps_places_do_not_narrow_the_ranks_cores():
    command, variables = [sys.executable, "-c", BOUND_BY_OPENMP], {"OMP_PROC_BIND": "true"}
    printed = subprocess.check_output(command, env=os.environ | variables, text=True)
    assert printed.strip() == str(sorted(os.sched_getaffinity(0)))


FORK_AFTER_OPENMP = """
import os, signal, torch
from vllm_piton.devices.cpu.device import CpuDevice
from vllm_piton.settings import Settings

torch.set_num_threads(2)
total = lambda: torch.ones(1 << 20).sum().item()
total()
if os.fork():
    raise SystemExit(os.waitstatus_to_exitcode(os.wait()[1]))
signal.alarm(60)
device = CpuDevice(Settings(cpu_threads=2))
device.claim()
os._exit(device.on_all_cores(total) != 1 << 20)
"""


@pytest.mark.full
def test_an_engine_that_was_forked_from_a_user_of_openmp_does_not_hang():
    subprocess.run([sys.executable, "-c", FORK_AFTER_OPENMP], check=True)
